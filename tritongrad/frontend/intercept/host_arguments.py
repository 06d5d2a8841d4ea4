"""Decides, for each torch call, which of the numbers that vary between calls stay variable.

    x * rate            `rate` becomes an input of the graph
    x.sum(dim)          `dim` is a constant, under a guard

A number stays variable only where it is known to be an operand. Elsewhere torch might take a tensor
to mean something else, or need the value for a shape. `number_formulas.py` adds more such places.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.scalars.symbolic_scalars import (
    class_of,
    from_host,
    host_constant,
    is_on_host,
)
from tritongrad.frontend.trace.tracer import active

_ARITHMETIC = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
# Every number that these take is an operand.
_TAKE_OPERANDS = {
    *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *("subtract", "multiply", "divide", "true_divide", "floor_divide", "remainder", "fmod"),
    *("eq", "ne", "lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"),
    *("clamp", "clamp_min", "clamp_max", "clip", "where", "masked_fill", "lerp", "xlogy", "fill"),
    *("tensor", "as_tensor", "scalar_tensor", "new_tensor"),
}


def settled(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, with a constant for each number of the host's that is not an operand."""
    if not active().scalars.placeholders:
        return args, kwargs
    name = getattr(func, "__name__", "").strip("_")
    if name in _TAKE_OPERANDS and "out" not in kwargs and not kwargs.get("requires_grad"):
        return args, {key: host_constant(x) if key == "alpha" else x for key, x in kwargs.items()}
    if func in (Tensor.__getitem__, Tensor.__setitem__):
        return (args[0], _index(args[0], args[1]), *args[2:]), kwargs
    operands = {"tau": kwargs["tau"]} if func is F.gumbel_softmax and "tau" in kwargs else {}
    others = {key: x for key, x in kwargs.items() if key not in operands}
    return constants(args), constants(others) | operands


def constants(tree: Any) -> Any:
    """`tree`, with the value of each number of the host's, under a guard."""
    if not any(map(is_on_host, pytree.tree_leaves(tree))):
        return tree
    return pytree.tree_map(host_constant, tree)


def _index(x: Tensor, index: Any) -> Any:
    """A position on one of the leading axes stays variable, as in `alphas[step]`."""
    items, is_leading = [*index] if type(index) is tuple else [index], True
    for axis, item in enumerate(items):
        if type(item) is slice:
            items[axis] = slice(*map(host_constant, (item.start, item.stop, item.step)))
        elif not (is_leading and axis < x.ndim and _is_position(item, x.shape[axis])):
            items[axis] = constants(item)
            is_leading &= class_of(item) is int
    return tuple(items) if type(index) is tuple else items[0]


def _is_position(item: Any, size: int | torch.SymInt) -> bool:
    if not is_on_host(item) or class_of(item) is not int:
        return False
    # If the guard checks the bounds, an IndexError is raised on the host, as it is eagerly.
    if type(size) is int and not from_host(operator.contains, range(-size, size), item):
        return False
    active().scalars.indices.append(item)
    return True

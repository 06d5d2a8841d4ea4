"""Overrides of Python's builtins, which rewritten code calls in their place.

An override accepts a placeholder where the builtin would need its value, or would see its class:

    int(x), float(x)        a symbolic scalar, for a tensor of one element
    max(t, 3)               a branch
    type(t), type(x + 1)    int and torch.Tensor
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tritongrad.compat.torch.torch_fakes import FakeTensor
from tritongrad.frontend.events.texts import Text
from tritongrad.frontend.phis import broadcasts, identity, tensor_attributes
from tritongrad.frontend.python.calls import assertions
from tritongrad.frontend.python.control.expressions import both, choose, either, identical, truth
from tritongrad.frontend.python.values import iterables, lists, tables
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import active

_MATH = (
    *("exp", "log", "log2", "log10", "log1p", "sqrt", "pow"),
    *("sin", "cos", "tan", "tanh", "isnan"),
)


def _is_staged(x: Any) -> bool:
    return isinstance(x, SymbolicScalar) or (isinstance(x, Tensor) and x.numel() == 1)


def _convert(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and _is_staged(args[0]):
        return SymbolicScalar.of(args[0], cls)
    if len(args) == 1 and isinstance(args[0], torch.SymInt):
        return args[0] if cls is int else torch.sym_float(args[0])
    return cls(*args, **kwargs)


def _extreme(function: Any, beats: Callable[[Any, Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    def better(a: Any, b: Any) -> Any:
        return choose(truth(beats(b, a)), lambda: b, lambda: a)

    items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    if kwargs or len(items) < 2 or not any(map(_is_staged, items)):
        return function(*args, **kwargs)
    return functools.reduce(better, items)


def _fold(decides: bool, items: Any, /) -> Any:
    """`any` if `decides` is True, else `all`. An iterator is consumed only as far as needed."""
    if isinstance(items, Tensor) and items.ndim == 1:
        return truth(items.any() if decides else items.all())
    found: Any = not decides
    tests, taken = map(truth, items), collections.deque[Any](maxlen=1)

    def following() -> Any:
        taken.append(test := next(tests, None))
        return not decides if test is None else test

    while not taken or taken[0] is not None:
        if isinstance(items, Iterator):
            found = (either if decides else both)(found, following)
        else:
            found = found | following() if decides else found & following()
        if taken[0] is decides:
            return decides
    return found


def _math(name: str, /, *args: Any) -> Any:
    if not any(map(_is_staged, args)) or len(args) != 1 + (name == "pow"):
        return getattr(math, name)(*args)
    operands = (SymbolicScalar.of(x) if _is_staged(x) else x for x in args)
    return symbolic_scalars.apply(
        "math.pow" if name == "pow" else name,
        *operands,
        least=float,
        result=bool if name == "isnan" else None,
    )


def eager_type(x: Any) -> type:
    """The class that `x` would have if the program ran eagerly."""
    if isinstance(x, (SymbolicScalar, *SYMBOLIC)):
        return (
            x.eager_class() if isinstance(x, SymbolicScalar) else symbolic_scalars.widest_class(x)
        )
    if isinstance(x, FakeTensor) and active().is_traced(x):
        return cast(type, tensor_attributes.by_class(active(), x, _own_type))
    if type(x) is Text:
        return str
    if type(x) is tables.SymbolicRow:
        return np.ndarray
    return range if type(x) is iterables.SymbolicRange else type(x)


def _own_type(x: Any) -> type:
    if isinstance(x, FakeTensor):
        return torch.nn.Parameter if isinstance(x, torch.nn.Parameter) else Tensor
    return type(x)


def _isinstance(x: Any, cls: Any, /) -> Any:
    """Answer as for the eager value. A test for `torch.SymInt` itself is true of a size too."""
    if type(x) is SymbolicScalar:
        return isinstance(symbolic_scalars.known_class(x)(), cls)
    if isinstance(x, FakeTensor) and active().is_traced(x):
        return tensor_attributes.by_class(active(), x, lambda y: isinstance(y, cls))
    if isinstance(x, SYMBOLIC):
        return isinstance(x, cls) or isinstance(symbolic_scalars.widest_class(x)(), cls)
    if type(x) is Text:
        return isinstance("", cls)
    return isinstance(range(0) if type(x) is iterables.SymbolicRange else x, cls)


def _hasattr(x: Any, name: str, /) -> Any:
    decided = broadcasts.tested(active(), x, lambda y: hasattr(y, name))
    return hasattr(x, name) if decided is None else decided


def _id(x: Any, /) -> int:
    if isinstance(x, FakeTensor):
        identity.refuse_as_key(active(), x)
    return id(x)


def _type(*args: Any, **kwargs: Any) -> Any:
    return eager_type(args[0]) if len(args) == 1 and not kwargs else type(*args, **kwargs)


def _product(*args: Any, **kwargs: Any) -> Any:
    """`np.prod(x.shape)` is a common way to count elements, and NumPy would make the sizes
    constant.
    """
    items = args[0] if len(args) == 1 and not kwargs and isinstance(args[0], list | tuple) else ()
    has_size = any(isinstance(x, torch.SymInt) for x in items)
    return math.prod(items) if has_size else np.prod(*args, **kwargs)


def _len(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _flatten(iterables: Any, /) -> Any:
    return itertools.chain.from_iterable(map(lists.whole, iterables))


def _range(*bounds: Any) -> Any:
    bounds = tuple(map(symbolic_scalars.host_constant, bounds))
    is_staged = any(isinstance(x, SymbolicScalar | Tensor | torch.SymInt) for x in bounds)
    return iterables.SymbolicRange.of(*bounds) if is_staged else range(*bounds)


_OVERRIDES: dict[Any, Callable[..., Any]] = {
    **{cls: functools.partial(_convert, cls) for cls in (int, float)},
    **{getattr(math, name): functools.partial(_math, name) for name in _MATH},
    bool: lambda x=False, /: truth(x),
    min: functools.partial(_extreme, min, operator.lt),
    max: functools.partial(_extreme, max, operator.gt),
    any: functools.partial(_fold, True),
    all: functools.partial(_fold, False),
    isinstance: _isinstance,
    torch.is_tensor: lambda obj: _isinstance(obj, Tensor),
    hasattr: _hasattr,
    id: _id,
    operator.is_: identical,
    operator.is_not: lambda a, b, /: symbolic_scalars.negate(identical(a, b)),
    type: _type,
    len: _len,
    range: _range,
    np.prod: _product,
    **assertions.OVERRIDES,
    itertools.chain.from_iterable: _flatten,
}
_KINDS = {type(function) for function in _OVERRIDES}  # other callables may have no hash


def override_of(function: Any) -> Any:
    return _OVERRIDES.get(function, function) if type(function) in _KINDS else function

"""Twins of Python's builtins, which rewritten code calls in their place.

A twin takes a placeholder where the builtin would need its value, or would see its class:

    int(x), float(x)        a run-time number, for a tensor of one element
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

from tritongrad.frontend.phis import attributes, identity, narrow
from tritongrad.frontend.sizes import SYMBOLIC
from tritongrad.frontend.staging import assertions, lists, numbers, steps
from tritongrad.frontend.staging.expressions import both, choose, either, identical, truth
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import active
from tritongrad.torch_internals import FakeTensor

_MATH = (
    *("exp", "log", "log2", "log10", "log1p", "sqrt", "pow"),
    *("sin", "cos", "tan", "tanh", "isnan"),
)


def _is_staged(x: Any) -> bool:
    return isinstance(x, Number) or (isinstance(x, Tensor) and x.numel() == 1)


def _convert(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and _is_staged(args[0]):
        return Number.of(args[0], cls)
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
    """`any` and `all`. An iterator's next item is computed only if it is needed."""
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
    operands = (Number.of(x) if isinstance(x, Tensor) else x for x in args)
    return numbers.apply(
        "math.pow" if name == "pow" else name,
        *operands,
        least=float,
        result=bool if name == "isnan" else None,
    )


def eager_type(x: Any) -> type:
    """The class that `x` would have if the program ran eagerly."""
    if isinstance(x, (Number, *SYMBOLIC)):
        return x.eager_class() if isinstance(x, Number) else numbers.widest(x)
    if isinstance(x, FakeTensor) and active().is_traced(x):
        return cast(type, attributes.by_class(active(), x, _own_type))
    return range if type(x) is steps.Range else type(x)


def _own_type(x: Any) -> type:
    if isinstance(x, FakeTensor):
        return torch.nn.Parameter if isinstance(x, torch.nn.Parameter) else Tensor
    return type(x)


def _isinstance(x: Any, cls: Any, /) -> Any:
    """Code that asks for torch's own placeholders by name knows what to do with them."""
    if type(x) is Number:
        return isinstance(numbers.widest(x)(), cls)
    if isinstance(x, FakeTensor) and active().is_traced(x):
        return attributes.by_class(active(), x, lambda y: isinstance(y, cls))
    if isinstance(x, SYMBOLIC):
        return isinstance(x, cls) or isinstance(numbers.widest(x)(), cls)
    return isinstance(range(0) if type(x) is steps.Range else x, cls)


def _hasattr(x: Any, name: str, /) -> Any:
    decided = narrow.tested(active(), x, lambda y: hasattr(y, name))
    return hasattr(x, name) if decided is None else decided


def _id(x: Any, /) -> int:
    if isinstance(x, FakeTensor):
        identity.refuse_as_key(active(), x)
    return id(x)


def _type(*args: Any, **kwargs: Any) -> Any:
    return eager_type(args[0]) if len(args) == 1 and not kwargs else type(*args, **kwargs)


def _product(*args: Any, **kwargs: Any) -> Any:
    """`np.prod(x.shape)` is the usual way to count elements. An array would need their values."""
    items = args[0] if len(args) == 1 and not kwargs and isinstance(args[0], list | tuple) else ()
    has_size = any(isinstance(x, torch.SymInt) for x in items)
    return math.prod(items) if has_size else np.prod(*args, **kwargs)


def _len(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _flatten(iterables: Any, /) -> Any:
    return itertools.chain.from_iterable(map(lists.whole, iterables))


def _range(*bounds: Any) -> Any:
    is_staged = any(isinstance(x, Number | Tensor | torch.SymInt) for x in bounds)
    return steps.Range.of(*bounds) if is_staged else range(*bounds)


_TWINS: dict[Any, Callable[..., Any]] = {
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
    operator.is_not: lambda a, b, /: numbers.negate(identical(a, b)),
    type: _type,
    len: _len,
    range: _range,
    np.prod: _product,
    **assertions.TWINS,
    itertools.chain.from_iterable: _flatten,
}
_KINDS = {type(function) for function in _TWINS}  # other callables may have no hash


def twin_of(function: Any) -> Any:
    return _TWINS.get(function, function) if type(function) in _KINDS else function

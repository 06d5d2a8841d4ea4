"""What a rewritten function calls in the place of each callee."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import math
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.frontend.staging import effects, functions, lists, numbers, steps
from tritongrad.frontend.staging.expressions import choose, truth
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import active
from tritongrad.torch_internals import WITHOUT_SHORTCUTS, pytree

# Library code that calls the user's. Its calls are rewritten, and its control flow is not.
_LAYERS = ("torch.nn.modules.", "torch.nn.utils.parametrize", "tritongrad.recurrence")
_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode", "contextlib")
_READ_THEIR_CALLER = (
    *(locals, globals, vars, dir, eval, exec, super),
    *(sys._getframe, inspect.currentframe, inspect.stack, warnings.warn),
)
_CALL_THEIR_FIRST = map, filter, functools.reduce, itertools.starmap
_CALL_THEIR_KEY = sorted, min, max, list.sort
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, type
_MATH = (
    *("exp", "log", "log2", "log10", "log1p", "sqrt", "pow"),
    *("sin", "cos", "tan", "tanh", "isnan"),
)


def callee(function: Any) -> Any:
    if isinstance(function, functools.partial) and type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, (*_NATIVE, types.FunctionType, types.MethodType)):
        if not isinstance(function, types.MethodType) or source.is_library(function.__module__):
            effects.refuse_if_effect(function)
    elif isinstance(call := type(function).__call__, types.FunctionType):
        function = types.MethodType(call, function)
    twin = _converted(function)
    if twin is not function:
        return twin
    if any(function is other for other in _READ_THEIR_CALLER):
        return function
    twin = _BUILTINS.get(function, function) if isinstance(function, _NATIVE) else function
    return functools.partial(_native, function, twin)


def _converted(function: Any) -> Any:
    if isinstance(function, types.MethodType):
        twin = _converted(function.__func__)
        return function if twin is function.__func__ else types.MethodType(twin, function.__self__)
    if not isinstance(function, types.FunctionType):
        return function
    if function in WITHOUT_SHORTCUTS:
        return WITHOUT_SHORTCUTS[function]
    module = function.__globals__.get("__name__") or ""
    is_library = source.is_library(module)
    is_wrapper = module in _DECORATORS and hasattr(function, "__wrapped__")
    if is_library and not (module.startswith(_LAYERS) or is_wrapper):
        return function
    hooks = importlib.import_module("tritongrad.frontend.staging.hooks")
    return functions.converted(function, hooks, calls_only=is_library)


def _unbound(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """A method of a list or a tensor as a function, and the arguments that it was bound to."""
    owner = getattr(function, "__self__", None)
    for cls in (list, Tensor):
        if isinstance(owner, cls):
            return getattr(cls, function.__name__, function), (owner,)
    return function, ()


def _native(function: Any, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call what is not rewritten, and so would take a list's runs for items."""
    unbound, bound = _unbound(function)
    if any(function is x for x in _CALL_THEIR_FIRST) and args and args[0] is not None:
        args = callee(args[0]), *args[1:]
    if any(unbound is x for x in _CALL_THEIR_KEY) and kwargs.get("key"):
        kwargs["key"] = callee(kwargs["key"])
    if not active().staging.has_runs:
        return twin(*args, **kwargs)
    given = [*bound, *args, *kwargs.values()]
    found = [x for x in pytree.tree_leaves(given, lists.has_runs) if lists.has_runs(x)]
    if not found or function in (dict, isinstance) or hasattr(function, "_fields"):
        return twin(*args, **kwargs)
    if unbound in (list.append, list.extend):
        return function(*args)
    if unbound in lists.FUNCTIONS and found[0] is given[0]:
        return lists.FUNCTIONS[unbound](*bound, *args, **kwargs)
    if function is len:
        return twin(*args)
    return lists.refuse([entry for entries in found for entry in entries])


def header(function: Any) -> Any:
    """The callee of a call whose result a `for` runs over."""
    unbound, bound = _unbound(function)
    is_known = isinstance(unbound, (*_NATIVE, types.FunctionType)) and unbound in steps.HEADERS

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [x.iterator if isinstance(x, steps.Unnamed) else x for x in args]
        if is_known and "axis" not in kwargs:
            items = steps.HEADERS[unbound](*bound, *given, **kwargs)
        else:
            natives = (x.native() if isinstance(x, steps.Steps) else x for x in given)
            items = callee(function)(*natives, **kwargs)
        is_own = any(function is x for x in (enumerate, zip, map, reversed))
        if (
            is_own
            and isinstance(items, Iterator)
            and not any(isinstance(x, Iterator) for x in args)
        ):
            return steps.Unnamed(items)
        return items

    return call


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
    """`any` and `all`. Only Python's values cut them short."""
    if isinstance(items, Tensor) and items.ndim == 1:
        return truth(items.any() if decides else items.all())
    found: Any = not decides
    for test in map(truth, items):
        if test is decides:
            return decides
        found = found | test if decides else found & test
    return found


def _math(name: str, /, *args: Any) -> Any:
    if not any(map(_is_staged, args)) or len(args) != 1 + (name == "pow"):
        return getattr(math, name)(*args)
    operands = (Number.of(x) if isinstance(x, Tensor) else x for x in args)
    return numbers.apply(name, *operands, least=float, result=bool if name == "isnan" else None)


def _stand_in(x: Any) -> Any:
    return numbers.widest(x)() if type(x) in (Number, *numbers.SYMBOLIC) else x


def _len(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _range(*bounds: Any) -> Any:
    is_staged = any(isinstance(x, Number | Tensor | torch.SymInt) for x in bounds)
    return steps.of_range(*bounds) if is_staged else range(*bounds)


_BUILTINS: dict[Any, Callable[..., Any]] = {
    **{cls: functools.partial(_convert, cls) for cls in (int, float)},
    **{getattr(math, name): functools.partial(_math, name) for name in _MATH},
    bool: lambda x=False, /: truth(x),
    min: functools.partial(_extreme, min, operator.lt),
    max: functools.partial(_extreme, max, operator.gt),
    any: functools.partial(_fold, True),
    all: functools.partial(_fold, False),
    isinstance: lambda x, cls, /: isinstance(x, cls) or isinstance(_stand_in(x), cls),
    type: lambda x, /, *rest, **kwargs: type(_stand_in(x), *rest, **kwargs),
    len: _len,
    repr: lambda x, /: x.needed() if isinstance(x, Number) else repr(x),
    range: _range,
}

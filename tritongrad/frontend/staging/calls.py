"""What a rewritten function calls in the place of each callee."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from tritongrad import source
from tritongrad.frontend.staging import effects, functions, natives, steps
from tritongrad.torch_internals import WITHOUT_SHORTCUTS

# Library code that calls the user's. Its calls are rewritten, and its control flow is not.
_LAYERS = ("torch.nn.modules.", "torch.nn.utils.parametrize", "tritongrad.recurrence")
_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode", "contextlib")
_READ_THEIR_CALLER = (
    *(locals, globals, vars, dir, eval, exec, super),
    *(sys._getframe, inspect.currentframe, inspect.stack, warnings.warn),
)
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, type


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
    return functools.partial(natives.call, function)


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


def header(function: Any) -> Any:
    """The callee of a call whose result a `for` runs over."""
    unbound, bound = natives.unbind(function)
    is_known = isinstance(unbound, (*_NATIVE, types.FunctionType)) and unbound in steps.HEADERS

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [x.iterator if isinstance(x, steps.Unnamed) else x for x in args]
        if is_known and "axis" not in kwargs:
            items = steps.HEADERS[unbound](*bound, *given, **kwargs)
        else:
            made = (x.native() if isinstance(x, steps.Steps) else x for x in given)
            items = callee(function)(*made, **kwargs)
        is_own = any(function is x for x in (enumerate, zip, map, reversed))
        if (
            is_own
            and isinstance(items, Iterator)
            and not any(isinstance(x, Iterator) for x in args)
        ):
            return steps.Unnamed(items)
        return items

    return call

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

from torch import Tensor

from tritongrad import source
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.code_names import is_rewritten
from tritongrad.frontend.python_state import read, will_run
from tritongrad.frontend.reads import Reads
from tritongrad.frontend.staging import (
    attributes,
    effects,
    functions,
    known_calls,
    natives,
    operators,
    steps,
)
from tritongrad.frontend.tracer import current
from tritongrad.frontend.value_kinds import is_a
from tritongrad.torch_internals import WITHOUT_SHORTCUTS

_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode")
_READ_THEIR_CALLER = locals, super, sys._getframe, inspect.currentframe, inspect.stack
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, type


def callee(function: Any) -> Any:
    if not current() or any(function is other for other in _READ_THEIR_CALLER):
        return function  # a generator may be closed after the capture
    if function is warnings.warn:
        effects.refuse_in_region("warn")
        return function
    if type(function) is functools.partial:
        read(Reads.contents, function.keywords)
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if is_a(function, types.FunctionType):
        return _converted(function)
    if is_a(function, (types.MethodType, *kinds.NATIVE_METHODS)):
        return _method(function)
    if type(function).__module__.startswith("tritongrad.runtime."):  # it is compiled already
        return callee(attributes.get(function, "__wrapped__"))
    if call := attributes.special(function, "__call__"):
        return call
    if is_a(function, type) and kinds.can_change(function) and attributes.has_constructor(function):
        return functools.partial(attributes.construct, function)
    return functools.partial(known_calls.call, function) if callable(function) else function


def _method(method: Any) -> Any:
    owner = method.__self__
    inner: Any = getattr(method, "__func__", None)
    is_patch = is_a(inner, types.FunctionType) and not source.is_library(kinds.module_of(inner))
    is_tensor = is_a(owner, Tensor) and kinds.is_data(owner)
    if is_tensor and not is_patch and hasattr(Tensor, method.__name__):
        return functools.partial(known_calls.call, method)
    if is_a(method, types.MethodType):
        return functools.partial(callee(method.__func__), owner)
    classes = type(owner).__mro__ if kinds.wrapped_parts(method) else ()
    for unbound in (vars(cls).get(method.__name__) for cls in classes):
        is_method = is_a(unbound, (types.MethodDescriptorType, types.WrapperDescriptorType))
        # Without the class, Python 3.11 crashes on some methods, such as those of a pattern.
        if is_method and unbound.__get__(owner, type(owner)) == method:  # type: ignore[union-attr]
            return functools.partial(known_calls.call, unbound, owner)
    return functools.partial(known_calls.call, method)


def _converted(function: types.FunctionType) -> Any:
    module = kinds.module_of(function)
    if is_rewritten(function.__code__):
        return function
    if module.startswith("tritongrad.frontend."):
        return function
    if function in WITHOUT_SHORTCUTS:
        return WITHOUT_SHORTCUTS[function]
    is_library = source.is_library(module)
    is_wrapper = module in _DECORATORS and hasattr(function, "__wrapped__")
    is_seen = not is_library or is_wrapper or effects.is_seen_into(module)
    if is_seen or module.startswith("tritongrad."):
        will_run(function)
    if is_seen and not known_calls.has_rule(function):
        hooks = importlib.import_module("tritongrad.frontend.staging.hooks")
        if (twin := functions.converted(function, hooks, calls_only=is_library)) is not function:
            return twin
    if attributes.is_generated_init(function):
        return functools.partial(attributes.initialize_dataclass, function)
    return functools.partial(known_calls.call, function)


def header(function: Any) -> Any:
    """The callee of a call whose result a `for` runs over."""
    unbound, bound = natives.unbind(function)
    is_known = isinstance(unbound, (*_NATIVE, types.FunctionType)) and unbound in steps.HEADERS

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [x.iterator if isinstance(x, steps.Unnamed) else x for x in args]
        if is_known and "axis" not in kwargs:
            takes_iterables = any(function is x for x in (enumerate, zip, reversed))
            given = [*map(operators.iterated, given)] if takes_iterables else given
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

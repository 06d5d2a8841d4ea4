"""Decides what a rewritten function calls in the place of each callee.

the user's Python function      its rewritten version, so that capture sees inside it
a compiled function             the rewritten version of its original
a class with a constructor      `attributes.construct`
anything else                   a rule from known_calls
"""

from __future__ import annotations

import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython import python_library
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch import torch_library
from tritongrad.compat.torch.torch_fakes import FakeTensor
from tritongrad.compat.torch.torch_nn import DECORATOR_MODULES, WITHOUT_SHORTCUTS
from tritongrad.frontend.python.calls import (
    draws,
    formatting,
    generators,
    known_calls,
    library_operators,
    lines,
    natives,
    operators,
)
from tritongrad.frontend.python.objects import attributes, side_effects
from tritongrad.frontend.python.progress import bars
from tritongrad.frontend.python.values import choices, iterables
from tritongrad.frontend.scalars.varying_numbers import passed_on
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, will_run
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.syntax import conversion
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.source import is_rewritten

_INSPECT_THE_CALLING_FRAME = locals, super, frame_at, inspect.currentframe, inspect.stack
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, type


def callee(function: Any) -> Any:
    if not current() or any(function is other for other in _INSPECT_THE_CALLING_FRAME):
        return function  # a generator may be closed after the capture
    if type(function) is choices.Choice:
        return function
    if function is warnings.warn:
        return lines.warn
    if draw := draws.override_of(function):
        return draw
    if bars.wrapper_of(function):
        return functools.partial(bars.make, function)
    if type(function) is functools.partial:
        args = passed_on(function.args, Reads.field, function, "args", function.args)
        keywords = operators.mapping(function.keywords)
        return functools.partial(callee(function.func), *args, **keywords)
    if is_a(function, types.FunctionType):
        return _converted(function)
    if is_a(function, (types.MethodType, *kinds.NATIVE_METHODS)):
        return _method(function)
    if type(function).__module__.startswith("tritongrad.driver."):  # it is compiled already
        return callee(attributes.get(function, "__wrapped__"))
    if torch_library.is_custom_operator(function):
        return functools.partial(library_operators.call, function)
    if call := attributes.special(function, "__call__"):
        return call
    if is_a(function, type) and kinds.can_change(function) and attributes.has_constructor(function):
        return functools.partial(attributes.construct, function)
    return functools.partial(known_calls.call, function) if callable(function) else function


def _method(method: Any) -> Any:
    owner = method.__self__
    if lines.is_on_a_stream(method):
        return functools.partial(lines.on_a_stream, method)
    if is_a(method, types.MethodType) and (on_a_bar := bars.method(method)):
        return on_a_bar
    inner: Any = getattr(method, "__func__", None)
    is_patch = is_a(inner, types.FunctionType) and not source.is_library(kinds.module_of(inner))
    is_tensor = is_a(owner, Tensor) and kinds.is_data(owner)
    if is_a(owner, FakeTensor) and not is_patch and method.__name__ == "tolist":
        return functools.partial(formatting.listing, owner)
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
    is_wrapper = module in DECORATOR_MODULES and hasattr(function, "__wrapped__")
    is_seen = not is_library or is_wrapper or side_effects.is_rewritten_library(module)
    if is_seen and not known_calls.has_rule(function) and (hooks := active().hooks):
        rewritten = conversion.converted(function, hooks, side_effects.keeps_control_flow(module))
        if rewritten is not function:
            will_run(function, reads_defaults=is_library)
            if is_library:
                return rewritten
            return generators.noting(_with_defaults(rewritten, function))
        if conversion.has_file(function):
            active().downgrades.note_mismatch(function.__code__)
    if is_seen or module.startswith("tritongrad."):
        will_run(function)
    if python_library.is_dataclass_init(function):
        return functools.partial(attributes.initialize_dataclass, function)
    return functools.partial(known_calls.call, function)


def _with_defaults(rewritten: types.FunctionType, function: types.FunctionType) -> Any:
    """Report the reads of the defaults of `function`, and give `rewritten` their placeholders."""
    label = f"a default of {function.__code__.co_name}"
    if defaults := function.__defaults__:
        parts = function, "__defaults__", defaults, label
        rewritten.__defaults__ = passed_on(defaults, Reads.field, *parts)
    if keywords := function.__kwdefaults__:
        read(Reads.field, function, "__kwdefaults__", keywords, label)
        rewritten.__kwdefaults__ = operators.mapping(keywords)
    return rewritten


def inside(outer: Any, function: Any) -> Any:
    """Like `callee`, for the inner call of `outer(zip(a, b))`. A bar leads to a loop's header."""
    return header(function) if current() and bars.wrapper_of(outer) else callee(function)


def header(function: Any) -> Any:
    """Like `callee`, for a call in the header of a `for` loop. It may give a symbolic iterable."""
    unbound, bound = natives.unbind(function)
    is_known = isinstance(unbound, (*_NATIVE, types.FunctionType)) and unbound in iterables.HEADERS

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [x.iterator if isinstance(x, iterables.HeaderIterator) else x for x in args]
        if any(function is x for x in (enumerate, zip)) and any(map(bars.is_bar, args)):
            inner, passes = zip(*map(bars.unwrapped, args), strict=True)
            return bars.Wrapped(call(*inner, **kwargs), [*itertools.chain(*passes)])
        if bars.wrapper_of(function):
            return bars.make(function, *args, **kwargs)
        if is_known and "axis" not in kwargs:
            takes_iterables = any(function is x for x in (enumerate, zip, reversed))
            given = [*map(operators.iterated, given)] if takes_iterables else given
            items = iterables.HEADERS[unbound](*bound, *given, **kwargs)
        else:
            items = callee(function)(*map(iterables.as_argument, given), **kwargs)
        is_own = any(function is x for x in (enumerate, zip, map, reversed))
        if (
            is_own
            and isinstance(items, Iterator)
            and not any(isinstance(x, Iterator) for x in args)
        ):
            return iterables.HeaderIterator(items)
        return items

    return call

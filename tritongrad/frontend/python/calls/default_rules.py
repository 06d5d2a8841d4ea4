"""The rules that other rules build on: the call reads everything, nothing, or only pytrees."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from tritongrad.frontend.python.calls import natives
from tritongrad.frontend.python.objects import opaque_calls
from tritongrad.frontend.python.objects.attributes import special
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.snapshot import read_tree
from tritongrad.frontend.state.value_kinds import is_a, is_data

Rule = Callable[..., Any]


def opaque(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The default rule: everything that the call can reach counts as read."""
    given = [*args, *kwargs.values()]
    if is_a(function, types.FunctionType):
        is_numerical = kinds.module_of(function).startswith(("torch.", "numpy."))
        if function.__closure__ or not is_numerical:
            given.append(function)
    elif not is_a(function, kinds.NATIVE_FUNCTIONS) or kinds.wrapped_parts(function):
        given.append(function)
    if all(map(is_data, given)):
        return natives.call(function, *args, **kwargs)
    with opaque_calls.watching(*given) as reach:
        result = natives.call(function, *args, **kwargs)
        if is_a(result, types.GeneratorType) and result.gi_frame:  # it runs later
            reach.start(result.gi_code, result.gi_frame.f_globals)
    return result


def reads_attributes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that reads attributes by computed names, as `str.format` does."""
    with opaque_calls.watching(*args, *kwargs.values()) as reach:
        reach.reflect()
        return natives.call(function, *args, **kwargs)


def reads_nothing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return natives.call(function, *args, **kwargs)


def reads_trees(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that only flattens pytrees, and calls the user's code through `callee`."""
    read_tree((args, kwargs))
    return natives.call(function, *args, **kwargs)


def by_special_method(name: str, otherwise: Rule = opaque) -> Rule:
    """A rule that calls the argument's special method `name`, if that is written in Python."""

    def rule(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = special(args[0], name) if len(args) == 1 and not kwargs else None
        return method() if method else otherwise(function, *args, **kwargs)

    return rule

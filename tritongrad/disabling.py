"""`disable`: mark a function that is never captured."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from tritongrad.compat.torch.torch_dynamo import outside_dynamo
from tritongrad.errors import OptionError
from tritongrad.frontend.python.objects.side_effects import refuse
from tritongrad.frontend.trace.tracer import current

F = TypeVar("F", bound=Callable[..., Any])


def disable(fn_or_module: F) -> F:
    """Keep a function, a method or a module's `forward` in Python, with all that it calls.

    A compiled function that calls it runs in Python too, but has its other loops compiled. Under
    `fullgraph=True` the call is a CaptureError. A module is changed in place, and returned.
    """
    return cast(F, _disable(fn_or_module))


def _disable(fn: Any) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(_disable(fn.__func__))
    if inspect.ismethod(fn):  # a copy of its object then gets a method of its own
        return types.MethodType(_disable(fn.__func__), fn.__self__)
    if isinstance(fn, torch.nn.Module):
        fn.forward = _disable(fn.forward)
        return fn
    if isinstance(fn, type) or not callable(fn):
        cause = f"disable takes a function or a module, but got {type(fn).__name__} {fn!r:.40}"
        raise OptionError(cause, "Put it on a method of the class, such as `forward`.")
    name, graph_break = getattr(fn, "__qualname__", type(fn).__name__), outside_dynamo(_call)

    @functools.wraps(fn)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return graph_break(fn, args, kwargs)
        if current():
            cause = f"`{name}` is marked with tritongrad.disable, so it stays in Python"
            refuse(cause, "To compile the call whole, move that outside it.")
        return fn(*args, **kwargs)

    return disabled


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)

"""Closes the generators that a capture has started, before that capture ends.

One that a refusal leaves suspended would be closed later, when it is freed. Its `finally` would
then run for real, and again when Python makes the call.
"""

from __future__ import annotations

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tritongrad.compat.cpython.python_bytecode import has_handlers
from tritongrad.frontend.trace.tracer import Tracer, active


def noting(function: types.FunctionType) -> Callable[..., Any]:
    """`function`, but if it makes generators that clean up after themselves, those are recorded."""
    if not inspect.isgeneratorfunction(function) or not has_handlers(function.__code__):
        return function

    def start(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        active().staging.generators.append(weakref.ref(generator))
        return generator

    return start


@contextlib.contextmanager
def closing(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for reference in reversed(tracer.staging.generators):
            if generator := reference():
                with contextlib.suppress(Exception):  # the attempt has failed already
                    generator.close()
        raise

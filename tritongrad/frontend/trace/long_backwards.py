"""Gives up on a custom backward whose loops take very long to trace, if Python may run it instead.

A backward is traced several times, and so is each loop in it. One that calls a whole solver in a
loop, as an adjoint method does, would take minutes. Under `fullgraph=True` it is given that time.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tritongrad import source
from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.tracer import Tracer, current
from tritongrad.ir import Location

_MOST_CALLS = 600  # of torch, in one trace of a backward. That is about a second.


class TooLong(BaseException):
    """Ends capture with no retry. It holds the `CaptureError`."""


class _Thread(threading.local):
    start: int | None = None  # the tracer's count of torch calls when the backward began


_thread = _Thread()


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """The block runs a custom backward, under capture or in Python."""
    outer, tracer = _thread.start, current()
    _thread.start = tracer.torch_calls if tracer else 0
    try:
        yield
    finally:
        _thread.start = outer


def check(tracer: Tracer) -> None:
    """Call this before a body is traced."""
    if _thread.start is None or not tracer.call.may_break or not tracer.staging.loops:
        return
    if tracer.torch_calls - _thread.start > _MOST_CALLS:
        cause = "the loops of this custom backward would take very long to compile"
        remedy = "Pass fullgraph=True to try even so."
        raise TooLong(CaptureError(cause, remedy, _outermost_line(tracer)))


def _outermost_line(tracer: Tracer) -> Location | None:
    lines = [x for x in source.user_frames(tracer.call.caller) if x.f_code.co_name == "backward"]
    return source.location_of(lines[-1]) if lines else None

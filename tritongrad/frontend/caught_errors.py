"""Keeps capture's own errors from being lost in the program's handlers.

Eager code would never meet a refusal, a bug of ours or a signal to start over. A handler that
swallows one takes a path that eager would not. So each is noted on its way there, and is raised
again when the program has ended:

    try:                            try:
        y = fast(x)                     try: y = fast(x)
    except Exception:                   except: @hooks.note_error(); raise
        y = slow(x)                 except Exception:
                                        y = slow(x)

For code that is not rewritten, every call to torch notes its bugs too.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from tritongrad import blame, source, torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.sizes import depends_on_data
from tritongrad.frontend.tracer import Tracer, current


def note_error() -> None:
    """Call it while an error is being handled. A refusal may yet be answered by unrolling."""
    error, tracer = sys.exception(), current()
    if error is None or tracer is None:
        return
    note_fault(tracer, error)
    if isinstance(error, torch_internals.UNDECIDABLE):
        error = depends_on_data("what torch does here", source.location_in(error))
    if isinstance(error, CaptureError):
        tracer.refusal = tracer.refusal or error


def note_fault(tracer: Tracer, error: BaseException) -> None:
    """Note `error` if this attempt cannot be saved from it."""
    is_signal = type(error).__module__.startswith("tritongrad.")
    if blame.is_ours(error) if isinstance(error, Exception) else is_signal:
        tracer.fault = tracer.fault or error


@contextlib.contextmanager
def raising_faults(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except Exception:  # it may follow from the fault, which is the one to report
        if not tracer.fault:
            raise
    if tracer.fault:
        raise tracer.fault

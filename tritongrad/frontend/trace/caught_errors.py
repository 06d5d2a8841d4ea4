"""Keeps the user's `except` clauses from swallowing capture's own errors.

Eager code never meets a refusal, a bug in tritongrad or a signal to start over. A handler that
caught one would take a path that eager does not. So rewritten code reports each error before a
handler sees it, and capture raises it again once the function has returned:

    before                          after
    try:                            try:
        y = fast(x)                     try: y = fast(x)
    except Exception:                   except: @hooks.note_error(); raise
        y = slow(x)                 except Exception:
                                        y = slow(x)

For the sake of code that is not rewritten, every intercepted torch call also reports fatal errors.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from tritongrad import blame, source
from tritongrad.compat.torch import torch_symbols
from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.sizes import depends_on_data
from tritongrad.frontend.trace.tracer import Tracer, current


def note_error() -> None:
    """Remember the error that is being handled, if it is capture's own.

    A refusal is kept apart from fatal errors, since unrolling a loop may still avoid it.
    """
    error, tracer = sys.exception(), current()
    if error is None or tracer is None:
        return
    note_fatal_error(tracer, error)
    if isinstance(error, torch_symbols.UNDECIDABLE):
        error = depends_on_data("what torch does here", source.location_in(error))
    if isinstance(error, CaptureError):
        tracer.refusal = tracer.refusal or error


def note_fatal_error(tracer: Tracer, error: BaseException) -> None:
    """Remember `error` if it must end this attempt: it is our bug, or a signal to start over."""
    is_signal = type(error).__module__.startswith("tritongrad.")
    if blame.is_ours(error) if isinstance(error, Exception) else is_signal:
        tracer.fatal_error = tracer.fatal_error or error


@contextlib.contextmanager
def raising_fatal_errors(tracer: Tracer) -> Iterator[None]:
    """After the block, raise any fatal error that was noted in it."""
    try:
        yield
    except Exception:  # it may be a consequence of the fatal error, which is the one to report
        if not tracer.fatal_error:
            raise
    if tracer.fatal_error:
        raise tracer.fatal_error

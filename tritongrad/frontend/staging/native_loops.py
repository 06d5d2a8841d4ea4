"""Lists for `explain` the `while` loops of functions that cannot be staged."""

from __future__ import annotations

import sys

from tritongrad import source
from tritongrad.frontend.tracer import current


def note_iteration(cause: str) -> None:
    """Rewritten code calls it atop such a loop's body. One with no torch call is of no interest."""
    if tracer := current():
        frame, staging = sys._getframe(1), tracer.staging
        first = staging.native_loops.setdefault((frame, frame.f_lineno), staging.torch_calls)
        if staging.torch_calls > first:
            staging.unrolled.setdefault(source.location_of(frame), cause)

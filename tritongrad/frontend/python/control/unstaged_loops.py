"""Lists, for `explain`, the `while` loops of functions that cannot be staged."""

from __future__ import annotations

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.frontend.trace.tracer import current


def note_iteration(cause: str) -> None:
    """Rewritten code calls this at the top of such a loop's body.

    The loop is listed as unrolled once an iteration has called torch.
    """
    if tracer := current():
        frame = frame_at(1)
        first = tracer.downgrades.unstaged_loops.setdefault(
            (frame, frame.f_lineno), tracer.torch_calls
        )
        if tracer.torch_calls > first:
            tracer.downgrades.unrolled.setdefault(source.location_of(frame), cause)

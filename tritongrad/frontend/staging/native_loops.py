"""Lists for `explain` the loops that Python itself runs, as their function cannot be staged."""

from __future__ import annotations

import dis
import sys
from types import CodeType

from tritongrad import source
from tritongrad.frontend.tracer import current
from tritongrad.ir import Location


def note_iteration(cause: str) -> None:
    """Rewritten code calls it atop such a loop's body. One with no torch call is of no interest."""
    if tracer := current():
        frame, staging = sys._getframe(1), tracer.staging
        first = staging.native_loops.setdefault((frame, frame.f_lineno), staging.torch_calls)
        if staging.torch_calls > first:
            staging.unrolled.setdefault(source.location_of(frame), cause)


def note_without_source(code: CodeType) -> None:
    """The program is about to run `code`, which could not be rewritten."""
    steps = {step.offset: step for step in dis.get_instructions(code)}
    jumps = (x for x in steps.values() if x.opcode in dis.hasjrel)
    heads = (steps[x.argval] for x in jumps if x.argval < x.offset)
    cause = "its function has no source, or its file has been edited since it was imported"
    for head in heads:
        if (tracer := current()) and head.positions and (line := head.positions.lineno):
            tracer.staging.unrolled.setdefault(Location(code.co_filename, line), cause)

"""Compiles a branch without the arm that holds a refused line, so that only taking it costs.

    before                          after
    if x.isnan().any():             if x.isnan().any(): raise CaptureError(...)
        x = x.unique()              x = x + 1
    else:
        x = x + 1

It is capture's last resort, since unrolling a loop or a constant size would serve every call.
frontend/retries.py then *defers* the refusal to run time, and starts over. The driver answers that
error by making the call again in Python, unless it has `fullgraph=True`.
"""

from __future__ import annotations

import copy

from tritongrad.errors import CaptureError, InputError, InternalError
from tritongrad.frontend.events import recording
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Op, Region, Value, build


def is_deferred(error: CaptureError) -> bool:
    """Whether to leave out the arm that raised `error`. If not, a later attempt may."""
    if isinstance(error, InputError | InternalError) or not recording.is_possible():
        return False
    active().checks.refused_in_arms.add(error)
    return error.location in active().decisions.deferred


def refuse_if(condition: Value, when: bool, error: CaptureError) -> None:
    """Refuse with `error` each call in which `condition` is `when` at this point."""
    tracer, ops = active(), list[Op]()
    what = f"a call that comes to this does not run compiled: {error.cause}"
    tracer.downgrades.others[error.location, what] = None
    with tracer.region(ops):
        recording.raise_later(copy.copy(error))  # without its frames, which hold tensors
    regions = [Region((), ops, ()), Region((), (), ())]
    build.cond(condition, *(regions if when else regions[::-1]))


def assumes(condition: Value, otherwise: str) -> bool:
    """Whether to take a selection's size for another size, as is right where `condition` holds.

    The first attempt does not. If the program then needs to know more of a size, the next does, and
    a call in which `condition` is false is refused with the cause `otherwise`.
    """
    tracer = active()
    tracer.selections.could_assume = True
    if not tracer.decisions.assumes_sizes or not recording.is_possible():
        return False
    remedy = "Give it that length, or mask with torch.where."
    refuse_if(condition, False, CaptureError(otherwise, remedy))
    return True

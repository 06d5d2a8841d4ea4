"""An arm of a branch that raises an error is no path to merge, but a check.

    if h.isnan().any():                     cond %has_nan { event %t <number = 0> } { }
        raise ValueError(f"step {t}")       %y = tanh %h
    else:
        y = h.tanh()

What follows runs only if the other arm was taken, so that arm runs as plain code, outside any
region. An `assert` is rewritten to such a branch.
"""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from tritongrad import source
from tritongrad.errors import CaptureError, InternalError
from tritongrad.frontend.checks import handlers
from tritongrad.frontend.events import conditions, recording
from tritongrad.frontend.regions.branches import TracedBranch
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Region, build
from tritongrad.ir.check_errors import ERRORS
from tritongrad.ir.types import PREDICATE

RAISED = object()  # the result of an arm that raises


def call_arm(arm: Callable[[], Any]) -> Any:
    """Trace `arm`. If the user's code raises an error in it, that becomes an event."""
    handled = sys.exception()
    try:
        return arm()
    except BaseException as error:
        if not recording.is_deliberate(error, handled):
            raise
        if recording.is_possible():
            recording.raise_later(error)
        elif type(error) in ERRORS.values() and not handlers.catcher(type(error)):
            _fail(error)
        else:
            raise
        return RAISED


def _fail(error: Any) -> None:
    """A custom backward has no events, so the kernel itself raises, with a fixed message."""
    is_fixed = all(type(part) is str for part in error.args)
    message = str(error) if is_fixed else "a check in a custom backward has failed"
    with build.at(source.location_in(error)):
        build.check(build.constant(False, PREDICATE), type(error), message)


def precedes_an_error(refusal: CaptureError) -> bool:
    """Whether an arm was refused at a line from which it goes on to raise an error.

    That line is most likely making the message, and must not cost the calls that pass the check.
    """
    if isinstance(refusal, InternalError) or not recording.is_possible():
        return False
    errors = filter(None, (refusal, refusal.__cause__))
    steps = (step for error in errors for step in traceback.walk_tb(error.__traceback__))
    rewritten = (step for step in steps if source.is_rewritten(step[0].f_code))
    return any(itertools.starmap(handlers.leads_to_raise, rewritten))


def emit_unknown_error(condition: SymbolicScalar, when: bool) -> None:
    """Emit a check whose error only an eager call can make."""
    with (raising := TracedBranch(active())).open():
        recording.raise_later(recording.UnknownError())
    emit_check(condition, raising, when)


def emit_check(condition: SymbolicScalar, raising: TracedBranch, when: bool) -> None:
    """Emit the branch of which only the arm `raising` is left. It runs if `condition` is `when`."""
    tracer = active()
    if not conditions.is_never(condition.value, when):
        regions = [Region((), raising.ops, ()), Region((), (), ())]
        build.cond(condition.value, *(regions if when else regions[::-1]))
    tracer.staging.checked.append((tracer.scope, condition.value, not when))

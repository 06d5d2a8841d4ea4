"""Emits an `event` op where the program raises an error, or makes a call that only reports."""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from tritongrad import source
from tritongrad.compat.cpython import python_bytecode
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.frontend.checks import emit, handlers
from tritongrad.frontend.events import recipes, stacks
from tritongrad.frontend.events.recipes import Hole, Recipe, Slot
from tritongrad.frontend.trace.tracer import Tracer, active, current
from tritongrad.ir import Location, build

# More events than this in one region come from a loop that Python runs, and only an error can end.
_MOST_IN_A_REGION = 1024


class Event(NamedTuple):
    recipe: Recipe  # of the call to make, or of the error to raise
    holes: Sequence[Hole]  # one for each operand of its op
    is_error: bool
    stack: Sequence[stacks.Frame]  # the innermost frame first
    handler: Location | None = None  # of the user's, which may catch what it raises
    result: Slot | None = None  # by which later events refer to the call's result
    depth: int = 1  # how many frames the call looks at


def is_possible() -> bool:
    """Whether the code that is being traced may have events. A custom backward may not."""
    tracer = current()
    return tracer is not None and tracer.events.are_allowed


@contextlib.contextmanager
def allowed(tracer: Tracer, is_allowed: bool) -> Iterator[None]:
    before, tracer.events.are_allowed = tracer.events.are_allowed, is_allowed
    try:
        yield
    finally:
        tracer.events.are_allowed = before


def is_deliberate(error: BaseException | None, outer: BaseException | None) -> bool:
    """Whether `error`, and those that led to it, come from the user's `raise` or `assert`.

    Any other error may be due to a placeholder. `outer` was being handled before they were raised.
    """
    while error is not None and error is not outer:
        entry = error.__traceback__
        while entry and entry.tb_next:
            entry = entry.tb_next
        if not entry or not source.is_rewritten(entry.tb_frame.f_code):
            return False
        if python_bytecode.failed_operation(entry) != "raise":
            return False
        error = error.__context__
    return True


def raise_later(error: BaseException) -> None:
    """Make the call raise `error`, if the program gets to this point."""
    tracer = active()
    unwound = [*traceback.walk_tb(error.__traceback__)][::-1]
    stack = [*stacks.of(itertools.chain(unwound, _running()))]
    recipe, handler = recipes.of_error(error), handlers.catcher(type(error), is_exact=True)
    with tracer.at_user_line(), build.at(source.location_in(error)):
        _emit(Event(recipe, [*recipe.holes()], True, stack, handler))


def call_later(
    recipe: Recipe, result: Slot | None = None, depth: int = 1, may_raise: type | None = None
) -> None:
    """Make the host call what `recipe` describes, each time that the program gets to this point."""
    stack = [*itertools.islice(stacks.of(_running()), depth)]
    handler = handlers.catcher(may_raise, is_exact=True) if may_raise else None
    with active().at_user_line():
        _emit(Event(recipe, [*recipe.holes()], False, stack, handler, result, depth))


def _running() -> Iterator[tuple[FrameType, int]]:
    caller = active().call.caller
    return itertools.takewhile(lambda x: x[0] is not caller, traceback.walk_stack(frame_at(1)))


def _emit(event: Event) -> None:
    tracer = active()
    record, scope = tracer.events, tracer.scope
    if event.is_error:
        record.counts[scope.parent or scope, source.caller()] += 1
        if record.counts[scope.parent or scope, source.caller()] > _MOST_IN_A_REGION:
            cause = "only this error can end the loop around it, so Python would unroll it for ever"
            emit.refuse(cause, "End the loop with `break`, and raise the error after it.", ())
    record.found.append(event)
    values = [hole.value for hole in event.holes]
    build.emit("event", values, [], {"number": len(record.found) - 1})

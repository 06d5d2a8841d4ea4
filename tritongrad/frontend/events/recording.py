"""Emits an `event` op where the program raises an error, or makes a call that only reports."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from tritongrad import source
from tritongrad.compat.cpython import python_bytecode
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import emit, handlers
from tritongrad.frontend.events import recipes, stacks
from tritongrad.frontend.events.recipes import Hole, Recipe, Slot
from tritongrad.frontend.selections.making import is_selected
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.snapshot import Snapshot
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
    advances: Slot | None = None  # the iterator, if the call only takes its next item


class UnknownError(Exception):
    """Stands for an error of the user's that capture could not trace. An eager call raises it."""


def is_possible() -> bool:
    """Whether the code that is being traced may have events. A custom backward may not."""
    tracer = current()
    return tracer is not None and tracer.events.are_allowed


def takes_calls() -> bool:
    """Whether a call can be left to the host. Under a transform, that cannot read the values."""
    return is_possible() and not active().tracks_all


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
    stack = [*stacks.of(itertools.chain(unwound, stacks.running_frames(tracer.events.root)))]
    recipe, handler = recipes.of_error(error), handlers.catcher(type(error), is_exact=True)
    if any(is_selected(hole.value.shape) for hole in recipe.holes()):  # no kernel can hand it over
        cause = f"this line has raised {type(error).__name__}, with a selection in its message"
        remedy = "Make the call without fullgraph=True to see that message."
        recipe = recipes.of_error(CaptureError(cause, remedy, source.location_in(error)))
    with tracer.at_user_line(), build.at(source.location_in(error)):
        _emit(Event(recipe, [*recipe.holes()], True, stack, handler))


def call_later(
    recipe: Recipe, result: Slot | None = None, depth: int = 1, may_raise: type | None = None
) -> None:
    """Make the host call what `recipe` describes, each time that the program gets to this point."""
    stack = [*itertools.islice(stacks.running(active().events.root), depth)]
    handler = handlers.catcher(may_raise, is_exact=True) if may_raise else None
    with active().at_user_line():
        _emit(Event(recipe, [*recipe.holes()], False, stack, handler, result, depth))


def call_method_later(owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    method = recipes.Deferred(recipes.of_call(getattr, owner, name))
    call_later(recipes.of_call(operator.call, method, *args, **kwargs))


def advance_later(iterator: Slot) -> None:
    """Like `call_later` of `next`. It comes on every iteration, so the host has a shortcut."""
    recipe = recipes.of_call(next, recipes.Deferred(iterator), None)
    with active().at_user_line():
        _emit(Event(recipe, (), False, (), advances=iterator))


def discards_result() -> bool:
    """Whether the program ignores the result of the call that it is making."""
    return python_bytecode.next_operation(source.acting_frame()) == "POP_TOP"


def hand_over(x: Any, maker: Any = None, but: str | None = None) -> None:
    """An event may change `x`, so the function must read nothing of it `but` that attribute.

    `maker` is the class of the progress bar that is given `x`, if one is.
    """
    active().events.handed_over.append((x, maker, but))


def refuse_stale_reads(tracer: Tracer) -> None:
    """The function would miss what its events do to the objects that were handed over."""
    snapshot = tracer.call.snapshot
    for x, maker, but in tracer.events.handed_over:
        if snapshot and (path := snapshot.reads.path_of(x)) and _is_read(snapshot, path, but):
            if maker:
                give_up_on(maker)
            cause = f"the function reads `{path.label}`, but its lines are written after it has run"
            raise CaptureError(cause, "Read it outside the function.")


def _is_read(snapshot: Snapshot, path: AccessPath, but: str | None) -> bool:
    """Whether the function has seen a part of the object at `path`, or has changed one."""
    if any(path.value is x for w in snapshot.watched_objects for x in (w.owner, w.instance)):
        return True
    inside = {path}
    for other in snapshot.paths:
        if any(isinstance(x, AccessPath) and x in inside for x in other.operands):
            is_exempt = but is not None and other.label.endswith(f".{but}")
            if other.owner is not None:  # its `__dict__`
                inside.add(other)
            elif not (is_exempt or other.value is EMPTY or kinds.wrapped_parts(other.value)):
                return True
    return False


def give_up_on(maker: Any) -> NoReturn:
    """Capture again, and do not take what `maker` makes for a progress bar."""
    decisions = active().decisions
    active().reconsider(dataclasses.replace(decisions, not_bars=decisions.not_bars | {maker}))


def refuse_endless_loop() -> NoReturn:
    cause = "only an error that a tensor decides can end this loop, which cannot be compiled"
    emit.refuse(cause, "End the loop with `break`, and raise the error after it.", ())


def _emit(event: Event) -> None:
    tracer = active()
    record, scope = tracer.events, tracer.scope
    if event.is_error:
        record.counts[scope.parent or scope, source.caller()] += 1
        if record.counts[scope.parent or scope, source.caller()] > _MOST_IN_A_REGION:
            refuse_endless_loop()
    record.found.append(event)
    values = [hole.value for hole in event.holes]
    build.emit("event", values, [], {"number": len(record.found) - 1})

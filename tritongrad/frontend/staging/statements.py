"""What a rewritten function's `if`, `for`, `while`, `break`, `continue` and `return` do.

A jump only sets a flag, and what follows a statement that may jump runs under `proceed`. So in a
staged branch a jump is one more change of state, and the flag becomes a run-time value.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tritongrad import source
from tritongrad.errors import CaptureError
from tritongrad.frontend.decisions import MOST_PEELED
from tritongrad.frontend.staging import forms, lists
from tritongrad.frontend.staging.branch import stage_branch
from tritongrad.frontend.staging.expressions import both, truth
from tritongrad.frontend.staging.loop import NotWorthStaging, StagedLoop
from tritongrad.frontend.staging.numbers import Number, negate
from tritongrad.frontend.staging.places import RESULT, Changes, Place
from tritongrad.frontend.staging.steps import SHORT, Steps, Unnamed, steps_of
from tritongrad.frontend.tracer import Site, active

Block = Callable[[], Any]

_JUMPS = ("continued", "broke", "returned")
_MOST_GUARDED = 1024  # trips unrolled after a jump that may have been taken


class _Obstacle(NamedTuple):
    cause: str
    lasts: bool  # else it may be gone after a trip

    def may_pass(self, done: int, earlier: str) -> bool:
        """Whether to run one more trip as Python, for the state to take its lasting type."""
        return not self.lasts and done < MOST_PEELED and self.cause != earlier


class Flow:
    """The pending jumps of one call."""

    def __init__(self, variables: Callable[[], Any] = lambda: ()) -> None:
        """`variables` closes over those of the function's own that nothing reads during a jump."""
        self._cells = {id(cell) for cell in variables.__closure__ or ()}
        self._state: dict[str, Any] = {**dict.fromkeys(_JUMPS, False), RESULT: forms.ANY}
        self._partial: list[Place] = []  # variables that hold nothing if this trip has jumped

    def jump(self, kind: str, result: Any = None) -> None:
        self._state[kind] = True
        if kind == "returned":
            self._state[RESULT] = result

    def result(self) -> Any:
        return self._state[RESULT]

    def resume(self) -> None:
        """An exception cancels a jump."""
        self._state.update({kind: False for kind in _JUMPS if self._state[kind] is True})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A `finally` runs whatever jump is pending."""
        pending = dict(self._state)
        self._go_on()
        yield
        self._state.update(pending)

    def _clear(self) -> None:
        self._state.update(dict.fromkeys(_JUMPS, False))

    def _go_on(self) -> None:
        """Here no jump has been taken, so there is no result yet either."""
        self._clear()
        self._state[RESULT] = forms.ANY

    def _running(self) -> Any:
        pending = [self._state[kind] for kind in _JUMPS if self._state[kind] is not False]
        if not pending or any(flag is True for flag in pending):
            return not pending
        return negate(functools.reduce(operator.or_, pending))

    def branch(self, test: Any, then: Block | None, otherwise: Block | None) -> None:
        if isinstance(test, Number):
            arms = [then or _nothing, otherwise or _nothing]
            stage_branch(test, arms, [self._state], self._is_spare)
        elif arm := then if test else otherwise:
            arm()

    def proceed(self, rest: Block) -> None:
        running = self._running()
        if not isinstance(running, Number):
            return self.branch(running, rest, None)
        pending = [kind for kind in _JUMPS if self._state[kind] is not False]

        def go_on() -> None:
            self._go_on()
            rest()

        def skip() -> None:
            # A break or a return also skips the rest of the trip, as `continue` does.
            self._state[pending[0] if len(pending) == 1 else "continued"] = True

        ends_trip = pending != ["returned"]
        stage_branch(running, [go_on, skip], [self._state], self._is_spare, ends_trip)
        return None

    def _is_spare(self, place: Place, changes: Changes) -> bool:
        """After a jump, nothing reads a variable until the trip ends, if then."""
        taken = {p.key for p, x in changes.assigned.items() if x is True and self._is_flag(p)}
        if not taken or id(place.container.owner) not in self._cells:
            return False
        if "returned" not in taken:
            self._partial.append(place)
        return True

    def _is_flag(self, place: Place) -> bool:
        return place.container.owner is self._state and place.key in _JUMPS

    def _trip(self, body: Callable[..., Any], *item: Any) -> None:
        outer, self._partial = self._partial, []
        try:
            body(*item)
            for place in self._partial:
                cause = f"`{place.label}` has another type where a trip ends early"
                place.set(forms.Lost(cause, frozenset()))
        finally:
            self._partial = outer
        self._state["continued"] = False

    def _later_trips(self, trips: Block) -> None:
        """Unless an earlier one left the loop. What follows the loop still runs after a break."""
        self._trip(self.proceed, trips)

    def _leave(self, otherwise: Block | None) -> None:
        broke, self._state["broke"] = self._state["broke"], False
        if otherwise:
            self.proceed(functools.partial(self.branch, broke, None, otherwise))

    def for_loop(
        self,
        items: Any,
        body: Callable[[Any], Any],
        otherwise: Block | None,
        site: Site | None = None,
    ) -> None:
        if isinstance(items, range) and len(items) <= SHORT:
            self._unroll(items, body, f"it is a literal range of up to {SHORT}")
        elif (steps := steps_of(items)) is None:
            kind = type(items.iterator if isinstance(items, Unnamed) else items)
            self._unroll(items, body, f"it runs over Python's `{kind.__name__}`")
        else:
            self._for_from(0, steps, body, site or body.__code__)
            if self._running() is not False:
                steps.check()
        self._leave(otherwise)

    def _for_from(
        self, first: int, steps: Steps, body: Callable[[Any], Any], site: Site, tried: str = ""
    ) -> None:
        """`tried` is what prevented staging from the trip before."""

        def trip(index: Number) -> Any:
            self._trip(body, steps.at(index + first if first else index))
            return self._running()

        def peel(cause: str = "") -> None:
            self._trip(body, steps.item(first))
            self._later_trips(
                functools.partial(self._for_from, first + 1, steps, body, site, cause)
            )

        length = None if steps.length is None else steps.length - first
        if active().must_peel(site, first):
            return self.branch(length is None or truth(length > 0), peel, None)
        if isinstance(length, Number):
            return self._stage(trip, [body], length, length > 0, site)
        may_peel, obstacle = not first, None
        if type(length) is not int or length > 1:
            if not (obstacle := self._speculate(trip, [body], length, site)):
                return None
            may_peel = obstacle.may_pass(first, tried)
        if may_peel and (length is None or length > 0):
            return peel(obstacle.cause if obstacle else "")
        trips = itertools.count(first) if length is None else range(first, steps.length)
        return self._unroll(Unnamed(map(steps.item, trips)), body, obstacle and obstacle.cause)

    def _unroll(self, items: Iterable[Any], body: Callable[[Any], Any], cause: str | None) -> None:
        guarded, calls = 0, active().staging.torch_calls
        for trips, item in enumerate(lists.whole(items)):
            if type(item) is lists.Run:  # the body has appended it
                lists.refuse([item])
            if trips == 1 and cause:
                _note_unrolled(cause, calls)
            if self._running() is True:
                self._trip(body, item)
            else:
                self._later_trips(functools.partial(self._trip, body, item))
            if (running := self._running()) is False:
                return
            guarded += running is not True
            if guarded and (guarded > _MOST_GUARDED or not _is_consumed_here(items)):
                raise CaptureError(
                    "a tensor decides when this loop ends, but it can only be unrolled",
                    "Loop over a tensor or a range, and use the index only on tensors.",
                )

    def while_loop(self, test: Block | None, body: Block, otherwise: Block | None) -> None:
        """`while True` has no `test`."""

        def trip(_: Any) -> Any:
            self._trip(body)
            return both(self._running(), test) if test else self._running()

        def tensor_decides(go: Any, done: int) -> None:
            """The trips from number `done` on, if `go`."""
            if active().must_peel(site, done):
                self.branch(go, lambda: tensor_decides(trip(None), done + 1), None)
            elif go is not False:
                stage = functools.partial(self._stage, trip, [test, body], None, go, site)
                self._later_trips(stage)

        go, site, done, tried = test() if test else True, body.__code__, 0, ""
        calls, is_unrolled = active().staging.torch_calls, False
        while go is True:
            if is_unrolled:
                _note_unrolled(tried, calls)
            elif not active().must_peel(site, done):
                if not (obstacle := self._speculate(trip, [test, body], None, site)):
                    break
                is_unrolled, tried = not obstacle.may_pass(done, tried), obstacle.cause
            go, done = trip(None), done + 1
        if isinstance(go, Number):
            tensor_decides(go, done)
        if not test and self._state["broke"] is False:
            self._state["returned"] = True
        self._leave(otherwise)

    def _stage(
        self,
        trip: Callable[[Number], Any],
        bodies: list[Any],
        length: Any,
        runs: Any,
        site: Site,
        may_unroll: bool = False,
    ) -> None:
        def fresh_trip(index: Number) -> Any:
            self._go_on()
            return trip(index)

        StagedLoop(fresh_trip, [*bodies, self._state], length, runs, site, may_unroll).run()

    def _speculate(
        self, trip: Callable[[Number], Any], bodies: list[Any], length: Any, site: Site
    ) -> _Obstacle | None:
        """Stage a loop that Python could also run, or say what prevents that."""
        tracer = active()
        if site in tracer.decisions.unrolled or not (length is None or length > 0):
            return _Obstacle(tracer.decisions.unrolled.get(site, "it has no trips"), lasts=True)
        refusal, watched = tracer.refusal, dict(tracer.staging.copies)
        try:
            self._stage(trip, bodies, length, True, site, may_unroll=True)
        except NotWorthStaging:
            tracer.staging.copies = watched
            return _Obstacle("Python alone decides its trips", lasts=True)
        except CaptureError as error:
            if site not in (tracer.staging.blamed.get(error) or [site]):
                raise
            tracer.refusal, tracer.staging.copies = refusal, watched
            return _Obstacle(error.cause, lasts=False)
        tracer.staging.speculated[site] = length
        return None


def _note_unrolled(cause: str, calls_before: int) -> None:
    """For `explain`. A loop that has called no torch function is of no interest."""
    staging = active().staging
    if staging.torch_calls > calls_before and (location := source.caller()):
        staging.unrolled.setdefault(location, cause)


def _nothing() -> None:
    pass


def _is_consumed_here(items: Any) -> bool:
    """Whether taking more of `items` than Python would have goes unnoticed."""
    return isinstance(items, Unnamed) or not isinstance(items, Iterator)

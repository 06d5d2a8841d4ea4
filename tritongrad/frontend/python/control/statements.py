"""What the `if`, `for`, `while`, `break`, `continue` and `return` of a rewritten function do.

A jump only sets a flag, and the statements after it run only if no flag is set:

    for x in xs:                        def body(x):
        if x.sum() > 0:                     flow.branch(x.sum() > 0, set_broke_flag, None)
            break                           flow.proceed(lambda: ...h = h + x...)
        h = h + x                       flow.for_loop(xs, body, None)

So inside a staged branch a jump is just one more assignment, and its flag becomes a run-time value.

A loop whose end a tensor decides must be staged. Any other is staged *speculatively*: if that
fails, its first iterations are peeled in case the state settles, and in the end it is unrolled.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tritongrad import source
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import index_bounds
from tritongrad.frontend.events import recording
from tritongrad.frontend.python.control.expressions import both, truth
from tritongrad.frontend.python.control.lvalues import RESULT, Changes, Lvalue
from tritongrad.frontend.python.control.staged_if import stage_branch
from tritongrad.frontend.python.control.staged_loop import NotWorthStaging, StagedLoop
from tritongrad.frontend.python.histories import slots
from tritongrad.frontend.python.progress import bars
from tritongrad.frontend.python.values import abstract_values, lists
from tritongrad.frontend.python.values.iterables import (
    HeaderIterator,
    SymbolicIterable,
    as_symbolic,
)
from tritongrad.frontend.python.values.tables import SHORT
from tritongrad.frontend.python.values.unrolling import Unrolling
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, host_constant, negate
from tritongrad.frontend.selections import making
from tritongrad.frontend.trace.decisions import MOST_PEELED, LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.frontend.trace.unrolled_loops import Reason

Body = Callable[[], Any]

_JUMPS = ("continued", "broke", "returned")
_MOST_GUARDED = 1024  # the most iterations to unroll after a jump that may have been taken
_MOST_CHECKED = 32  # the most iterations to unroll of a `while True` that an error may end


class _Obstacle(NamedTuple):
    """Why a loop could not be staged."""

    reason: Reason
    is_permanent: bool  # otherwise it may be gone after an iteration

    def may_pass(self, done: int, earlier: str) -> bool:
        """Whether to peel one more iteration, in the hope that the state's types then settle."""
        return not self.is_permanent and done < MOST_PEELED and self.reason.cause != earlier


class Flow:
    """The control flow of one call of a rewritten function, with its pending jumps."""

    def __init__(self, variables: Callable[[], Any] = lambda: ()) -> None:
        """`variables` is a closure over the function's locals that are dead while a jump is
        pending.
        """
        self._cells = {id(cell) for cell in variables.__closure__ or ()}
        self._state: dict[str, Any] = {**dict.fromkeys(_JUMPS, False), RESULT: abstract_values.ANY}
        # variables that are undefined if this iteration has jumped
        self._partial: list[Lvalue] = []

    def jump(self, kind: str, result: Any = None) -> None:
        self._state[kind] = True
        if kind == "returned":
            self._state[RESULT] = result

    def result(self) -> Any:
        return self._state[RESULT]

    def resume(self) -> None:
        """Cancel a pending jump, because an exception was raised during it."""
        self._state.update({kind: False for kind in _JUMPS if self._state[kind] is True})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Set pending jumps aside while a `finally` block runs."""
        pending = dict(self._state)
        self._go_on()
        yield
        self._state.update(pending)

    def _clear(self) -> None:
        self._state.update(dict.fromkeys(_JUMPS, False))

    def _go_on(self) -> None:
        """Start code that runs only if no jump was taken, where there is no result yet either."""
        self._clear()
        self._state[RESULT] = abstract_values.ANY

    def _running(self) -> Any:
        """Whether no jump is pending: a bool, or a symbolic scalar."""
        pending = [self._state[kind] for kind in _JUMPS if self._state[kind] is not False]
        if not pending or any(flag is True for flag in pending):
            return not pending
        return negate(functools.reduce(operator.or_, pending))

    def branch(self, test: Any, then: Body | None, otherwise: Body | None) -> None:
        if isinstance(test, SymbolicScalar):
            arms = [then or _nothing, otherwise or _nothing]
            stage_branch(test, arms, [self._state], self._is_dead)
        elif arm := then if test else otherwise:
            arm()

    def proceed(self, rest: Body) -> None:
        """Run `rest`, the statements after one that may have jumped, unless a jump is pending."""
        running = self._running()
        if not isinstance(running, SymbolicScalar):
            return self.branch(running, rest, None)
        pending = [kind for kind in _JUMPS if self._state[kind] is not False]

        def go_on() -> None:
            self._go_on()
            rest()

        def skip() -> None:
            # A `break` or a `return` also skips the rest of the iteration, as `continue` does.
            self._state[pending[0] if len(pending) == 1 else "continued"] = True

        ends_iteration = pending != ["returned"]
        stage_branch(running, [go_on, skip], [self._state], self._is_dead, ends_iteration)
        return None

    def _is_dead(self, lvalue: Lvalue, changes: Changes) -> bool:
        """Whether `changes` include a jump, so that nothing reads `lvalue` in this iteration."""
        taken = {p.key for p, x in changes.assigned.items() if x is True and self._is_flag(p)}
        if not taken or id(lvalue.watched.owner) not in self._cells:
            return False
        if "returned" not in taken:
            self._partial.append(lvalue)
        return True

    def _is_flag(self, lvalue: Lvalue) -> bool:
        return lvalue.watched.owner is self._state and lvalue.key in _JUMPS

    def _iteration(self, body: Callable[..., Any], *item: Any) -> None:
        outer, self._partial = self._partial, []
        try:
            body(*item)
            for lvalue in self._partial:
                cause = f"`{lvalue.label}` has another type when an iteration ends early"
                lvalue.set(abstract_values.Poison(cause, frozenset()))
        finally:
            self._partial = outer
        self._state["continued"] = False
        self._state["returned"] = host_constant(self._state["returned"])

    def _later_iterations(self, iterations: Body) -> None:
        """Run `iterations` unless an earlier one has left the loop."""
        self._iteration(self.proceed, iterations)

    def _leave(self, otherwise: Body | None) -> None:
        """End a loop: clear its `break`, and run its `else` block if there was none."""
        broke, self._state["broke"] = self._state["broke"], False
        if otherwise:
            self.proceed(functools.partial(self.branch, broke, None, otherwise))

    def for_loop(
        self,
        items: Any,
        body: Callable[[Any], Any],
        otherwise: Body | None,
        site: LoopSite | None = None,
    ) -> None:
        items, passes = bars.unwrapped(items)
        if passes:
            site = site or body.__code__
            body = functools.partial(_after_advancing, passes, body)
        if isinstance(items, range) and len(items) <= SHORT:
            self._unroll(items, body, Reason(f"it is a literal range of up to {SHORT}", ""))
        elif (symbolic := as_symbolic(items)) is None:
            kind = type(items.iterator if isinstance(items, HeaderIterator) else items)
            remedy = "Stack the items into a tensor, and loop over that or over a `range`."
            self._unroll(items, body, Reason(f"it runs over Python's `{kind.__name__}`", remedy))
        else:
            self._for_from(0, symbolic, body, site or body.__code__)
            if self._running() is not False:
                symbolic.check()
        bars.finish(passes, passes and self._running())
        self._leave(otherwise)

    def _for_from(
        self,
        first: int,
        symbolic: SymbolicIterable,
        body: Callable[[Any], Any],
        site: LoopSite,
        tried: str = "",
    ) -> None:
        """Run the iterations from number `first` on. `tried` is why the one before was peeled."""

        def iteration(index: SymbolicScalar) -> Any:
            self._iteration(body, symbolic.at(index + first if first else index))
            return self._running()

        def masked(index: SymbolicScalar) -> Any:
            self.branch(index < length, lambda: _nothing(iteration(index)), None)
            return self._running()

        def peel(cause: str = "") -> None:
            self._iteration(body, symbolic.item(first))
            self._later_iterations(
                functools.partial(self._for_from, first + 1, symbolic, body, site, cause)
            )

        length = None if symbolic.length is None else symbolic.length - first
        if active().must_peel(site, first):
            return self.branch(length is None or truth(length > 0), peel, None)
        if isinstance(length, SymbolicScalar):
            if site in active().decisions.masked and (bound := index_bounds.limit(length.value)):
                return self._stage(masked, [body], bound, True, site)
            # With a selection's own size, what the loop collects lines up with that selection.
            size = making.size_of(length.value)
            trips = length if size is None else size
            return self._stage(iteration, [body], trips, length > 0, site)
        may_peel, obstacle = not first, None
        if type(length) is not int or length > 1:
            if not (obstacle := self._speculate(iteration, [body], length, site)):
                return None
            may_peel = obstacle.may_pass(first, tried)
        if may_peel and (length is None or length > 0):
            return peel(obstacle.reason.cause if obstacle else "")
        iterations = itertools.count(first) if length is None else range(first, symbolic.length)
        return self._unroll(
            HeaderIterator(map(symbolic.item, iterations)),
            body,
            obstacle and obstacle.reason,
            first,
        )

    def _unroll(
        self, items: Iterable[Any], body: Callable[[Any], Any], reason: Reason | None, done: int = 0
    ) -> None:
        """Run the loop in Python. `done` of its iterations have been peeled."""
        guarded, run = 0, _unrolling(reason, done)
        for item in lists.whole(items):
            if type(item) is lists.ListSegment:  # the body has appended it
                lists.refuse([item])
            if run:
                run.note_iteration(item)
            if self._running() is True:
                self._iteration(body, item)
            else:
                self._later_iterations(functools.partial(self._iteration, body, item))
            if (running := self._running()) is False:
                return
            guarded += running is not True
            if guarded and (guarded > _MOST_GUARDED or not _is_consumed_here(items)):
                raise CaptureError(
                    "a tensor decides when this loop ends, but it can only be unrolled",
                    "Loop over a tensor or a range, and use the index only on tensors.",
                )

    def while_loop(self, test: Body | None, body: Body, otherwise: Body | None) -> None:
        """Run a `while` statement. `test` is None for `while True`."""

        def iteration(_: Any) -> Any:
            self._iteration(body)
            return host_constant(both(self._running(), test)) if test else self._running()

        def tensor_decides(go: Any, done: int) -> None:
            """Stage the iterations from number `done` on, which run if `go` holds."""
            if active().must_peel(site, done):
                self.branch(go, lambda: tensor_decides(iteration(None), done + 1), None)
            elif go is not False:
                stage = functools.partial(self._stage, iteration, [test, body], None, go, site)
                self._later_iterations(stage)

        go, site, done, tried = host_constant(test()) if test else True, body.__code__, 0, ""
        run, is_unrolled = None, False
        while go is True:
            if not is_unrolled and not active().must_peel(site, done):
                if not (obstacle := self._speculate(iteration, [test, body], None, site)):
                    break
                is_unrolled, tried = not obstacle.may_pass(done, tried), obstacle.reason.cause
                run = _unrolling(obstacle.reason, done) if is_unrolled else None
            if run:
                run.note_iteration()
            errors = active().events.counts.total()
            go, done = iteration(None), done + 1
            if not test and done > _MOST_CHECKED and active().events.counts.total() > errors:
                recording.refuse_endless_loop()
        if isinstance(go, SymbolicScalar):
            tensor_decides(go, done)
        if not test and self._state["broke"] is False:
            self._state["returned"] = True
        self._leave(otherwise)

    def _stage(
        self,
        iteration: Callable[[SymbolicScalar], Any],
        bodies: list[Any],
        length: Any,
        is_entered: Any,
        site: LoopSite,
        may_unroll: bool = False,
    ) -> None:
        def fresh_iteration(index: SymbolicScalar) -> Any:
            self._go_on()
            return iteration(index)

        roots = [*bodies, self._state]
        slots.opening(
            lambda: StagedLoop(fresh_iteration, roots, length, is_entered, site, may_unroll).run()
        )

    def _speculate(
        self,
        iteration: Callable[[SymbolicScalar], Any],
        bodies: list[Any],
        length: Any,
        site: LoopSite,
    ) -> _Obstacle | None:
        """Try to stage a loop that Python could also run. Returns the obstacle, if any."""
        tracer = active()
        if site in tracer.decisions.unrolled or not (length is None or length > 0):
            return _Obstacle(
                tracer.decisions.unrolled.get(site, Reason("it has no iterations", "")),
                is_permanent=True,
            )
        refusal, watched = tracer.refusal, dict(tracer.staging.copies)
        try:
            self._stage(iteration, bodies, length, True, site, may_unroll=True)
        except NotWorthStaging as signal:
            tracer.staging.copies = watched
            if (count := signal.trip_count) is not None and tracer.sizes.example(count) > SHORT:
                return self._speculate(lambda t: iteration(t) is not False, bodies, count, site)
            reason = Reason("Python alone decides its iterations", "Loop over a `range` instead.")
            return _Obstacle(reason, is_permanent=True)
        except CaptureError as error:
            if site not in (tracer.staging.blamed.get(error) or [site]):
                raise
            tracer.refusal, tracer.staging.copies = refusal, watched
            return _Obstacle(Reason.of(error), is_permanent=False)
        tracer.staging.speculated[site] = length
        return None


def _unrolling(reason: Reason | None, done: int) -> Unrolling | None:
    """What lists the loop in `explain` as unrolled, unless it is one of torch's own."""
    is_users = not source.is_library(source.acting_frame().f_globals.get("__name__"))
    return Unrolling(source.caller(), reason, done) if reason and is_users else None


def _after_advancing(passes: Sequence[bars.Pass], body: Callable[[Any], Any], item: Any) -> Any:
    bars.advance(passes)
    return body(item)


def _nothing(*_: Any) -> None:
    pass


def _is_consumed_here(items: Any) -> bool:
    """Whether it would go unnoticed if we took more of `items` than eager Python does."""
    return isinstance(items, HeaderIterator) or not isinstance(items, Iterator)

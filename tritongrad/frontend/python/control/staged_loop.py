"""Stages a Python loop as a `scan` or a `while`.

    for x in xs:                        %h, %ys = scan carry(%h) xs(%xs) {
        h = torch.tanh(h + x)               %new = tanh (add %h, %x)
        ys.append(h)                        yield %new, %new
                                        }

Nothing is known in advance about which variables the body changes. The first trace runs on the
values from before the loop, and shows which lvalues an iteration assigns and which lists it appends
to. The lvalues become carries, and the appended items become stacked outputs. Then the body is
traced again, until a trace finds nothing new.

An inner loop starts from the state that it found when it was last reached: see
regions/nested_loops.py.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.python.control import counting, inner_loop_state
from tritongrad.frontend.python.control.counting import Counter
from tritongrad.frontend.python.control.growth.in_loops import Growths
from tritongrad.frontend.python.control.lvalues import (
    Changes,
    Lvalue,
    LvalueTracker,
    Merge,
    merge_all,
)
from tritongrad.frontend.python.histories.past import NeedsLayout, OwningLoop
from tritongrad.frontend.python.values import abstract_values, conflicts, lists, value_trees
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict, MaybeUndefined, Poison
from tritongrad.frontend.regions import branches, loops
from tritongrad.frontend.regions.nested_loops import BodyTraces, TraceAgain
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import PhiLoops
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build
from tritongrad.ir.types import PREDICATE

_MOST_TRACES = 24
_FLAG = abstract_values.Leaf(PREDICATE, None)


class NotWorthStaging(Exception):
    """The loop is better run by Python: it makes no torch call, say, or ends at once.

    A `while` that has a `trip_count` may be staged again as a scan.
    """

    def __init__(self, trip_count: Any = None) -> None:
        self.trip_count = trip_count


class StagedLoop:
    """Finds the state of one Python loop, emits the loop, and updates Python's variables."""

    def __init__(
        self,
        iteration: Callable[[SymbolicScalar], Any],
        roots: Sequence[Any],
        length: Any,
        is_entered: SymbolicScalar | bool,
        site: LoopSite,
        may_unroll: bool,
    ) -> None:
        """`iteration(index)` runs the body, and returns whether the loop continues.

        `roots` are the objects from which the body can reach what it changes. `length` is an upper
        bound on the trip count, if there is one, and `is_entered` says whether the first iteration
        runs.
        """
        self.tracer, self.iteration = active(), iteration
        self.length, self.is_entered, self.site = length, is_entered, site
        self.sites = frozenset([site] if may_unroll else [])
        self.loops = PhiLoops(to_peel=frozenset([site]), to_unroll=self.sites)
        self.tracker = LvalueTracker("a loop's body", roots)
        self.traces = BodyTraces(self.tracer)
        self.start_over()

    def start_over(self) -> None:
        """Forget all that earlier traces have found."""
        self.is_scan = not isinstance(self.length, SymbolicScalar | None)
        self.needs_count = False  # whether it is a `while` on Python's numbers that fills a list
        self.discoveries = 0  # how many traces have found new state
        self.inits: dict[Lvalue, Any] = {}  # each lvalue's value before the loop
        self.carried: dict[Lvalue, Any] = {}  # the abstract value of each that is carried
        self.unreadable: dict[Lvalue, Poison] = {}  # at the start of an iteration
        self.growths = Growths(OwningLoop(self.site, self.sites, self.length))
        self.loop: tuple[list[Tensor], loops.LoopCapture] | None = None  # for this state
        # From the latest trace:
        self.after: dict[Lvalue, Any] = {}
        self.ys: list[Tensor] = []

    def run(self) -> None:
        with self.tracer.at_user_line():
            if self.traces.learned.state:
                self.recall(self.traces.learned.state)
            tensors = self.traces.run(self.capture, self.start_over)
            layouts = {growth.place: growth.layout for growth in self.growths}
            state = self.is_scan, self.carried, self.unreadable, layouts
            self.traces.learned.state = inner_loop_state.LoopState(*state)
            self.finish(*tensors)

    def recall(self, old: inner_loop_state.LoopState) -> None:
        """Start from the state that was found at an earlier visit. The next trace checks it."""
        finder, scope = inner_loop_state.LvalueFinder(self.tracker), self.tracer.scope
        self.is_scan, self.discoveries = self.is_scan and old.is_scan, 1
        for known in dict.fromkeys([*old.carried, *old.unreadable]):
            # The alternatives of a choice may be objects that the earlier trace made.
            if value_trees.has_choice(old.carried.get(known)):
                continue
            if not (lvalue := finder.lvalue(known)):
                continue
            if known not in old.carried:
                self.unreadable[lvalue] = old.unreadable[known]
                continue
            was_unread = known in old.unreadable or isinstance(lvalue.before, Poison)
            may_start_unset = was_unread and self.is_entered is True
            for init in [lvalue.before, ANY] if may_start_unset else [lvalue.before]:
                with contextlib.suppress(Conflict):
                    abstract = abstract_values.join(init, old.carried[known])
                    abstract_values.check(abstract, scope, strict=not lvalue.may_be_absent)
                    self.inits[lvalue] = self.after[lvalue] = init
                    self.carried[lvalue] = abstract
                    if init is ANY:
                        self.unreadable[lvalue] = old.unreadable.get(known, lvalue.before)
                    break
        self.growths.recall(finder, old.layouts)

    def flatten(self, go: Any, values: dict[Lvalue, Any]) -> list[Tensor]:
        """The flag to continue and the lvalues, as carries. Those of the lists come after them."""
        pairs = [(values[lvalue], abstract) for lvalue, abstract in self.carried.items()]
        return [x for pair in [(go, _FLAG), *pairs] for x in abstract_values.flatten(*pair)]

    def capture(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        init, loop = self.loop = self.loop or self.new_loop()
        if self.traces.needs_stub:
            loop.y = self.ys
        return init, *loop.attempt(loop.first_condition())

    def new_loop(self) -> tuple[list[Tensor], loops.LoopCapture]:
        tracer, init = self.tracer, self.flatten(self.is_entered, self.inits)
        init += [x for growth in self.growths for x in growth.start()]

        def step(state: list[Tensor], _: None) -> Any:
            scope = tracer.scope
            if tracer.checkpoint == "state":
                return branches.recompute(tracer, lambda: self.step(state, scope), (), {})
            return self.step(state, scope)

        # Under the other policies a `while` cannot return its trip count, which its lists need.
        has_lists = not self.is_scan and any(self.growths)
        has_policy = tracer.checkpoint not in ("auto", "state") and not has_lists
        return init, loops.LoopCapture(
            *(tracer, step, init, None, self.length if self.is_scan else None, False),
            tracer.checkpoint if has_policy else None,
            None if self.is_scan else lambda state, _: state[0],
            self.loops,
            self.traces,
            self.carry_names(),
        )

    def carry_names(self) -> list[str]:
        """How a message refers to each of the tensors that `flatten` gives."""
        parts = [("the loop's condition", _FLAG)]
        parts += [(f"`{lvalue.label}`", abstract) for lvalue, abstract in self.carried.items()]
        names = [name for name, abstract in parts for _ in abstract_values.leaves(abstract)]
        return names + [name for growth in self.growths for name in growth.names()]

    def restore(self, tensors: Iterator[Tensor], paths: Sequence[dict[Lvalue, Any]]) -> None:
        """Set each carried lvalue from `tensors`. `paths` has the values that it could have had."""
        next(tensors)
        merges = [
            Merge(abstract, [x[at] for x in paths], at) for at, abstract in self.carried.items()
        ]
        merge_all(merges, tensors, self.sites)
        for lvalue, poison in self.unreadable.items():
            if lvalue not in self.carried:
                lvalue.set(poison)

    def step(self, state: list[Tensor], scope: Scope) -> tuple[list[Tensor], list[Tensor]]:
        """Trace one iteration on the carries `state`. Returns the next carries, and the outputs."""
        calls, outer_loops = self.tracer.torch_calls, self.tracer.staging.loops

        def body() -> Any:
            nonlocal calls
            assert scope.index
            index = SymbolicScalar(scope.index, self.sites)
            self.restore(tensors := iter(state), [self.inits, self.after])
            for lvalue, poison in self.unreadable.items():
                lvalue.set(poison)
            for growth in self.growths:
                growth.enter(tensors, index)
            if not isinstance(self.length, SymbolicScalar):
                self.tracer.staging.trip_counts[scope.index] = self.length
            calls = self.tracer.torch_calls
            return self.iteration(index)

        self.tracer.staging.loops = outer_loops | {self.site: self.length}
        try:
            return self.conclude(*self.tracker.trace(body), calls, state, scope)
        except (NeedsLayout, CaptureError) as stop:
            if not self.growths.adapt_to(stop):
                raise
            self.loop, self.traces.may_stub = None, False
            raise TraceAgain from None
        finally:
            self.tracer.staging.loops = outer_loops

    def conclude(
        self, again: Any, changes: Changes, calls: int, state: list[Tensor], scope: Scope
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Learn from a trace, which began after this many torch `calls`, and end the iteration."""
        is_idle = calls == self.tracer.torch_calls
        has_grown = self.growths.learn(changes, scope)
        self.traces.may_stub &= not self.growths.is_guess
        if self.sites and not self.discoveries:
            if again is False or is_idle:
                raise NotWorthStaging
            self.needs_count = again is True and self.length is None and any(self.growths)
            self.traces.may_stub &= not self.needs_count
        if self.learn(again, changes, state, scope) or has_grown:
            self.prepare_next_trace(scope)
            if self.traces.may_stub:
                self.collect(state, state, scope)
            raise TraceAgain
        if self.length is not None and not self.is_scan:
            assert scope.index
            again = again & (SymbolicScalar(scope.index) + 1 < self.length)
        elif again is True and not self.is_scan and self.sites:
            raise NotWorthStaging
        nexts = self.flatten(again, self.after)
        nexts += [x for growth in self.growths for x in growth.advance()]
        if self.needs_count:
            raise NotWorthStaging(self.trip_count(again, state, nexts, scope))
        self.collect(state, nexts, scope)
        return nexts, self.ys

    def trip_count(self, again: Any, state: list[Tensor], nexts: list[Tensor], scope: Scope) -> Any:
        assert self.loop and scope.index
        carries = zip(self.loop[0], state, nexts, strict=True)
        counters = [Counter(*(self.tracer.storage(x).value for x in carry)) for carry in carries]
        index = Counter(build.size(0), scope.index, scope.index + 1)
        return counting.trip_count(again, [index, *counters])

    def prepare_next_trace(self, scope: Scope) -> None:
        self.discoveries, self.loop = self.discoveries + 1, None
        if self.discoveries == _MOST_TRACES:
            cause = "the types of this loop's variables change on every iteration"
            raise CaptureError(cause, abstract_values.REMEDY)
        # Writes to a tensor that is about to become a carry will go to that carry.
        starts = (
            x
            for at, abstract in self.carried.items()
            for x in abstract_values.flatten(self.inits[at], abstract)
        )
        carried = {*map(self.tracer.storage, starts)}
        written = self.tracer.scope.before
        self.traces.expect_writes(x for x in written if x.scope is not scope and x not in carried)

    def collect(self, state: list[Tensor], nexts: list[Tensor], scope: Scope) -> None:
        self.ys = [x for growth in self.growths for x in growth.collect(state, nexts, scope)]

    def learn(self, again: Any, changes: Changes, state: list[Tensor], scope: Scope) -> bool:
        """Update the loop's state from one trace, and return whether anything changed."""
        news = [self.is_scan and again is not True]
        self.is_scan &= again is True
        self.after = {lvalue: lvalue.before for lvalue in self.carried} | changes.assigned
        news += [self.widen(*pair, changes, state, scope) for pair in self.after.items()]
        return any(news)

    def widen(
        self, lvalue: Lvalue, value: Any, changes: Changes, state: list[Tensor], scope: Scope
    ) -> bool:
        """Make the carry of `lvalue` general enough for `value`, and return whether it changed.

        If no carry can hold both, a variable is poisoned, and any other lvalue is refused.
        """
        if lvalue in self.unreadable and lvalue not in self.carried:
            return False
        init = self.inits.setdefault(lvalue, lvalue.before)
        known = self.carried.get(lvalue, init)
        starts = [known, init]
        if lvalue.is_variable and self.is_entered is True:
            starts.append(ANY)  # the first iteration may replace it without reading it
        elif lvalue.is_variable and init is None:
            starts.append(abstract_values.OrNone(ANY, False))
        for start in starts:
            try:
                abstract = abstract_values.join(start, value)
                abstract_values.check(abstract, scope.parent, strict=not lvalue.may_be_absent)
            except Conflict:
                continue
            # A tensor that the first trace writes may yet become a carry, as in double buffering.
            tensors = abstract_values.flatten(value, abstract) if self.discoveries else ()
            if any(self.is_overwritten(x, state, scope) for x in tensors):
                break
            if changes.touch(value, abstract):
                break
            if start is ANY and init is not ANY:
                self.forbid_stub(lvalue)
                self.inits[lvalue], self.unreadable[lvalue] = ANY, self.poison(lvalue, value)
            is_new = self.carried.get(lvalue, EMPTY) is not abstract
            self.carried[lvalue] = abstract
            return is_new
        poison = self.poison(lvalue, value)
        if not lvalue.is_variable:
            raise CaptureError(poison.cause, abstract_values.REMEDY)
        self.forbid_stub(lvalue)
        self.carried.pop(lvalue, None)
        self.unreadable.setdefault(lvalue, poison)
        return True

    def forbid_stub(self, lvalue: Lvalue) -> None:
        """`lvalue` has become unreadable. Only a real trace can show whether the body reads it."""
        if lvalue.before is not EMPTY and not isinstance(lvalue.before, Poison):
            self.traces.may_stub = False

    def poison(self, lvalue: Lvalue, value: Any) -> Poison:
        if isinstance(value, Poison):
            return replace(value, sites=value.sites | self.sites)
        first, second = conflicts.describe(lvalue.before), conflicts.describe(value)
        cause = f"`{lvalue.label}` is {first} before a loop, but {second} after an iteration"
        if obstacle := conflicts.obstacle(lvalue.before, value):
            cause = f"`{lvalue.label}` {obstacle}"
        elif first == second or lvalue.before is EMPTY:
            cause = (
                f"`{lvalue.label}` holds {second}, which cannot outlive the iteration that set it"
            )
        # A list that an inner loop has filled could be carried, if that loop were unrolled.
        inner = [x for x in (lvalue.before, value) if lists.has_segments(x)]
        return Poison(cause, frozenset().union(*map(lists.sites_of, inner)) or self.sites)

    def is_overwritten(self, x: Tensor, state: list[Tensor], scope: Scope) -> bool:
        """Whether `x` is another name for outer memory that the loop writes in place."""
        storage = self.tracer.alias(x).storage
        is_written = storage in self.tracer.scope.before and storage.scope is not scope
        return is_written and not any(x is carry for carry in state)

    def finish(self, init: list[Tensor], state: list[Tensor], ys: list[Tensor]) -> None:
        """Put the results of the emitted loop into Python's variables and lists."""
        stacks = iter(ys)
        self.restore(
            iter(state), [self.after] if self.is_entered is True else [self.inits, self.after]
        )
        for lvalue in self.carried:
            is_set = self.after[lvalue] is not EMPTY and not isinstance(
                self.after[lvalue], MaybeUndefined
            )
            if (
                self.is_entered is True
                and is_set
                and isinstance(final := lvalue.get(), MaybeUndefined)
            ):
                lvalue.set(final.value)
        for growth in self.growths:
            growth.finish(init, state, stacks)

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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.python.control import inner_loop_state
from tritongrad.frontend.python.control.lvalues import (
    Changes,
    Lvalue,
    LvalueTracker,
    Merge,
    merge_all,
)
from tritongrad.frontend.python.values import abstract_values, copies, lists
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict, MaybeUndefined, Poison
from tritongrad.frontend.python.values.lists import ListSegment
from tritongrad.frontend.regions import branches, loops
from tritongrad.frontend.regions.nested_loops import BodyTraces, TraceAgain
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace.aliasing import Scope, Storage
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import PhiLoops
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.types import PREDICATE

_MOST_TRACES = 24
_FLAG = abstract_values.Leaf(PREDICATE, None)


class NotWorthStaging(Exception):
    """The loop is better run by Python: it makes no torch call, say, or ends at once."""


class _Aliases(NamedTuple):
    """What an appended item could be the same tensor as. The list would see writes to those."""

    carries: list[int]
    outer: list[Storage]
    repeats: bool  # whether two items could be the same tensor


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
        self.length, self.is_entered = length, is_entered
        self.sites = frozenset([site] if may_unroll else [])
        self.loops = PhiLoops(to_peel=frozenset([site]), to_unroll=self.sites)
        self.tracker = LvalueTracker("a loop's body", roots)
        self.traces = BodyTraces(self.tracer)
        self.start_over()

    def start_over(self) -> None:
        """Forget all that earlier traces have found."""
        self.is_scan = not isinstance(self.length, SymbolicScalar | None)
        self.discoveries = 0  # how many traces have found new state
        self.inits: dict[Lvalue, Any] = {}  # each lvalue's value before the loop
        self.carried: dict[Lvalue, Any] = {}  # the abstract value of each that is carried
        self.unreadable: dict[Lvalue, Poison] = {}  # at the start of an iteration
        # For each list that grows: the abstract value of its last item (or ANY), which is carried
        # so that `ys[-1]` can be read, and how many items an iteration adds.
        self.lasts: dict[WatchedObject, Any] = {}
        self.strides: dict[WatchedObject, int | None] = {}
        self.loop: tuple[list[Tensor], loops.LoopCapture] | None = None  # for this state
        # From the latest trace:
        self.after: dict[Lvalue, Any] = {}
        self.added: dict[WatchedObject, ListSegment] = {}
        self.aliases: dict[WatchedObject, _Aliases] = {}
        self.ys: list[Tensor] = []

    def run(self) -> None:
        with self.tracer.at_user_line():
            if self.traces.learned.state:
                self.recall(self.traces.learned.state)
            tensors = self.traces.run(self.capture, self.start_over)
            state = self.is_scan, self.carried, self.unreadable, self.lasts, self.strides
            self.traces.learned.state = inner_loop_state.LoopState(*state)
            self.finish(*tensors)

    def recall(self, old: inner_loop_state.LoopState) -> None:
        """Start from the state that was found at an earlier visit. The next trace checks it."""
        finder, scope = inner_loop_state.LvalueFinder(self.tracker), self.tracer.scope
        self.is_scan, self.discoveries = self.is_scan and old.is_scan, 1
        for known in dict.fromkeys([*old.carried, *old.unreadable]):
            # The alternatives of a choice may be objects that the earlier trace made.
            if abstract_values.has_choice(old.carried.get(known)):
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
                    abstract_values.check(abstract, scope, strict=not lvalue.is_variable)
                    self.inits[lvalue] = self.after[lvalue] = init
                    self.carried[lvalue] = abstract
                    if init is ANY:
                        self.unreadable[lvalue] = old.unreadable.get(known, lvalue.before)
                    break
        for earlier, abstract in old.lasts.items():
            if watched := finder.watched(earlier):
                last = ANY if abstract is ANY else self.last_item(watched, [abstract], scope)
                self.lasts[watched], self.strides[watched] = last, old.strides[earlier]

    def flatten(
        self, go: Any, values: dict[Lvalue, Any], lasts: dict[WatchedObject, Any]
    ) -> list[Tensor]:
        """The carries as tensors: the flag to continue, the lvalues, and each list's last item."""
        pairs = [(values[lvalue], abstract) for lvalue, abstract in self.carried.items()]
        pairs += [(lasts.get(watched), abstract) for watched, abstract in self.lasts.items()]
        return [x for pair in [(go, _FLAG), *pairs] for x in abstract_values.flatten(*pair)]

    def capture(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        init, loop = self.loop = self.loop or self.new_loop()
        if self.traces.needs_stub:
            loop.y = self.ys
        return init, *loop.attempt(loop.first_condition())

    def new_loop(self) -> tuple[list[Tensor], loops.LoopCapture]:
        tracer = self.tracer
        lasts = {c: c.owner[-1] for c, abstract in self.lasts.items() if abstract is not ANY}
        init = self.flatten(self.is_entered, self.inits, lasts)

        def step(state: list[Tensor], _: None) -> Any:
            scope = tracer.scope
            if tracer.checkpoint == "state":
                return branches.recompute(tracer, lambda: self.step(state, scope), (), {})
            return self.step(state, scope)

        # Under the other policies a `while` cannot return its trip count, which its lists need.
        has_policy = tracer.checkpoint not in ("auto", "state") and (self.is_scan or not self.lasts)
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
        parts += [(f"`{watched.label}[-1]`", abstract) for watched, abstract in self.lasts.items()]
        return [name for name, abstract in parts for _ in abstract_values.leaves(abstract)]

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
        markers, calls = {}, self.tracer.torch_calls

        def body() -> Any:
            nonlocal calls
            assert scope.index
            index = SymbolicScalar(scope.index, self.sites)
            self.restore(tensors := iter(state), [self.inits, self.after])
            for lvalue, poison in self.unreadable.items():
                lvalue.set(poison)
            for watched, abstract in self.lasts.items():
                last = abstract_values.unflatten(abstract, tensors, self.sites)
                copies.watch(abstract_values.copied(last, abstract), self.sites)
                stride = self.strides[watched]
                count = None if stride is None else index * stride
                markers[watched] = ListSegment(None, (), None, self.sites, last, count)
                watched.owner.append(markers[watched])
                self.tracer.staging.has_segments = True
            if not isinstance(self.length, SymbolicScalar):
                self.tracer.staging.trip_counts[scope.index] = self.length
            calls = self.tracer.torch_calls
            return self.iteration(index)

        again, changes = self.tracker.trace(body)
        if self.sites and not self.discoveries:
            # If Python runs this `while`, its lists have lengths that are known now. Staged, they
            # would be known only at run time.
            is_python = again is True and self.length is None and bool(changes.appended)
            if is_python or again is False or calls == self.tracer.torch_calls:
                raise NotWorthStaging
        added = {c: self.new_items(c, x, markers.get(c)) for c, x in changes.appended.items()}
        items = pytree.tree_leaves(tuple(map(tuple, added.values())), copies.is_mutable)
        copies.watch(filter(copies.is_mutable, items), self.sites)  # a carry may be one of them
        if self.learn(again, changes, added, state, scope):
            self.prepare_next_trace(scope)
            if self.traces.may_stub:
                self.collect(added, state, state, scope)
            raise TraceAgain
        if self.length is not None and not self.is_scan:
            assert scope.index
            again = again & (SymbolicScalar(scope.index) + 1 < self.length)
        elif again is True and not self.is_scan and self.sites:
            raise NotWorthStaging
        lasts = {c: (entries or [markers[c].last])[-1] for c, entries in added.items()}
        nexts = self.flatten(again, self.after, lasts)
        self.collect(added, state, nexts, scope)
        return nexts, self.ys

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

    def collect(
        self,
        added: dict[WatchedObject, list[Any]],
        state: list[Tensor],
        nexts: list[Tensor],
        scope: Scope,
    ) -> None:
        """Turn the items that an iteration has appended into the loop's stacked outputs."""
        self.added = {c: lists.packed(entries) for c, entries in added.items() if entries}
        self.ys = []
        for watched, segment in self.added.items():
            self.aliases[watched] = self.aliased(segment, state, nexts, scope)
            parts = (x for x in (*segment.rows, segment.valid) if x is not None)
            with lists.bookkeeping():
                self.ys += [x[0] if _is_one(x) else x for x in parts]

    def new_items(
        self, watched: WatchedObject, entries: list[Any], marker: ListSegment | None
    ) -> list[Any]:
        """What this iteration appended, after the `marker` for the items of earlier ones."""
        if marker and entries[0] is not marker:
            lists.refuse([marker])
        return entries[1:] if marker else entries

    def learn(
        self,
        again: Any,
        changes: Changes,
        added: dict[WatchedObject, list[Any]],
        state: list[Tensor],
        scope: Scope,
    ) -> bool:
        """Update the loop's state from one trace, and return whether anything changed."""
        news = [self.is_scan and again is not True]
        self.is_scan &= again is True
        self.after = {lvalue: lvalue.before for lvalue in self.carried} | changes.assigned
        news += [self.widen(*pair, changes, state, scope) for pair in self.after.items()]
        for watched, entries in added.items():
            abstract = self.last_item(watched, entries, scope.parent)
            news.append(self.lasts.get(watched, EMPTY) is not abstract)
            self.lasts[watched] = abstract
            stride = None if any(type(entry) is ListSegment for entry in entries) else len(entries)
            if self.strides.setdefault(watched, stride) not in (stride, None):
                self.strides[watched] = None
                news.append(True)
        return any(news)

    def last_item(self, watched: WatchedObject, entries: list[Any], scope: Scope | None) -> Any:
        """The abstract value of a list's last item, given that an iteration appends `entries`."""
        known = self.lasts.get(watched, watched.owner[-1] if watched.owner else ANY)
        try:
            abstract = (
                known if known is ANY or not entries else abstract_values.join(known, entries[-1])
            )
            abstract_values.check(abstract, scope, strict=True)
        except Conflict:
            return ANY
        return abstract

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
                abstract_values.check(abstract, scope.parent, strict=not lvalue.is_variable)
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
        first, second = abstract_values.describe(lvalue.before), abstract_values.describe(value)
        cause = f"`{lvalue.label}` is {first} before a loop, but {second} after an iteration"
        if obstacle := abstract_values.obstacle([lvalue.before, value]):
            cause = f"`{lvalue.label}` {obstacle}"
        elif first == second or lvalue.before is EMPTY:
            cause = (
                f"`{lvalue.label}` holds {second}, which cannot outlive the iteration that set it"
            )
        return Poison(cause, self.sites)

    def is_overwritten(self, x: Tensor, state: list[Tensor], scope: Scope) -> bool:
        """Whether `x` is another name for outer memory that the loop writes in place."""
        storage = self.tracer.alias(x).storage
        is_written = storage in self.tracer.scope.before and storage.scope is not scope
        return is_written and not any(x is carry for carry in state)

    def aliased(
        self, segment: ListSegment, state: list[Tensor], nexts: list[Tensor], scope: Scope
    ) -> _Aliases:
        """What the items of `segment` could alias. Refuses the loop if it writes to any of that."""
        tracer = self.tracer
        shared = {s for x in segment.rows for s in branches.may_alias_set(tracer.alias(x).storage)}
        pairs = [[*map(tracer.storage, pair)] for pair in zip(state, nexts, strict=True)]
        carries = [i for i, pair in enumerate(pairs) if not shared.isdisjoint(pair)]
        outer = [s for s in shared if s.scope.is_open and s.scope not in (scope, tracer.scope)]
        if any(
            pairs[i][0].is_written for i in carries
        ) or not tracer.scope.before.keys().isdisjoint(outer):
            raise CaptureError(
                "this loop appends a tensor to a list, and also writes to it in place",
                "Append a clone, or write out of place.",
            )
        try:
            abstract_values.check(
                abstract_values.generalize(tuple(segment.rows)), scope.parent, strict=True
            )
        except Conflict:
            lists.refuse([replace(segment, sites=self.sites)])
        # Only a tensor that the iteration itself has made is sure to differ from the other items.
        starts = {start for start, _ in pairs}
        repeats = bool(outer) or any(s.has_aliased_rows or s in starts for s in shared)
        return _Aliases(carries, outer, repeats)

    def finish(self, init: list[Tensor], state: list[Tensor], ys: list[Tensor]) -> None:
        """Put the results of the emitted loop into Python's variables and lists."""
        tracer, stacks = self.tracer, iter(ys)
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
        for watched, segment in self.added.items():
            parts = (x for x in (*segment.rows, segment.valid) if x is not None)
            with lists.bookkeeping():
                flat = [next(stacks) if _is_one(x) else next(stacks).flatten(0, 1) for x in parts]
            rows, valid = flat[: len(segment.rows)], None if segment.valid is None else flat[-1]
            carries, shared, repeats = self.aliases[watched]
            shared += (tracer.storage(ends[i]) for i in carries for ends in (init, state))
            for x in rows:
                branches.note_may_alias(tracer, x, shared)
                if repeats:
                    tracer.storage(x).note_aliased_rows()
            watched.owner.append(
                ListSegment(segment.abstract, rows, valid, segment.sites | self.sites)
            )


def _is_one(rows: Tensor) -> bool:
    return not isinstance(rows.shape[0], torch.SymInt) and rows.shape[0] == 1

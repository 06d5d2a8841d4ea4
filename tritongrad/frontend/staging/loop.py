"""A Python loop, as a `scan` or a `while`.

The first trace runs on the state before the loop, and shows which places a trip changes. Those
become carries, and the body is traced again, until a trace shows nothing new. A loop inside another
starts from what it learned when it was last reached: see nests.py.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend import branches, loops
from tritongrad.frontend.containers import EMPTY, Container
from tritongrad.frontend.memory import Scope, Storage
from tritongrad.frontend.nests import TraceAgain, Traces
from tritongrad.frontend.phis.record import Loops
from tritongrad.frontend.staging import copies, forms, lists, recall
from tritongrad.frontend.staging.forms import ANY, Conflict, Lost, Maybe
from tritongrad.frontend.staging.lists import Run
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.staging.places import Changes, Merge, Place, Places, merge_all
from tritongrad.frontend.tracer import Site, active
from tritongrad.ir.types import PREDICATE
from tritongrad.torch_internals import pytree

_MOST_TRACES = 24
_FLAG = forms.Slot(PREDICATE, None)


class NotWorthStaging(Exception):
    """The loop is Python's own business."""


class _Aliases(NamedTuple):
    """What the items that a trip appends may be. A list sees writes to those."""

    carries: list[int]
    outer: list[Storage]
    repeats: bool  # whether one may be another item


class StagedLoop:
    def __init__(
        self,
        trip: Callable[[Number], Any],
        roots: Sequence[Any],
        length: Any,
        runs: Number | bool,
        site: Site,
        may_unroll: bool,
    ) -> None:
        """`trip(index)` says whether to go on. `runs` says whether to start, and `length` is the
        most trips, if that is known."""
        self.tracer, self.trip, self.length, self.runs = active(), trip, length, runs
        self.sites = frozenset([site] if may_unroll else [])
        self.loops = Loops(to_peel=frozenset([site]), to_unroll=self.sites)
        self.places = Places("a loop's body", roots)
        self.traces = Traces(self.tracer)
        self.start_over()

    def start_over(self) -> None:
        self.is_scan = not isinstance(self.length, Number | None)
        self.discoveries = 0  # how many traces have shown something new
        self.inits: dict[Place, Any] = {}
        self.forms: dict[Place, Any] = {}
        self.unreadable: dict[Place, Lost] = {}  # at the start of a trip
        self.lasts: dict[Container, Any] = {}  # of each growing list: its last item's form, or ANY
        self.strides: dict[Container, int | None] = {}  # and how many items each trip adds
        self.loop: tuple[list[Tensor], loops.LoopCapture] | None = None  # for this state
        # From the latest trace:
        self.after: dict[Place, Any] = {}
        self.added: dict[Container, Run] = {}
        self.aliases: dict[Container, _Aliases] = {}
        self.ys: list[Tensor] = []

    def run(self) -> None:
        with self.tracer.at_user_line():
            if self.traces.lessons.state:
                self.recall(self.traces.lessons.state)
            tensors = self.traces.run(self.capture, self.start_over)
            state = self.is_scan, self.forms, self.unreadable, self.lasts, self.strides
            self.traces.lessons.state = recall.State(*state)
            self.finish(*tensors)

    def recall(self, old: recall.State) -> None:
        """Start from an earlier visit's state, as far as that fits. The next trace checks it."""
        finder, scope = recall.Finder(self.places), self.tracer.scope
        self.is_scan, self.discoveries = self.is_scan and old.is_scan, 1
        for known in dict.fromkeys([*old.forms, *old.unreadable]):
            if not (place := finder.place(known)):
                continue
            if known not in old.forms:
                self.unreadable[place] = old.unreadable[known]
                continue
            was_unread = known in old.unreadable or isinstance(place.before, Lost)
            for init in (place.before, *[ANY] * (was_unread and self.runs is True)):
                with contextlib.suppress(Conflict):
                    form = forms.join(init, old.forms[known])
                    forms.check(form, scope, strict=not place.is_variable)
                    self.inits[place], self.after[place], self.forms[place] = init, init, form
                    if init is ANY:
                        self.unreadable[place] = old.unreadable.get(known, place.before)
                    break
        for earlier, form in old.lasts.items():
            if container := finder.container(earlier):
                last = ANY if form is ANY else self.last_item(container, [form], scope)
                self.lasts[container], self.strides[container] = last, old.strides[earlier]

    def lower(self, go: Any, values: dict[Place, Any], lasts: dict[Container, Any]) -> list[Tensor]:
        pairs = [(values[place], form) for place, form in self.forms.items()]
        pairs += [(lasts.get(container), form) for container, form in self.lasts.items()]
        return [x for pair in [(go, _FLAG), *pairs] for x in forms.lower(*pair)]

    def capture(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        init, loop = self.loop = self.loop or self.new_loop()
        if self.traces.needs_stub:
            loop.y = self.ys
        return init, *loop.attempt(loop.starts_at_all())

    def new_loop(self) -> tuple[list[Tensor], loops.LoopCapture]:
        tracer = self.tracer
        lasts = {c: c.owner[-1] for c, form in self.lasts.items() if form is not ANY}
        init = self.lower(self.runs, self.inits, lasts)

        def step(state: list[Tensor], _: None) -> Any:
            scope = tracer.scope
            if tracer.checkpoint == "state":
                return branches.recompute(tracer, lambda: self.step(state, scope), (), {})
            return self.step(state, scope)

        # The other policies would have to hand out a while's length with its outputs.
        has_policy = tracer.checkpoint not in ("auto", "state") and (self.is_scan or not self.lasts)
        return init, loops.LoopCapture(
            *(tracer, step, init, None, self.length if self.is_scan else None, False),
            tracer.checkpoint if has_policy else None,
            None if self.is_scan else lambda state, _: state[0],
            self.loops,
            self.traces,
        )

    def restore(self, tensors: Iterator[Tensor], paths: Sequence[dict[Place, Any]]) -> None:
        next(tensors)
        merges = [Merge(form, [x[at] for x in paths], at) for at, form in self.forms.items()]
        merge_all(merges, tensors, self.sites)
        for place, lost in self.unreadable.items():
            if place not in self.forms:
                place.set(lost)

    def step(self, state: list[Tensor], scope: Scope) -> tuple[list[Tensor], list[Tensor]]:
        markers, calls = {}, self.tracer.staging.torch_calls

        def body() -> Any:
            nonlocal calls
            assert scope.index
            index = Number(scope.index, self.sites)
            self.restore(tensors := iter(state), [self.inits, self.after])
            for place, lost in self.unreadable.items():
                place.set(lost)
            for container, form in self.lasts.items():
                last = forms.rebuild(form, tensors, self.sites)
                copies.watch(forms.copied(last, form), self.sites)
                stride = self.strides[container]
                count = None if stride is None else index * stride
                markers[container] = Run(None, (), None, self.sites, last, count)
                container.owner.append(markers[container])
                self.tracer.staging.has_runs = True
            if not isinstance(self.length, Number):
                self.tracer.staging.lengths[scope.index] = self.length
            calls = self.tracer.staging.torch_calls
            return self.trip(index)

        again, changes = self.places.trace(body)
        if self.sites and not self.discoveries:
            # A Python `while` would make a list whose length Python knows, and the device's not.
            is_python = again is True and self.length is None and bool(changes.appended)
            if is_python or again is False or calls == self.tracer.staging.torch_calls:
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
            again = again & (Number(scope.index) + 1 < self.length)
        elif again is True and not self.is_scan and self.sites:
            raise NotWorthStaging
        lasts = {c: (entries or [markers[c].last])[-1] for c, entries in added.items()}
        nexts = self.lower(again, self.after, lasts)
        self.collect(added, state, nexts, scope)
        return nexts, self.ys

    def prepare_next_trace(self, scope: Scope) -> None:
        self.discoveries, self.loop = self.discoveries + 1, None
        if self.discoveries == _MOST_TRACES:
            cause = "the types of this loop's variables change on every trip"
            raise CaptureError(cause, forms.REMEDY)
        # What is about to become a carry is written as that.
        starts = (x for at, form in self.forms.items() for x in forms.lower(self.inits[at], form))
        carried = {*map(self.tracer.storage, starts)}
        written = self.tracer.scope.before
        self.traces.expect_writes(x for x in written if x.scope is not scope and x not in carried)

    def collect(
        self,
        added: dict[Container, list[Any]],
        state: list[Tensor],
        nexts: list[Tensor],
        scope: Scope,
    ) -> None:
        """Make the loop's outputs of what a trip has appended."""
        self.added = {c: lists.packed(entries) for c, entries in added.items() if entries}
        self.ys = []
        for container, run in self.added.items():
            self.aliases[container] = self.aliased(run, state, nexts, scope)
            parts = (x for x in (*run.rows, run.valid) if x is not None)
            with lists.bookkeeping():
                self.ys += [x[0] if _is_one(x) else x for x in parts]

    def new_items(self, container: Container, entries: list[Any], marker: Run | None) -> list[Any]:
        if marker and entries[0] is not marker:
            lists.refuse([marker])
        return entries[1:] if marker else entries

    def learn(
        self,
        again: Any,
        changes: Changes,
        added: dict[Container, list[Any]],
        state: list[Tensor],
        scope: Scope,
    ) -> bool:
        """Take in what a trace showed. Returns whether any of it is new."""
        news = [self.is_scan and again is not True]
        self.is_scan &= again is True
        self.after = {place: place.before for place in self.forms} | changes.assigned
        news += [self.widen(*pair, changes, state, scope) for pair in self.after.items()]
        for container, entries in added.items():
            form = self.last_item(container, entries, scope.parent)
            news.append(self.lasts.get(container, EMPTY) is not form)
            self.lasts[container] = form
            stride = None if any(type(entry) is Run for entry in entries) else len(entries)
            if self.strides.setdefault(container, stride) not in (stride, None):
                self.strides[container] = None
                news.append(True)
        return any(news)

    def last_item(self, container: Container, entries: list[Any], scope: Scope | None) -> Any:
        """The form of a list's last item, if a trip appends `entries`."""
        known = self.lasts.get(container, container.owner[-1] if container.owner else ANY)
        try:
            form = known if known is ANY or not entries else forms.join(known, entries[-1])
            forms.check(form, scope, strict=True)
        except Conflict:
            return ANY
        return form

    def widen(
        self, place: Place, value: Any, changes: Changes, state: list[Tensor], scope: Scope
    ) -> bool:
        if place in self.unreadable and place not in self.forms:
            return False
        init = self.inits.setdefault(place, place.before)
        known = self.forms.get(place, init)
        # A trip that does not read a variable may give it any type, if there is sure to be a trip.
        may_be_none = [forms.OrNone(ANY, False)] * (init is None and self.runs is not True)
        others = [ANY] if self.runs is True else may_be_none
        for start in (known, init, *others * place.is_variable):
            try:
                form = forms.join(start, value)
                forms.check(form, scope.parent, strict=not place.is_variable)
            except Conflict:
                continue
            # What the first trace writes may yet become a carry, as in double buffering.
            tensors = forms.lower(value, form) if self.discoveries else ()
            if any(self.is_overwritten(x, state, scope) for x in tensors):
                break
            if changes.touch(value, form):
                break
            if start is ANY and init is not ANY:
                self.distrust(place)
                self.inits[place], self.unreadable[place] = ANY, self.lost(place, value)
            is_new = self.forms.get(place, EMPTY) is not form
            self.forms[place] = form
            return is_new
        lost = self.lost(place, value)
        if not place.is_variable:
            raise CaptureError(lost.cause, forms.REMEDY)
        self.distrust(place)
        self.forms.pop(place, None)
        self.unreadable.setdefault(place, lost)
        return True

    def distrust(self, place: Place) -> None:
        """If the body reads what has become unreadable, the loop is not as a stub would have it."""
        if place.before is not EMPTY and not isinstance(place.before, Lost):
            self.traces.may_stub = False

    def lost(self, place: Place, value: Any) -> Lost:
        if isinstance(value, Lost):
            return replace(value, sites=value.sites | self.sites)
        first, second = forms.describe(place.before), forms.describe(value)
        cause = f"`{place.label}` is {first} before a loop, but {second} after a trip"
        if first == second or place.before is EMPTY:
            cause = f"`{place.label}` holds {second}, which cannot leave the trip that set it"
        return Lost(cause, self.sites)

    def is_overwritten(self, x: Tensor, state: list[Tensor], scope: Scope) -> bool:
        """Whether `x` is a second name for memory from outside that the loop writes."""
        storage = self.tracer.alias(x).storage
        is_written = storage in self.tracer.scope.before and storage.scope is not scope
        return is_written and not any(x is carry for carry in state)

    def aliased(self, run: Run, state: list[Tensor], nexts: list[Tensor], scope: Scope) -> _Aliases:
        tracer = self.tracer
        shared = {s for x in run.rows for s in branches.sharers(tracer.alias(x).storage)}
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
            forms.check(forms.slotted(tuple(run.rows)), scope.parent, strict=True)
        except Conflict:
            lists.refuse([replace(run, sites=self.sites)])
        # Only what a trip has made itself is sure to be no other item.
        starts = {start for start, _ in pairs}
        repeats = bool(outer) or any(s.has_repeats or s in starts for s in shared)
        return _Aliases(carries, outer, repeats)

    def finish(self, init: list[Tensor], state: list[Tensor], ys: list[Tensor]) -> None:
        tracer, stacks = self.tracer, iter(ys)
        self.restore(iter(state), [self.after] if self.runs is True else [self.inits, self.after])
        for place in self.forms:
            is_set = self.after[place] is not EMPTY and not isinstance(self.after[place], Maybe)
            if self.runs is True and is_set and isinstance(final := place.get(), Maybe):
                place.set(final.value)
        for container, run in self.added.items():
            parts = (x for x in (*run.rows, run.valid) if x is not None)
            with lists.bookkeeping():
                flat = [next(stacks) if _is_one(x) else next(stacks).flatten(0, 1) for x in parts]
            rows, valid = flat[: len(run.rows)], None if run.valid is None else flat[-1]
            carries, shared, repeats = self.aliases[container]
            shared += (tracer.storage(ends[i]) for i in carries for ends in (init, state))
            for x in rows:
                branches.may_alias(tracer, x, shared)
                if repeats:
                    tracer.storage(x).note_repeats()
            container.owner.append(Run(run.form, rows, valid, run.sites | self.sites))


def _is_one(rows: Tensor) -> bool:
    return not isinstance(rows.shape[0], torch.SymInt) and rows.shape[0] == 1

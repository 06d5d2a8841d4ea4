"""One list that a staged loop adds to. Each iteration's items become rows of a stacked output.

During a trace, the list holds a `ListSegment` in the place of the earlier iterations' items, and
histories/past.py says what can be read of those.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import index_bounds
from tritongrad.frontend.python.control.lvalues import Changes, Lvalue
from tritongrad.frontend.python.histories import past
from tritongrad.frontend.python.histories.past import Carried, Layout, OwningLoop, Past
from tritongrad.frontend.python.values import abstract_values, copies, lists
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict, Leaf
from tritongrad.frontend.python.values.lists import ListSegment
from tritongrad.frontend.regions import branches
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import refill
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace.aliasing import Scope, Storage
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.types import INDEX


class Part(NamedTuple):
    """One tensor among those that a name holds, such as the keys in `cache = keys, values`."""

    lvalue: Lvalue
    position: int

    @property
    def label(self) -> str:
        return self.lvalue.label


Place: TypeAlias = WatchedObject | Lvalue | Part  # a list that grows, or a name for longer values

_COUNT = Leaf(INDEX, None)


class _Aliases(NamedTuple):
    """What an appended item could be the same tensor as. The list would see writes to those."""

    carries: list[int]
    outer: list[Storage]
    repeats: bool  # whether two items could be the same tensor


def starts_with(entries: Sequence[Any], start: Sequence[Any]) -> bool:
    return len(entries) >= len(start) and all(map(operator.is_, start, entries))


class Growth:
    """One list that a loop adds to."""

    def __init__(self, place: Place, loop: OwningLoop) -> None:
        self.place, self.loop, self.sites = place, loop, loop.sites
        self.before = self.first_entries()
        self.layout: Layout | None = None
        self.prefix: Sequence[Any] = ()  # `before`, with the end that grows last
        self.buffers: Sequence[Tensor] = ()  # before the first iteration
        self.marker: ListSegment | None = None  # of the latest trace, as are the following
        self.added: list[Any] = []  # in the order in which they were added
        self.segment: ListSegment | None = None
        self.aliases = _Aliases([], [], False)

    def first_entries(self) -> list[Any]:
        place = self.place
        assert not isinstance(place, Part)
        return [*(place.before if isinstance(place, Lvalue) else place.before.values())]

    def put(self, entries: Sequence[Any]) -> None:
        """Make the list hold what it did before the loop, with `entries` at its growing end."""
        assert self.layout
        active().staging.has_segments = True
        self.set([*entries, *self.before] if self.layout.at_front else [*self.before, *entries])

    def set(self, entries: Sequence[Any]) -> None:
        if isinstance(self.place, Lvalue):
            self.place.set(type(self.place.before)(entries))
        elif isinstance(self.place, WatchedObject):
            refill(self.place.owner, entries)

    def contents(self, changes: Changes) -> Sequence[Any] | None:
        """The list's entries at the end of a trace, or None if it is no longer that list."""
        place = self.place
        assert not isinstance(place, Part)
        if not isinstance(place, Lvalue):
            front, back = changes.prepended.get(place, ()), changes.appended.get(place, ())
            return [*front, *self.before, *back]
        value = changes.assigned.get(place, place.before)
        is_alike = type(value) is type(place.before)
        return value if is_alike and not changes.reach(place.before) else None

    def side_of(self, entries: Sequence[Any]) -> bool | None:
        """Whether `entries` have new items at the front. None if they are not the old and more."""
        was_front = bool(self.layout and self.layout.at_front)
        marker = [self.marker] if self.marker else []
        old = [*marker, *self.before] if was_front else [*self.before, *marker]
        for at_front in (True,) if was_front else (False, True):
            step = -1 if at_front else 1
            if starts_with(entries[::step], old[::step]):
                new = entries[: len(entries) - len(old)] if at_front else entries[len(old) :]
                self.added = lists.mirrored(new) if at_front else [*new]
                return at_front
        return None

    def learn(self, at_front: bool, scope: Scope | None) -> bool:
        """Widen the layout to cover the latest trace, and return whether that changed it."""
        stride = lists.fixed_length(self.added)
        most = lists.fixed_length(self.added, counts_all_rows=True)
        old = self.layout
        if old is None or old.at_front != at_front:
            last = self.before[0 if at_front else -1] if self.before else None
            is_item = bool(self.before) and type(last) is not ListSegment
            depth = int(is_item and stride is not None)
            item, axis = last if is_item else ANY, old.axis if old else 0
            self.layout = Layout(at_front, stride, most, item, depth=depth, axis=axis)
        elif old.stride not in (stride, None):
            is_counted = old.is_whole or old.ring > 0
            self.layout = replace(old, stride=None, depth=0, is_counted=is_counted)
        assert self.layout
        if self.layout.most is not None and (most is None or most > self.layout.most):
            self.layout = replace(self.layout, most=most, is_whole=False)
        self.cover(self.added, scope)
        return self.layout is not old

    def cover(self, entries: Sequence[Any], scope: Scope | None) -> None:
        """Widen the type of the items that can be read, or find that they have none."""
        layout = self.layout
        assert layout
        if layout.is_mixed:
            return
        try:
            kinds = (x.abstract if type(x) is ListSegment else x for x in entries)
            item = functools.reduce(abstract_values.join, kinds, layout.item)
            abstract_values.check(item, scope, strict=True)
            self.layout = layout if item is layout.item else replace(layout, item=item)
        except Conflict:
            kept = layout.at_front, layout.stride, layout.most
            self.layout = Layout(*kept, is_mixed=True, axis=layout.axis)

    def start(self) -> list[Tensor]:
        """The list's carries before the first iteration."""
        assert self.layout
        prefix = self.prefix = lists.mirrored(self.before) if self.layout.at_front else self.before
        if any(x.past.layout.at_front != self.layout.at_front for x in lists.markers(prefix)):
            lists.refuse(prefix)
        recent = [past.from_end(prefix, distance + 1) for distance in range(self.layout.depth)]
        kept = prefix if self.layout.is_whole else prefix[max(len(prefix) - self.layout.ring, 0) :]
        kept = [x.past.layout.item if type(x) is ListSegment and x.past else x for x in kept]
        if (
            self.layout.is_whole
            and past.capacity(self.layout, prefix, self.loop.trip_count) is None
        ):
            self.layout = replace(self.layout, is_whole=False)  # it is from an earlier visit
        self.cover([*recent, *kept], active().scope)
        self.buffers = past.first_buffers(self.layout, prefix, self.loop)
        return self.flatten(Carried(recent, self.buffers, 0))

    def flatten(self, carried: Carried) -> list[Tensor]:
        layout = self.layout
        assert layout
        pairs = [(x, layout.item) for x in carried.recent[: layout.depth]]
        pairs += [(carried.added, _COUNT)] if layout.is_counted else []
        return [*(x for pair in pairs for x in abstract_values.flatten(*pair)), *carried.buffers]

    def names(self) -> list[str]:
        """How a message refers to each of the tensors that `start` gives."""
        assert self.layout
        label, leaves = self.place.label, abstract_values.leaves(self.layout.item)
        indices = (i if self.layout.at_front else -1 - i for i in range(self.layout.depth))
        others = self.layout.is_counted + len(self.buffers)
        return [*(f"`{label}[{i}]`" for i in indices for _ in leaves), *[f"`{label}`"] * others]

    def enter(self, tensors: Iterator[Tensor], index: SymbolicScalar) -> None:
        """Take the list's carries from `tensors`, and put a marker for them into the list."""
        layout = self.layout
        assert layout
        recent = [
            abstract_values.unflatten(layout.item, tensors, self.sites) for _ in range(layout.depth)
        ]
        for item in recent:
            copies.watch(abstract_values.copied(item, layout.item), self.sites)
        count = None if layout.stride is None else index * layout.stride
        if layout.is_counted:
            count = abstract_values.unflatten(_COUNT, tensors, self.sites)
        carried = Carried(recent, [next(tensors) for _ in self.buffers], count)
        earlier = Past(layout, self.prefix, carried, self.loop)
        self.marker = ListSegment(None, (), None, self.sites, earlier)
        self.put([self.marker])

    def advance(self) -> list[Tensor]:
        """The list's carries for the next iteration."""
        assert self.layout and self.marker
        earlier, entries = self.marker.past, [*self.prefix, self.marker, *self.added]
        recent = [past.from_end(entries, distance + 1) for distance in range(self.layout.depth)]
        buffers = earlier.pushed(self.added)[0] if self.buffers else []
        count = earlier.count + lists.length(self.added) if self.layout.is_counted else None
        return self.flatten(Carried(recent, buffers, count))

    def collect(self, state: list[Tensor], nexts: list[Tensor], scope: Scope) -> list[Tensor]:
        """The items that the iteration has added, as the loop's stacked outputs."""
        self.segment = segment = lists.packed(self.added) if self.added else None
        if segment is None:
            return []
        self.aliases = self.aliased(segment, state, nexts, scope)
        parts = (x for x in (*segment.rows, segment.valid) if x is not None)
        with lists.bookkeeping():
            return [x[0] if _is_one(x) else x for x in parts]

    def aliased(
        self, segment: ListSegment, state: list[Tensor], nexts: list[Tensor], scope: Scope
    ) -> _Aliases:
        """What the items of `segment` could alias. Refuses the loop if it writes to any of that."""
        tracer = active()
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
        lists.require_visible(segment, scope.parent, self.sites)
        # Only a tensor that the iteration itself has made is sure to differ from the other items.
        starts = {start for start, _ in pairs}
        repeats = bool(outer) or any(s.has_aliased_rows or s in starts for s in shared)
        return _Aliases(carries, outer, repeats)

    def finish(self, init: list[Tensor], state: list[Tensor], stacks: Iterator[Tensor]) -> None:
        """Put the emitted loop's stacked outputs into the list."""
        tracer, segment = active(), self.segment
        if segment is None or self.layout is None:
            return
        parts = (x for x in (*segment.rows, segment.valid) if x is not None)
        with lists.bookkeeping():
            flat = [next(stacks) if _is_one(x) else next(stacks).flatten(0, 1) for x in parts]
        rows, valid = flat[: len(segment.rows)], None if segment.valid is None else flat[-1]
        carries, shared, repeats = self.aliases
        shared += (tracer.storage(ends[i]) for i in carries for ends in (init, state))
        for x in rows:
            branches.note_may_alias(tracer, x, shared)
            if repeats:
                tracer.storage(x).note_aliased_rows()
        added = [ListSegment(segment.abstract, rows, valid, segment.sites | self.sites)]
        if isinstance(n := self.loop.trip_count, SymbolicScalar) and index_bounds.limit(n.value):
            tracer.staging.bounded_loops |= {self.loop.site}
        self.put(lists.backwards(added) if self.layout.at_front else added)


def _is_one(rows: Tensor) -> bool:
    return not isinstance(rows.shape[0], torch.SymInt) and rows.shape[0] == 1

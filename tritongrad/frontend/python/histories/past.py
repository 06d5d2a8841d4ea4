"""What an iteration can read of the items that a list held when the iteration began.

    ys = [a, b]                             scan carries(%y1 = %b, %y2 = %a) {
    for x in xs:                                %y = add %y1, %y2
        ys.append(ys[-1] + ys[-2])              yield carries(%y, %y1) ys(%y)
                                            }

A loop carries only as much of its list as the body reads, which a `Layout` states:

    ys[-2], ys[t - 1]       a short, fixed distance from the end: one rotating carry for each item
    ys[-100]                a distance that has a bound: a ring buffer
    ys[j], stack(ys)        any item: a buffer with a row for every item that the list will hold

A read that the layout cannot serve raises `NeedsLayout`, and the body is traced again.

Here a list always grows at its end. One that grows at its front is handed over reversed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tritongrad.frontend.checks import emit, index_bounds
from tritongrad.frontend.python.values import abstract_values, frozen, lists
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict
from tritongrad.frontend.python.values.lists import ListSegment, bookkeeping
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.decisions import LoopSite, Retrace
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Value, build

MOST_ROTATED = 16  # items at a greater distance are kept in a buffer
LONGEST_RING = 2**16


@dataclass(frozen=True, eq=False)
class Layout:
    """How a loop carries a list that it adds to."""

    at_front: bool = False
    # How many items an iteration adds: exactly, and at most. Either may be unknown.
    stride: int | None = None
    most: int | None = None
    item: Any = ANY  # the abstract value of the items that can be read
    is_mixed: bool = False  # there is none
    depth: int = 0  # how many of the last items are rotating carries
    ring: int = 0  # how many are in a ring buffer
    is_whole: bool = False  # whether the buffer keeps all items
    is_counted: bool = False  # whether their number is a carry
    axis: int = 0  # along which a tensor grows, if the items are its rows


class NeedsLayout(Retrace):
    """Ends a trace of the body of the loop that `past` belongs to."""

    def __init__(self, past: Past, layout: Layout) -> None:
        self.past, self.layout = past, layout


class Carried(NamedTuple):
    """The state of one list between two iterations."""

    recent: Sequence[Any]  # the last item comes first
    buffers: Sequence[Tensor]  # one for each leaf of an item
    added: Any  # how many items this loop has added, if that is known


class OwningLoop(NamedTuple):
    site: LoopSite
    sites: frozenset[LoopSite]  # that site, if the loop could be unrolled
    trip_count: Any  # or a bound on it, or None


class Past:
    """The items of a list at the start of an iteration. A `ListSegment` marks where they end."""

    def __init__(
        self, layout: Layout, prefix: Sequence[Any], carried: Carried, loop: OwningLoop
    ) -> None:
        """`prefix` has the entries from before the loop."""
        self.layout, self.prefix, self.carried = layout, prefix, carried
        self.site, self.sites, self.trip_count = loop
        self.is_measured = False  # whether the program has asked a growing tensor for its size

    def need(self, **changes: Any) -> NoReturn:
        raise NeedsLayout(self, replace(self.layout, **changes))

    def refuse_mixed(self) -> NoReturn:
        cause = "this loop reads a list that it appends to, and the items are not all alike"
        emit.refuse(cause, "Give them one structure, shape and dtype.", self.sites)

    @property
    def count(self) -> Any:
        """How many items the earlier iterations have added."""
        return self.need(is_counted=True) if self.carried.added is None else self.carried.added

    def recent(self, distance: int) -> Any:
        if distance <= len(self.carried.recent):
            return self.carried.recent[distance - 1]
        if self.layout.is_mixed:
            self.refuse_mixed()
        if not self.prefix and self.sites:
            # With the first iteration peeled, a test for an empty list leaves the loop.
            emit.refuse("this loop reads a list that starts empty", "Give it an item.", self.sites)
        return self.need(depth=distance)

    def rows(self, added: Sequence[Any], distances: Value, reach: Any) -> ListSegment:
        """The items at these `distances` from the end, once this iteration has `added` some.

        No distance that matters is above `reach`. Where there is no item, a row is arbitrary.
        """
        self.require_buffer(reach)
        buffers, count = self.pushed(added)
        slots = self.slots(build.broadcast(count, distances.shape, ()) - distances)
        tracer = active()
        with bookkeeping():
            rows = [tracer.wrap(build.gather(tracer.read(x), [slots]), x.device) for x in buffers]
        frozen.freeze(rows, self.sites)
        return ListSegment(self.layout.item, rows, None, self.sites)

    def whole(self, added: Sequence[Any]) -> ListSegment:
        """All items, as rows along an axis whose length is known only at run time."""
        self.require_buffer(None)
        buffers, count = self.pushed(added)
        length = SymbolicScalar(count, self.sites) + lists.length(self.prefix)
        with bookkeeping():
            rows = [x[:length] for x in buffers]
        frozen.freeze(rows, self.sites)
        return ListSegment(self.layout.item, rows, None, self.sites)

    def settled(self, items: Sequence[Any]) -> list[Any]:
        """The list `items`, which holds this marker, as one segment."""
        found = open_past(lists.mirrored(items) if self.layout.at_front else [*items])
        whole = [found[0].whole(found[1])] if found else lists.refuse(items)
        return lists.backwards(whole) if self.layout.at_front else whole

    def require_buffer(self, reach: Any) -> None:
        layout = self.layout
        is_bounded = reach is not None and reach <= LONGEST_RING
        if layout.is_whole or (is_bounded and max(reach, 1) <= layout.ring):
            return
        rows = capacity(layout, self.prefix, self.trip_count)
        changes = {"is_counted": layout.stride is None, "item": self.widened([], layout.item)}
        if is_bounded and (rows is None or 2 * reach < active().sizes.example(rows)):
            self.need(ring=max(reach, 1), **changes)
        if layout.most is None:
            cause = "this loop may read any item of a list to which it adds a varying number"
            emit.refuse(cause, "Add a fixed number of items on each iteration.", self.sites)
        if rows is None:
            emit.refuse(
                "this loop may read any item of a list that it appends to, and that list's length "
                "has no bound that is known before the loop",
                "Use a `for` over a range, with a `break`, or count from the list's end.",
                self.sites,
            )
        self.need(is_whole=True, **changes)

    def widened(self, entries: Sequence[Any], abstract: Any) -> Any:
        """The abstract value of a buffer's row, which must cover `entries` and `abstract`."""
        try:
            if self.layout.is_mixed:
                raise Conflict
            general = abstract_values.generalize(abstract, constants=True)
            return functools.reduce(abstract_values.join, map(lists.kind_of, entries), general)
        except Conflict:
            self.refuse_mixed()

    def slots(self, positions: Value) -> Value:
        """The buffer's rows for these items. Position 0 is the first item that this loop adds."""
        if not self.layout.is_whole:
            ring = self.layout.ring
            return build.apply("rem", build.apply("max", positions + ring, 0), ring)
        sizes, shape = active().sizes, positions.shape
        start, rows = lists.length(self.prefix), self.carried.buffers[0].shape[0]
        first, last = (build.broadcast(build.size(sizes.dim(n)), shape, ()) for n in (start, rows))
        return build.apply("min", build.apply("max", positions + first, 0), last - 1)

    @bookkeeping()
    def pushed(self, added: Sequence[Any]) -> tuple[list[Tensor], Value]:
        """The buffers and the count, with the entries `added`."""
        tracer, layout = active(), self.layout
        if (item := self.widened(added, layout.item)) is not layout.item:
            self.need(item=item)
        if layout.stride is not None and lists.fixed_length(added) is None:
            self.need(stride=None, depth=0, is_counted=True)
        values = [*map(tracer.read, self.carried.buffers)]
        count = SymbolicScalar.lift(self.count).value
        for entry in added:
            if type(entry) is ListSegment:
                rows = lists.rows_like(entry, item)
                slots, count = self.slots_of_segment(entry, count)
            else:
                rows = [*abstract_values.flatten(entry, item)]
                slots, count = self.slots(count), count + 1
            frozen.freeze(rows, self.sites)
            news = (build.cast(tracer.read(x), y.dtype) for x, y in zip(rows, values, strict=True))
            values = [
                build.scatter("set", x, new, [slots]) for x, new in zip(values, news, strict=True)
            ]
        pairs = zip(values, self.carried.buffers, strict=True)
        return [tracer.wrap(value, x.device) for value, x in pairs], count

    def slots_of_segment(self, segment: ListSegment, count: Value) -> tuple[Value, Value]:
        """Where a segment's rows go, and the new count. The last row takes what is not kept."""
        tracer = active()
        valid = lists.all_valid(segment.rows[0], segment.valid)
        ranks, total = (valid.cumsum(0) if len(valid) != 1 else valid.long()), valid.sum()
        is_kept = valid if self.layout.is_whole else valid & (ranks + self.layout.ring > total)
        shape = tracer.read(valid).shape
        slots = self.slots(build.broadcast(count, shape, ()) + tracer.read(ranks) - 1)
        spare = build.size(tracer.sizes.dim(self.carried.buffers[0].shape[0] - 1))
        slots = build.select(tracer.read(is_kept), slots, build.broadcast(spare, shape, ()))
        return slots, count + tracer.read(total)


def capacity(layout: Layout, prefix: Sequence[Any], trip_count: Any) -> Any:
    """The most items that a list can come to hold, or None if the host does not know a bound."""
    if layout.most is None or isinstance(trip_count, SymbolicScalar | None):
        return None
    if any(type(x) is ListSegment and not x.rows for x in prefix):
        return None
    rows = sum(x.rows[0].shape[0] if type(x) is ListSegment else 1 for x in prefix)
    is_known = active().sizes.is_known(rows) and not isinstance(
        lists.length(prefix), SymbolicScalar
    )
    return rows + trip_count * layout.most if is_known else None


@bookkeeping()
def first_buffers(layout: Layout, prefix: Sequence[Any], loop: OwningLoop) -> list[Tensor]:
    """The buffers before the first iteration. Each has a spare row if the stride is not fixed."""
    if not layout.is_whole and not layout.ring:
        return []
    blanks = [*abstract_values.flatten(ANY, layout.item)]
    starts, spare = [x[None][:0] for x in blanks], int(layout.stride is None or not layout.most)
    if prefix:
        kept = (
            lists.dense(prefix) if layout.is_whole else last_rows(prefix, layout.ring, loop.sites)
        )
        starts = lists.rows_like(kept, layout.item)
        frozen.freeze(starts, loop.sites)
    size = capacity(layout, prefix, loop.trip_count) if layout.is_whole else layout.ring
    return [torch.cat([x, x.new_zeros(size + spare - x.shape[0], *x.shape[1:])]) for x in starts]


def open_past(entries: Sequence[Any]) -> tuple[Past, Sequence[Any]] | None:
    """The innermost loop's `Past` among the `entries`, and what its iteration has added since."""
    for i in reversed(range(len(entries))):
        if type(entries[i]) is ListSegment and (past := entries[i].past):
            if len(past.prefix) != i or any(map(operator.is_not, past.prefix, entries)):
                lists.refuse(entries)
            return past, entries[i + 1 :]
    return None


def from_end(entries: Sequence[Any], distance: int) -> Any:
    """`entries[-distance]`, with no check that there is such an item."""
    left = distance
    for entry in reversed(entries):
        if type(entry) is not ListSegment:
            if left == 1:
                return entry
            left -= 1
        elif entry.past and entry.past.layout.stride is not None and left <= MOST_ROTATED:
            open_past(entries)
            return entry.past.recent(left)
        elif (count := lists.fixed_length([entry])) is None:
            return at_distance(entries, distance)
        elif left <= count:
            return entry.item(count - left)
        else:
            left -= count
    return ANY


def at_distance(entries: Sequence[Any], distance: Any) -> Any:
    """Like `from_end`, but from a buffer, so that `distance` may be known only at run time."""
    if not (found := open_past(entries)):
        return last_rows(entries, distance, lists.sites_of(entries)).item(0)
    value = SymbolicScalar.lift(distance).value
    reach = index_bounds.most(index_bounds.polynomial(value))
    return found[0].rows(found[1], value, reach).item(None)


@bookkeeping()
def last_rows(entries: Sequence[Any], count: int, sites: frozenset[LoopSite]) -> ListSegment:
    """The last `count` items. If there are fewer, the first rows are arbitrary."""
    plain = [i for i, entry in enumerate(entries) if type(entry) is not ListSegment]
    start = plain[-count] if len(plain) >= count else 0
    if lists.is_growing(entries[start:]) and (found := open_past(entries)):
        return found[0].rows(found[1], count - build.iota((count,)), count)
    segment = lists.dense(entries[start:])
    frozen.freeze(segment.rows, sites)
    padded = (torch.cat([x.new_zeros(count, *x.shape[1:]), x]) for x in segment.rows)
    rows = [x[torch.arange(count, device=x.device) + (x.shape[0] - count)] for x in padded]
    frozen.freeze(rows, sites)
    return replace(segment, rows=rows)

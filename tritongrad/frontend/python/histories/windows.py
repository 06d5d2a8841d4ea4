"""Slices of a list that an enclosing loop is adding to.

ys[-3:], ys[t : t + 3]      a few items, each a rotating carry
ys[-100:]                   rows of a ring buffer
ys[:-1], ys[t // 2 :]       rows of a buffer, whose number is known only at run time
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritongrad.frontend.checks import index_bounds
from tritongrad.frontend.python.histories import past, warm_up
from tritongrad.frontend.python.histories.positions import (
    form_of,
    is_plain,
    least_of,
    oriented,
    site_of,
)
from tritongrad.frontend.python.values import lists
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build


def of_past(items: Sequence[Any], span: slice) -> list[Any]:
    entries, is_mirrored = oriented(items)
    if span.step not in (None, 1, -1) or (span.step == -1 and span != slice(None, None, -1)):
        lists.refuse(entries)
    if span.step == -1:
        return lists.backwards(lists.settled(items))
    start, stop = _head(items, span)
    if stop is not None:
        return [*items][start:stop]
    length = lists.length(entries)
    bounds = (span.start, 0), (span.stop, length)
    ends = [_position(x, default, length, site_of(entries)) for x, default in bounds]
    first, end = [length - x for x in reversed(ends)] if is_mirrored else ends
    found = _between(entries, first, end, length)
    return lists.backwards(found) if is_mirrored else found


def _head(items: Sequence[Any], span: slice) -> tuple[int, int | None]:
    """The bounds of `span`, if it ends before the first segment."""
    start, stop = 0 if span.start is None else span.start, span.stop
    is_fixed = type(start) is type(stop) is int and min(start, stop) >= 0
    return (start, stop) if is_fixed and (not stop or is_plain([*items], stop - 1)) else (0, None)


def _position(bound: Any, default: Any, length: Any, site: LoopSite) -> Any:
    """A slice's bound, counted from the start of the list but not yet clipped."""
    if bound is None or (least := least_of(bound)) >= 0:
        return default if bound is None else bound
    if least_of(-1 - bound) >= 0:
        return bound + length
    if isinstance(form_of(length - bound), int):
        warm_up.peel(site, -least)
    return symbolic_scalars.select(SymbolicScalar.lift(bound < 0), bound + length, bound)


def _between(entries: Sequence[Any], first: Any, end: Any, length: Any) -> list[Any]:
    """The items from position `first` up to `end`, as far as they exist."""
    found = past.open_past(entries)
    assert found
    source, added = found
    farthest, nearest = form_of(length - first), form_of(length - end)
    if isinstance(farthest, int) and isinstance(nearest, int):
        if (missing := -least_of(first)) > 0 and source.layout.stride:
            warm_up.peel(source.site, -(-missing // source.layout.stride))
        distances = range(farthest, max(nearest, 0), -1)
        if missing <= 0 and len(distances) <= past.MOST_ROTATED:
            return [past.from_end(entries, distance) for distance in distances]
        if missing <= 0:
            return [source.rows(added, farthest - build.iota((len(distances),)), farthest)]
    if form_of(first) == 0 and nearest == 0:
        return [source.whole(added)]
    reach = max(index_bounds.most(farthest), 1)
    first, end = (_clipped(x, length) for x in (first, end))
    source.require_buffer(reach)
    bound = source.carried.buffers[0].shape[0] if reach > past.LONGEST_RING else reach
    steps = build.iota((active().sizes.dim(bound),))
    gaps = build.broadcast(SymbolicScalar.lift(length - first).value, steps.shape, ()) - steps
    segment, count = source.rows(added, gaps, reach), _clipped(end - first, length)
    count = SymbolicScalar(SymbolicScalar.lift(count).value, source.sites)
    return [replace(segment, rows=[x[:count] for x in segment.rows])]


def _clipped(position: Any, length: Any) -> Any:
    if least_of(position) < 0:
        position = symbolic_scalars.select(SymbolicScalar.lift(position < 0), 0, position)
    if least_of(length - position) < 0:
        position = symbolic_scalars.select(SymbolicScalar.lift(position > length), length, position)
    return position

"""What `items[index]` does, if the list has segments or the index is known only at run time.

ys[-2], ys[t - 1]       in the loop that appends to `ys`: a carry (past.py)
ys[t]                   in a later loop, or of a plain list of tensors: a row of their stack
ys[t] = y               a write to a buffer (slots.py)
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from tritongrad.frontend.checks import emit, handlers, index_bounds
from tritongrad.frontend.phis import questions
from tritongrad.frontend.python.histories import past, slots, warm_up
from tritongrad.frontend.python.values import lists, tensor_lists
from tritongrad.frontend.python.values.lists import ListSegment, bookkeeping
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import refill
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.ir import Dim, build


def applies(items: Any, index: Any) -> bool:
    """Whether `items[index]` is for this module, and not for Python or a table of numbers."""
    if lists.has_segments(items):
        return True
    parts = (index.start, index.stop) if type(index) is slice else (index,)
    if type(items) not in (list, tuple):
        return False
    return any(map(_is_run_time, parts)) or (type(index) is int and _is_early(items, index))


def _is_early(items: Sequence[Any], index: int) -> bool:
    """Whether this may be the first trace of `if t >= 3: ys[-3]`, where `ys` is still too short."""
    if not items or -len(items) <= index < len(items):
        return False
    is_guarded = _may_be_a_first_trace() and bool(active().staging.conditions)
    return is_guarded and not handlers.catcher(IndexError)


def _may_be_a_first_trace() -> bool:
    tracer = current()
    return bool(tracer and tracer.staging.loops.keys() - tracer.decisions.unrolled.keys())


def _expect_growth(items: Sequence[Any]) -> None:
    """A loop's first trace sees a list as it was before the loop. Since a trace is discarded if it
    finds that the list grows, it may read any item for one that is missing. Otherwise it may not.
    """
    tracer = active()
    expected, sites = tracer.staging.expected_to_grow, [*tracer.staging.loops]
    expected[key := object()] = items, tracer.scope

    def check() -> None:
        if key in expected:
            cause = "this index or slice may reach past the end of its list"
            emit.refuse(cause, "Keep it within the list.", sites, tracer.pinned_location)

    questions.ask_later(tracer, check)


class Indexed:
    """Wraps a list in `items[...]`."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        found = get(self.items, index)
        return self.items[index] if found is NotImplemented else found

    def __setitem__(self, index: Any, value: Any) -> None:
        put(self.items, index, value)

    def __delitem__(self, index: Any) -> None:
        delete(self.items, index)


def _is_run_time(index: Any) -> bool:
    return isinstance(index, SymbolicScalar | Tensor)


def _number(index: Any) -> Any:
    """An index as an integer, which may be symbolic."""
    index = symbolic_scalars.host_constant(index)
    if isinstance(index, Tensor) and index.numel() == 1 and not index.is_floating_point():
        return SymbolicScalar.of(index, int)
    return index if symbolic_scalars.class_of(index) is int else operator.index(index)


def _form(number: Any) -> Dim:
    return number if type(number) is int else index_bounds.polynomial(_lifted(number).value)


def _lifted(number: Any) -> SymbolicScalar:
    return SymbolicScalar.lift(number)


def _least(number: Any) -> Any:
    return index_bounds.least(_form(number))


def put(items: Any, index: Any, value: Any) -> None:
    """`items[index] = value`."""
    if type(items) is not list or type(index) is slice:
        operator.setitem(lists.whole(items), index, value)
    elif (type(index) is int and is_plain(items, index)) or (
        not lists.has_segments(items) and tensor_lists.are_layers(items, _number(index))
    ):
        items[index] = value
    else:
        with active().at_user_line():
            slots.assign(items, _number(index), value)


def is_plain(entries: Sequence[Any], index: int) -> bool:
    """Whether Python's own count to `index` passes no segment."""
    passed = entries[index:] if index < 0 else entries[: index + 1]
    return not any(type(entry) is ListSegment for entry in passed)


def get(items: Any, index: Any) -> Any:
    """`items[index]`, or NotImplemented if it is a plain list that has no stack."""
    with active().at_user_line(), bookkeeping():
        if type(index) is not slice:
            return _item(items, _number(index))
        if type(items) not in (list, tuple):
            return NotImplemented
        found = _slice(items, index)
        return found if found is NotImplemented else type(items)(found)


def _item(items: Any, index: Any) -> Any:
    if not lists.has_segments(items):
        if type(index) is int and _is_early(items, index):
            _expect_growth(items)
            return items[-1]
        segment = tensor_lists.stacked(items, index)
        return NotImplemented if segment is None else segment.item(index)
    entries = [*items]
    if type(index) is int and is_plain(entries, index):
        return entries[index]
    if lists.is_growing(entries):
        return _earlier_item(entries, index)
    if type(index) is int:
        entries, span = _narrowed(entries, slice(index, None))
        index = SymbolicScalar(build.size(span.start))
    if len(items) == 1 and items[0].owner is items:
        return items[0].item(index)
    return lists.dense(entries, keeps_gaps=True).item(index)


def _oriented(entries: Sequence[Any]) -> tuple[list[Any], bool]:
    """The entries with the end that grows last, and whether that reverses them."""
    ends = {x.past.layout.at_front for x in entries if type(x) is ListSegment and x.past}
    if len(ends) > 1:
        lists.refuse(entries)
    return (lists.mirrored(entries), True) if True in ends else ([*entries], False)


def _site(entries: Sequence[Any]) -> LoopSite:
    site: LoopSite = lists.markers(entries)[-1].past.site
    return site


def _earlier_item(entries: Sequence[Any], index: Any) -> Any:
    """An item of a list that an enclosing loop is adding to."""
    entries, is_mirrored = _oriented(entries)
    index, length = -1 - index if is_mirrored else index, lists.length(entries)
    if _least(-1 - index) >= 0:
        distance = -index
    elif (least := _least(index)) >= 0:
        distance = length - index
    else:  # Python counts from the end for as long as the index is negative
        if isinstance(_form(length - index), int) and least >= -warm_up.SHORT:
            warm_up.peel(_site(entries), -least)
        distance = symbolic_scalars.select(_lifted(index < 0), -index, length - index)
    sites = lists.sites_of(entries)
    for gap in (distance - 1, length - distance):
        if _least(gap) < 0:
            emit.require(_lifted(gap).value >= 0, IndexError, "list index out of range", sites)
    form = _form(distance)
    if isinstance(form, int) and form > 0:
        return past.from_end(entries, form)
    return past.at_distance(entries, distance)


def _slice(items: Sequence[Any], span: slice) -> Any:
    bounds = (None if x is None else _number(x) for x in (span.start, span.stop))
    span = slice(*bounds, span.step)
    if not lists.has_segments(items):
        return _window_of_plain(items, span)
    if lists.is_growing(items):
        return _window_of_past(items, span)
    entries = lists.settled(items)
    if span == slice(None, None, -1):
        return lists.backwards(entries)
    entries, span = _narrowed(entries, span)
    if any(map(_is_run_time, (span.start, span.stop))) and _fits(span, lists.length(entries)):
        return _items_in(entries, span)
    segment = lists.dense(entries, keeps_gaps=True)
    is_set = None if segment.is_set is None else segment.is_set[span]
    return [replace(segment, rows=[x[span] for x in segment.rows], is_set=is_set)]


def _width(span: slice) -> int | None:
    """The length of a short window, if it is the same on every iteration."""
    if span.start is None or span.stop is None or span.step is not None:
        return None
    width = _form(span.stop - span.start)
    return width if isinstance(width, int) and 0 < width <= past.MOST_ROTATED else None


def _fits(span: slice, length: Any) -> bool:
    """Whether `span` is a short window that Python would never clip."""
    return bool(_width(span) and _least(span.start) >= 0 and _least(length - span.stop) >= 0)


def _items_in(items: Sequence[Any], span: slice) -> Any:
    found = [_item(items, span.start + i) for i in range(_width(span) or 0)]
    return NotImplemented if any(x is NotImplemented for x in found) else found


def _window_of_plain(items: Sequence[Any], span: slice) -> Any:
    if not any(map(_is_run_time, (span.start, span.stop))):
        return NotImplemented
    if _fits(span, len(items)):
        return _items_in(items, span)
    if not items or not _may_be_a_first_trace():
        return NotImplemented
    _expect_growth(items)
    return [items[-1]] * (_width(span) or 1)


def _window_of_past(items: Sequence[Any], span: slice) -> list[Any]:
    entries, is_mirrored = _oriented(items)
    if span.step not in (None, 1, -1) or (span.step == -1 and span != slice(None, None, -1)):
        lists.refuse(entries)
    if span.step == -1:
        return lists.backwards(lists.settled(items))
    start, stop = _head(items, span)
    if stop is not None:
        return [*items][start:stop]
    length = lists.length(entries)
    bounds = (span.start, 0), (span.stop, length)
    ends = [_position(x, default, length, _site(entries)) for x, default in bounds]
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
    if bound is None or (least := _least(bound)) >= 0:
        return default if bound is None else bound
    if _least(-1 - bound) >= 0:
        return bound + length
    if isinstance(_form(length - bound), int):
        warm_up.peel(site, -least)
    return symbolic_scalars.select(_lifted(bound < 0), bound + length, bound)


def _between(entries: Sequence[Any], first: Any, end: Any, length: Any) -> list[Any]:
    """The items from position `first` up to `end`, as far as they exist."""
    found = past.open_past(entries)
    assert found
    source, added = found
    farthest, nearest = _form(length - first), _form(length - end)
    if isinstance(farthest, int) and isinstance(nearest, int):
        if (missing := -_least(first)) > 0 and source.layout.stride:
            warm_up.peel(source.site, -(-missing // source.layout.stride))
        distances = range(farthest, max(nearest, 0), -1)
        if missing <= 0 and len(distances) <= past.MOST_ROTATED:
            return [past.from_end(entries, distance) for distance in distances]
        if missing <= 0:
            return [source.rows(added, farthest - build.iota((len(distances),)), farthest)]
    if _form(first) == 0 and nearest == 0:
        return [source.whole(added)]
    reach = index_bounds.most(farthest)
    first, end = (_clipped(x, length) for x in (first, end))
    source.require_buffer(reach)
    bound = source.carried.buffers[0].shape[0] if reach > past.LONGEST_RING else reach
    steps = build.iota((active().sizes.dim(bound),))
    distances = build.broadcast(_lifted(length - first).value, steps.shape, ()) - steps
    segment, count = source.rows(added, distances, reach), _clipped(end - first, length)
    count = SymbolicScalar(_lifted(count).value, source.sites)
    return [replace(segment, rows=[x[:count] for x in segment.rows])]


def _clipped(position: Any, length: Any) -> Any:
    if _least(position) < 0:
        position = symbolic_scalars.select(_lifted(position < 0), 0, position)
    if _least(length - position) < 0:
        position = symbolic_scalars.select(_lifted(position > length), length, position)
    return position


def is_new(items: Sequence[Any], index: int) -> bool:
    """Whether `items[index]` is an item that the present iteration has added."""
    entries, is_mirrored = _oriented(items)
    index = -1 - index if is_mirrored else index
    return index < 0 and is_plain(entries, index)


def delete(items: Any, index: Any) -> None:
    """`del items[index]`."""
    if not lists.has_segments(items):
        del items[index]
    elif lists.is_growing(items) and not (type(index) is int and is_new(items, index)):
        refuse_removal(items)
    elif type(index) is int and is_plain([*items], index):
        del items[index]
    elif type(index) is int and index in (0, -1):
        refill(items, _slice([*items], slice(None, -1) if index else slice(1, None)))
    else:
        lists.refuse(items)


def refuse_removal(items: Sequence[Any]) -> NoReturn:
    """A loop drops items of a list that it appends to. Soon the list's length may be constant."""
    warm_up.peel(_site(items))
    emit.refuse(
        "this loop appends to a list and removes from it, and the list's length does not settle",
        "Start it with as many items as it will keep.",
        lists.sites_of(items),
    )


def _narrowed(entries: Sequence[Any], span: slice) -> tuple[Sequence[Any], slice]:
    """Drop the entries outside `span`, so that they get no gradient, and adjust `span`."""
    start, stop, last = span.start, span.stop, entries[-1]
    if type(start) is not int or type(stop) not in (int, type(None)) or span.step is not None:
        return entries, span
    ends_by_start = stop is not None and stop >= 0
    if start < 0:
        if (
            len(entries) == 1
            or ends_by_start
            or type(last) is not ListSegment
            or last.valid is not None
        ):
            return entries, span
        count = last.rows[0].shape[0] if last.rows else 0
        return [last] if active().sizes.is_known(count) and count >= -start else entries, span
    skipped = min(start, next(i for i, entry in enumerate(entries) if type(entry) is ListSegment))
    return entries[skipped:], slice(
        start - skipped, max(stop - skipped, 0) if ends_by_start else stop
    )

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

from tritongrad.frontend.checks import emit, handlers
from tritongrad.frontend.phis import questions
from tritongrad.frontend.python.histories import past, slots, warm_up, windows
from tritongrad.frontend.python.histories.positions import (
    as_integer,
    form_of,
    is_plain,
    is_run_time,
    least_of,
    oriented,
    site_of,
    steady_distance,
)
from tritongrad.frontend.python.values import lists, tensor_lists
from tritongrad.frontend.python.values.lists import ListSegment, bookkeeping
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import refill
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.ir import build


def applies(items: Any, index: Any) -> bool:
    """Whether `items[index]` is for this module, and not for Python or a table of numbers."""
    if lists.has_segments(items):
        return True
    parts = (index.start, index.stop) if type(index) is slice else (index,)
    if type(items) not in (list, tuple):
        return False
    return any(map(is_run_time, parts)) or (type(index) is int and _is_early(items, index))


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


def put(items: Any, index: Any, value: Any) -> None:
    """`items[index] = value`."""
    if type(items) is not list or type(index) is slice:
        operator.setitem(lists.whole(items), index, value)
    elif (type(index) is int and is_plain(items, index)) or (
        not lists.has_segments(items) and tensor_lists.are_layers(items, as_integer(index))
    ):
        items[index] = value
    else:
        with active().at_user_line():
            slots.assign(items, as_integer(index), value)


def get(items: Any, index: Any) -> Any:
    """`items[index]`, or NotImplemented if it is a plain list that has no stack."""
    with active().at_user_line(), bookkeeping():
        if type(index) is not slice:
            return _item(items, as_integer(index))
        if type(items) not in (list, tuple):
            return NotImplemented
        found = _slice(items, index)
        return found if found is NotImplemented else type(items)(found)


def _item(items: Any, index: Any) -> Any:
    if not lists.has_segments(items):
        if type(index) is int and _is_early(items, index):
            _expect_growth(items)
            return items[-1]
        if pieces := active().staging.split_pieces.get(id(items)):
            return pieces.at(index)
        segment = tensor_lists.stacked(items, index)
        return NotImplemented if segment is None else segment.item(index)
    entries: Sequence[Any] = [*items]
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


def _earlier_item(entries: Sequence[Any], index: Any) -> Any:
    """An item of a list that an enclosing loop is adding to."""
    entries, is_mirrored = oriented(entries)
    index, length = -1 - index if is_mirrored else index, lists.length(entries)
    if steady := steady_distance(index, length):
        index = length - steady
    if least_of(-1 - index) >= 0:
        distance = -index
    elif (least := least_of(index)) >= 0:
        distance = length - index
    else:  # Python counts from the end for as long as the index is negative
        if isinstance(form_of(length - index), int) and least >= -warm_up.SHORT:
            warm_up.peel(site_of(entries), -least)
        distance = symbolic_scalars.select(SymbolicScalar.lift(index < 0), -index, length - index)
    sites = lists.sites_of(entries)
    for gap in (distance - 1, length - distance):
        if least_of(gap) < 0:
            exists = SymbolicScalar.lift(gap).value >= 0
            emit.require(exists, IndexError, "list index out of range", sites)
    form = form_of(distance)
    if isinstance(form, int) and form > 0:
        return past.from_end(entries, form)
    return past.at_distance(entries, distance)


def _slice(items: Sequence[Any], span: slice) -> Any:
    start, stop = (None if x is None else as_integer(x) for x in (span.start, span.stop))
    span = slice(start, stop, span.step)
    if not lists.has_segments(items):
        return _window_of_plain(items, span)
    if lists.is_growing(items):
        return windows.of_past(items, span)
    entries = lists.settled(items)
    if span == slice(None, None, -1):
        return lists.backwards(entries)
    entries, span = _narrowed(entries, span)
    if any(map(is_run_time, (span.start, span.stop))) and _fits(span, lists.length(entries)):
        return _items_in(entries, span)
    segment = lists.dense(entries, keeps_gaps=True)
    is_set = None if segment.is_set is None else segment.is_set[span]
    return [replace(segment, rows=[x[span] for x in segment.rows], is_set=is_set)]


def _width(span: slice) -> int | None:
    """The length of a short window, if it is the same on every iteration."""
    if span.start is None or span.stop is None or span.step is not None:
        return None
    width = form_of(span.stop - span.start)
    return width if isinstance(width, int) and 0 < width <= past.MOST_ROTATED else None


def _fits(span: slice, length: Any) -> bool:
    """Whether `span` is a short window that Python would never clip."""
    return bool(_width(span) and least_of(span.start) >= 0 and least_of(length - span.stop) >= 0)


def _items_in(items: Sequence[Any], span: slice) -> Any:
    found = [_item(items, span.start + i) for i in range(_width(span) or 0)]
    return NotImplemented if any(x is NotImplemented for x in found) else found


def _window_of_plain(items: Sequence[Any], span: slice) -> Any:
    if not any(map(is_run_time, (span.start, span.stop))):
        return NotImplemented
    if _fits(span, len(items)):
        return _items_in(items, span)
    if not items or not _may_be_a_first_trace():
        return NotImplemented
    _expect_growth(items)
    return [items[-1]] * (_width(span) or 1)


def is_new(items: Sequence[Any], index: int) -> bool:
    """Whether `items[index]` is an item that the present iteration has added."""
    entries, is_mirrored = oriented(items)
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
    warm_up.peel(site_of(items))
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

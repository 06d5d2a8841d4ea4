"""Python lists that a staged loop or branch appends to.

    ys = [h]
    for x in xs:                    ys is now [h, ListSegment(rows=f32[T, 3])]
        ys.append(h := h + x)
    torch.stack(ys)                 cat([h[None], rows])

The list stays the user's own object. One `ListSegment` in it represents all the items that a loop
added, as the rows of stacked tensors. Rewritten code asks this module before it measures, indexes
or passes on a list.

In eager mode, storing or fetching an item runs no op, so the item keeps its autograd history, its
dtype and its memory. The torch calls that imitate those steps run under `bookkeeping`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.frontend.aten import preconditions
from tritongrad.frontend.checks import emit, integer_overflow
from tritongrad.frontend.phis import tensor_attributes
from tritongrad.frontend.python.values import abstract_values, copies
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict, Leaf
from tritongrad.frontend.regions.branches import may_alias_set, note_may_alias
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Broadcasted
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Size, build
from tritongrad.ir.types import INDEX


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """The user's grad mode and autocast do not apply in this block."""
    with torch.enable_grad(), torch_modes.without_autocast():
        yield


@dataclass(frozen=True, eq=False, repr=False)
class ListSegment(abstract_values.RegionLocal):
    """Consecutive items of a list, whose number may be known only at run time."""

    abstract: Any  # the abstract value of one item
    rows: Sequence[Tensor]  # one stacked tensor for each leaf; empty inside the loop
    valid: Tensor | None  # which rows are items, if a branch decides that
    sites: frozenset[LoopSite]
    # Inside the loop that appends it: the list's last item so far, and the number of items so far
    # if every iteration adds the same number.
    last: Any = ANY
    count: SymbolicScalar | None = None

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "_fields":
            raise AttributeError(name)
        refuse([self])

    def _looked_at(self, *_: Any) -> NoReturn:
        refuse([self])

    __repr__ = __eq__ = __hash__ = __iter__ = __reduce_ex__ = _looked_at

    @bookkeeping()
    def item(self, position: Any) -> Any:
        tensors = [rows[position] for rows in self.rows]
        for x in tensors:
            tensor_attributes.note_item(active(), x, self.sites)
        item = abstract_values.unflatten(self.abstract, iter(tensors), self.sites)
        copies.watch(abstract_values.copied(item, self.abstract), self.sites)
        return item


def has_segments(x: Any) -> bool:
    return (
        type(x) in (list, tuple)
        and active().staging.has_segments
        and any(type(e) is ListSegment for e in x)
    )


def refuse(entries: Sequence[Any]) -> NoReturn:
    emit.refuse(
        "this use of a list that a compiled loop or branch appends to is not supported",
        "After the loop, pass it to torch.stack or torch.cat, index it, or loop over it.",
        (site for entry in entries if type(entry) is ListSegment for site in entry.sites),
    )


def whole(x: Any, depth: int = 1) -> Any:
    """Return `x`, unless it holds a segment, which the caller would mistake for an item."""
    for part in x if depth > 1 and type(x) in (list, tuple) else ():
        whole(part, depth - 1)
    return refuse(x) if has_segments(x) else x


def packed(entries: Sequence[Any]) -> ListSegment:
    """Join `entries`, which are items and segments, into one segment."""
    try:
        return _pack(entries)
    except Conflict:
        emit.refuse(
            "the items that a compiled loop or branch appends to a list are not all alike",
            "Append tensors or numbers, or tuples of them, of one shape.",
            (site for entry in entries if type(entry) is ListSegment for site in entry.sites),
        )


@bookkeeping()
def _pack(entries: Sequence[Any]) -> ListSegment:
    tracer = active()
    tracer.staging.has_segments = True
    segments = [entry for entry in entries if type(entry) is ListSegment]
    if any(not segment.rows for segment in segments):
        refuse(segments)
    shapes = (
        e.abstract if type(e) is ListSegment else abstract_values.generalize(e, constants=True)
        for e in entries
    )
    abstract = functools.reduce(abstract_values.join, shapes)
    likes = list(abstract_values.flatten(ANY, abstract))
    parts, masks = [], []
    for entry in entries:
        is_segment = type(entry) is ListSegment
        rows = (
            entry.rows if is_segment else [*map(_as_row, abstract_values.flatten(entry, abstract))]
        )
        if not rows or [x.ndim - 1 for x in rows] != [x.ndim for x in likes]:
            raise Conflict
        parts.append([x.to(like.device, like.dtype) for x, like in zip(rows, likes, strict=True)])
        masks.append(entry.valid if is_segment else None)
        copies.watch(() if is_segment else abstract_values.copied(entry, abstract), frozenset())
    joined = [xs[0] if len(xs) == 1 else torch.cat(xs) for xs in zip(*parts, strict=True)]
    for rows_of_leaf, xs in zip(joined, zip(*parts, strict=True), strict=True):
        storages = [tracer.alias(x).storage for x in xs]
        shared = [x for storage in storages for x in may_alias_set(storage)]
        if len({*shared}) < len(shared):
            tracer.storage(rows_of_leaf).note_aliased_rows()
        note_may_alias(tracer, rows_of_leaf, storages)
    valid = None
    if any(mask is not None for mask in masks):
        valid = torch.cat([*map(all_valid, (xs[0] for xs in parts), masks)])
    return ListSegment(
        abstract, joined, valid, frozenset(site for segment in segments for site in segment.sites)
    )


def _as_row(x: Tensor) -> Tensor:
    tensor_attributes.note_appended(active(), x)
    return x[None]


def all_valid(rows: Tensor, valid: Tensor | None = None) -> Tensor:
    return rows.new_ones(rows.shape[0], dtype=torch.bool) if valid is None else valid


@bookkeeping()
def dense(entries: Sequence[Any]) -> ListSegment:
    """Like `packed`, but without the rows that are not valid, so that row i is item i."""
    tracer = active()
    with tracer.at_user_line():
        segment = packed(entries)
        if segment.valid is None:
            return segment
        # Each valid row moves to its rank among the valid rows. The others all go to one spare row.
        valid, loop = (
            tracer.read(segment.valid),
            build.LoopBuilder(tracer.read(segment.valid).shape[0]),
        )
        before = loop.carry(build.size(0), "count")
        with build.block(loop.ops):
            count = loop.advance(before, before + build.cast(loop.scan(valid), torch.int64))
        places = loop.stack(before)
        loop.finish()
        places = build.select(valid, places, build.broadcast(count, valid.shape, ()))
        blank = build.zeros(INDEX.stacked(Size.of(count) + 1))
        origins = build.scatter("add", blank, build.iota(valid.shape), [places])
        origins = build.narrow(origins, 0, 0, Size.of(count))
        rows = [
            tracer.wrap(build.gather(tracer.read(x), [origins]), x.device) for x in segment.rows
        ]
    return replace(_rearranged(segment, rows), valid=None)


def _rearranged(segment: ListSegment, rows: Sequence[Tensor]) -> ListSegment:
    """`segment` with new `rows`, which are copies but represent the same eager tensors."""
    for new, old in zip(rows, segment.rows, strict=True):
        note_may_alias(active(), new, [active().storage(old)])
    return replace(segment, rows=rows)


def length(entries: Sequence[Any]) -> Any:
    """`len(entries)`, with each segment counted by its items."""

    def count(segment: ListSegment) -> Any:
        if not segment.rows:
            return refuse([segment]) if segment.count is None else segment.count
        return (
            segment.rows[0].shape[0]
            if segment.valid is None
            else SymbolicScalar.of(segment.valid.sum())
        )

    return sum(count(entry) if type(entry) is ListSegment else 1 for entry in entries)


@bookkeeping()
def backwards(entries: Sequence[Any]) -> list[Any]:
    """`entries[::-1]`, with each segment reversed too."""

    def flip(segment: ListSegment) -> ListSegment:
        valid = None if segment.valid is None else segment.valid.flip(0)
        rows = [x.flip(0) for x in segment.rows or refuse([segment])]
        return replace(_rearranged(segment, rows), valid=valid)

    return [flip(entry) if type(entry) is ListSegment else entry for entry in reversed(entries)]


class Indexed:
    """Wraps a list that has segments in `list[...]`."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries

    @bookkeeping()
    def __getitem__(self, index: Any) -> Any:
        entries = self.entries
        if isinstance(index, slice):
            if index == slice(None, None, -1):
                return backwards(entries)
            entries, index = _narrowed(entries, index)
            segment = dense(entries)
            return [replace(segment, rows=[x[index] for x in segment.rows])]
        if type(index) is int:
            passed = entries[index:] if index < 0 else entries[: index + 1]
            if not any(type(entry) is ListSegment for entry in passed):
                return entries[index]
            if index == -1 and entries[-1].last is not ANY:
                return entries[-1].last
            entries, span = _narrowed(entries, slice(index, None))
            index = span.start
        return dense(entries).item(
            SymbolicScalar(build.size(index)) if type(index) is int else index
        )

    def __setitem__(self, *_: Any) -> NoReturn:
        refuse(self.entries)

    __delitem__ = __setitem__


def _narrowed(entries: list[Any], span: slice) -> tuple[list[Any], slice]:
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


def _tensors(entries: Sequence[Any]) -> Tensor:
    segment = dense(entries)
    if not isinstance(segment.abstract, Leaf) or not segment.abstract.device:
        refuse(entries)
    return segment.rows[0]


def _require_items(entries: Sequence[Any], join: Callable[..., Any]) -> None:
    """Raise at run time, as `join` would eagerly, if the list turns out to be empty."""
    if all(type(entry) is ListSegment for entry in entries):
        with active().at_user_line():
            has_items = SymbolicScalar.lift(length(entries)).value > 0
            sites = frozenset(site for segment in entries for site in segment.sites)
            emit.require(has_items, *preconditions.error_for_no_tensors(join), sites)


def _stack(tensors: list[Any], dim: int = 0, *, axis: int | None = None) -> Tensor:
    _require_items(tensors, torch.stack)
    rows = _tensors(tensors).movedim(0, dim if axis is None else axis)
    return rows.clone(memory_format=torch.contiguous_format)


def _cat(tensors: list[Any], dim: int = 0, *, axis: int | None = None) -> Tensor:
    def joined(segment: ListSegment) -> Tensor:
        rows = _tensors([segment])
        along = (dim if axis is None else axis) % (rows.ndim - 1)
        return rows.movedim(0, along).flatten(along, along + 1)

    _require_items(tensors, torch.cat)
    return torch.cat([joined(x) if type(x) is ListSegment else x for x in tensors], axis or dim)


def _tensor(data: list[Any], dtype: Any = None, device: Any = None) -> Tensor:
    segment = dense(data)
    if not isinstance(segment.abstract, Leaf):
        refuse(data)
    if any(n != 1 for n in segment.rows[0].shape[1:]):  # torch raises, unless there is no item
        refuse(data)
    is_float = segment.abstract.device is None and segment.rows[0].is_floating_point()
    if is_float and dtype is None and active().scalars.has_numpy_floats:
        refuse(data)
    dtype = dtype or (torch.get_default_dtype() if is_float else None)
    return segment.rows[0].detach().flatten().to(device=device, dtype=dtype, copy=True)


def _sum(entries: list[Any], start: Any = 0) -> Any:
    segment = dense(entries)
    if not isinstance(segment.abstract, Leaf):
        refuse(entries)
    total = segment.rows[0].sum(
        0, dtype=None if segment.rows[0].dtype == torch.bool else segment.rows[0].dtype
    )
    if not segment.abstract.device:
        if segment.rows[0].dtype == torch.int64:
            rough = SymbolicScalar.of(segment.rows[0].sum(0, dtype=torch.float64))
            with active().at_user_line():
                integer_overflow.check_against(rough.value, active().read(total))
        return start + SymbolicScalar.of(total)
    count = segment.rows[0].shape[0]
    if all(type(entry) is ListSegment for entry in entries) and not active().sizes.is_known(count):
        # The sum of no items is Python's 0.
        active().phis.broadcasted[active().storage(total).value] = Broadcasted(frozenset([int]))
    return start + total


def _reverse(entries: list[Any]) -> None:
    entries[:] = backwards(entries)


# The functions that accept a list with segments as their first argument, and their overrides.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{torch.stack: _stack, torch.tensor: _tensor, torch.as_tensor: _tensor},
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    **{len: length, sum: _sum, reversed: backwards, list.reverse: _reverse},
    **{fn: fn for fn in (list, tuple, isinstance, type, list.append, list.extend, list.copy)},
}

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

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.frontend.checks import emit
from tritongrad.frontend.phis import tensor_attributes
from tritongrad.frontend.python.values import abstract_values, copies, frozen
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict
from tritongrad.frontend.regions.branches import may_alias_set, note_may_alias
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Size, build
from tritongrad.ir.errors import UnsetItemError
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
    past: Any = None  # inside the loop that appends it, its `Past` (histories/past.py)
    is_set: Tensor | None = None  # which rows hold an item, if some may stand for None
    owner: list[Any] | None = None  # the list whose assignments write to the rows (slots.py)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "_fields":
            raise AttributeError(name)
        refuse([self])

    def _looked_at(self, *_: Any) -> NoReturn:
        refuse([self])

    __repr__ = __eq__ = __hash__ = __iter__ = __reduce_ex__ = _looked_at

    @bookkeeping()
    def item(self, position: Any) -> Any:
        """The item at `position`. With None, the `rows` have no axis for the items."""
        if self.is_set is not None:
            _require_set(self.is_set[position], self.sites)
        tensors = [rows if position is None else rows[position] for rows in self.rows]
        if self.owner is not None:  # a later assignment must not change the item
            frozen.freeze(tensors := [x.clone() for x in tensors], self.sites)
        for x in tensors:
            tensor_attributes.note_item(active(), x, self.sites)
        item = abstract_values.unflatten(self.abstract, iter(tensors), self.sites)
        copies.watch(abstract_values.copied(item, self.abstract), self.sites)
        return item


def _require_set(is_set: Tensor, sites: frozenset[LoopSite]) -> None:
    with active().at_user_line():
        message = "a list's item is read before a compiled loop has assigned it"
        emit.require(active().read(is_set), UnsetItemError, message, sites)


def has_segments(x: Any) -> bool:
    return (
        type(x) in (list, tuple, collections.deque)
        and active().staging.has_segments
        and any(type(e) is ListSegment for e in x)
    )


def markers(entries: Sequence[Any]) -> list[ListSegment]:
    """The segments that stand for the earlier iterations of a loop that is being traced."""
    return [x for x in entries if type(x) is ListSegment and x.past]


def is_growing(x: Any) -> bool:
    return has_segments(x) and bool(markers(x))


def sites_of(entries: Sequence[Any]) -> frozenset[LoopSite]:
    return frozenset(site for x in entries if type(x) is ListSegment for site in x.sites)


def kind_of(entry: Any) -> Any:
    """The abstract value of an item, or of a segment's items, with a leaf for each number."""
    is_segment = type(entry) is ListSegment
    return entry.abstract if is_segment else abstract_values.generalize(entry, constants=True)


def refuse(entries: Sequence[Any], use: str = "this use of") -> NoReturn:
    emit.refuse(
        f"{use} a list that a compiled loop or branch appends to is not supported",
        "After the loop, pass it to torch.stack or torch.cat, index it, or loop over it.",
        sites_of(entries),
    )


def whole(x: Any, depth: int = 1) -> Any:
    """Return `x`, unless it holds a segment, which the caller would mistake for an item."""
    for part in x if depth > 1 and type(x) in (list, tuple) else ():
        whole(part, depth - 1)
    return refuse(x) if has_segments(x) else x


def packed(entries: Sequence[Any], keeps_gaps: bool = False) -> ListSegment:
    """Join `entries`, which are items and segments, into one segment.

    A slot that was never assigned is an error at run time, unless the segment `keeps_gaps`.
    """
    try:
        segment = _pack(entries)
        if segment.is_set is None or keeps_gaps:
            return segment
        _require_set(segment.is_set, segment.sites)
        return replace(segment, is_set=None)
    except Conflict:
        emit.refuse(
            "the items that a compiled loop or branch appends to a list are not all alike",
            "Append tensors or numbers, or tuples of them, of one shape.",
            sites_of(entries),
        )


@bookkeeping()
def _pack(entries: Sequence[Any], abstract: Any = ANY) -> ListSegment:
    tracer = active()
    tracer.staging.has_segments = True
    segments = [entry for entry in entries if type(entry) is ListSegment]
    if any(not segment.rows or segment.owner is not None for segment in segments):
        refuse(segments)
    if abstract is ANY:
        abstract = functools.reduce(abstract_values.join, map(kind_of, entries))
    likes = list(abstract_values.flatten(ANY, abstract))
    parts = []
    for entry in entries:
        is_segment = type(entry) is ListSegment
        rows = (
            entry.rows if is_segment else [*map(_as_row, abstract_values.flatten(entry, abstract))]
        )
        if not rows or [x.ndim - 1 for x in rows] != [x.ndim for x in likes]:
            raise Conflict
        parts.append([x.to(like.device, like.dtype) for x, like in zip(rows, likes, strict=True)])
        copies.watch(() if is_segment else abstract_values.copied(entry, abstract), frozenset())
    joined = [xs[0] if len(xs) == 1 else torch.cat(xs) for xs in zip(*parts, strict=True)]
    for rows_of_leaf, xs in zip(joined, zip(*parts, strict=True), strict=True):
        storages = [tracer.alias(x).storage for x in xs]
        shared = [x for storage in storages for x in may_alias_set(storage)]
        if len({*shared}) < len(shared):
            tracer.storage(rows_of_leaf).note_aliased_rows()
        note_may_alias(tracer, rows_of_leaf, storages)

    def mask(name: str) -> Tensor | None:
        masks = [getattr(x, name) if type(x) is ListSegment else None for x in entries]
        if all(x is None for x in masks):
            return None
        return torch.cat([*map(all_valid, (xs[0] for xs in parts), masks)])

    return ListSegment(abstract, joined, mask("valid"), sites_of(entries), is_set=mask("is_set"))


@bookkeeping()
def with_gaps(entries: Sequence[Any], abstract: Any, sites: frozenset[LoopSite]) -> ListSegment:
    """Like `dense`, but an entry that `abstract` does not cover, such as None, leaves a gap."""

    def fits(entry: Any) -> bool:
        with contextlib.suppress(Conflict):
            return abstract_values.join(abstract, kind_of(entry)) is abstract
        return False

    def run_of(group: Iterator[Any]) -> Any:
        first, *others = group
        if not (is_set := fits(first)) and type(first) is ListSegment:
            refuse([replace(first, sites=first.sites | sites)])
        if is_set and (not others or type(first) is ListSegment):
            return [first, *others]
        active().staging.has_other_gaps |= not is_set and first is not None
        items = [*abstract_values.flatten(first if is_set else ANY, abstract)]
        frozen.freeze(items, sites)
        rows = [_as_row(x).expand(1 + len(others), *x.shape) for x in items]
        gaps = None if is_set else ~all_valid(rows[0])
        return [ListSegment(abstract, rows, None, sites, is_set=gaps)]

    runs = [x for _, group in itertools.groupby(entries, id) for x in run_of(group)]
    if not runs or any(type(x) is ListSegment and x.valid is not None for x in runs):
        refuse([*runs, ListSegment(None, (), None, sites)])
    return replace(_pack(runs, abstract), sites=sites_of(runs) | sites)


def rows_like(segment: ListSegment, abstract: Any) -> list[Tensor]:
    """The rows of `segment`, for the leaves of `abstract`, which covers its items."""
    try:
        return [*_pack([segment], abstract).rows]
    except Conflict:
        refuse([segment])


def settled(entries: Sequence[Any]) -> Sequence[Any]:
    """`entries` as they are now, with no segment that an enclosing loop goes on to change."""
    if found := markers(entries):
        return found[-1].past.settled(entries)  # type: ignore[no-any-return]
    if not any(type(x) is ListSegment and x.owner is entries for x in entries):
        return entries
    if len(entries) > 1:
        refuse(entries)
    with bookkeeping():
        rows, is_set = [x.clone() for x in entries[0].rows], entries[0].is_set
        frozen.freeze(rows, entries[0].sites)
        is_set = None if is_set is None else is_set.clone()
    return [replace(entries[0], rows=rows, is_set=is_set, owner=None)]


def require_visible(segment: ListSegment, scope: Scope | None, sites: frozenset[LoopSite]) -> None:
    """Refuse a segment that is to leave a region, if its length is known only inside."""
    tracer = active()
    try:
        abstract_values.check(abstract_values.generalize(tuple(segment.rows)), scope, strict=True)
    except Conflict:
        if bounded := tracer.staging.bounded_loops - tracer.decisions.masked:
            tracer.reconsider(replace(tracer.decisions, masked=tracer.decisions.masked | bounded))
        refuse([replace(segment, sites=sites)])


def _as_row(x: Tensor) -> Tensor:
    tensor_attributes.note_appended(active(), x)
    return x[None]


def all_valid(rows: Tensor, valid: Tensor | None = None) -> Tensor:
    return rows.new_ones(rows.shape[0], dtype=torch.bool) if valid is None else valid


@bookkeeping()
def dense(entries: Sequence[Any], keeps_gaps: bool = False) -> ListSegment:
    """Like `packed`, but without the rows that are not valid, so that row i is item i."""
    tracer = active()
    with tracer.at_user_line():
        segment = packed(entries, keeps_gaps and not any(map(_is_masked, entries)))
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


def _is_masked(entry: Any) -> bool:
    return type(entry) is ListSegment and entry.valid is not None


def _rearranged(segment: ListSegment, rows: Sequence[Tensor]) -> ListSegment:
    """`segment` with new `rows`, which are copies but represent the same eager tensors."""
    for new, old in zip(rows, segment.rows, strict=True):
        note_may_alias(active(), new, [active().storage(old)])
    return replace(segment, rows=rows)


def length(entries: Sequence[Any]) -> Any:
    """`len(entries)`, with each segment counted by its items."""

    def count(segment: ListSegment) -> Any:
        if not segment.rows:
            return segment.past.count
        return (
            segment.rows[0].shape[0]
            if segment.valid is None
            else SymbolicScalar.of(segment.valid.sum())
        )

    return sum(count(entry) if type(entry) is ListSegment else 1 for entry in entries)


def fixed_length(entries: Sequence[Any], counts_all_rows: bool = False) -> int | None:
    """The number of items if it is a constant, or with `counts_all_rows` a bound on it."""
    segments = [x for x in entries if type(x) is ListSegment]
    if markers(segments) or (any(map(_is_masked, segments)) and not counts_all_rows):
        return None
    count = len(entries) - len(segments) + sum(x.rows[0].shape[0] for x in segments)
    return count if type(count) is int else None


def mirrored(entries: Sequence[Any]) -> list[Any]:
    """Like `backwards`, but a loop's marker stays as it is."""
    return [x if markers([x]) else backwards([x])[0] for x in reversed(entries)]


@bookkeeping()
def backwards(entries: Sequence[Any]) -> list[Any]:
    """`entries[::-1]`, with each segment reversed too."""

    def flip(segment: ListSegment) -> ListSegment:
        if segment.past or segment.owner is not None:
            refuse([segment])
        valid, is_set = (None if x is None else x.flip(0) for x in (segment.valid, segment.is_set))
        rows = [x.flip(0) for x in segment.rows]
        return replace(_rearranged(segment, rows), valid=valid, is_set=is_set)

    return [flip(entry) if type(entry) is ListSegment else entry for entry in reversed(entries)]

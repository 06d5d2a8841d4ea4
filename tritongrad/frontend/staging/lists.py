"""Python lists that a staged loop or branch appends to.

The list stays the user's own object. One `Run` in it stands for all the items that a loop added.
Rewritten code asks this module before it measures, indexes or passes on a list.

To put an item into a list, or to take it out, is no operation for Python, so the item keeps its
history, its dtype and its memory. The torch calls that stand for those steps are `bookkeeping`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.frontend import checks, integers, preconditions
from tritongrad.frontend.branches import may_alias, sharers
from tritongrad.frontend.phis import attributes
from tritongrad.frontend.phis.record import Narrow
from tritongrad.frontend.staging import copies, forms, numbers
from tritongrad.frontend.staging.forms import ANY, Conflict, Slot
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import Site, active
from tritongrad.ir import Size, build
from tritongrad.ir.types import INDEX


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """The user's grad mode and autocast do not apply in this block."""
    with torch.enable_grad(), torch_internals.without_autocast():
        yield


@dataclass(frozen=True, eq=False, repr=False)
class Run(forms.Opaque):
    form: Any  # of one item
    rows: Sequence[Tensor]  # for each slot of the form, that of every item. None while it grows.
    valid: Tensor | None  # which rows are items, if a branch decides that
    sites: frozenset[Site]
    last: Any = ANY  # while it grows: the list's last item so far
    count: Number | None = None  # while it grows: its items so far, if each trip adds as many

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
            attributes.note_item(active(), x, self.sites)
        item = forms.rebuild(self.form, iter(tensors), self.sites)
        copies.watch(forms.copied(item, self.form), self.sites)
        return item


def has_runs(x: Any) -> bool:
    return type(x) in (list, tuple) and active().staging.has_runs and any(type(e) is Run for e in x)


def refuse(entries: Sequence[Any]) -> NoReturn:
    numbers.refuse(
        "this use of a list that a compiled loop or branch appends to is not supported",
        "After the loop, pass it to torch.stack or torch.cat, index it, or loop over it.",
        (site for entry in entries if type(entry) is Run for site in entry.sites),
    )


def whole(x: Any, depth: int = 1) -> Any:
    """`x`, for code that would take a `Run` for an item."""
    for part in x if depth > 1 and type(x) in (list, tuple) else ():
        whole(part, depth - 1)
    return refuse(x) if has_runs(x) else x


def packed(entries: Sequence[Any]) -> Run:
    """One run of all the `entries`."""
    try:
        return _pack(entries)
    except Conflict:
        numbers.refuse(
            "the items that a compiled loop or branch appends to a list are not all alike",
            "Append tensors or numbers, or tuples of them, of one shape.",
            (site for entry in entries if type(entry) is Run for site in entry.sites),
        )


@bookkeeping()
def _pack(entries: Sequence[Any]) -> Run:
    tracer = active()
    tracer.staging.has_runs = True
    runs = [entry for entry in entries if type(entry) is Run]
    if any(not run.rows for run in runs):
        refuse(runs)
    shapes = (e.form if type(e) is Run else forms.slotted(e, constants=True) for e in entries)
    form = functools.reduce(forms.join, shapes)
    likes = list(forms.lower(ANY, form))
    parts, masks = [], []
    for entry in entries:
        is_run = type(entry) is Run
        rows = entry.rows if is_run else [*map(_as_row, forms.lower(entry, form))]
        if not rows or [x.ndim - 1 for x in rows] != [x.ndim for x in likes]:
            raise Conflict
        parts.append([x.to(like.device, like.dtype) for x, like in zip(rows, likes, strict=True)])
        masks.append(entry.valid if is_run else None)
        copies.watch(() if is_run else forms.copied(entry, form), frozenset())
    joined = [xs[0] if len(xs) == 1 else torch.cat(xs) for xs in zip(*parts, strict=True)]
    for rows_of_slot, xs in zip(joined, zip(*parts, strict=True), strict=True):
        storages = [tracer.alias(x).storage for x in xs]
        shared = [x for storage in storages for x in sharers(storage)]
        if len({*shared}) < len(shared):
            tracer.storage(rows_of_slot).note_repeats()
        may_alias(tracer, rows_of_slot, storages)
    valid = None
    if any(mask is not None for mask in masks):
        valid = torch.cat([*map(all_valid, (xs[0] for xs in parts), masks)])
    return Run(form, joined, valid, frozenset(site for run in runs for site in run.sites))


def _as_row(x: Tensor) -> Tensor:
    attributes.note_appended(active(), x)
    return x[None]


def all_valid(rows: Tensor, valid: Tensor | None = None) -> Tensor:
    return rows.new_ones(rows.shape[0], dtype=torch.bool) if valid is None else valid


@bookkeeping()
def dense(entries: Sequence[Any]) -> Run:
    """Like `packed`, with a row for each item and no others."""
    tracer = active()
    with tracer.at_user_line():
        run = packed(entries)
        if run.valid is None:
            return run
        # Each row goes to its place among the valid ones, and the others to a spare one.
        valid, loop = tracer.read(run.valid), build.LoopBuilder(tracer.read(run.valid).shape[0])
        before = loop.carry(build.size(0), "count")
        with build.block(loop.ops):
            count = loop.advance(before, before + build.cast(loop.scan(valid), torch.int64))
        places = loop.stack(before)
        loop.finish()
        places = build.select(valid, places, build.broadcast(count, valid.shape, ()))
        blank = build.zeros(INDEX.stacked(Size.of(count) + 1))
        origins = build.scatter("add", blank, build.iota(valid.shape), [places])
        origins = build.narrow(origins, 0, 0, Size.of(count))
        rows = [tracer.wrap(build.gather(tracer.read(x), [origins]), x.device) for x in run.rows]
    return replace(_rearranged(run, rows), valid=None)


def _rearranged(run: Run, rows: Sequence[Tensor]) -> Run:
    """The new `rows` are copies, but stand for the same tensors as the old."""
    for new, old in zip(rows, run.rows, strict=True):
        may_alias(active(), new, [active().storage(old)])
    return replace(run, rows=rows)


def length(entries: Sequence[Any]) -> Any:
    def count(run: Run) -> Any:
        if not run.rows:
            return refuse([run]) if run.count is None else run.count
        return run.rows[0].shape[0] if run.valid is None else Number.of(run.valid.sum())

    return sum(count(entry) if type(entry) is Run else 1 for entry in entries)


@bookkeeping()
def backwards(entries: Sequence[Any]) -> list[Any]:
    def flip(run: Run) -> Run:
        valid = None if run.valid is None else run.valid.flip(0)
        rows = [x.flip(0) for x in run.rows or refuse([run])]
        return replace(_rearranged(run, rows), valid=valid)

    return [flip(entry) if type(entry) is Run else entry for entry in reversed(entries)]


class Indexed:
    """Stands for a list in `list[...]`."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries

    @bookkeeping()
    def __getitem__(self, index: Any) -> Any:
        entries = self.entries
        if isinstance(index, slice):
            if index == slice(None, None, -1):
                return backwards(entries)
            entries, index = _narrowed(entries, index)
            run = dense(entries)
            return [replace(run, rows=[x[index] for x in run.rows])]
        if type(index) is int:
            passed = entries[index:] if index < 0 else entries[: index + 1]
            if not any(type(entry) is Run for entry in passed):
                return entries[index]
            if index == -1 and entries[-1].last is not ANY:
                return entries[-1].last
            entries, span = _narrowed(entries, slice(index, None))
            index = span.start
        return dense(entries).item(Number(build.size(index)) if type(index) is int else index)

    def __setitem__(self, *_: Any) -> NoReturn:
        refuse(self.entries)

    __delitem__ = __setitem__


def _narrowed(entries: list[Any], span: slice) -> tuple[list[Any], slice]:
    """The same items from fewer entries, so that no gradient goes to those that are left out."""
    start, stop, last = span.start, span.stop, entries[-1]
    if type(start) is not int or type(stop) not in (int, type(None)) or span.step is not None:
        return entries, span
    ends_by_start = stop is not None and stop >= 0
    if start < 0:
        if len(entries) == 1 or ends_by_start or type(last) is not Run or last.valid is not None:
            return entries, span
        count = last.rows[0].shape[0] if last.rows else 0
        return [last] if active().sizes.is_known(count) and count >= -start else entries, span
    skipped = min(start, next(i for i, entry in enumerate(entries) if type(entry) is Run))
    return entries[skipped:], slice(
        start - skipped, max(stop - skipped, 0) if ends_by_start else stop
    )


def _tensors(entries: Sequence[Any]) -> Tensor:
    run = dense(entries)
    if not isinstance(run.form, Slot) or not run.form.device:
        refuse(entries)
    return run.rows[0]


def _require_items(entries: Sequence[Any], join: Callable[..., Any]) -> None:
    if all(type(entry) is Run for entry in entries):
        with active().at_user_line():
            has_items = Number.held(length(entries)).value > 0
            sites = frozenset(site for run in entries for site in run.sites)
            checks.require(has_items, *preconditions.error_for_no_tensors(join), sites)


def _stack(tensors: list[Any], dim: int = 0, *, axis: int | None = None) -> Tensor:
    _require_items(tensors, torch.stack)
    rows = _tensors(tensors).movedim(0, dim if axis is None else axis)
    return rows.clone(memory_format=torch.contiguous_format)


def _cat(tensors: list[Any], dim: int = 0, *, axis: int | None = None) -> Tensor:
    def joined(run: Run) -> Tensor:
        rows = _tensors([run])
        along = (dim if axis is None else axis) % (rows.ndim - 1)
        return rows.movedim(0, along).flatten(along, along + 1)

    _require_items(tensors, torch.cat)
    return torch.cat([joined(x) if type(x) is Run else x for x in tensors], axis or dim)


def _tensor(data: list[Any], dtype: Any = None, device: Any = None) -> Tensor:
    run = dense(data)
    if not isinstance(run.form, Slot):
        refuse(data)
    if any(n != 1 for n in run.rows[0].shape[1:]):  # torch raises, unless there is no item
        refuse(data)
    is_float = run.form.device is None and run.rows[0].is_floating_point()
    if is_float and dtype is None and active().staging.has_numpy_floats:
        refuse(data)
    dtype = dtype or (torch.get_default_dtype() if is_float else None)
    return run.rows[0].detach().flatten().to(device=device, dtype=dtype, copy=True)


def _sum(entries: list[Any], start: Any = 0) -> Any:
    run = dense(entries)
    if not isinstance(run.form, Slot):
        refuse(entries)
    total = run.rows[0].sum(0, dtype=None if run.rows[0].dtype == torch.bool else run.rows[0].dtype)
    if not run.form.device:
        if run.rows[0].dtype == torch.int64:
            rough = Number.of(run.rows[0].sum(0, dtype=torch.float64))
            with active().at_user_line():
                integers.check_against(rough.value, active().read(total))
        return start + Number.of(total)
    count = run.rows[0].shape[0]
    if all(type(entry) is Run for entry in entries) and not active().sizes.is_known(count):
        # The sum of no items is Python's 0.
        active().phis.narrow[active().storage(total).value] = Narrow(frozenset([int]))
    return start + total


def _reverse(entries: list[Any]) -> None:
    entries[:] = backwards(entries)


# What a list with runs may be passed to, as the first argument.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{torch.stack: _stack, torch.tensor: _tensor, torch.as_tensor: _tensor},
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    **{len: length, sum: _sum, reversed: backwards, list.reverse: _reverse},
    **{fn: fn for fn in (list, tuple, isinstance, type, list.append, list.extend, list.copy)},
}

"""What torch's and Python's functions do with a list that has segments.

torch.stack([h, ListSegment(rows)])         cat([h[None], rows])
zip(*[ListSegment((hs, cs))])               (ListSegment(hs),), (ListSegment(cs),)
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.aten import preconditions
from tritongrad.frontend.checks import emit, integer_overflow
from tritongrad.frontend.python.histories import positions, subscripts
from tritongrad.frontend.python.values import abstract_values, lists
from tritongrad.frontend.python.values.abstract_values import Leaf
from tritongrad.frontend.python.values.lists import ListSegment
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import refill
from tritongrad.frontend.trace.phi_record import Broadcasted
from tritongrad.frontend.trace.tracer import active


def _tensors(entries: Sequence[Any]) -> Tensor:
    segment = lists.dense(entries)
    if not isinstance(segment.abstract, Leaf) or not segment.abstract.device:
        lists.refuse(entries)
    return segment.rows[0]


def _require_items(entries: Sequence[Any], join: Callable[..., Any]) -> None:
    """Raise at run time, as `join` would eagerly, if the list turns out to be empty."""
    if all(type(entry) is ListSegment for entry in entries):
        with active().at_user_line():
            has_items = SymbolicScalar.lift(lists.length(entries)).value > 0
            sites = lists.sites_of(entries)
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
    segment = lists.dense(data)
    if not isinstance(segment.abstract, Leaf):
        lists.refuse(data)
    if any(n != 1 for n in segment.rows[0].shape[1:]):  # torch raises, unless there is no item
        lists.refuse(data)
    is_float = segment.abstract.device is None and segment.rows[0].is_floating_point()
    if is_float and dtype is None and active().scalars.has_numpy_floats:
        lists.refuse(data)
    dtype = dtype or (torch.get_default_dtype() if is_float else None)
    return segment.rows[0].detach().flatten().to(device=device, dtype=dtype, copy=True)


def _sum(entries: list[Any], start: Any = 0) -> Any:
    segment = lists.dense(entries)
    if not isinstance(segment.abstract, Leaf):
        lists.refuse(entries)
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


def _reverse(entries: Any) -> None:
    refill(entries, lists.backwards(entries))


def _insert(entries: list[Any], index: Any, item: Any) -> None:
    is_plain = type(index) is int and positions.is_plain(entries, index - (index > 0))
    if not is_plain and not (type(index) is int and index == 0):
        lists.refuse(entries)
    entries.insert(index, item)


def _pop(entries: Any, index: Any = -1) -> Any:
    if not lists.is_growing(entries):
        item = subscripts.get(entries, index)
    elif type(index) is int and subscripts.is_new(entries, index):
        item = entries[index]
    else:
        subscripts.refuse_removal(entries)
    subscripts.delete(entries, index)
    return item


def _new_deque(entries: Any, maxlen: int | None = None) -> Any:
    return collections.deque(entries) if maxlen is None else lists.refuse(entries)


def _extend(entries: Any, more: Any) -> None:
    if lists.is_growing(more) or getattr(entries, "maxlen", None) is not None:
        lists.whole(more)
    entries.extend(lists.settled(more) if lists.has_segments(more) else more)


def _of_settled(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda entries, *args, **kwargs: function(lists.settled(entries), *args, **kwargs)


def _of_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy may hold a marker, which stands for the same items wherever it is."""

    def call(entries: Any, *args: Any, **kwargs: Any) -> Any:
        kept = entries if lists.is_growing(entries) else type(entries)(lists.settled(entries))
        return function(kept, *args, **kwargs)

    return call


class _Row(tuple[Any, ...]):
    """The parts of a segment's items, each as a segment. It is no list with segments itself."""


def rows_for_zip(function: Any, entries: Any) -> Any:
    """What to unpack in `function(*entries)`. With these, `zip` splits each item's tuple."""
    if function is not zip or not lists.has_segments(entries):
        return lists.whole(entries)
    entries = lists.settled(entries)
    if all(type(entry) is ListSegment for entry in entries):
        with active().at_user_line():
            has_items = SymbolicScalar.lift(lists.length(entries)).value > 0
            message = "not enough values to unpack: the list that `zip` is given is empty"
            emit.require(has_items, ValueError, message, lists.sites_of(entries))
    return [_row(x) if type(x) is ListSegment else x for x in entries]


def _row(segment: ListSegment) -> _Row:
    segment, parts = lists.packed([segment]), abstract_values.parts_of(segment.abstract)
    rows, counts = iter(segment.rows), [len(abstract_values.leaves(x)) for x in parts or ()]
    if parts is None or not all(counts):
        lists.refuse([segment])
    return _Row(
        replace(segment, abstract=part, rows=[next(rows) for _ in range(count)])
        for part, count in zip(parts, counts, strict=True)
    )


_DEQUE: Any = collections.deque
_OF_ITEMS: dict[Any, Callable[..., Any]] = {
    **{torch.stack: _stack, torch.tensor: _tensor, torch.as_tensor: _tensor},
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    **{sum: _sum, reversed: lists.backwards},
}
# The functions that accept a list with segments as their first argument, and their overrides.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: _of_settled(override) for function, override in _OF_ITEMS.items()},
    **{function: _of_copy(function) for function in (list, tuple, list.copy, _DEQUE.copy)},
    **{len: lists.length, type: type, list.insert: _insert, _DEQUE: _of_copy(_new_deque)},
    **{list.reverse: _reverse, _DEQUE.reverse: _reverse, list.pop: _pop, _DEQUE.pop: _pop},
    _DEQUE.popleft: functools.partial(_pop, index=0),
}
# These accept one anywhere.
STORING: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (list.append, _DEQUE.append, _DEQUE.appendleft)},
    **{list.extend: _extend, _DEQUE.extend: _extend},
}

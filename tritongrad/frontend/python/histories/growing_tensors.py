"""Tensors that a staged loop makes longer with `torch.cat`, held as the list of their rows.

    out = torch.zeros(4, 1)                         rows = [ListSegment(out.T)]
    for x in xs:                                    for x in xs:
        y = f(out[:, -1], x)                            y = f(rows[-1], x)
        out = torch.cat([out, y[:, None]], 1)           rows.append(y)

Inside the loop such a tensor is a placeholder, and `intercept` sees each torch call that is given
one. Another `cat` or an index along its axis works on the rows. Any other call gets the whole
tensor, whose length is known only at run time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.python.histories import subscripts
from tritongrad.frontend.python.values import abstract_values, frozen, lists
from tritongrad.frontend.python.values.abstract_values import Leaf
from tritongrad.frontend.python.values.lists import ListSegment, bookkeeping
from tritongrad.frontend.scalars.symbolic_scalars import class_of
from tritongrad.frontend.trace.tracer import active, type_of
from tritongrad.ir import build
from tritongrad.ir.dims import without

_TENSOR: Any = Tensor
_FACTORIES = "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"
_IGNORE_THE_LENGTH = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "is_cuda", "layout")),
    *(getattr(Tensor, name) for name in ("dim", "is_floating_point", *_FACTORIES)),
}


class Rows(NamedTuple):
    """What a placeholder stands for."""

    placeholder: Tensor
    entries: Sequence[Any]
    axis: int
    is_recorded: bool  # whether autograd was on when the loop began


class Extension(NamedTuple):
    """How a `cat` has made a tensor longer. The loop around it may do so on every iteration."""

    tensor: Tensor
    axis: int
    at_front: bool
    new_rows: int | None


def rows_of(x: Any) -> Rows | None:
    found: Rows | None = active().staging.growing_tensors.get(id(x))
    return found


def extension_of(x: Any) -> Extension | None:
    tracer = active()
    return tracer.staging.extensions.get(id(tracer.fake_if_input(x)))


def row_type(x: Tensor, axis: int) -> Leaf:
    tracer = active()
    with tracer.paused():
        whole = type_of(tracer.fake(x))
        return Leaf(whole.with_shape(without(whole.shape, axis)), x.device)


def split(x: Tensor, axis: int) -> list[Any]:
    """The entries for the rows of `x`. They are copies, as the result of a `cat` is."""
    if rows := rows_of(x):
        return [*rows.entries]
    if type(count := x.shape[axis]) is int and count < 2:
        return [x.select(axis, 0).clone()] if count else []
    return [ListSegment(row_type(x, axis), [x.movedim(axis, 0).clone()], None, frozenset())]


def joined(entries: Sequence[Any], like: Tensor, axis: int, is_recorded: bool) -> Tensor:
    """The tensor that has these rows. It is a placeholder if a loop is still adding to them."""
    if not lists.markers(entries):
        return _whole(entries, axis).clone(memory_format=torch.contiguous_format)
    tracer, row = active(), row_type(like, axis)
    shape = (*row.type.shape[:axis], 2, *row.type.shape[axis:])
    placeholder = tracer.wrap(build.zeros(row.type.with_shape(shape)), like.device)
    tracer.storage(placeholder).invalidation = CaptureError(
        "a tensor that this loop makes longer with `cat` is passed on whole",
        "Pass on its last row, or use it after the loop.",
    )
    tracer.staging.growing_tensors[id(placeholder)] = Rows(placeholder, entries, axis, is_recorded)
    return placeholder


def _whole(entries: Sequence[Any], axis: int) -> Tensor:
    with bookkeeping():
        return lists.dense(lists.settled(entries)).rows[0].movedim(0, axis)


def _read(entries: Sequence[Any], rows: Rows) -> Tensor:
    frozen.freeze([whole := _whole(entries, rows.axis)], lists.sites_of(rows.entries))
    return whole


def _cat_arguments(func: Any, args: Any, kwargs: Any) -> tuple[Sequence[Tensor], int] | None:
    """The parts and the axis, if this call is a `cat` of tensors that have one rank."""
    if func not in _CATS or "out" in kwargs:
        return None
    parts = args[0] if args else kwargs.get("tensors")
    if not isinstance(parts, list | tuple) or not all(isinstance(x, Tensor) for x in parts):
        return None
    with active().paused():
        rank, *others = {x.ndim for x in parts} or [0]
    dim = _CATS[func](rank, args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis", 0)))
    is_valid = len(parts) > 1 and not others and type(dim) is int and -rank <= dim < rank
    return (parts, dim % rank) if is_valid else None


_CATS: dict[Any, Callable[[int, Any], Any]] = {
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), lambda rank, dim: dim),
    torch.hstack: lambda rank, _: int(rank > 1),
    torch.vstack: lambda rank, _: 0 if rank > 1 else None,
}


def note_cat(func: Any, args: Any, kwargs: Any) -> None:
    """Remember how a `cat` inside a staged loop extends its first and its last part."""
    if not (found := _cat_arguments(func, args, kwargs)):
        return
    (parts, axis), tracer = found, active()
    for x, others, at_front in ((parts[-1], parts[:-1], True), (parts[0], parts[1:], False)):
        with tracer.paused():
            count = sum(other.shape[axis] for other in others)
        is_fixed = type(count) is int and not any(map(rows_of, others))
        extension = Extension(tracer.fake(x), axis, at_front, count if is_fixed else None)
        tracer.staging.extensions[id(extension.tensor)] = extension


def is_given_one(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether a torch call needs `intercept`."""
    if not active().staging.growing_tensors or func in _IGNORE_THE_LENGTH:
        return False
    return any(map(rows_of, pytree.tree_leaves((args, kwargs))))


def intercept(func: Any, args: Any, kwargs: Any) -> Any:
    """Make a torch call that is given a placeholder."""
    result, rows = NotImplemented, rows_of(args[0]) if args else None
    if found := _cat_arguments(func, args, kwargs):
        result = _extended(*found)
    elif rows and func is Tensor.__getitem__:
        result = _indexed(rows, args[1])
    elif rows and func in (Tensor.size, _TENSOR.shape.__get__):
        result = _size(rows, *args[1:], **kwargs)
    if result is not NotImplemented:
        return result

    def whole(x: Tensor) -> Tensor:
        return _read(held.entries, held) if (held := rows_of(x)) else x

    args, kwargs = pytree.tree_map_only(Tensor, whole, (args, kwargs))
    return func(*args, **kwargs)


def _extended(parts: Sequence[Tensor], axis: int) -> Any:
    rows, *others = filter(None, map(rows_of, parts))
    if others or rows.axis != axis or rows.is_recorded != torch.is_grad_enabled():
        return NotImplemented
    at_front = lists.markers(rows.entries)[-1].past.layout.at_front
    if parts[-1 if at_front else 0] is not rows.placeholder:
        return NotImplemented
    row = row_type(rows.placeholder, axis)
    for other in (row_type(x, axis) for x in parts):
        try:
            abstract_values.join(row, other)
        except abstract_values.Conflict:
            return NotImplemented
    entries = [entry for x in parts for entry in split(x, axis)]
    return joined(entries, rows.placeholder, axis, rows.is_recorded)


def _size(rows: Rows, dim: Any = None) -> Any:
    past = lists.markers(rows.entries)[-1].past
    past.is_measured = True
    if past.layout.is_whole:
        return NotImplemented  # its length should be the very size that the whole tensor has
    with active().paused():
        shape = [*rows.placeholder.shape]
    if dim is None or range(len(shape))[dim] == rows.axis:
        shape[rows.axis] = lists.length(rows.entries)
    return tuple(shape) if dim is None else shape[operator.index(dim)]


def _indexed(rows: Rows, index: Any) -> Any:
    """`x[index]`, if that is a basic index which picks some of the rows."""
    items = [*index] if type(index) is tuple else [index]
    if not all(x is None or x is ... or type(x) is slice or class_of(x) is int for x in items):
        return NotImplemented
    spans = [int(x is not None and x is not ...) for x in items]
    axis, hidden = 0, rows.placeholder.ndim - sum(spans)
    for i, (item, span) in enumerate(zip(items, spans, strict=True)):
        if span and axis == rows.axis and hidden >= 0:
            return _picked(rows, items[:i], item, items[i + 1 :])
        axis += hidden if item is ... else span
    return NotImplemented


def _picked(rows: Rows, before: Sequence[Any], item: Any, after: Sequence[Any]) -> Any:
    if type(item) is not slice:
        frozen.freeze([row := subscripts.get([*rows.entries], item)], lists.sites_of(rows.entries))
        return row[(*before, *after)]
    if item.step is not None or not (entries := subscripts.get([*rows.entries], item)):
        return NotImplemented
    return _read(entries, rows)[(*before, slice(None), *after)]

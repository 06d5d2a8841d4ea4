"""Reads and writes at computed positions, where the positions or the table have padded axes.

A selection keeps each entry in the place that it had. So its own positions move nothing, and the
rows of a batch stay independent of each other:

    gather %x, (nonzero %mask)              select %mask, %x, 0
    scatter %x, %rows, (nonzero %mask)      select %mask, %rows, %x

Any other index is 0 in its padding, where it is neither checked nor written through.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritongrad.frontend.selections.making import NONZERO
from tritongrad.frontend.selections.padded_axes import PaddedAxes, Unpaddable
from tritongrad.ir import Dim, Op, Shape, Value, build, dims
from tritongrad.ir.check_errors import error_of, message_of


def is_nonzero(op: Op, padded: PaddedAxes) -> bool:
    is_call = op.name == "extern" and op.attrs["target"] == NONZERO
    return is_call and op.result.shape[0] in padded.selected


def _own_axis(index: Value, size: Dim, padded: PaddedAxes) -> int | None:
    """The axis of `index` along which it lists each entry's own place in an axis of `size`."""
    if not (op := index.op):
        return None
    if op.name == "iota" or is_nonzero(op, padded):
        selected = padded.selected.get(index.shape[0])
        if op.name == "iota" and size == index.shape[0]:
            return 0
        is_own = selected and selected.source == size and (op.name != "iota" or selected.is_prefix)
        return 0 if is_own else None
    if op.name == "gather" and len(op.operands) == 2 and op.operands[0].rank == 1:
        table, picked = op.operands  # as in `arange(n)[mask]`
        is_own = _own_axis(table, size, padded) == 0
        return _own_axis(picked, table.shape[0], padded) if is_own else None
    if op.name == "select":  # only as it wraps a negative index round
        test = op.operands[0].made_by("lt")
        if not test or test.operands[0] is not op.operands[2] or test.operands[1].constant != 0:
            return None
        return _own_axis(op.operands[2], size, padded)
    if op.name not in ("identity", "check_index", "broadcast", "reshape", "transpose"):
        return None
    if (axis := _own_axis(op.operands[0], size, padded)) is None:
        return None
    if op.name == "reshape":
        groups = dims.reshape_groups(op.operands[0].shape, index.shape)
        return next((new[0] for old, new in groups if old == [axis] and len(new) == 1), None)
    if op.name == "transpose":
        return int(op.attrs["order"].index(axis))
    return int(op.attrs["axes"][axis]) if op.name == "broadcast" else axis


def check_index(padded: PaddedAxes, op: Op, index: Value) -> Value:
    size, shape = op.attrs["size"], op.result.shape
    if _own_axis(op.operands[0], size, padded) is not None:
        return index
    if (isinstance(size, int) and size) or (not padded.any_padded([size]) and size):
        attrs = {**op.attrs, "size": padded.renamed(size)}
        return build.one("check_index", [padded.filled(index, shape)], index.type, **attrs)
    fits = (index >= 0) & (index < build.broadcast(padded.number(size), index.shape, ()))
    build.check(padded.filled(fits, shape, True), error_of(op), message_of(op))
    return build.select(fits, index, 0)


def gather(padded: PaddedAxes, op: Op, table: Value, *indices: Value) -> Value:
    if "sparse" in op.attrs:  # the padding would add a row to the sparse gradient
        raise Unpaddable
    old, *olds = op.operands
    shape = op.result.shape
    if _moves_nothing(padded, old, olds):
        rows = build.reshape(table, padded.shape(shape))
    else:
        table, places = _places(padded, old, olds, table, indices)
        rows = build.gather(table, places)
    return padded.filled(rows, shape, axes=range(olds[0].rank))


def scatter(padded: PaddedAxes, op: Op, table: Value, rows: Value, *indices: Value) -> Value:
    old, old_rows, *olds = op.operands
    mode, shape, whole = op.attrs["mode"], olds[0].shape, table.shape
    is_real = padded.mask(old_rows.shape, range(len(shape)))
    if is_real and _moves_nothing(padded, old, olds):
        table = build.reshape(table, rows.shape)
        return build.reshape(
            build.select(is_real, rows if mode == "set" else table + rows, table), whole
        )
    table, places = _places(padded, old, olds, table, indices)
    if is_real and mode == "add":
        rows = build.select(is_real, rows, 0)
    elif is_real and len(shape) == 1 and 0 in _own_axes(padded, old, olds):
        rows = build.select(is_real, rows, build.gather(table, places))  # no two places are equal
    elif is_written := padded.mask(shape):  # the padding goes to a spare row
        axis = len(places) - 1
        spare = build.broadcast(build.size(table.shape[axis]), is_written.shape, ())
        places[axis] = build.select(is_written, places[axis], spare)
        longer = build.scatter(mode, build.pad(table, axis, 0, 1), rows, places)
        return build.reshape(build.narrow(longer, axis, 0, table.shape[axis]), whole)
    return build.reshape(build.scatter(mode, table, rows, places), whole)


def _own_axes(padded: PaddedAxes, table: Value, indices: Sequence[Value]) -> list[int | None]:
    return [_own_axis(x, size, padded) for x, size in zip(indices, table.shape, strict=False)]


def _moves_nothing(padded: PaddedAxes, table: Value, indices: Sequence[Value]) -> bool:
    return _own_axes(padded, table, indices) == [*range(indices[0].rank)]


def _places(
    padded: PaddedAxes, old: Value, olds: Sequence[Value], table: Value, indices: Sequence[Value]
) -> tuple[Value, list[Value]]:
    """The padded `table`, reshaped as need be, and the indices into its leading axes."""
    shape, leading, places = olds[0].shape, list[Dim](), list[Value]()
    for size, own, index in zip(old.shape, _own_axes(padded, old, olds), indices, strict=False):
        if own is None:
            leading += padded.flat([size])
            places.append(padded.filled(located(padded, size, index), shape))
        else:
            leading += padded.shape([shape[own]])
            places += (build.iota(index.shape, axis) for axis in padded.axes(shape, [own]))
    if 0 in leading:
        raise Unpaddable
    rest: Shape = padded.shape(old.shape[len(olds) :])
    return build.reshape(table, (*leading, *rest)), places


def located(padded: PaddedAxes, size: Dim, index: Value) -> Value:
    """The place in the flat, padded axis of the entry number `index`."""
    if padded.is_prefix(size):
        return index
    if index.rank:  # a search for each would take quadratic time
        raise Unpaddable
    counts = padded.counts(size)
    is_before = counts <= build.broadcast(index, counts.shape, ())
    place = build.reduce("sum", build.cast(is_before, torch.int64), [0])
    return build.apply("min", place, build.size(counts.shape[0] - 1))

"""How a kernel computes each op of the tensor IR at an index."""

from __future__ import annotations

import functools

import torch

from tritongrad.ir import Op, dims, kernel
from tritongrad.ir.check_errors import report
from tritongrad.ir.kernel import Tile
from tritongrad.ir.ops import ARITHMETIC
from tritongrad.ir.types import INDEX
from tritongrad.passes.lower.kernels import reductions
from tritongrad.passes.lower.kernels.elements import Elements, Rule
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, masks_of, replaced


def _arithmetic(elements: Elements, op: Op, index: Index) -> Tile:
    operands = [elements.at(x, index) for x in op.operands]
    result = elements.tiles.apply(op.name, *operands)
    if op.result.type == INDEX:
        elements.indices.follow_range(op.name, operands, result)
    return result


def _select(elements: Elements, op: Op, index: Index) -> Tile:
    condition, if_true, if_false = [elements.at(x, index) for x in op.operands]
    return elements.tiles.select(condition, if_true, if_false)


def _cast(elements: Elements, op: Op, index: Index) -> Tile:
    return elements.tiles.cast(elements.at(op.operands[0], index), op.result.dtype)


def _identity(elements: Elements, op: Op, index: Index) -> Tile:
    return elements.at(op.operands[0], index)


def _check_index(elements: Elements, op: Op, index: Index) -> Tile:
    """An index that fails the check becomes 0, since the kernel may run on after the failure."""
    tiles, indices, size = elements.tiles, elements.indices, elements.size(op.attrs["size"])
    position = elements.at(op.operands[0], index)
    tests = indices.guarded(indices.coordinate(position), size).masks
    if not tests:
        return position
    valid = functools.reduce(functools.partial(tiles.apply, "and"), tests)
    check = kernel.Assert(tiles.masked(masks_of(index), valid, True), report(op), op.location)
    tiles.emit(check, elements.scope_of(op))
    return indices.assume_below(tiles.select(valid, position, 0), size)


def _constant(elements: Elements, op: Op, index: Index) -> Tile:
    tile = elements.tiles.constant(value := op.attrs["value"], op.result.dtype)
    return elements.indices.assume_within(tile, value, value) if op.result.type == INDEX else tile


def _iota(elements: Elements, op: Op, index: Index) -> Tile:
    return elements.indices.tile(index[0], torch.int64)


def _size(elements: Elements, op: Op, index: Index) -> Tile:
    return elements.indices.tile(elements.size(op.attrs["dim"]), torch.int64)


def _broadcast(elements: Elements, op: Op, index: Index) -> Tile:
    return elements.at(op.operands[0], tuple(index[axis] for axis in op.attrs["axes"]))


def _transpose(elements: Elements, op: Op, index: Index) -> Tile:
    order = op.attrs["order"]
    return elements.at(op.operands[0], tuple(index[order.index(a)] for a in range(len(index))))


def _reshape(elements: Elements, op: Op, index: Index) -> Tile:
    """Each run of axes that is merged or split is flattened to one position, and divided again."""
    indices, old, new = elements.indices, op.operands[0].shape, op.result.shape
    source = [Coordinate()] * len(old)
    for old_axes, new_axes in dims.reshape_groups(old, new):
        flat = index[new_axes[0]]
        for axis in new_axes[1:]:
            flat = indices.times(flat, elements.size(new[axis])) + index[axis]
        for axis in reversed(old_axes[1:]):
            flat, source[axis] = indices.divide(flat, elements.size(old[axis]))
        source[old_axes[0]] = flat
    return elements.at(op.operands[0], tuple(source))


def _slice(elements: Elements, op: Op, index: Index) -> Tile:
    axis = op.attrs["axis"]
    position = index[axis] * op.attrs["step"] + elements.size(op.attrs["start"])
    return elements.at(op.operands[0], replaced(index, axis, position))


def _flip(elements: Elements, op: Op, index: Index) -> Tile:
    (x,), axis = op.operands, op.attrs["axis"]
    position = index[axis] * -1 + elements.size(x.shape[axis] - 1)
    return elements.at(x, replaced(index, axis, position))


def _concat(elements: Elements, op: Op, index: Index) -> Tile:
    axis = op.attrs["axis"]

    def read(piece: int, position: Coordinate) -> Tile:
        return elements.at(op.operands[piece], replaced(index, axis, position))

    sizes = [elements.size(x.shape[axis]) for x in op.operands]
    return elements.indices.read_concatenation(index[axis], sizes, read)


def _gather(elements: Elements, op: Op, index: Index) -> Tile:
    table, *positions = op.operands
    return elements.at(table, elements.table_index(table, positions, index))


def _reduce(elements: Elements, op: Op, index: Index) -> Tile:
    (x,), axes, kept = op.operands, op.attrs["axes"], iter(index)
    start = tuple(Coordinate() if axis in axes else next(kept) for axis in range(x.rank))
    total = reductions.reduce(elements, op.attrs["kind"], x, axes, start)
    return elements.tiles.cast(total, op.result.dtype)


RULES: dict[str, Rule] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    "select": _select,
    "cast": _cast,
    "copy": _identity,
    "fence": _identity,
    "check_index": _check_index,
    "constant": _constant,
    "iota": _iota,
    "size": _size,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "flip": _flip,
    "concat": _concat,
    "gather": _gather,
    "reduce": _reduce,
    "dot": reductions.matmul,
}

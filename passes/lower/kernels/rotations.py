"""Reads a `roll` once, at a position that wraps round.

Capture gives a roll as the concatenation of two slices of one tensor. Read as any concatenation is,
that is two masked loads and a select, and twice the work if the tensor is computed:

    a = load x(i + 99) mask(i < 1)
    b = load x(i - 1) mask(1 <= i)        becomes        y = load x(select(i < 1, i + 99, i - 1))
    y = select(i < 1, a, b)
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from tritongrad.ir import Op
from tritongrad.ir.kernel import Tile
from tritongrad.passes.lower.kernels.element_rules import RULES
from tritongrad.passes.lower.kernels.elements import Elements
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, replaced


def wrap_rotations(elements: Elements, ops: Iterable[Op]) -> None:
    for op in filter(_is_rotation, ops):
        elements.override(op, _read_wrapped)


def _is_rotation(op: Op) -> bool:
    """Whether `op` joins two slices of one tensor, along the axis that they slice."""
    if op.name != "concat" or len(op.operands) != 2:
        return False
    head, tail = (x.made_by("slice") for x in op.operands)
    if not (head and tail and head.operands[0] is tail.operands[0]):
        return False
    return all((x.attrs["axis"], x.attrs["step"]) == (op.attrs["axis"], 1) for x in (head, tail))


def _read_wrapped(elements: Elements, op: Op, index: Index) -> Tile:
    indices, axis = elements.indices, op.attrs["axis"]
    head, tail = (x.op for x in op.operands)
    assert head and tail
    at, seam = index[axis], elements.size(head.result.shape[axis])
    low, high = indices.bounds(at - seam)
    if low >= 0 or high < 0:  # it is all in one slice, so the position stays affine
        return RULES["concat"](elements, op, index)
    source, starts = head.operands[0], [elements.size(x.attrs["start"]) for x in (head, tail)]
    choices = at + starts[0], at - seam + starts[1]
    dtype = torch.promote_types(*(indices.tile(x).dtype for x in choices))
    tiles = (indices.tile(x, dtype) for x in choices)
    wrapped = elements.tiles.select(indices.compare("lt", at, seam), *tiles)
    wrapped.variable.name = "wrapped"
    indices.assume_below(wrapped, elements.size(source.shape[axis]))
    return elements.at(source, replaced(index, axis, Coordinate.of(wrapped).masked(at.masks)))

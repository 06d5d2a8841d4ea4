"""Reductions and matmuls inside a kernel. Each masks the padding of the axis that it sums over.

%y = reduce %x <kind = "max", axes = [1]>                 x = load %x(i, k) mask(k < 100)
... %y at (i), for %x: f32[8, 100] ...         becomes    x = select k < 100, x, -inf
                                                          y = reduce x, along k
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tritongrad.compat.triton import triton_faults
from tritongrad.ir import Dim, Op, Value
from tritongrad.ir.kernel import Axis, Tile
from tritongrad.ir.kernel.ops import COMBINE, identity
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.kernels.builder import TileBuilder
from tritongrad.passes.lower.kernels.elements import Elements, Reader
from tritongrad.passes.lower.kernels.indexing import Index, lanes_of, replaced


class _Term(NamedTuple):
    """Part of a reduction: a tile, and the axis along which it has yet to be reduced, if any."""

    tile: Tile
    axis: Axis | None


def reduce(elements: Elements, kind: str, x: Value, axes: Sequence[int], index: Index) -> Tile:
    """`x` reduced along `axes`, at the `index` of its other axes. A half type gives float32."""
    tiles, dtype = elements.tiles, compute_dtype(x.dtype)
    if not axes:
        return tiles.cast(elements.at(x, index), dtype)
    (axis, *others), terms = axes, []
    for start, size in elements.classes.pieces(x, axis):
        lanes = elements.lanes_with(x, others, index)
        with elements.tiler.span(elements.size(size), index, lanes) as span:
            term = reduce(elements, kind, x, others, replaced(index, axis, span.coordinate + start))
            span.accumulate(kind, tiles.masked(span.coordinate.masks, term, identity(kind, dtype)))
        assert span.total
        terms.append(_Term(span.total, span.axis))
    return _total(tiles, kind, terms)


def matmul(elements: Elements, op: Op, index: Index) -> Tile:
    """The rule for `dot`. An inner axis that is held in pieces gives a product for each piece."""
    (a, b), classes = op.operands, elements.classes
    pieces = max(classes.pieces(a, a.rank - 1), classes.pieces(b, b.rank - 2), key=len)
    left, right = functools.partial(elements.at, a), functools.partial(elements.at, b)
    terms = [_contraction(elements, left, right, index, start, size) for start, size in pieces]
    return elements.tiles.cast(_total(elements.tiles, "sum", terms), op.result.dtype)


def streamed_matmul(
    left: Reader, right: Reader, block: int, elements: Elements, op: Op, index: Index
) -> Tile:
    """A `dot` that reads its operands `block` positions of the inner axis at a time."""
    term = _contraction(elements, left, right, index, 0, op.operands[0].shape[-1], block)
    return elements.tiles.cast(_total(elements.tiles, "sum", [term]), op.result.dtype)


def _total(tiles: TileBuilder, kind: str, terms: Iterable[_Term]) -> Tile:
    """Terms along one axis are combined first, since reducing across threads is the slow part."""
    combine = functools.partial(tiles.apply, COMBINE[kind])
    along: dict[Axis | None, Tile] = {}
    for tile, axis in terms:
        along[axis] = combine(along[axis], tile) if axis in along else tile
    totals = (tiles.reduce(kind, x, axis) if axis else x for axis, x in along.items())
    return functools.reduce(combine, totals)


def _contraction(
    elements: Elements,
    left: Reader,
    right: Reader,
    index: Index,
    start: int,
    size: Dim,
    block: int | None = None,
) -> _Term:
    """A matmul at `index`, over the `size` positions of its inner axis from `start`."""
    tiles, (*batch, row, column) = elements.tiles, index
    # A `dot` never forms the tile of all three axes, so only its wider operand counts.
    lanes = max(lanes_of([*batch, row]), lanes_of([*batch, column]))
    with elements.tiler.span(elements.size(size), index, lanes, block) as span:
        k = span.coordinate + start
        x, y = left((*batch, row, k)), right((*batch, k, column))
        x, y = (tiles.masked(k.masks, operand, 0) for operand in (x, y))
        unreduced = None
        if not (product := _dot(elements, x, y, span.axis)):
            dtype = compute_dtype(x.dtype)
            product = tiles.apply("mul", tiles.cast(x, dtype), tiles.cast(y, dtype))
            if span.axis and len(product.axes) > 2:  # too large a tile to carry round a loop
                product = tiles.reduce("sum", product, span.axis)
            else:
                unreduced = span.axis
        span.accumulate("sum", product)
    assert span.total
    return _Term(span.total, unreduced)


def _dot(elements: Elements, x: Tile, y: Tile, k: Axis | None) -> Tile | None:
    """The product along `k` as the kernel IR's `dot`, or None if that cannot take these tiles."""
    tiles, machine, dtype = elements.tiles, elements.context.machine, compute_dtype(x.dtype)
    rows, columns = ([a for a in p.axes if a not in q.axes] for p, q in ((x, y), (y, x)))
    are_matrices = len(x.axes) == len(y.axes) == 2 and len(rows) == len(columns) == 1
    if not k or not are_matrices or k in rows + columns:
        return None
    height = math.prod(axis.block for axis in rows)
    precision = machine.dot_precision(x.dtype, height, k.block, tiles.has_narrow_load([x, y]))
    if not precision:
        return None
    x, y = (tiles.cast(operand, machine.dot_operand(operand.dtype)) for operand in (x, y))
    if triton_faults.truncates_operands(x.dtype, precision):
        x, y = (tiles.let("round_to_tf32", [operand], operand.dtype) for operand in (x, y))
    if not machine.can_index_tiles:  # then it cannot read an operand transposed either
        x, y = tiles.expand(x, [*rows, k]), tiles.expand(y, [k, *columns])
    return tiles.let("dot", (x, y), dtype, rows + columns, precision=precision)

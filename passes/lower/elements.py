"""Computes any value of the tensor IR at any index, on demand, inside one kernel.

Views only change the index that is asked for next. So a `chunk` of a matmul becomes a matmul with a
chunk of the weights, and nothing has to be laid out in registers for a view's sake.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tritongrad import triton_faults
from tritongrad.ir import Dim, Op, Value, dims, kernel
from tritongrad.ir.checks import report
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Address, Axis, Tile
from tritongrad.ir.ops import ARITHMETIC
from tritongrad.ir.recursion import deep
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.axes import INLINED, AxisClasses
from tritongrad.passes.lower.coordinates import Coordinate, Coordinates, Index, lanes_of, masks_of
from tritongrad.passes.lower.host_integers import blocks_in
from tritongrad.passes.lower.tiles import COMBINE, Block, identity


@dataclass(frozen=True)
class Surroundings:
    """What the host has for a kernel."""

    architecture: Architecture
    layouts: Mapping[Value, Layout]
    integers: Collection[Value]  # the values that it holds as Python ints
    # For each `parts`, the axes of the grid that it counts the programs of. Their kernel adds it.
    parts: dict[Value, Sequence[tuple[Dim, int]]] = field(default_factory=dict)
    budget: float = math.inf  # of tiles to compute
    may_not_end: bool = False  # whether a `while` may be endless, so that Ctrl-C must reach it


class TooLong(Exception):
    """A kernel has gone over its budget."""


class Term(NamedTuple):
    """Part of a reduction: a tile, and the axis along which it has yet to be reduced."""

    tile: Tile
    axis: Axis | None


def replaced(index: Sequence[Coordinate], axis: int, coordinate: Coordinate) -> Index:
    return (*index[:axis], coordinate, *index[axis + 1 :])


class Elements:
    def __init__(
        self, host: Surroundings, classes: AxisClasses, fused: Collection[Value], tile_limit: int
    ) -> None:
        """`fused` values are computed here, even though some will have a buffer."""
        self.host, self.classes, self.fused = host, classes, fused
        self.tiles = Coordinates(host.architecture, tile_limit)
        self.sources: dict[Value, Callable[[Index], Tile]] = {}  # what loops and branches define
        self.regions: dict[Op, tuple[Block, Block]] = {}  # an op's block, and its nearest branch
        self._known: dict[tuple[Value, Index], Tile] = {}

    @deep
    def at(self, value: Value, index: Index) -> Tile:
        tiles = self.tiles
        known = self._known.get((value, index))
        if known and tiles.is_visible(known):
            return known
        if len(self._known) > self.host.budget:
            raise TooLong
        layout = self.host.layouts.get(value)
        outer = tiles.floor, tiles.location, tiles.rank
        if value in self.sources:
            tile = self.sources[value](index)
        elif value in self.host.parts and isinstance(n := blocks_in(self.host.parts[value]), int):
            tile = tiles.tile(Coordinate(offset=n))
        elif value in self.host.integers:
            tile = tiles.argument(dims.Size.of(value), value.name or "size")
        elif layout and value not in self.fused and layout.buffer not in self.fused:
            tiles.floor = tiles.root
            tile = tiles.load(self.address(layout, index))
            tile.variable.name = tile.variable.name or value.name or layout.buffer.label
        else:
            assert value.op
            tiles.floor = self.regions.get(value.op, (tiles.root, tiles.root))[1]
            if value.op.name not in INLINED:
                tiles.location, tiles.rank = value.op.location or tiles.location, value.serial
            tile = self.compute(value.op, index)
        tiles.floor, tiles.location, tiles.rank = outer
        tile.variable.name = tile.variable.name or value.name
        self._known[value, index] = tile
        return tile

    def size(self, dim: Dim) -> Coordinate:
        if isinstance(dim, int):
            return Coordinate(offset=dim)
        total = Coordinate()
        for monomial, factor in dim.terms:
            factors = [self.tiles.coordinate(self.at(value, ())) for value in monomial]
            total += functools.reduce(self.tiles.times, factors, Coordinate(offset=factor))
        return total

    def address(self, layout: Layout, index: Index, masks: Sequence[Tile] = ()) -> Address:
        position = self.size(layout.offset)
        for coordinate, stride in zip(index, layout.strides, strict=True):
            if stride != 0:
                position += self.tiles.times(coordinate, self.size(stride))
        position = position.masked(masks)
        return Address(
            layout.buffer, self.tiles.wide_terms(position), position.offset, position.masks
        )

    def compute(self, op: Op, index: Index) -> Tile:
        tiles, attrs, xs = self.tiles, op.attrs, op.operands
        if op.name in ARITHMETIC:
            return tiles.apply(op.name, *(self.at(x, index) for x in xs))
        match op.name:
            case "constant":
                return tiles.constant(attrs["value"], op.result.dtype)
            case "iota":
                return tiles.tile(index[0], torch.int64)
            case "size":
                return tiles.tile(self.size(attrs["dim"]), torch.int64)
            case "copy" | "fence":
                return self.at(xs[0], index)
            case "cast":
                return tiles.cast(self.at(xs[0], index), op.result.dtype)
            case "select":
                return tiles.select(*(self.at(x, index) for x in xs))
            case "check_index":
                return self.check_index(op, index)
            case "broadcast":
                return self.at(xs[0], tuple(index[axis] for axis in attrs["axes"]))
            case "transpose":
                return self.at(
                    xs[0], tuple(index[attrs["order"].index(a)] for a in range(len(index)))
                )
            case "reshape":
                return self.at(xs[0], self.unreshape(op, index))
            case "slice":
                position = index[attrs["axis"]] * attrs["step"] + self.size(attrs["start"])
                return self.at(xs[0], replaced(index, attrs["axis"], position))
            case "flip":
                position = index[attrs["axis"]] * -1 + self.size(xs[0].shape[attrs["axis"]] - 1)
                return self.at(xs[0], replaced(index, attrs["axis"], position))
            case "concat":
                axis = attrs["axis"]
                sizes = [self.size(x.shape[axis]) for x in xs]
                return tiles.piecewise(
                    index[axis], sizes, lambda i, at: self.at(xs[i], replaced(index, axis, at))
                )
            case "gather":
                return self.at(xs[0], self.rows(xs[0], xs[1:], index))
            case "reduce":
                kept = iter(index)
                start = [
                    Coordinate() if a in attrs["axes"] else next(kept) for a in range(xs[0].rank)
                ]
                return tiles.cast(
                    self.reduce(attrs["kind"], xs[0], attrs["axes"], tuple(start)), op.result.dtype
                )
            case "dot":
                return tiles.cast(self.dot(op, index), op.result.dtype)
        raise AssertionError(f"{op.name} cannot be computed in a kernel")

    def unreshape(self, op: Op, index: Index) -> Index:
        old, new = op.operands[0].shape, op.result.shape
        source = [Coordinate()] * len(old)
        for olds, news in dims.reshape_groups(old, new):
            flat = index[news[0]]
            for axis in news[1:]:
                flat = self.tiles.times(flat, self.size(new[axis])) + index[axis]
            for axis in reversed(olds[1:]):
                flat, source[axis] = self.tiles.divide(flat, self.size(old[axis]))
            source[olds[0]] = flat
        return tuple(source)

    def rows(self, table: Value, indices: Sequence[Value], index: Index) -> Index:
        """The element of `table` that a gather reads, or a scatter writes, for `index`."""
        head, tail = index[: indices[0].rank], index[indices[0].rank :]
        found = [
            self.tiles.coordinate(self.at(x, head)).masked_like(masks_of(head)) for x in indices
        ]
        return (*map(self.tiles.guarded, found, map(self.size, table.shape)), *tail)

    def check_index(self, op: Op, index: Index) -> Tile:
        tiles, size = self.tiles, self.size(op.attrs["size"])
        position = self.at(op.operands[0], index)
        checks = tiles.guarded(tiles.coordinate(position), size).masks
        if not checks:
            return position
        valid = functools.reduce(functools.partial(tiles.apply, "and"), checks)
        check = kernel.Assert(tiles.masked(masks_of(index), valid, True), report(op), op.location)
        tiles.place(check, self.regions.get(op, (tiles.root,))[0])
        return tiles.within(tiles.select(valid, position, 0), size)

    def lanes(self, value: Value, axes: Sequence[int], index: Index) -> int:
        """The size of a tile at `index` that also covers `axes`."""
        sizes = [
            max(dims.estimate(size) for _, size in self.classes.pieces(value, a)) for a in axes
        ]
        return lanes_of(index) * math.prod(map(self.host.architecture.padded, sizes))

    def reduce(self, kind: str, x: Value, axes: Sequence[int], index: Index) -> Tile:
        tiles, dtype = self.tiles, compute_dtype(x.dtype)
        if not axes:
            return tiles.cast(self.at(x, index), dtype)
        terms = []
        for start, size in self.classes.pieces(x, axes[0]):
            with tiles.span(self.size(size), index, self.lanes(x, axes[1:], index)) as span:
                term = self.reduce(
                    kind, x, axes[1:], replaced(index, axes[0], span.coordinate + start)
                )
                span.total = kind, tiles.masked(span.coordinate.masks, term, identity(kind, dtype))
            assert span.result
            terms.append(Term(span.result, span.axis))
        return self.total(kind, terms)

    def total(self, kind: str, terms: Iterable[Term]) -> Tile:
        """Terms along one axis are combined first: a reduction across threads is the slow part."""
        combine = functools.partial(self.tiles.apply, COMBINE[kind])
        along: dict[Axis | None, Tile] = {}
        for tile, axis in terms:
            along[axis] = combine(along[axis], tile) if axis in along else tile
        totals = (self.tiles.reduce(kind, x, axis) if axis else x for axis, x in along.items())
        return functools.reduce(combine, totals)

    def dot(self, op: Op, index: Index) -> Tile:
        a, b = op.operands
        pieces = max(
            self.classes.pieces(a, a.rank - 1), self.classes.pieces(b, b.rank - 2), key=len
        )
        left, right = functools.partial(self.at, a), functools.partial(self.at, b)
        return self.total("sum", [self.contraction(left, right, index, *x) for x in pieces])

    def contraction(
        self,
        left: Callable[[Index], Tile],
        right: Callable[[Index], Tile],
        index: Index,
        start: int,
        size: Dim,
        block: int | None = None,
    ) -> Term:
        """A matmul's element at `index`, over `size` positions of the inner axis."""
        tiles, (*batch, row, column) = self.tiles, index
        # A tl.dot never forms the tile of all three axes, so only its wider operand counts.
        lanes = max(lanes_of([*batch, row]), lanes_of([*batch, column]))
        with tiles.span(self.size(size), index, lanes, block) as span:
            k = span.coordinate + start
            x, y = left((*batch, row, k)), right((*batch, k, column))
            x, y = (tiles.masked(k.masks, operand, 0) for operand in (x, y))
            product, is_summed = self.product(x, y, span.axis)
            if span.axis and not is_summed and len(product.axes) > 2:
                product, is_summed = tiles.reduce("sum", product, span.axis), True
            span.total = "sum", product
        assert span.result
        return Term(span.result, None if is_summed else span.axis)

    def product(self, x: Tile, y: Tile, k: Axis | None) -> tuple[Tile, bool]:
        """Also says whether it is summed along `k` already."""
        tiles, dtype, gpu = self.tiles, compute_dtype(x.dtype), self.host.architecture
        rows, columns = ([a for a in p.axes if a not in q.axes] for p, q in ((x, y), (y, x)))
        is_matrices = len(x.axes) == len(y.axes) == 2 and len(rows) == len(columns) == 1
        has_narrow_load = not tiles.from_narrow_loads.isdisjoint([x.variable, y.variable])
        height = math.prod(axis.block for axis in rows)
        precision = k and gpu.dot_precision(x.dtype, height, k.block, has_narrow_load)
        if k and precision and is_matrices and k not in rows + columns:
            x, y = (tiles.cast(operand, gpu.dot_operand(operand.dtype)) for operand in (x, y))
            if triton_faults.truncates_operands(x.dtype, precision):
                x, y = (tiles.let("round_to_tf32", [p], p.dtype) for p in (x, y))
            if not gpu.can_index_tiles:
                x, y = tiles.expand(x, [*rows, k]), tiles.expand(y, [k, *columns])
            return tiles.let("dot", (x, y), dtype, rows + columns, precision=precision), True
        return tiles.apply("mul", tiles.cast(x, dtype), tiles.cast(y, dtype)), False

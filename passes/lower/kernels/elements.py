"""Computes any value of the tensor IR at any index, on demand, inside one kernel.

A view only changes the index at which its operand is asked for:

    %z = dot %h, %w                                     w = load %w(k, j + 32)
    %f = slice %z <axis = 1, start = 32>     becomes    f = dot h(i, k), w
    ... %f at (i, j) ...

So a `chunk` of a matmul is a matmul with a chunk of the weights, and no tile is ever rearranged in
registers for the sake of a view.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tritongrad.ir import Dim, Op, Region, Value, dims
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Address, Tile
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.recursion import deep
from tritongrad.passes.lower.analysis.axes import AxisClasses
from tritongrad.passes.lower.analysis.host_integers import blocks_in
from tritongrad.passes.lower.kernels.axis_tiler import AxisTiler
from tritongrad.passes.lower.kernels.builder import KernelScope, TileBuilder
from tritongrad.passes.lower.kernels.context import KernelContext, TooLong
from tritongrad.passes.lower.kernels.indexing import (
    Coordinate,
    Index,
    IndexBuilder,
    lanes_of,
    masks_of,
)

Reader: TypeAlias = Callable[[Index], Tile]  # gives one value at any index
Rule: TypeAlias = Callable[["Elements", Op, Index], Tile]  # gives an op's result at an index


class _Nesting(NamedTuple):
    scope: KernelScope  # of the op's region
    hoist_limit: KernelScope  # of the innermost branch around the op


class Elements:
    def __init__(
        self,
        context: KernelContext,
        classes: AxisClasses,
        fused: Collection[Value],
        tile_limit: int,
        rules: Mapping[str, Rule],
    ) -> None:
        """The `fused` values are computed here, even those that will also have a buffer."""
        self.context, self.classes = context, classes
        self.tiles = TileBuilder()
        self.indices = IndexBuilder(self.tiles)
        self.tiler = AxisTiler(self.tiles, self.indices, context.machine, tile_limit)
        self._fused, self._rules = fused, rules
        self._readers: dict[Value, Reader] = {}
        self._own_rules: dict[Op, Rule] = {}
        self._nesting: dict[Op, _Nesting] = {}
        self._outermost = _Nesting(self.tiles.root, self.tiles.root)
        self._known: dict[tuple[Value, Index], Tile] = {}

    def define(self, value: Value, reader: Reader) -> None:
        """Say how to read a value that has no rule, such as a loop's state."""
        self._readers[value] = reader

    def override(self, op: Op, rule: Rule) -> None:
        """Compute one op by another rule than the table's."""
        self._own_rules[op] = rule

    def enter(self, region: Region) -> None:
        """Note that the innermost open scope is the body for `region`."""
        nesting = _Nesting(self.tiles.scope, self.tiles.provenance.hoist_limit)
        self._nesting.update(dict.fromkeys(region.ops, nesting))

    def scope_of(self, op: Op) -> KernelScope:
        return self._nesting.get(op, self._outermost).scope

    @deep
    def at(self, value: Value, index: Index) -> Tile:
        """The elements of `value` at `index`."""
        context, tiles = self.context, self.tiles
        known = self._known.get((value, index))
        if known and tiles.is_visible(known):
            return known
        if len(self._known) > context.budget:
            raise TooLong
        layout = context.layouts.get(value)
        if value in self._readers:
            tile = self._readers[value](index)
        elif value in context.parts and isinstance(n := blocks_in(context.parts[value]), int):
            tile = self.indices.tile(Coordinate(offset=n))
        elif value in context.integers:
            tile = tiles.argument(dims.Size.of(value), value.name or "size")
        elif layout and value not in self._fused and layout.buffer not in self._fused:
            with tiles.emitting(hoist_limit=tiles.root):  # an input is safe to read anywhere
                tile = tiles.load(self.address(layout, index))
            tile.variable.name = tile.variable.name or value.name or layout.buffer.label
        else:
            tile = self._compute(value, index)
        tile.variable.name = tile.variable.name or value.name
        self._known[value, index] = tile
        return tile

    def _compute(self, value: Value, index: Index) -> Tile:
        op = value.op
        assert op, f"{value} is neither in memory nor computed"
        rule = self._own_rules.get(op) or self._rules[op.name]
        limit = self._nesting.get(op, self._outermost).hoist_limit
        # The index arithmetic of a view belongs to the line that reads the view.
        is_inlined = has_trait(op, Trait.VIEW, Trait.GENERATOR)
        location, order = (None, None) if is_inlined else (op.location, value.serial)
        with self.tiles.emitting(location, order, limit):
            return rule(self, op, index)

    def size(self, dim: Dim) -> Coordinate:
        if isinstance(dim, int):
            return Coordinate(offset=dim)
        total = Coordinate()
        for monomial, factor in dim.terms:
            factors = [self.indices.coordinate(self.at(value, ())) for value in monomial]
            total += functools.reduce(self.indices.times, factors, Coordinate(offset=factor))
        return total

    def address(self, layout: Layout, index: Index, masks: Sequence[Tile] = ()) -> Address:
        position = self.size(layout.offset)
        for coordinate, stride in zip(index, layout.strides, strict=True):
            if stride != 0:
                position += self.indices.times(coordinate, self.size(stride))
        position = position.masked(masks)
        terms = self.indices.address_terms(position)
        return Address(layout.buffer, terms, position.offset, position.masks)

    def table_index(self, table: Value, positions: Sequence[Value], index: Index) -> Index:
        """The index in `table` that a gather reads, or a scatter writes, for the `index` of its
        rows. `positions` are its integer operands."""
        head, tail = index[: positions[0].rank], index[positions[0].rank :]
        found = [
            self.indices.coordinate(self.at(x, head)).masked_like(masks_of(head)) for x in positions
        ]
        return (*map(self.indices.guarded, found, map(self.size, table.shape)), *tail)

    def lanes_with(self, value: Value, axes: Sequence[int], index: Index) -> int:
        """The size of a tile at `index` that also covers these `axes` of `value`."""
        sizes = [
            max(dims.estimate(size) for _, size in self.classes.pieces(value, a)) for a in axes
        ]
        return lanes_of(index) * math.prod(map(self.context.machine.padded, sizes))

"""One program of a grid: which block of each tensor is its own, and how it stores that block.

a grid of 100 rows by 16,                     rows = program_id * 16 + arange(16)
and %y: f32[100, 8] to store      becomes     columns = arange(8)
                                              store %y at (rows, columns) mask(rows < 100)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir import Dim, Op, Value, dims, kernel
from tritongrad.ir.check_errors import report
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Address, Axis, Kernel, Tile
from tritongrad.ir.kernel.ops import identity
from tritongrad.passes.lower.analysis.axes import AxisClasses, GridMap
from tritongrad.passes.lower.kernels import reductions
from tritongrad.passes.lower.kernels.axis_tiler import TilePositions
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.element_rules import RULES
from tritongrad.passes.lower.kernels.elements import Elements
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, masks_of, replaced


class PartialTile(NamedTuple):
    """A tile of a `partial`, before it is reduced along `axes` and stored."""

    kind: str
    tile: Tile
    axes: Sequence[Axis]
    address: Address


class GridProgram:
    def __init__(
        self,
        context: KernelContext,
        classes: AxisClasses,
        fused: Collection[Value],
        tile_limit: int,
        grid: Mapping[int, tuple[Dim, int]],
    ) -> None:
        """`grid` has the extent and the block of each axis that programs share out."""
        self.elements = elements = Elements(context, classes, fused, tile_limit, RULES)
        self.grid = grid
        self._block_counts = {
            axis: elements.indices.count_blocks(elements.size(extent), block)
            for axis, (extent, block) in grid.items()
        }
        self.block_numbers = self._split_program_id()  # this program's, along each grid axis
        self.positions: dict[int, TilePositions] = {}  # in that block
        for axis in sorted(grid):
            name = "columns" if axis == max(grid) and len(grid) > 1 else "rows"
            self.move_to_block(axis, self.block_numbers[axis], grid[axis][1], name)
        self._parts: dict[Value, Sequence[tuple[Dim, int]]] = {}
        self._last_check = 0  # its source order

    def _split_program_id(self) -> dict[int, Coordinate]:
        tiles, indices = self.elements.tiles, self.elements.indices
        programs = Coordinate(offset=1)
        for count in self._block_counts.values():
            programs = indices.times(programs, count)
        program_id = tiles.let("program_id", [], torch.int32, name="program")
        rest, numbers = Coordinate.of(indices.assume_below(program_id, programs)), {}
        for axis in sorted(self.grid, reverse=True):
            if axis == min(self.grid):
                numbers[axis] = rest
            else:
                rest, numbers[axis] = indices.divide(rest, self._block_counts[axis])
        return numbers

    def move_to_block(self, axis: int, number: Coordinate, block: int, name: str) -> None:
        """From now on, work on this block of a grid axis."""
        extent = self.elements.size(self.grid[axis][0])
        self.positions[axis] = self.elements.tiler.block_of(number, block, extent, name)

    def cover_own_block(
        self,
        value: Value,
        axes: GridMap,
        visit: Callable[[Index, list[Tile]], None],
        *,
        writes_shared_memory: bool = True,
        skipped: Collection[int] = (),
    ) -> None:
        """Call `visit(index, masks)` until all of this program's part of `value` is covered.

        Programs that differ only along grid axes that the value lacks have the same part. Where
        they would write it to the same memory, `masks` lets only the first of them do so.
        The `skipped` axes are left for `visit` to cover.
        """
        elements, indices = self.elements, self.elements.indices
        on_grid = {axis: to for axis, to in axes.items() if to in self.grid}
        lacking = [self.block_numbers[axis] for axis in self.grid if axis not in on_grid.values()]
        masks = []
        if writes_shared_memory:
            masks = [indices.compare("eq", number, Coordinate(), "is_first") for number in lacking]

        def own_positions(axis: int) -> Coordinate:
            position, size = self.positions[on_grid[axis]].coordinate, value.shape[axis]
            is_shorter = size != self.grid[on_grid[axis]][0]
            return indices.guarded(position, elements.size(size)) if is_shorter else position

        def cover(index: Index, remaining: Sequence[int]) -> None:
            if not remaining:
                visit(index, masks)
                return
            axis, *others = remaining
            for start, size in elements.classes.pieces(value, axis):
                lanes = elements.lanes_with(value, others, index)
                with elements.tiler.span(elements.size(size), index, lanes) as span:
                    cover(replaced(index, axis, span.coordinate + start), others)

        every_axis = range(value.rank)
        start = tuple(own_positions(a) if a in on_grid else Coordinate() for a in every_axis)
        if all(value.shape[a] != 0 for a in every_axis if a not in skipped):
            cover(start, [a for a in every_axis if a not in on_grid and a not in skipped])

    def store(
        self,
        value: Value,
        axes: GridMap,
        layout: Layout,
        prefix: Index = (),
        *,
        is_shared: bool = True,
    ) -> None:
        """Store this program's part of `value` in `layout[*prefix]`."""
        elements = self.elements

        def write(index: Index, masks: list[Tile]) -> None:
            tile = elements.at(value, index)
            elements.tiles.store(elements.address(layout, (*prefix, *index), masks), tile)

        self.cover_own_block(value, axes, write, writes_shared_memory=is_shared)

    def check(self, op: Op, axes: GridMap) -> None:
        """Assert this program's part of a condition, in the innermost open scope."""
        elements, tiles, (condition,) = self.elements, self.elements.tiles, op.operands

        def test(index: Index, _: list[Tile]) -> None:
            holds = tiles.masked(masks_of(index), elements.at(condition, index), True)
            tiles.emit(kernel.Assert(holds, report(op), op.location), tiles.scope)

        self._last_check = max(self._last_check, condition.serial)  # checks keep their order
        with tiles.emitting(op.location, self._last_check):
            self.cover_own_block(condition, axes, test, writes_shared_memory=False)

    def partial(
        self,
        op: Op,
        axes: GridMap,
        layout: Layout,
        prefix: Index,
        consume: Callable[[PartialTile], None],
    ) -> None:
        """Pass each tile of this program's part of a split reduction to `consume`.

        `axes` are those of the operand. The tiles belong in `layout[*prefix, part]`.
        """
        elements, tiles = self.elements, self.elements.tiles
        (x,), kind, reduced = op.operands, op.attrs["kind"], op.attrs["axes"]
        across_programs, part = self.own_part(op, axes)
        local = [axis for axis in reduced if axis not in across_programs]

        def visit(index: Index, masks: list[Tile]) -> None:
            term = reductions.reduce(elements, kind, x, local, index)
            valid = masks_of(index[axis] for axis in across_programs)
            kept = [coordinate for axis, coordinate in enumerate(index) if axis not in reduced]
            lanes = [axis for to in across_programs.values() if (axis := self.positions[to].axis)]
            address = elements.address(layout, (*prefix, part, *kept), masks)
            term = tiles.masked(valid, term, identity(kind, x.dtype))
            consume(PartialTile(kind, term, lanes, address))

        self.cover_own_block(x, axes, visit, skipped=local)

    def own_part(self, op: Op, axes: GridMap) -> tuple[GridMap, Coordinate]:
        """The axes that a `partial` reduces across programs, and which of its parts is this one's.

        `axes` are those of the operand.
        """
        elements, indices, reduced = self.elements, self.elements.indices, op.attrs["axes"]
        across_programs = {axis: axes[axis] for axis in reduced if axes.get(axis) in self.grid}
        part, count = Coordinate(), Coordinate(offset=1)
        for to in across_programs.values():
            part = indices.times(part, self._block_counts[to]) + self.block_numbers[to]
            count = indices.times(count, self._block_counts[to])
        (parts,) = dims.symbols(op.result.shape[0])
        self._parts[parts] = [self.grid[to] for to in across_programs.values()]
        elements.define(parts, lambda _: indices.tile(count))
        return across_programs, part

    def store_partial(self, part: PartialTile) -> None:
        tiles, tile = self.elements.tiles, part.tile
        for axis in part.axes:
            tile = tiles.reduce(part.kind, tile, axis)
        tiles.store(part.address, tile)

    def finish(
        self,
        name: str,
        scratch: Sequence[Value] = (),
        stop_flag: Value | None = None,
        cooperation: kernel.Cooperation | None = None,
    ) -> Kernel:
        """The kernel, tuned for the machine and verified. A cooperative one is built as it runs."""
        tiles, machine = self.elements.tiles, self.elements.context.machine
        body = tiles.finish()
        accesses = (s for s in kernel.walk(body) if isinstance(s, kernel.Load | kernel.Store))
        buffers = list(dict.fromkeys(access.address.buffer for access in accesses))
        if stop_flag:
            buffers.append(stop_flag)
        if cooperation:
            buffers.append(cooperation.counter)
        grid = [self.grid[axis] for axis in sorted(self.grid)]
        warps = machine.tuning.gpu_cooperative_warps if cooperation else machine.finish(body)
        built = Kernel(
            name,
            buffers,
            tiles.scalars,
            grid,
            body,
            warps,
            scratch,
            stop_flag,
            self._parts,
            cooperation,
        )
        kernel.verify(built)
        return built

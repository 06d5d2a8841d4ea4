"""One program of a grid: which block of each tensor is its own, and how it stores that block."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir import Dim, Op, Value, dims, kernel
from tritongrad.ir.checks import report
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Address, Axis, Kernel, Tile
from tritongrad.passes.lower.axes import AxisClasses, GridMap
from tritongrad.passes.lower.coordinates import Coordinate, Index, masks_of
from tritongrad.passes.lower.elements import Elements, Surroundings, replaced
from tritongrad.passes.lower.tiles import identity


class PartialTile(NamedTuple):
    """A tile of a `partial`, before it is reduced along `axes` and stored."""

    kind: str
    tile: Tile
    axes: Sequence[Axis]
    address: Address


class Program(Elements):
    def __init__(
        self,
        host: Surroundings,
        classes: AxisClasses,
        fused: Collection[Value],
        tile_limit: int,
        grid: Mapping[int, tuple[Dim, int]],
    ) -> None:
        super().__init__(host, classes, fused, tile_limit)
        tiles, self.grid = self.tiles, grid
        self.check_rank = 0
        self.blocks: dict[int, Coordinate] = {}  # which block of each grid axis is this program's
        self.positions: dict[int, tuple[Axis | None, Coordinate]] = {}
        self.counts = counts = {
            axis: tiles.count_blocks(self.size(extent), block)
            for axis, (extent, block) in grid.items()
        }
        programs = Coordinate(offset=1)
        for count in counts.values():
            programs = tiles.times(programs, count)
        rest = Coordinate.of(
            tiles.within(tiles.let("program_id", [], torch.int32, name="program"), programs)
        )
        for axis in sorted(grid, reverse=True):
            rest, self.blocks[axis] = (
                (rest, rest) if axis == min(grid) else tiles.divide(rest, counts[axis])
            )
        for axis, name in zip(
            sorted(grid),
            [*["rows"] * (len(grid) - 1), "columns" if len(grid) > 1 else "rows"],
            strict=False,
        ):
            extent, block = grid[axis]
            self.positions[axis] = tiles.block_of(self.blocks[axis], block, self.size(extent), name)

    def own_block(
        self,
        value: Value,
        axes: GridMap,
        visit: Callable[[Index, list[Tile]], None],
        *,
        shared: bool = True,
        skipped: Collection[int] = (),
    ) -> None:
        """Call `visit(index, masks)` until all of this program's part of `value` is covered.

        Programs that differ only along grid axes that the value lacks have the same part. If they
        `shared` the memory too, only the first of them may write it. The `skipped` axes are left
        for `visit` to cover.
        """
        tiles = self.tiles
        on_grid = {axis: to for axis, to in axes.items() if to in self.grid}
        others = [self.blocks[axis] for axis in self.grid if axis not in on_grid.values()]
        masks = [tiles.compare("eq", block, Coordinate(), "is_first") for block in others if shared]

        def cover(index: Index, remaining: Sequence[int]) -> None:
            if not remaining:
                return visit(index, masks)
            for start, size in self.classes.pieces(value, remaining[0]):
                with tiles.span(
                    self.size(size), index, self.lanes(value, remaining[1:], index)
                ) as span:
                    cover(replaced(index, remaining[0], span.coordinate + start), remaining[1:])
            return None

        def own(axis: int) -> Coordinate:
            position, size = self.positions[on_grid[axis]][1], value.shape[axis]
            is_shorter = size != self.grid[on_grid[axis]][0]
            return tiles.guarded(position, self.size(size)) if is_shorter else position

        start = [own(axis) if axis in on_grid else Coordinate() for axis in range(value.rank)]
        if all(size != 0 or axis in skipped for axis, size in enumerate(value.shape)):
            cover(
                tuple(start),
                [a for a in range(value.rank) if a not in on_grid and a not in skipped],
            )

    def store(self, value: Value, axes: GridMap) -> None:
        layout = self.host.layouts[value]

        def write(index: Index, masks: list[Tile]) -> None:
            tile = self.at(value, index)
            self.tiles.store(self.address(layout, index, masks), tile)

        self.own_block(value, axes, write)

    def check(self, op: Op, axes: GridMap) -> None:
        """Assert this program's part of a condition, here in the block being built."""
        tiles, (condition,) = self.tiles, op.operands

        def test(index: Index, _: list[Tile]) -> None:
            holds = tiles.masked(masks_of(index), self.at(condition, index), True)
            tiles.place(kernel.Assert(holds, report(op), op.location), tiles.open[-1])

        outer = tiles.location, tiles.rank
        self.check_rank = max(self.check_rank, condition.serial)  # checks keep their order
        tiles.location, tiles.rank = op.location, self.check_rank
        self.own_block(condition, axes, test, shared=False)
        tiles.location, tiles.rank = outer

    def partial(
        self,
        op: Op,
        axes: GridMap,
        layout: Layout,
        leading: Index,
        sink: Callable[[PartialTile], None],
    ) -> None:
        """Hand this program's part to `sink`. `axes` are those of the operand."""
        tiles, (x,), kind, reduced = self.tiles, op.operands, op.attrs["kind"], op.attrs["axes"]
        across = {axis: axes[axis] for axis in reduced if axes.get(axis) in self.grid}
        within = [axis for axis in reduced if axis not in across]
        part, count = Coordinate(), Coordinate(offset=1)
        for to in across.values():
            part = tiles.times(part, self.counts[to]) + self.blocks[to]
            count = tiles.times(count, self.counts[to])
        (parts,) = dims.symbols(op.result.shape[0])
        self.host.parts[parts] = [self.grid[to] for to in across.values()]
        self.sources[parts] = lambda _: tiles.tile(count)

        def visit(index: Index, masks: list[Tile]) -> None:
            term = self.reduce(kind, x, within, index)
            valid = masks_of(index[axis] for axis in across)
            kept = [coordinate for axis, coordinate in enumerate(index) if axis not in reduced]
            lanes = [axis for to in across.values() if (axis := self.positions[to][0])]
            address = self.address(layout, (*leading, part, *kept), masks)
            sink(
                PartialTile(
                    kind, tiles.masked(valid, term, identity(kind, x.dtype)), lanes, address
                )
            )

        self.own_block(x, axes, visit, skipped=within)

    def store_partial(self, part: PartialTile) -> None:
        tile = part.tile
        for axis in part.axes:
            tile = self.tiles.reduce(part.kind, tile, axis)
        self.tiles.store(part.address, tile)

    def finish(self, name: str, scratch: Sequence[Value] = ()) -> Kernel:
        body, buffers = self.tiles.finish()
        grid = [self.grid[axis] for axis in sorted(self.grid)]
        self.host.architecture.reorder(body)
        warps = self.host.architecture.warps(body)
        self.host.architecture.prefetch(body)
        return Kernel(name, buffers, self.tiles.scalars, grid, body, warps, scratch)

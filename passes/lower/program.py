"""One program of a grid: which block of each tensor is its own, and how it stores that block."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from tritongrad.ir import Dim, Value, dims
from tritongrad.ir.kernel import Axis, Kernel, Tile
from tritongrad.passes.lower.axes import AxisClasses
from tritongrad.passes.lower.coordinates import Coordinate, Index
from tritongrad.passes.lower.elements import Elements, Surroundings, replaced

GridMap = Mapping[int, int]  # from the axes of a value to those of the grid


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
        self.blocks: dict[int, Coordinate] = {}  # which block of each grid axis is this program's
        self.positions: dict[int, tuple[Axis | None, Coordinate]] = {}
        counts = {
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
    ) -> None:
        """Call `visit(index, masks)` until all of this program's part of `value` is covered.

        Programs that differ only along grid axes that the value lacks have the same part. If they
        `shared` the memory too, only the first of them may write it.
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

        start = [
            self.positions[on_grid[a]][1] if a in on_grid else Coordinate()
            for a in range(value.rank)
        ]
        if 0 not in value.shape:
            cover(tuple(start), [axis for axis in range(value.rank) if axis not in on_grid])

    def store(self, value: Value, axes: GridMap) -> None:
        layout = self.host.layouts[value]

        def write(index: Index, masks: list[Tile]) -> None:
            tile = self.at(value, index)
            self.tiles.store(self.address(layout, index, masks), tile)

        self.own_block(value, axes, write)

    def finish(self, name: str, scratch: Sequence[Value] = ()) -> Kernel:
        body, buffers = self.tiles.finish()
        grid = [self.grid[axis] for axis in sorted(self.grid)]
        warps = self.host.architecture.warps(body)
        return Kernel(name, buffers, self.tiles.scalars, grid, body, warps, scratch)


def count_programs(grid: Sequence[tuple[Dim, int]]) -> int:
    """Exact if the extents are static, and else an estimate."""
    return math.prod(-(-dims.estimate(extent) // block) for extent, block in grid)

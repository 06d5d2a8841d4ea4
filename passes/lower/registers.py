"""A value that a kernel holds in registers: a loop's carry, or the result of a branch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch

from tritongrad import triton_faults
from tritongrad.ir import Value
from tritongrad.ir.kernel import Axis, Tile
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.axes import GridMap
from tritongrad.passes.lower.coordinates import Coordinate, Index, lanes_of, masks_of
from tritongrad.passes.lower.elements import replaced
from tritongrad.passes.lower.program import Program

_MOST_PICKED = 2048  # lanes of a masked sum that take less time than a trip through memory


class DoesNotFit(Exception):
    """A loop cannot be one kernel. The message says why, for the user."""


class Registers:
    """How this program's block of a value is cut into tiles."""

    def __init__(self, program: Program, value: Value, axes: GridMap) -> None:
        self.program = program
        self.on_grid = {axis: to for axis, to in axes.items() if to in program.grid}
        local = [axis for axis in range(value.rank) if axis not in self.on_grid]
        split = [axis for axis in local if len(program.classes.pieces(value, axis)) > 1]
        self.split = split[-1] if split else None
        self.pieces = program.classes.pieces(value, split[-1]) if split else [(0, 0)]
        self.indices: list[Index] = []  # of each tile, within the whole value
        self.axes: list[list[Axis | None]] = []  # of each tile, one per axis of the value
        for start, size in self.pieces:
            placed = {axis: program.positions[to] for axis, to in self.on_grid.items()}
            for axis in local:
                extent = program.size(size if axis == self.split else value.shape[axis])
                if not program.tiles.longest(extent):
                    raise DoesNotFit("the size of its state is zero, or known only at run time")
                taken = [own for own, _ in placed.values() if own]
                placed[axis] = program.tiles.whole_axis(extent, taken)
            order = range(value.rank)
            self.indices.append(
                tuple(placed[a][1] + (start if a == self.split else 0) for a in order)
            )
            self.axes.append([placed[axis][0] for axis in order])

    def tile_axes(self, piece: int) -> list[Axis]:
        return [axis for axis in self.axes[piece] if axis]

    def fill(self, value: Value) -> list[Tile]:
        tiles = [self.program.at(value, index) for index in self.indices]
        return [self.program.tiles.expand(x, self.tile_axes(i)) for i, x in enumerate(tiles)]

    def is_far(self, index: Index) -> bool:
        """Whether reading at `index` moves so much between threads that memory would be faster."""
        builder = self.program.tiles

        def is_whole(axis: int, piece: int) -> bool:
            start, own = self.indices[piece][axis].offset, self.axes[piece][axis]
            whole = builder.whole.get((index[axis] + -start).bare)
            return bool(own and whole and whole.block == own.block)

        moved = [
            coordinate
            for axis, coordinate in enumerate(index)
            if axis not in self.on_grid
            and not any(is_whole(axis, piece) for piece in range(len(self.pieces)))
        ]
        if builder.architecture.can_index_tiles or lanes_of(moved) == 1:
            return False
        return lanes_of(moved) * max(map(lanes_of, self.indices)) > _MOST_PICKED

    def check_block(self, index: Index) -> None:
        for axis, to in self.on_grid.items():
            if index[axis].bare != self.program.positions[to][1].bare:
                raise DoesNotFit("one block of its state reads another")

    def read(self, tiles: Sequence[Tile], index: Index) -> Tile:
        self.check_block(index)
        split = self.split
        if split is None:
            return self._read_piece(0, tiles[0], index)
        sizes = [self.program.size(size) for _, size in self.pieces]
        return self.program.tiles.piecewise(
            index[split],
            sizes,
            lambda i, at: self._read_piece(i, tiles[i], replaced(index, split, at)),
        )

    def _read_piece(self, piece: int, tile: Tile, index: Index) -> Tile:
        """Reading all of an axis only renames it. Reading any other positions moves data."""
        builder = self.program.tiles
        names: list[Axis] = []
        picks = []
        is_triton = builder.architecture.avoids_triton_faults
        is_small = is_triton and not triton_faults.can_transpose_carry(tile.size)
        for axis, (own, coordinate) in enumerate(zip(self.axes[piece], index, strict=True)):
            if axis in self.on_grid:
                names += [own] if own else []
            elif own:
                whole = builder.whole.get(coordinate.bare)
                is_swap = whole is not own and whole in self.axes[piece] and is_small
                if whole is None or whole.block != own.block or whole in names or is_swap:
                    whole = builder.axis(own.block)
                    picks.append((whole, coordinate))
                names.append(whole)
        renamed = Tile(tile.variable, tuple(names))
        if picks and builder.architecture.can_index_tiles:
            return self._take(renamed, dict(picks))
        return functools.reduce(self._pick, picks, renamed)

    def _take(self, tile: Tile, picks: Mapping[Axis, Coordinate]) -> Tile:
        """Its operands are the tile, an index for each of `positions`, and then masks."""
        builder = self.program.tiles
        where = [*map(builder.tile, picks.values()), *masks_of(picks.values())]
        parts = (builder.tile(picks[a]).axes if a in picks else [a] for a in tile.axes)
        axes = dict.fromkeys(a for part in (*parts, *(x.axes for x in where)) for a in part)
        positions = tuple(map(tile.axes.index, picks))
        return builder.let("take", [tile, *where], tile.dtype, list(axes), positions=positions)

    def _pick(self, tile: Tile, pick: tuple[Axis, Coordinate]) -> Tile:
        """A masked sum, not `tl.gather`: that crashes Triton's compiler on some layouts."""
        builder, (axis, coordinate) = self.program.tiles, pick
        hit = builder.compare("eq", Coordinate.of(builder.lanes(axis)), coordinate)
        dtype = torch.int32 if tile.dtype.itemsize < 2 else compute_dtype(tile.dtype)
        picked = builder.select(
            hit, builder.cast(tile, dtype), -0.0 if dtype.is_floating_point else 0
        )
        return builder.cast(builder.reduce("sum", picked, axis), tile.dtype)

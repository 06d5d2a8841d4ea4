"""A value that a kernel holds in registers: a loop's carry, or the result of a branch.

Reading such a value at its own positions is free. Reading it at others, as a stencil does, moves
data between lanes. A CPU can index a tile, and a GPU gathers with a masked sum:

    h at (i + 1)        becomes        sum over j of (select j == i + 1, h(j), 0)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from tritongrad.compat.triton import triton_faults
from tritongrad.ir import Value
from tritongrad.ir.kernel import Axis, Tile
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.analysis.axes import GridMap
from tritongrad.passes.lower.kernels.elements import Elements
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, lanes_of, masks_of, replaced
from tritongrad.passes.lower.machine.model import DoesNotFit


class CarryTiles:
    """How this program's block of a value is cut into tiles.

    There is one tile, unless an axis is chunked or concatenated. Then there is one for each piece.
    """

    def __init__(self, program: GridProgram, value: Value, axes: GridMap) -> None:
        self._program, self._elements = program, program.elements
        elements, classes = program.elements, program.elements.classes
        self._on_grid = {axis: to for axis, to in axes.items() if to in program.grid}
        local = [axis for axis in range(value.rank) if axis not in self._on_grid]
        split = [axis for axis in local if len(classes.pieces(value, axis)) > 1]
        self._split_axis = split[-1] if split else None
        self._pieces = classes.pieces(value, split[-1]) if split else [(0, 0)]
        self.indices: list[Index] = []  # of each tile, within the whole value
        self._axes: list[list[Axis | None]] = []  # of each tile, one for each axis of the value
        for start, size in self._pieces:
            positions = {axis: program.positions[to] for axis, to in self._on_grid.items()}
            for axis in local:
                extent = elements.size(size if axis == self._split_axis else value.shape[axis])
                if not elements.tiler.upper_bound(extent):
                    raise DoesNotFit("the size of its state is zero, or known only at run time")
                taken = [x.axis for x in positions.values() if x.axis]
                positions[axis] = elements.tiler.whole_axis(extent, taken)
            index = tuple(positions[axis].coordinate for axis in range(value.rank))
            if split:
                index = replaced(index, split[-1], index[split[-1]] + start)
            self.indices.append(index)
            self._axes.append([positions[axis].axis for axis in range(value.rank)])

    @property
    def tile_axes(self) -> list[list[Axis]]:
        """The axes of each tile."""
        return [[axis for axis in axes if axis] for axes in self._axes]

    def compute(self, value: Value) -> list[Tile]:
        """The tiles of `value`, which has the shape that this was made for."""
        tiles = [self._elements.at(value, index) for index in self.indices]
        return list(map(self._elements.tiles.expand, tiles, self.tile_axes))

    def is_faster_from_memory(self, index: Index) -> bool:
        """Whether a read at `index` moves so much between threads that a spill would beat it."""
        elements = self._elements

        def reads_whole_piece(axis: int, piece: int) -> bool:
            start, own = self.indices[piece][axis].offset, self._axes[piece][axis]
            whole = elements.tiler.axis_counted_by(index[axis] - start)
            return bool(own and whole and whole.block == own.block)

        moved = [
            coordinate
            for axis, coordinate in enumerate(index)
            if axis not in self._on_grid
            and not any(reads_whole_piece(axis, piece) for piece in range(len(self._pieces)))
        ]
        if elements.context.machine.can_index_tiles or lanes_of(moved) == 1:
            return False
        lanes = lanes_of(moved) * max(map(lanes_of, self.indices))
        return lanes > elements.context.machine.tuning.max_masked_sum_lanes

    def require_own_block(self, index: Index) -> None:
        for axis, to in self._on_grid.items():
            if index[axis].unmasked != self._program.positions[to].coordinate.unmasked:
                raise DoesNotFit("one block of its state reads another")

    def read(self, tiles: Sequence[Tile], index: Index) -> Tile:
        """The value that is held in `tiles`, at `index`."""
        self.require_own_block(index)
        split = self._split_axis
        if split is None:
            return self._read_piece(0, tiles[0], index)

        def read_piece(piece: int, position: Coordinate) -> Tile:
            return self._read_piece(piece, tiles[piece], replaced(index, split, position))

        sizes = [self._elements.size(size) for _, size in self._pieces]
        return self._elements.indices.read_concatenation(index[split], sizes, read_piece)

    def _read_piece(self, piece: int, tile: Tile, index: Index) -> Tile:
        """Reading all of an axis only renames that axis. Any other read gathers along it."""
        elements, machine = self._elements, self._elements.context.machine
        names: list[Axis] = []
        gathered: dict[Axis, Coordinate] = {}
        can_swap = not machine.avoids_triton_faults or triton_faults.can_transpose_carry(tile.size)
        for axis, (own, coordinate) in enumerate(zip(self._axes[piece], index, strict=True)):
            if not own:
                continue
            name = own if axis in self._on_grid else elements.tiler.axis_counted_by(coordinate)
            is_bad_swap = name is not own and name in self._axes[piece] and not can_swap
            if name is None or name.block != own.block or name in names or is_bad_swap:
                # A gather reads only the lanes that it is told to, so none counts as padding.
                name = elements.tiles.axis(own.block, own.block)
                gathered[name] = coordinate
            names.append(name)
        tile = Tile(tile.variable, tuple(names))
        if gathered and machine.can_index_tiles:
            return self._take(tile, gathered)
        for name, coordinate in gathered.items():
            tile = gather_by_masked_sum(elements, tile, name, coordinate)
        return tile

    def _take(self, tile: Tile, gathered: Mapping[Axis, Coordinate]) -> Tile:
        tiles, indices = self._elements.tiles, self._elements.indices
        where = [*map(indices.tile, gathered.values()), *masks_of(gathered.values())]
        parts = (indices.tile(gathered[a]).axes if a in gathered else [a] for a in tile.axes)
        axes = dict.fromkeys(a for part in (*parts, *(x.axes for x in where)) for a in part)
        positions = tuple(map(tile.axes.index, gathered))
        return tiles.let("take", [tile, *where], tile.dtype, list(axes), positions=positions)


def gather_by_masked_sum(
    elements: Elements, tile: Tile, axis: Axis, coordinate: Coordinate
) -> Tile:
    """`tl.gather` is not used here: it crashes Triton's compiler on some layouts."""
    tiles, indices = elements.tiles, elements.indices
    is_wanted = indices.compare("eq", Coordinate.of(indices.lanes(axis)), coordinate)
    dtype = torch.int32 if tile.dtype.itemsize < 2 else compute_dtype(tile.dtype)
    zero = -0.0 if dtype.is_floating_point else 0  # adding -0.0 keeps the sign of a zero
    terms = tiles.select(is_wanted, tiles.cast(tile, dtype), zero)
    return tiles.cast(tiles.reduce("sum", terms, axis), tile.dtype)

"""The tiles of a wide cell's values that one program owns: the same units of every gate.

a block of 8 of 768 units,                    units = program_id * 8 + arange(8)
and %z: f32[16, 3072]            becomes      %z at (rows, units), at (rows, 768 + units), ...
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from tritongrad.ir import Value
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Tile
from tritongrad.passes.lower.analysis.wide_cells import UNITS, WideCell
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, axes_of
from tritongrad.passes.lower.machine.model import DoesNotFit


class OwnBlocks:
    def __init__(self, program: GridProgram, cell: WideCell) -> None:
        self.program, self.cell = program, cell

    def indices(self, value: Value) -> list[Index]:
        """The index of each of this program's tiles of `value`."""
        axes = self.cell.axes(value)

        def coordinates(axis: int, count: int) -> list[Coordinate]:
            start = self.program.positions[axes[axis]].coordinate if axis in axes else Coordinate()
            step = self.cell.units if axes.get(axis) == UNITS else 1
            return [start + number * step for number in range(count)]

        counts = enumerate(self.cell.tile_counts(value))
        return list(itertools.product(*itertools.starmap(coordinates, counts)))

    def compute(self, value: Value) -> list[Tile]:
        elements = self.program.elements
        return [
            elements.tiles.expand(elements.at(value, index), axes_of(index))
            for index in self.indices(value)
        ]

    def hold(self, value: Value, tiles: Sequence[Tile]) -> None:
        """From now on, `value` is read from `tiles`, of which there is one for each index."""
        held = dict(zip(map(_unmasked, self.indices(value)), tiles, strict=True))
        self.program.elements.define(value, functools.partial(_read, held))

    def store(self, value: Value, layout: Layout, prefix: Index = ()) -> None:
        """Store this program's tiles in `layout[*prefix]`, unless an earlier one has the same."""
        program, elements = self.program, self.program.elements
        lacking = program.grid.keys() - self.cell.axes(value).values()
        masks = [
            elements.indices.compare("eq", program.block_numbers[axis], Coordinate(), "is_first")
            for axis in sorted(lacking)
        ]
        for index in self.indices(value):
            tile = elements.at(value, index)
            elements.tiles.store(elements.address(layout, (*prefix, *index), masks), tile)


def _unmasked(index: Index) -> Index:
    return tuple(coordinate.unmasked for coordinate in index)


def _read(held: Mapping[Index, Tile], index: Index) -> Tile:
    if tile := held.get(_unmasked(index)):
        return tile
    raise DoesNotFit("one block of its state reads another")

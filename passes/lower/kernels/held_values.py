"""The values that a loop's kernel holds in registers, and the spilling of some of them.

A large value that is read across threads, as by a stencil, is also stored to scratch memory each
time that it changes, and those reads load it from there:

    for t, carrying h:                          for t, carrying h:
      ... h at (i + 1) ...        becomes         barrier;  store h, scratch(i);  barrier
                                                  ... load scratch(i + 1) ...
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from tritongrad.ir import Value
from tritongrad.ir.kernel import Tile
from tritongrad.passes.lower.kernels.builder import KernelScope
from tritongrad.passes.lower.kernels.carry_tiles import CarryTiles
from tritongrad.passes.lower.kernels.elements import Elements, Reader
from tritongrad.passes.lower.kernels.indexing import Index
from tritongrad.passes.lower.kernels.scratch import Scratch


class HeldValues:
    def __init__(self, elements: Elements, scratch: Scratch, spilled: Collection[Value]) -> None:
        """Only the reads show which values should be `spilled`, and those come after the stores.
        So a kernel is built again if `worth_spilling` ends up with others."""
        self.worth_spilling: set[Value] = set()
        self._elements, self._scratch, self._spilled = elements, scratch, spilled
        self._tiles: dict[Value, tuple[CarryTiles, list[Tile]]] = {}
        self._spill_readers: dict[Value, Reader] = {}

    def declare(
        self, shapes: Sequence[CarryTiles], values: Iterable[Value], home: KernelScope
    ) -> list[Tile]:
        """Declare the tiles that `values` will be read from, and return them all in one list."""
        elements, declared = self._elements, []
        for shape, value in zip(shapes, values, strict=True):
            name = value.name or "state"
            tiles = [elements.tiles.declare(value.dtype, a, name, home) for a in shape.tile_axes]
            self._tiles[value] = shape, tiles
            elements.define(value, functools.partial(self._read, value))
            declared += tiles
        return declared

    def _read(self, value: Value, index: Index) -> Tile:
        shape, tiles = self._tiles[value]
        if shape.is_faster_from_memory(index):
            self.worth_spilling.add(value)
            if value in self._spill_readers:
                shape.require_own_block(index)
                return self._spill_readers[value](index)
        return shape.read(tiles, index)

    def spill(self, values: Iterable[Value]) -> None:
        """Store those of `values` that are to be spilled. Their tiles must just have been set."""
        builder, scratch = self._elements.tiles, self._scratch
        if not (chosen := [x for x in values if x in self._spilled]):
            return
        builder.barrier()
        for value in chosen:
            storage, (shape, tiles) = scratch.allocate(value), self._tiles[value]
            for index, tile in zip(shape.indices, tiles, strict=True):
                builder.store(scratch.address(storage, index), tile)
            self._spill_readers[value] = scratch.reader(storage, value)
        builder.barrier()

"""What one program of a loop's kernel keeps: tiles in registers, and scratch memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongrad.ir import Dim, Op, Size, Value, dims, kernel
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Tile
from tritongrad.ir.nodes import defined_in
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.architecture import Grid
from tritongrad.passes.lower.axes import AxisClass, AxisClasses, GridMap
from tritongrad.passes.lower.coordinates import Index
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.program import Program
from tritongrad.passes.lower.registers import DoesNotFit, Registers
from tritongrad.passes.lower.tiles import Block


@dataclass(frozen=True)
class Tiling:
    classes: AxisClasses
    axes: Mapping[AxisClass, int]  # the independent classes, and the grid axis of each
    per_point: int  # the lanes of its widest value, at each point of the grid
    grid: Grid
    streamed: int | None  # see LoopTiles
    limits: Mapping[Value, int]  # of the symbolic sizes that a program holds whole

    def of(self, value: Value) -> GridMap:
        return {i: self.axes[c] for i, c in enumerate(self.classes.of(value)) if c in self.axes}


class Place(NamedTuple):
    """Memory for a value. `prefix` picks this program's copy, or the trip of an outer loop."""

    layout: Layout
    prefix: Index = ()
    is_shared: bool = True  # with the programs that compute the same block


class StatefulProgram(Program):
    def __init__(
        self,
        op: Op,
        tiling: Tiling,
        host: Surroundings,
        fused: Collection[Value],
        mirrored: Collection[Value],
    ) -> None:
        """The `mirrored` state has a copy in memory, for the reads that are `far`."""
        super().__init__(
            host, tiling.classes, fused, host.architecture.loop_tile_limit, tiling.grid
        )
        for size, most in tiling.limits.items():
            self.tiles.limit(self.at(size, ()), most)
        self.tiling, self.inside = tiling, defined_in(op)
        self.scratch: list[Value] = []
        self.mirrored, self.far = mirrored, set[Value]()
        self.mirrors: dict[Value, Callable[[Index], Tile]] = {}
        self.held: dict[Value, tuple[Registers, list[Tile]]] = {}

    def fence(self) -> None:
        block = self.tiles.open[-1]
        if not block.statements or not isinstance(block.statements[-1], kernel.Barrier):
            self.tiles.place(kernel.Barrier(), block)

    def copies(self, axis: int) -> Dim:
        extent, block = self.grid[axis]
        return extent if isinstance(extent, Size) else dims.cdiv(extent, block)

    def allocate(self, value: Value, axes: GridMap) -> Place:
        """Scratch memory. Programs that compute the same block each get their own copy of it."""
        if not self.inside.isdisjoint(value.type.symbols):
            raise DoesNotFit("an inner loop's tape has a length that only the device knows")
        lacking = [axis for axis in self.grid if axis not in axes.values()]
        shape = (*map(self.copies, lacking), *value.shape)
        self.scratch.append(buffer := Value(value.type.with_shape(shape), value.name or "scratch"))
        return Place(layouts.dense(buffer), tuple(self.blocks[axis] for axis in lacking), False)

    def read(self, place: Place, version: Value, block: Block | None, index: Index) -> Tile:
        address = self.address(place.layout, (*place.prefix, *index))
        return self.tiles.load(address, block or self.tiles.open[-1], version=version)

    def write(self, value: Value, place: Place, leading: Index, axes: GridMap) -> None:
        """Store `value` at `leading`. `axes` are those of the whole that it is a part of."""
        if op := value.made_by("partial"):
            at = (*place.prefix, *leading)
            self.partial(op, self.tiling.of(op.operands[0]), place.layout, at, self.store_partial)
            return

        def store(index: Index, masks: list[Tile]) -> None:
            tile = self.at(value, index)
            self.tiles.store(
                self.address(place.layout, (*place.prefix, *leading, *index), masks), tile
            )

        own = {axis - len(leading): to for axis, to in axes.items()}
        self.own_block(value, own, store, shared=place.is_shared)

    def registers(self, value: Value) -> Registers:
        return Registers(self, value, self.tiling.of(value))

    def fill(self, shapes: Sequence[Registers], values: Iterable[Value]) -> list[Tile]:
        return [t for shape, value in zip(shapes, values, strict=True) for t in shape.fill(value)]

    def hold(self, shapes: Sequence[Registers], values: Iterable[Value], home: Block) -> list[Tile]:
        """Declare the tiles that `values` are read from."""
        held = []
        for shape, value in zip(shapes, values, strict=True):
            axes = map(shape.tile_axes, range(len(shape.pieces)))
            tiles = [self.tiles.declare(value.dtype, a, value.name or "state", home) for a in axes]
            self.held[value] = shape, tiles
            self.sources[value] = functools.partial(self.read_held, value)
            held += tiles
        return held

    def read_held(self, value: Value, index: Index) -> Tile:
        shape, tiles = self.held[value]
        if shape.is_far(index):
            self.far.add(value)
            if value in self.mirrors:
                shape.check_block(index)
                return self.mirrors[value](index)
        return shape.read(tiles, index)

    def mirror(self, values: Iterable[Value]) -> None:
        """Copy those of `values` that are mirrored, which have just been given their tiles."""
        if not (chosen := [x for x in values if x in self.mirrored]):
            return
        self.fence()
        for value in chosen:
            place, (shape, tiles) = self.allocate(value, self.tiling.of(value)), self.held[value]
            for index, tile in zip(shape.indices, tiles, strict=True):
                self.tiles.store(self.address(place.layout, (*place.prefix, *index)), tile)
            self.mirrors[value] = functools.partial(self.read, place, value, self.tiles.open[-1])
        self.fence()

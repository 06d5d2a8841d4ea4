"""A whole loop or branch as one kernel, with its state in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from tritongrad.ir import Dim, Loop, Op, Region, Sequenced, Size, Value, dims, kernel
from tritongrad.ir.kernel import Kernel, State, Tile
from tritongrad.ir.nodes import walk
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.axes import AxisClass, AxisClasses
from tritongrad.passes.lower.coordinates import Coordinate, Index
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.program import GridMap, Program
from tritongrad.passes.lower.registers import DoesNotFit, Registers
from tritongrad.passes.lower.tiles import Block

TILE_LIMIT = 16384


@dataclass(frozen=True)
class Tiling:
    classes: AxisClasses
    axes: Mapping[AxisClass, int]  # the independent classes, and the grid axis of each
    grid: Mapping[int, tuple[Dim, int]]

    def of(self, value: Value) -> GridMap:
        return {i: self.axes[c] for i, c in enumerate(self.classes.of(value)) if c in self.axes}


def loop_kernel(
    name: str,
    op: Op,
    tiling: Tiling,
    host: Surroundings,
    stored: Collection[Value],
    producers: Sequence[Op] = (),
    capacity: Value | None = None,
) -> Kernel:
    """`producers` are computed where the loop reads them. A `while` with ys needs a `capacity`."""
    program = _LoopProgram(op, tiling, host, {producer.result for producer in producers}, capacity)
    program.tiles.location = op.location
    program.control_flow(op)
    stacks = [y.whole for y in op.ys] if isinstance(op, Loop) else []
    for result in op.results:
        if result in stored and result not in stacks:
            program.store(result, tiling.of(result))
    return program.finish(name, program.scratch)


class _LoopProgram(Program):
    def __init__(
        self,
        op: Op,
        tiling: Tiling,
        host: Surroundings,
        fused: Collection[Value],
        capacity: Value | None,
    ) -> None:
        super().__init__(host, tiling.classes, fused, TILE_LIMIT, tiling.grid)
        self.outermost, self.tiling, self.capacity = op, tiling, capacity
        self.inside = {x for inner in walk([op]) for r in inner.regions for x in r.defined}
        self.scratch: list[Value] = []

    def control_flow(self, op: Op) -> None:
        outer, self.tiles.location = self.tiles.location, op.location
        if isinstance(op, Loop):
            self.loop(op)
        else:
            self.cond(op)
        self.tiles.location = outer

    def enter(self, region: Region, block: Block) -> None:
        """Loops and branches run in order. The other ops wait until they are read."""
        self.regions.update(dict.fromkeys(region.ops, (block, self.tiles.floor)))
        for op in region.ops:
            if op.regions:
                self.control_flow(op)

    def registers(self, value: Value) -> Registers:
        return Registers(self, value, self.tiling.of(value))

    def hold(self, value: Value, shape: Registers, home: Block) -> list[Tile]:
        axes = map(shape.tile_axes, range(len(shape.pieces)))
        tiles = [self.tiles.declare(value.dtype, own, value.name or "state", home) for own in axes]
        self.sources[value] = functools.partial(shape.read, tiles)
        return tiles

    def cond(self, op: Op) -> None:
        tiles, here, floor = self.tiles, self.tiles.open[-1], self.tiles.floor
        condition = self.at(op.operands[0], ())
        shapes = list(map(self.registers, op.results))
        bodies, yields = [], []
        for branch in op.regions:
            with tiles.block() as block:
                tiles.floor = block
                self.enter(branch, block)
                yields.append(
                    [t for s, x in zip(shapes, branch.results, strict=True) for t in s.fill(x)]
                )
            bodies.append(block.statements)
        tiles.floor = floor
        results = [
            t for s, x in zip(shapes, op.results, strict=True) for t in self.hold(x, s, here)
        ]
        tiles.place(kernel.Branch(condition, results, bodies, yields, op.location), here)

    def loop(self, loop: Loop) -> None:
        tiles, here = self.tiles, self.tiles.open[-1]
        shapes = [self.registers(carry.current) for carry in loop.carries]
        inits = [t for s, c in zip(shapes, loop.carries, strict=True) for t in s.fill(c.init)]
        is_outermost = loop is self.outermost
        writers = [self.output(loop, y, here) for y in loop.ys]
        with tiles.block() as body:
            index = tiles.declare(torch.int64, (), "t", body)
            if not loop.count and isinstance(loop.trips, int):
                tiles.within(index, self.size(loop.trips))
            self.sources[loop.index] = lambda _: index
            for x in loop.xs:
                self.sources[x.item] = functools.partial(self.item, x.whole, Coordinate.of(index))
            currents = [
                t
                for s, c in zip(shapes, loop.carries, strict=True)
                for t in self.hold(c.current, s, body)
            ]
            self.enter(loop.body, body)
            nexts = [t for s, c in zip(shapes, loop.carries, strict=True) for t in s.fill(c.next)]
            for write in writers:
                write(Coordinate.of(index))
            counter = self.count_trips(loop, index, inits[0], nexts[0], here) if loop.count else []
        finals = [
            t
            for s, c in zip(shapes, loop.carries, strict=True)
            for t in self.hold(c.final, s, here)
        ]
        state = [*counter[1:], *map(State, inits, currents, nexts, finals), *counter[:1]]
        repeat = kernel.Repeat(state, body.statements, loop.location)
        if loop.count:
            self.sources[loop.count] = lambda _: self.reported_count(counter, finals[0])
        else:
            repeat.index, repeat.reverse = index, loop.reverse
            is_argument = is_outermost and isinstance(loop.trips, int)  # one kernel for any length
            repeat.length = (
                tiles.argument(loop.trips, "steps")
                if is_argument
                else tiles.tile(self.size(loop.trips), torch.int64)
            )
        # Scratch is written in the loop, read after it, and written again on the next outer trip.
        fence: list[kernel.Statement] = [kernel.Barrier()] if loop.ys and not is_outermost else []
        for statement in (*fence, repeat, *fence):
            tiles.place(statement, here)

    def count_trips(
        self, loop: Loop, index: Tile, go: Tile, again: Tile, here: Block
    ) -> list[State]:
        """The trip counter and, with a tape, a condition that also stops when that is full."""
        tiles = self.tiles
        following = tiles.apply("add", index, 1)
        states = [
            State(
                tiles.constant(0, torch.int64),
                index,
                following,
                tiles.declare(torch.int64, (), "trips", here),
            )
        ]
        if loop.ys:
            assert self.capacity
            has_room = tiles.apply("lt", following, self.at(self.capacity, ()))
            current, final = (tiles.declare(torch.bool, (), "running", here) for _ in range(2))
            states.append(State(go, current, tiles.apply("and", again, has_room), final))
        return states

    def reported_count(self, counter: Sequence[State], go: Tile) -> Tile:
        """A loop that ran out of tape reports one trip more than fits, which tells the host."""
        trips = counter[0].final
        return (
            self.tiles.apply("add", trips, self.tiles.cast(go, torch.int64))
            if counter[1:]
            else trips
        )

    def item(self, whole: Value, step: Coordinate, index: Index) -> Tile:
        return self.at(whole, (step, *index))

    def output(self, loop: Loop, y: Sequenced, here: Block) -> Callable[[Coordinate], None]:
        """Returns what stores one trip's item. An inner loop's go to scratch memory."""
        axes, is_outermost = self.tiling.of(y.item), loop is self.outermost
        prefix: Index = ()
        if is_outermost:
            layout = self.host.layouts[y.whole]
        else:
            # Programs that compute the same block each get their own copy of it.
            lacking = [axis for axis in self.grid if axis not in axes.values()]
            if not self.inside.isdisjoint(dims.symbols(*y.whole.shape)):
                raise DoesNotFit("an inner loop's tape has a length that only the device knows")
            copies = [self.copies(axis) for axis in lacking]
            buffer = Value(
                y.whole.type.with_shape((*copies, *y.whole.shape)), y.whole.name or "scratch"
            )
            self.scratch.append(buffer)
            layout, prefix = layouts.dense(buffer), tuple(self.blocks[axis] for axis in lacking)
            self.sources[y.whole] = lambda index: self.tiles.load(
                self.address(layout, (*prefix, *index)), here
            )

        def write(step: Coordinate) -> None:
            def store(index: Index, masks: list[Tile]) -> None:
                tile = self.at(y.item, index)
                self.tiles.store(self.address(layout, (*prefix, step, *index), masks), tile)

            self.own_block(y.item, axes, store, shared=is_outermost)

        return write

    def copies(self, axis: int) -> Dim:
        extent, block = self.grid[axis]
        return extent if isinstance(extent, Size) else -(-extent // block)

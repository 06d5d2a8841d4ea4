"""A whole loop or branch as one kernel, with its state in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import torch

from tritongrad.ir import Carry, Loop, Op, Region, Value, kernel
from tritongrad.ir.arrays import find_arrays
from tritongrad.ir.kernel import Kernel, State, Tile
from tritongrad.ir.types import TensorType
from tritongrad.passes.lower.coordinates import Coordinate, Index
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.registers import DoesNotFit
from tritongrad.passes.lower.state import Place, StatefulProgram, Tiling
from tritongrad.passes.lower.tiles import Block


def own_arrays(op: Op) -> dict[Value, Carry]:
    """The versions of those of `op`'s carries that it keeps in memory, and updates in place."""
    carries = op.carries if isinstance(op, Loop) else ()
    return {version: carry for version, carry in find_arrays([op]).items() if carry in carries}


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
    fused, mirrored = {producer.result for producer in producers}, set[Value]()
    stacks = [y.whole for y in op.ys] if isinstance(op, Loop) else []
    while True:  # only building it shows which state is read far from where it is held
        program = _LoopProgram(op, tiling, host, fused, capacity, mirrored)
        program.tiles.location = op.location
        program.control_flow(op)
        for result in op.results:
            if result in stored and result not in stacks:
                program.store(result, tiling.of(result))
        if program.far <= mirrored:
            made = program.finish(name, program.scratch)
            if flag := program.stop_flag:
                made.buffers, made.stop_flag = [*made.buffers, flag], flag
            return made
        mirrored |= program.far


def _is_only_passed_on(item: Value, loop: Loop) -> bool:
    inner = item.op
    return (
        isinstance(inner, Loop)
        and inner in loop.body.ops
        and any(item is y.whole for y in inner.ys)
        and loop.body.results.count(item) == 1
        and not any(item in op.reads for op in loop.body.ops)
    )


class _LoopProgram(StatefulProgram):
    def __init__(
        self,
        op: Op,
        tiling: Tiling,
        host: Surroundings,
        fused: Collection[Value],
        capacity: Value | None,
        mirrored: Collection[Value],
    ) -> None:
        super().__init__(op, tiling, host, fused, mirrored)
        self.outermost, self.capacity = op, capacity
        self.arrays = own_arrays(op)
        self.stop_flag: Value | None = None
        self.places: dict[Carry, Place] = {}
        self.staged: dict[Op, Sequence[Callable[[Index], Tile]]] = {}  # how to read their operands
        self.passed_on: dict[Value, Place] = {}  # inner stacks that are only an outer loop's ys

    def control_flow(self, op: Op) -> None:
        outer, self.tiles.location = self.tiles.location, op.location
        if isinstance(op, Loop):
            self.loop(op)
        else:
            self.cond(op)
        self.tiles.location = outer

    def enter(self, region: Region, block: Block) -> None:
        """Loops, branches and checks run in order. The other ops wait until they are read."""
        self.regions.update(dict.fromkeys(region.ops, (block, self.tiles.floor)))
        for op in region.ops:
            if op.regions:
                self.control_flow(op)
            elif op.name == "check":
                self.check(op, self.tiling.of(op.operands[0]))
            elif op.name in ("gather", "scatter") and op.operands[0] in self.arrays:
                self.access(op)
            elif op.name == "dot" and self.tiling.streamed:
                self.stage(op)

    def stage(self, dot: Op) -> None:
        """Put a matmul's operands in memory: a loop over the inner axis cannot slice a tile."""
        self.tiles.location, readers = dot.location, []
        for x in dot.operands:
            if x not in self.classes.computed:
                readers.append(functools.partial(self.at, x))
                continue
            place = self.allocate(x, self.tiling.of(x))
            self.fence()
            self.write(x, place, (), self.tiling.of(x))
            self.fence()
            readers.append(functools.partial(self.read, place, x, self.tiles.open[-1]))
        self.staged[dot] = readers

    def dot(self, op: Op, index: Index) -> Tile:
        if op not in self.staged:
            return super().dot(op, index)
        left, right = self.staged[op]
        size, block = op.operands[0].shape[-1], self.tiling.streamed
        return self.total("sum", [self.contraction(left, right, index, 0, size, block)])

    def access(self, op: Op) -> None:
        """Read or write an array now: its next version overwrites this one."""
        self.tiles.location = op.location
        if op.name == "gather":
            shape = self.registers(op.result)
            self.sources[op.result] = functools.partial(shape.read, shape.fill(op.result))
            return
        table, rows, *indices = op.operands
        position = self.rows(table, indices, ())
        self.fence()
        self.write(rows, self.places[self.arrays[table]], position, self.tiling.of(op.result))
        self.fence()

    def open_array(self, carry: Carry) -> None:
        axes = self.tiling.of(carry.current)
        self.places[carry] = place = self.allocate(carry.current, axes)
        self.write(carry.init, place, (), axes)
        self.fence()
        for version in (carry.final, *(x for x, owner in self.arrays.items() if owner is carry)):
            self.sources[version] = functools.partial(self.read, place, version, None)

    def cond(self, op: Op) -> None:
        tiles, here, floor = self.tiles, self.tiles.open[-1], self.tiles.floor
        condition = self.at(op.operands[0], ())
        kept = [i for i, result in enumerate(op.results) if result not in self.arrays]
        shapes = [self.registers(op.results[i]) for i in kept]
        bodies, yields = [], []
        for branch in op.regions:
            with tiles.block() as block:
                tiles.floor = block
                self.enter(branch, block)
                yields.append(self.fill(shapes, (branch.results[i] for i in kept)))
            bodies.append(block.statements)
        tiles.floor = floor
        results = self.hold(shapes, (op.results[i] for i in kept), here)
        tiles.place(kernel.Branch(condition, results, bodies, yields, op.location), here)
        self.mirror(op.results)

    def loop(self, loop: Loop) -> None:
        tiles, here, is_outermost = self.tiles, self.tiles.open[-1], loop is self.outermost
        for carry in loop.carries:
            if self.arrays.get(carry.current) is carry:
                self.open_array(carry)
        carries = [carry for carry in loop.carries if carry.current not in self.arrays]
        shapes = [self.registers(carry.current) for carry in carries]
        inits = self.fill(shapes, (carry.init for carry in carries))
        places = [self.output(loop, y.whole) for y in loop.ys]
        with tiles.block() as body:
            index = tiles.declare(torch.int64, (), "t", body)
            if not loop.count and isinstance(loop.trips, int):
                tiles.within(index, self.size(loop.trips))
            self.sources[loop.index] = lambda _: index
            for x in loop.xs:
                self.sources[x.item] = functools.partial(self.item, x.whole, Coordinate.of(index))
            currents = self.hold(shapes, (carry.current for carry in carries), body)
            self.mirror(carry.current for carry in carries)
            for y, place in zip(loop.ys, places, strict=True):
                if _is_only_passed_on(y.item, loop):
                    prefix = (*place.prefix, Coordinate.of(index))
                    self.passed_on[y.item] = place._replace(prefix=prefix)
            self.enter(loop.body, body)
            nexts = self.fill(shapes, (carry.next for carry in carries))
            for y, place in zip(loop.ys, places, strict=True):
                if y.item not in self.passed_on:
                    self.write(y.item, place, (Coordinate.of(index),), self.tiling.of(y.whole))
            counter = self.count_trips(loop, index, inits[0], nexts[0], here) if loop.count else []
        finals = self.hold(shapes, (carry.final for carry in carries), here)
        state = [*counter[1:], *map(State, inits, currents, nexts, finals), *counter[:1]]
        repeat = kernel.Repeat(state, body.statements, loop.location)
        if loop.count:
            self.sources[loop.count] = lambda _: self.reported_count(counter, finals[0])
        else:
            repeat.index, repeat.reverse = index, loop.reverse
            if is_outermost and isinstance(loop.trips, int):  # one kernel for any length
                repeat.length = tiles.argument(loop.trips, "steps")
            else:
                repeat.length = tiles.tile(self.size(loop.trips), torch.int64)
        # Scratch is written in the loop, read after it, and written again on the next outer trip.
        has_scratch = not is_outermost and any(y.whole not in self.passed_on for y in loop.ys)
        # Two barriers, and not one twice: statements are told apart by identity.
        for statement in (kernel.Barrier(), repeat, kernel.Barrier()) if has_scratch else [repeat]:
            tiles.place(statement, here)
        self.mirror(carry.final for carry in carries)

    def count_trips(
        self, loop: Loop, index: Tile, go: Tile, again: Tile, here: Block
    ) -> list[State]:
        """The trip counter, and a second condition if a full tape or Ctrl-C can end the loop."""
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
        tests = []
        if loop.ys:
            assert self.capacity
            tests.append(tiles.apply("lt", following, self.at(self.capacity, ())))
        if self.host.may_not_end and self.host.architecture.is_asynchronous:
            self.stop_flag = self.stop_flag or Value(TensorType(torch.int32, ()), "stop")
            tests.append(tiles.let("may_go_on", [following], torch.bool, flag=self.stop_flag))
        if tests:
            again = functools.reduce(functools.partial(tiles.apply, "and"), tests, again)
            current, final = (tiles.declare(torch.bool, (), "running", here) for _ in range(2))
            states.append(State(go, current, again, final))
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

    def output(self, loop: Loop, stack: Value) -> Place:
        if loop is self.outermost:
            return Place(self.host.layouts[stack])
        if stack in self.passed_on:
            return self.passed_on[stack]
        if any(x.made_by("parts") for x in stack.type.symbols):
            raise DoesNotFit("it reads a sum across its programs")
        place = self.allocate(stack, self.tiling.of(stack))
        self.sources[stack] = functools.partial(self.read, place, stack, self.tiles.open[-1])
        return place

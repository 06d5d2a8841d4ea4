"""A whole loop or branch as one kernel, with its state in registers.

    %h, %ys = scan %t in 100 carries(%c = %h0) xs(%x = %xs) {
      %n = add %c, %x : f32[64, 32]
      yield carries(%n) ys(%n)
    }

becomes, for each program's block of rows and columns:

    c = load %h0(rows, columns)
    h = for t in steps, carrying c:
      n = add c, load %xs(t, rows, columns)
      store n, %ys(t, rows, columns)
    store h, %h(rows, columns)
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir import Carry, Loop, Op, Region, Value, kernel
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.kernel import Kernel, State, Tile
from tritongrad.ir.types import TensorType
from tritongrad.passes.lower.analysis.tiling import Tiling
from tritongrad.passes.lower.kernels.builder import KernelScope
from tritongrad.passes.lower.kernels.carry_tiles import CarryTiles
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.elements import Reader
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.held_values import HeldValues
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index
from tritongrad.passes.lower.kernels.reductions import streamed_matmul
from tritongrad.passes.lower.kernels.scratch import BufferView, Scratch
from tritongrad.passes.lower.machine.model import DoesNotFit


def loop_kernel(
    name: str,
    op: Op,
    tiling: Tiling,
    context: KernelContext,
    stored: Collection[Value],
    producers: Sequence[Op] = (),
    capacity: Value | None = None,
) -> Kernel:
    """A kernel that runs `op`, and stores its ys and those other results that are in `stored`.

    The `producers` of its inputs are computed where it reads them. A `while` with ys stops when
    it has made `capacity` iterations. Raises DoesNotFit or TooLong if this tiling cannot work.
    """
    fused, spilled = {producer.result for producer in producers}, set[Value]()
    while True:
        builder = _LoopBuilder(op, tiling, context, fused, capacity, spilled, stored)
        builder.build()
        if builder.held.worth_spilling <= spilled:
            return builder.program.finish(name, builder.scratch.buffers, builder.stop_flag)
        spilled = spilled | builder.held.worth_spilling


def _is_only_passed_on(item: Value, loop: Loop) -> bool:
    """Whether `item` is stacked by an inner loop, and its only use is as a y of `loop`."""
    inner = item.op
    return (
        isinstance(inner, Loop)
        and inner in loop.body.ops
        and any(item is y.whole for y in inner.ys)
        and loop.body.results.count(item) == 1
        and not any(item in op.reads for op in loop.body.ops)
    )


class _WhileState(NamedTuple):
    """What a `while` carries besides its own state."""

    counter: State
    # The condition that the kernel really tests, if a full tape or Ctrl-C can end the loop early.
    running: State | None


class _LoopBuilder:
    def __init__(
        self,
        op: Op,
        tiling: Tiling,
        context: KernelContext,
        fused: Collection[Value],
        capacity: Value | None,
        spilled: Collection[Value],
        stored: Collection[Value],
    ) -> None:
        self.outermost, self.tiling, self.context, self.capacity = op, tiling, context, capacity
        limit = context.machine.loop_tile_limit
        self.program = GridProgram(context, tiling.classes, fused, limit, tiling.grid)
        self.elements, self.tiles = self.program.elements, self.program.elements.tiles
        for size, most in tiling.limits.items():
            self.elements.tiler.assume_at_most(self.elements.at(size, ()), most)
        self.scratch = Scratch(self.program, op, tiling)
        self.held = HeldValues(self.elements, self.scratch, spilled)
        self.stop_flag: Value | None = None
        self.in_place = find_in_place_buffers([op])
        self.in_place_storage: dict[Carry, BufferView] = {}
        stacks = [y.whole for y in op.ys] if isinstance(op, Loop) else []
        self.stored_last = [x for x in op.results if x in stored and x not in stacks]
        # The ys of inner loops that go straight to their rows in the ys of an outer loop.
        self.passed_on: dict[Value, BufferView] = {}

    def build(self) -> None:
        op = self.outermost
        with self.tiles.emitting(op.location):
            self.control_flow(op)
            for result in self.stored_last:
                self.program.store(result, self.tiling.of(result), self.context.layouts[result])

    def control_flow(self, op: Op) -> None:
        if isinstance(op, Loop):
            self.loop(op)
        else:
            self.cond(op)

    def region(self, region: Region) -> None:
        """Emit the ops whose order matters. The others are computed when they are read."""
        self.elements.enter(region)
        for op in region.ops:
            with self.tiles.emitting(op.location):
                if op.regions:
                    self.control_flow(op)
                elif op.name == "check":
                    self.program.check(op, self.tiling.of(op.operands[0]))
                elif op.name == "gather" and op.operands[0] in self.in_place:
                    self.gather_in_place(op)
                elif op.name == "scatter":
                    self.scatter(op)
                elif op.name == "dot" and self.tiling.streamed:
                    self.stream(op, self.tiling.streamed)

    # State in registers

    def tiles_for(self, value: Value) -> CarryTiles:
        return CarryTiles(self.program, value, self.tiling.of(value))

    @staticmethod
    def compute_all(shapes: Sequence[CarryTiles], values: Iterable[Value]) -> list[Tile]:
        pairs = zip(shapes, values, strict=True)
        return [tile for shape, value in pairs for tile in shape.compute(value)]

    # Tables in memory

    def copy_to_memory(self, value: Value, like: Value) -> BufferView:
        """Memory for `like`, which starts as `value`. A result stays in its own buffer, unless
        several programs need a copy of the same block."""
        if like in self.stored_last and self.tiling.grid.keys() <= {*self.tiling.of(like).values()}:
            self.stored_last.remove(like)
            storage = BufferView(self.context.layouts[like], is_shared=False)
        else:
            storage = self.scratch.allocate(like)
        if self.tiles.scope is not self.tiles.root:  # an earlier iteration may have read it
            self.tiles.barrier()
        self.scratch.write(value, storage, (), self.tiling.of(like))
        self.tiles.barrier()
        return storage

    def start_in_place(self, carry: Carry) -> None:
        self.in_place_storage[carry] = storage = self.copy_to_memory(carry.init, carry.final)
        for version in (carry.final, *(x for x, owner in self.in_place.items() if owner is carry)):
            self.elements.define(version, self.scratch.volatile_reader(storage, version))

    def gather_in_place(self, op: Op) -> None:
        """Load the result into registers now, before a scatter overwrites it."""
        shape = self.tiles_for(op.result)
        self.elements.define(op.result, functools.partial(shape.read, shape.compute(op.result)))

    def scatter(self, op: Op) -> None:
        """A table that is not updated in place is copied first."""
        table = op.operands[0]
        if table in self.in_place:
            storage = self.in_place_storage[self.in_place[table]]
        else:
            storage = self.copy_to_memory(table, op.result)
            self.elements.define(op.result, self.scratch.reader(storage, op.result))
        self.tiles.barrier()
        self.scratch.scatter(op, storage)
        self.tiles.barrier()

    # Matmuls whose weights do not stay on chip

    def stream(self, dot: Op, block: int) -> None:
        """Have a matmul loop over its inner axis. A tile cannot be sliced, so it reads memory."""
        left, right = map(self.in_memory, dot.operands)
        self.elements.override(dot, functools.partial(streamed_matmul, left, right, block))

    def in_memory(self, value: Value) -> Reader:
        if value not in self.tiling.classes.computed:
            return functools.partial(self.elements.at, value)
        return self.scratch.reader(self.copy_to_memory(value, value), value)

    # Branches and loops

    def cond(self, op: Op) -> None:
        tiles, here = self.tiles, self.tiles.scope
        condition = self.elements.at(op.operands[0], ())
        kept = [i for i, result in enumerate(op.results) if result not in self.in_place]
        shapes = [self.tiles_for(op.results[i]) for i in kept]
        bodies, yields = [], []
        for branch in op.regions:
            with tiles.nested_scope() as scope, tiles.emitting(hoist_limit=scope):
                self.region(branch)
                yields.append(self.compute_all(shapes, (branch.results[i] for i in kept)))
            bodies.append(scope.statements)
        results = self.held.declare(shapes, (op.results[i] for i in kept), here)
        tiles.emit(kernel.Branch(condition, results, bodies, yields, op.location), here)
        self.held.spill(op.results)

    def loop(self, loop: Loop) -> None:
        tiles, here = self.tiles, self.tiles.scope
        for carry in loop.carries:
            if self.in_place.get(carry.current) is carry:
                self.start_in_place(carry)
        carries = [carry for carry in loop.carries if carry.current not in self.in_place]
        shapes = [self.tiles_for(carry.current) for carry in carries]
        inits = self.compute_all(shapes, (carry.init for carry in carries))
        outputs = [self.storage_for_ys(loop, y.whole) for y in loop.ys]
        with tiles.nested_scope() as body:
            index = self.declare_index(loop, body)
            iteration = Coordinate.of(index)
            currents = self.held.declare(shapes, (carry.current for carry in carries), body)
            self.held.spill(carry.current for carry in carries)
            for y, storage in zip(loop.ys, outputs, strict=True):
                if _is_only_passed_on(y.item, loop):
                    self.passed_on[y.item] = storage._replace(prefix=(*storage.prefix, iteration))
            self.region(loop.body)
            nexts = self.compute_all(shapes, (carry.next for carry in carries))
            for y, storage in zip(loop.ys, outputs, strict=True):
                if y.item not in self.passed_on:
                    self.scratch.write(y.item, storage, (iteration,), self.tiling.of(y.whole))
            extra = loop.count and self.while_state(loop, index, inits[0], nexts[0], here)
        finals = self.held.declare(shapes, (carry.final for carry in carries), here)
        state = list(map(State, inits, currents, nexts, finals))
        if loop.count and extra:
            self.elements.define(loop.count, lambda _: self.trip_count(extra, finals[0]))
            if extra.running:
                state.insert(0, extra.running)
            repeat = kernel.Repeat([*state, extra.counter], body.statements, loop.location)
        else:
            length = self.length_of(loop)
            repeat = kernel.Repeat(
                state, body.statements, loop.location, index, length, loop.reverse
            )
        self.emit_loop(loop, repeat)
        self.held.spill(carry.final for carry in carries)

    def declare_index(self, loop: Loop, body: KernelScope) -> Tile:
        """The loop's index, which also says where its body reads the xs."""
        elements = self.elements
        index = self.tiles.declare(torch.int64, (), "t", body)
        if not loop.count and isinstance(loop.trips, int):
            elements.indices.assume_below(index, elements.size(loop.trips))

        def read_row(whole: Value, within_row: Index) -> Tile:
            return elements.at(whole, (Coordinate.of(index), *within_row))

        elements.define(loop.index, lambda _: index)
        for x in loop.xs:
            elements.define(x.item, functools.partial(read_row, x.whole))
        return index

    def length_of(self, scan: Loop) -> Tile:
        if scan is self.outermost and isinstance(scan.trips, int):
            return self.tiles.argument(scan.trips, "steps")  # so one kernel serves every length
        return self.elements.indices.tile(self.elements.size(scan.trips), torch.int64)

    def storage_for_ys(self, loop: Loop, stack: Value) -> BufferView:
        if loop is self.outermost:
            return BufferView(self.context.layouts[stack])
        if stack in self.passed_on:
            return self.passed_on[stack]
        if any(x.made_by("parts") for x in stack.type.symbols):
            raise DoesNotFit("it reads a sum across its programs")
        storage = self.scratch.allocate(stack)
        self.elements.define(stack, self.scratch.reader(storage, stack))
        return storage

    def emit_loop(self, loop: Loop, repeat: kernel.Repeat) -> None:
        """An inner loop's tape is written in that loop, read after it, and written again on the
        outer loop's next iteration. So such a loop has a barrier on each side."""
        has_tape = loop is not self.outermost and any(
            y.whole not in self.passed_on for y in loop.ys
        )
        for statement in (kernel.Barrier(), repeat, kernel.Barrier()) if has_tape else [repeat]:
            self.tiles.emit(statement, self.tiles.scope)

    def while_state(
        self,
        loop: Loop,
        index: Tile,
        first_condition: Tile,
        next_condition: Tile,
        outer: KernelScope,
    ) -> _WhileState:
        tiles = self.tiles
        following = tiles.apply("add", index, 1)
        zero = tiles.constant(0, torch.int64)
        counter = State(zero, index, following, tiles.declare(torch.int64, (), "trips", outer))
        tests = []
        if loop.ys:
            assert self.capacity, "a while with ys needs a capacity"
            tests.append(tiles.apply("lt", following, self.elements.at(self.capacity, ())))
        if self.context.may_not_end and self.context.machine.is_asynchronous:
            self.stop_flag = self.stop_flag or Value(TensorType(torch.int32, ()), "stop")
            tests.append(tiles.let("may_go_on", [following], torch.bool, flag=self.stop_flag))
        if not tests:
            return _WhileState(counter, None)
        goes_on = functools.reduce(functools.partial(tiles.apply, "and"), tests, next_condition)
        current, final = (tiles.declare(torch.bool, (), "running", outer) for _ in range(2))
        return _WhileState(counter, State(first_condition, current, goes_on, final))

    def trip_count(self, state: _WhileState, last_condition: Tile) -> Tile:
        """A loop that was ended early reports one iteration more than it made. That is more than
        its tapes hold, which tells the host to launch it again with longer ones."""
        count = state.counter.final
        if not state.running:
            return count
        return self.tiles.apply("add", count, self.tiles.cast(last_condition, torch.int64))

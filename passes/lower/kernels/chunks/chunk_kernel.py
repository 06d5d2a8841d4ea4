"""A loop over chunks as one kernel, in which each loop over a chunk's steps is straight-line code.

    scan %chunk in 256 carries(%start):            for chunk, carrying start:
      scan %t in 8 carries(%h = %start):             a = exp load %xs(chunk, step, ...)
        %a = exp %x                      becomes     h1 = a[0] * start;  h2 = a[1] * h1;  ...
        %h1 = mul %a, %h                             h = stack start, h1, h2, ...
        %y = reduce %h1                              store reduce (a * h), %ys(chunk, step, ...)

Only the recurrences are unrolled, and they keep their order. Loads, reductions and all other work
are done once for the whole chunk. The tape of one inner loop reaches the next in registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from tritongrad.ir import Loop, Op, Region, Value, build, kernel
from tritongrad.ir.kernel import Kernel, State, Tile
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.large_states import Recurrence, recurrences
from tritongrad.passes.lower.analysis.tiling import Tiling
from tritongrad.passes.lower.kernels.chunks.chunk_program import ChunkProgram, require_same
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index
from tritongrad.passes.lower.machine.model import DoesNotFit


def chunk_kernel(
    name: str,
    loop: Op,
    tiling: Tiling,
    warps: int,
    context: KernelContext,
    stored: Collection[Value],
    producers: Sequence[Op],
) -> Kernel:
    """As `loop_kernel`, for a scan whose body holds scans of `Tuning.chunk_steps` iterations."""
    assert isinstance(loop, Loop)
    program = ChunkProgram(loop, tiling, warps, context, {op.result for op in producers})
    with program.elements.tiles.emitting(loop.location):
        _ChunkBuilder(program, loop).build(stored)
    return dataclasses.replace(program.finish(name), warps=warps)


class _ChunkBuilder:
    def __init__(self, program: ChunkProgram, outer: Loop) -> None:
        self.program, self.outer = program, outer
        self.elements, self.tiles = program.elements, program.elements.tiles
        self.layouts = program.elements.context.layouts
        self.use_frame({op: op for op in walk([outer])})

    def use_frame(self, originals: Mapping[Op, Op]) -> None:
        """Have the reductions among these ops, each a copy of the op beside it, use the frame."""
        for op, original in originals.items():
            if op.name == "reduce":
                self.elements.override(op, functools.partial(self.program.reduce_like, original))

    def hold(self, values: Iterable[Value], tiles: Iterable[Tile]) -> None:
        for value, tile in zip(values, tiles, strict=True):
            self.elements.define(value, self.program.holding(value, tile))

    def as_state(self, value: Value, like: Value) -> Tile:
        """`value`, which is the same at all steps, as a tile of the carry `like`."""
        return self.program.at_step(self.elements.at(value, self.program.own_index(like)), 0)

    def build(self, stored: Collection[Value]) -> None:
        loop, program, elements, tiles = self.outer, self.program, self.elements, self.tiles
        inits = [self.as_state(carry.init, carry.current) for carry in loop.carries]
        with tiles.nested_scope() as body:
            index = tiles.declare(torch.int64, (), "chunk", body)
            chunk = Coordinate.of(elements.indices.assume_below(index, elements.size(loop.trips)))
            currents = [
                tiles.declare(x.current.dtype, program.frame, x.current.name or "state", body)
                for x in loop.carries
            ]
            self.hold((carry.current for carry in loop.carries), currents)
            self.enter(loop, index, chunk)
            unwritten = {y.item: y.whole for y in loop.ys}
            for inner in (op for op in loop.body.ops if isinstance(op, Loop)):
                with tiles.emitting(inner.location):
                    self.steps(inner)
                    for whole, item in (y for y in inner.ys if y.whole in unwritten):
                        layout = self.layouts[unwritten.pop(whole)]
                        program.write(item, layout, (chunk, program.step))
            nexts = [self.as_state(carry.next, carry.current) for carry in loop.carries]
            for item, whole in unwritten.items():
                program.write(item, self.layouts[whole], (chunk,))
        finals = [tiles.declare(x.dtype, x.axes, x.variable.name, tiles.root) for x in currents]
        self.hold((carry.final for carry in loop.carries), finals)
        state = list(map(State, inits, currents, nexts, finals))
        length = tiles.argument(loop.trips, "chunks")
        repeat = kernel.Repeat(state, body.statements, loop.location, index, length, loop.reverse)
        tiles.emit(repeat, tiles.root)
        for final in (carry.final for carry in loop.carries if carry.final in stored):
            program.write(final, self.layouts[final])

    def enter(self, loop: Loop, index: Tile, row: Coordinate) -> None:
        """Say where the body of `loop` finds its index and its xs."""

        def read_row(whole: Value, within_row: Index) -> Tile:
            return self.elements.at(whole, (row, *within_row))

        self.elements.enter(loop.body)
        self.elements.define(loop.index, lambda _: index)
        for whole, item in loop.xs:
            self.elements.define(item, functools.partial(read_row, whole))

    def steps(self, loop: Loop) -> None:
        """From now on, each value of the body of `loop` stands for all its steps at once."""

        def read_stack(item: Value, index: Index) -> Tile:
            if item.made_by("partial"):
                raise DoesNotFit("it reads a sum across its programs")
            require_same(index[:1], [self.program.step])
            return self.elements.at(item, index[1:])

        self.enter(loop, self.program.step_number(), self.program.step)
        for recurrence in recurrences(loop):
            self.unroll(recurrence, loop.reverse)
        for whole, item in loop.ys:
            self.elements.define(whole, functools.partial(read_stack, item))

    def unroll(self, recurrence: Recurrence, reverse: bool) -> None:
        carries, steps = recurrence.carries, range(self.program.step_axis.block)
        state = [self.as_state(carry.init, carry.current) for carry in carries]
        starts = {}
        for step in reversed(steps) if reverse else steps:
            starts[step], state = state, self.one_step(recurrence, step, state)
        histories = zip(*(starts[step] for step in steps), strict=True)
        self.hold((carry.current for carry in carries), map(self.program.stack, histories))
        self.hold((carry.final for carry in carries), state)

    def one_step(self, recurrence: Recurrence, step: int, state: Sequence[Tile]) -> list[Tile]:
        """The state after `step`. A copy of the ops computes it from that step of its inputs."""
        program, elements, (carries, ops) = self.program, self.elements, recurrence

        def read_step(value: Value, index: Index) -> Tile:
            return program.at_step(elements.at(value, index), step)

        currents = {carry.current: tile for carry, tile in zip(carries, state, strict=True)}
        block = Region((), ops, [carry.next for carry in carries])
        sizes = {size for op in ops for size in op.sizes}
        inputs = [x for x in block.captures if x.constant is None and x not in sizes]
        copy = Rewriter({x: Value(x.type, x.name) for x in inputs})
        for x in inputs:
            held = x in currents and program.holding(x, currents[x])
            elements.define(copy[x], held or functools.partial(read_step, x))
        with build.block() as copies:
            copy.run(ops)
        self.use_frame(dict(zip(copies, ops, strict=True)))
        nexts = (elements.at(copy[x.next], program.own_index(x.current)) for x in carries)
        return [self.tiles.expand(tile, program.frame) for tile in nexts]

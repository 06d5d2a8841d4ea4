"""Prints the loops of one nest, and its reductions."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from tritongrad.codegen.c import masks, ops, steps
from tritongrad.codegen.c.nests import Nest
from tritongrad.codegen.c.steps import Assign
from tritongrad.codegen.c.values import Place, ValuePrinter
from tritongrad.ir.kernel import Assert, Axis, Let, Store, Tile
from tritongrad.passes.lower.architecture import count_programs
from tritongrad.passes.lower.tiles import COMBINE, identity

if TYPE_CHECKING:
    from tritongrad.codegen.c.kernel import KernelPrinter


_MAX_REPEATED_STEPS = 400


def _across(total: Let) -> Axis:
    axis: Axis = total.operands[0].axes[total.attrs["position"]]
    return axis


class NestPrinter(ValuePrinter):
    def __init__(self, out: KernelPrinter, nest: Nest) -> None:
        lanes = out.schedule.lanes_of(nest)
        super().__init__(out, nest.vector_axis if lanes > 1 else None, lanes)
        self.nest = nest
        self.totals = [s for s in nest.steps if isinstance(s, Let) and s.op == "reduce"]
        # A total along the vector axis keeps a vector for each result until the nest ends.
        self.partials = {
            total.result: out.array("partial", total.result.dtype, total.result.size * lanes)
            for total in self.totals
            if _across(total) is self.axis
        }
        self.running: dict[Tile, str] = {}  # the totals over the innermost loop, in registers

    def print(self) -> None:
        out, nest = self.out, self.nest
        out.work += steps.size(nest.axes) // self.lanes * nest.cost
        if not nest.axes:
            self.body()
            return
        for step in nest.steps:
            for x in steps.reads(step)[steps.is_op(step, "take") :] if self.axis else ():
                if x not in self.transposed and self.layouts.is_transposed(x, step):
                    self.transpose(x)
        # Reduced axes go inside, where their totals can stay in registers.
        order = sorted(nest.axes, key=lambda a: (a is self.axis, a in map(_across, self.totals)))
        loops = [axis for axis in order if axis.block > self.step(axis)]
        with contextlib.ExitStack() as outer:
            for axis in loops[:-1]:
                outer.enter_context(self.loop(axis))
            inner = [total for total in self.totals if _across(total) in loops[-1:]]
            for total in inner:
                self.start(total)
            if self.axis in loops:
                self.along_vectors(loops[-1])
            else:
                with self.loop(loops[-1]) if loops else out.braces():
                    self.body()
            for total in inner:
                self.put(self.accumulator(total), self.running[total.result])
        for total in self.totals:
            if total.result in self.partials:
                self.fold(total)

    def transpose(self, tile: Tile) -> None:
        """Copy a tile that this nest would read across, outside the loops that do not change it."""
        assert self.axis
        out, old = self.out, self.layouts.strides(tile)
        *outer, last = (axis for axis in old if axis is not self.axis)
        new = steps.row_major([*outer, last, self.axis])
        copy = out.array("transposed", tile.dtype, tile.size)
        self.transposed[tile] = Place(copy, tile.dtype, [*new.items()])
        counters = {axis: out.fresh("i") for axis in outer}
        loops = "".join(f"for (i64 {i} = 0; {i} < {a.block}; {i}++) " for a, i in counters.items())
        to, start = (
            array + "".join(f" + {i} * {strides[axis]}" for axis, i in counters.items())
            for array, strides in ((copy, new), (out.variable(tile), old))
        )
        shape = old[self.axis], last.block, self.axis.block, self.axis.block // self.lanes
        pack = self.words.call("pack", tile.dtype, self.lanes, to, start, 1, *shape)
        with out.hoisted(tile):
            out.line(f"{loops}{pack};")

    def step(self, axis: Axis) -> int:
        return self.lanes if axis is self.axis else 1

    def loop(
        self, axis: Axis, start: int = 0, end: int | None = None
    ) -> contextlib.AbstractContextManager[None]:
        self.counters[axis] = i = self.out.fresh("j" if axis is self.axis else "i")
        bounds = f"i64 {i} = {start}; {i} < {end or axis.block}"
        return self.out.braces(f"for ({bounds}; {i} += {self.step(axis)})")

    def along_vectors(self, axis: Axis) -> None:
        """The innermost loop. Only its ends need masks, and only the rows at an edge."""
        count, copies = axis.block // self.lanes, _MAX_REPEATED_STEPS // len(self.nest.steps)
        whole = [masks.Run({}, count)]
        runs = masks.runs(self.nest, axis, self.lanes, self.definitions)
        runs = runs if len(runs) <= min(count // 2, copies) else whole
        programs = count_programs(self.out.source.grid)
        usual = masks.guesses(self.nest, axis, programs, self.definitions)
        if len(usual) < 2 or count < 4 or len(runs) >= copies:  # one costs only a branch
            self.print_runs(axis, runs, {})
            return
        tests = ["!" * (not truth) + self.read(x, 1) for x, truth in usual.items()]
        with self.out.braces(f"if ({' && '.join(tests)})"):
            self.print_runs(axis, runs, usual)
        with self.out.braces("else"):
            self.print_runs(axis, whole, {})

    def print_runs(self, axis: Axis, runs: Sequence[masks.Run], known: Mapping[Tile, bool]) -> None:
        start = 0
        for run in runs:
            with self.loop(axis, start, start := start + run.vectors * self.lanes):
                self.assume({**run.known, **known})
                self.body()

    def body(self) -> None:
        assigned = []
        for address in self.nest.prefetches:
            self.prefetch(address)
        for step in self.nest.steps:
            self.out.cite(step.location)
            match step:
                case Assign():
                    assigned.append((step.result, self.vector(step.value)))
                case Store():
                    self.store(step)
                case Assert():
                    failed = f"~{self.vector(step.condition)}"
                    failed = self.words.call("any", torch.bool, self.lanes, failed)
                    self.out.line(f"if ({failed}) return fail(thread, {ops.string(step.message)});")
                case Let(op="reduce"):
                    self.accumulate(step)
                case _:
                    name = self.define(step, self.lanes)
                    if not step.result.axes:
                        self.out.names[step.result.variable] = name
                    elif step.result.variable in self.out.schedule.arrays:
                        self.put(self.in_tile(step.result), name)
        for target, value in assigned:
            self.put(self.in_tile(target), value)

    def accumulator(self, total: Let) -> Place:
        place = self.in_tile(total.result)
        if total.result not in self.partials:
            return place
        indices = [(axis, stride * self.lanes) for axis, stride in place.indices]
        return Place(self.partials[total.result], place.dtype, [*indices, (None, 1)])

    def start(self, total: Let) -> None:
        kind, dtype = total.attrs["kind"], total.result.dtype
        self.running[total.result] = name = self.out.fresh(kind)
        start = self.splat(ops.literal(identity(kind, dtype), dtype), dtype)
        self.out.line(f"{self.words.type(dtype, self.lanes)} {name} = {start};")

    def accumulate(self, total: Let) -> None:
        dtype, op = total.result.dtype, COMBINE[total.attrs["kind"]]
        term = self.vector(total.operands[0])
        if name := self.running.get(total.result):
            self.out.line(f"{name} = {self.words.apply(op, dtype, self.lanes, name, term)};")
            return
        place = self.accumulator(total)
        if position := self.counters.get(_across(total)):
            more = self.words.apply(op, dtype, self.lanes, self.get(place, self.lanes), term)
            term = f"{position} ? {more} : {term}"
        self.put(place, term)

    def fold(self, total: Let) -> None:
        result, words = total.result, self.words
        combine = words.function(COMBINE[total.attrs["kind"]], result.dtype, self.lanes)
        name, partial = self.out.variable(result), self.partials[result]
        if result.axes:
            line = words.call("fold", result.dtype, self.lanes, combine, name, partial, result.size)
        else:
            line = f"{name} = {words.call('total', result.dtype, self.lanes, combine, partial)}"
        self.out.line(f"{line};")

"""Prints the loops of one nest, and its reductions."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import torch

from tritongrad.codegen.c import ops
from tritongrad.codegen.c.function import KernelFunction
from tritongrad.codegen.c.values import ArrayRef, ValuePrinter
from tritongrad.codegen.c.vectorize.instructions import Assign
from tritongrad.codegen.c.vectorize.loop_nests import LoopNest, Segment
from tritongrad.ir.kernel import Assert, Axis, Let, Store, Tile
from tritongrad.ir.kernel.ops import COMBINE, identity, reduced_axis


def print_nest(out: KernelFunction, nest: LoopNest) -> None:
    _NestPrinter(out, nest).print()


class _NestPrinter:
    def __init__(self, out: KernelFunction, nest: LoopNest) -> None:
        self.out, self.nest, self.library = out, nest, out.library
        self.counters: dict[Axis, str] = {}  # of the loops that are open
        self.lane_totals = {
            s.result: out.new_array("partial", s.result.dtype, s.result.size * nest.lanes)
            for s in nest.lane_totals
        }
        self.register_totals: dict[Tile, str] = {}

    def values(self, known_masks: Mapping[Tile, bool] | None = None) -> ValuePrinter:
        return ValuePrinter(self.out, self.nest, self.counters, known_masks or {})

    def print(self) -> None:
        nest = self.nest
        if not nest.has_axes:  # with no braces, so that its scalars stay in scope
            self.body(self.values())
            return
        with contextlib.ExitStack() as outer_loops:
            for axis in nest.loops[:-1]:
                outer_loops.enter_context(self.loop(axis, 0, axis.block))
            for total in nest.register_totals:
                self.start_total(total)
            self.innermost_loop()
            for total in nest.register_totals:
                values = self.values()
                values.put(self.accumulator(values, total), self.register_totals[total.result])
        for total in nest.lane_totals:
            self.combine_lanes(total)

    def loop(self, axis: Axis, start: int, end: int) -> contextlib.AbstractContextManager[None]:
        name, step = ("j", self.nest.lanes) if axis is self.nest.vector_axis else ("i", 1)
        self.counters[axis] = i = self.out.fresh(name)
        return self.out.braces(f"for (i64 {i} = {start}; {i} < {end}; {i} += {step})")

    def innermost_loop(self) -> None:
        nest, out = self.nest, self.out
        if not nest.segments:
            axis = nest.loops[-1] if nest.loops else None
            with self.loop(axis, 0, axis.block) if axis else out.braces():
                self.body(self.values())
        elif not nest.expected_masks:
            self.segments(nest.segments, {})
        else:
            values = self.values()
            tests = [
                values.read(x, 1) if truth else f"!{values.read(x, 1)}"
                for x, truth in nest.expected_masks.items()
            ]
            with out.braces(f"if ({' && '.join(tests)})"):
                self.segments(nest.segments, nest.expected_masks)
            with out.braces("else"):
                self.segments([Segment(nest.loops[-1].block // nest.lanes, {})], {})

    def segments(self, segments: Sequence[Segment], known_masks: Mapping[Tile, bool]) -> None:
        start = 0
        for segment in segments:
            end = start + segment.vectors * self.nest.lanes
            with self.loop(self.nest.loops[-1], start, end):
                self.body(self.values({**segment.known_masks, **known_masks}))
            start = end

    def body(self, values: ValuePrinter) -> None:
        out, lanes, assigned = self.out, self.nest.lanes, []
        for address in self.nest.prefetches:
            out.line(f"__builtin_prefetch({values.pointer(values.in_tensor(address))}, 0, 2);")
        for s in self.nest.instructions:
            out.source_comment(s.location)
            match s:
                case Assign():
                    assigned.append((s.result, values.vector(s.value)))
                case Store():
                    values.store(s)
                case Assert():
                    failed = f"~{values.vector(s.condition)}"
                    any_failed = self.library.call("any", torch.bool, lanes, failed)
                    out.line(f"if ({any_failed}) return fail(thread, {ops.string(s.message)});")
                case Let(op="reduce"):
                    self.accumulate(values, s)
                case _:
                    name = values.define(s, lanes)
                    if not s.result.axes:
                        out.name_scalar(s.result, name)
                    elif s.result.variable in out.nests.stored:
                        values.put(values.in_tile(s.result), name)
        for target, value in assigned:
            values.put(values.in_tile(target), value)

    # Reductions

    def accumulator(self, values: ValuePrinter, total: Let) -> ArrayRef:
        """The array that a reduction adds to: its result's, or one with a vector for each."""
        ref = values.in_tile(total.result)
        if total.result not in self.lane_totals:
            return ref
        indices = [(axis, stride * self.nest.lanes) for axis, stride in ref.indices]
        return ArrayRef(self.lane_totals[total.result], ref.dtype, [*indices, (None, 1)])

    def start_total(self, total: Let) -> None:
        kind, dtype = total.attrs["kind"], total.result.dtype
        self.register_totals[total.result] = name = self.out.fresh(kind)
        start = self.values().splat(ops.literal(identity(kind, dtype), dtype), dtype)
        self.out.line(f"{ops.vector_type(dtype, self.nest.lanes)} {name} = {start};")

    def accumulate(self, values: ValuePrinter, total: Let) -> None:
        dtype, op, lanes = total.result.dtype, COMBINE[total.attrs["kind"]], self.nest.lanes
        term = values.vector(total.operands[0])
        if name := self.register_totals.get(total.result):
            self.out.line(f"{name} = {self.library.apply(op, dtype, lanes, name, term)};")
            return
        ref = self.accumulator(values, total)
        if position := self.counters.get(reduced_axis(total)):  # the first term sets the total
            combined = self.library.apply(op, dtype, lanes, values.get(ref, lanes), term)
            term = f"{position} ? {combined} : {term}"
        values.put(ref, term)

    def combine_lanes(self, total: Let) -> None:
        result, library, lanes = total.result, self.library, self.nest.lanes
        combine = library.function(COMBINE[total.attrs["kind"]], result.dtype, lanes)
        name, vectors = self.out.variable(result), self.lane_totals[result]
        if result.axes:
            line = library.call("fold", result.dtype, lanes, combine, name, vectors, result.size)
        else:
            line = f"{name} = {library.call('total', result.dtype, lanes, combine, vectors)}"
        self.out.line(f"{line};")

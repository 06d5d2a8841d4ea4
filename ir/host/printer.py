"""Prints a host program as text, for dumps and error messages. Nothing reads that text back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import assert_never

from tritongrad.ir import dims
from tritongrad.ir.dims import Dim
from tritongrad.ir.host import nodes
from tritongrad.ir.host.nodes import Layout, Program, Statement
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.nodes import Value
from tritongrad.ir.text.indented import IndentedText, clause


def to_text(program: Program) -> str:
    """The program without its kernels, which have a text of their own."""
    return _Printer(program).join()


def line_of(program: Program, statement: Statement) -> str:
    """The first line of a statement, with the names that `to_text` gives."""
    return _Printer(program).line_of(statement)


class _Printer(IndentedText):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.params = {x.buffer: x for x in program.params if isinstance(x, Layout)}
        with self.braces(f"host @{program.name}({', '.join(map(self.param, program.params))})"):
            self.block(program.body)
            self.line(f"return {', '.join(map(self.operand, program.results))}".rstrip())

    def value(self, value: Value) -> str:
        return self.name(value, value.label)

    def number(self, value: Value) -> str:
        """Numbers have names of their own: one value may be both a tensor and a number."""
        return self.name((value, int), value.name or "n")

    def values(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def typed(self, value: Value) -> str:
        return f"{self.value(value)}: {value.type.to_text(self.number)}"

    def size(self, dim: Dim) -> str:
        return dims.to_text(dim, self.number)

    def sizes(self, shape: Iterable[Dim]) -> str:
        return f"[{', '.join(map(self.size, shape))}]"

    def param(self, x: Layout | Value) -> str:
        if isinstance(x, Value):
            return f"{self.number(x)}: int"
        return self.typed(x.buffer) + ("" if x.is_whole else f" strides{self.sizes(x.strides)}")

    def operand(self, x: Layout | Value) -> str:
        if isinstance(x, Value):
            return self.number(x)
        if x == self.params[x.buffer] if x.buffer in self.params else x.is_whole:
            return self.value(x.buffer)
        parts = (
            self.value(x.buffer),
            self.sizes(x.shape),
            self.sizes(x.strides),
            self.size(x.offset),
        )
        return f"view({', '.join(parts)})"

    def expression(self, x: nodes.Expression) -> str:
        if isinstance(x, nodes.Apply):
            return f"{x.operator}({', '.join(map(self.expression, x.operands))})"
        return repr(x) if isinstance(x, float) else self.size(x)

    def launch(self, kernel: Kernel) -> str:
        arguments = [*map(self.value, kernel.buffers), *map(self.size, kernel.scalars.values())]
        grid = clause("grid", (f"{self.size(extent)} by {block}" for extent, block in kernel.grid))
        return f"launch @{kernel.name}({', '.join(arguments)}){grid}"

    def block(self, body: Sequence[Statement]) -> None:
        for s in body:
            location = s.op.location if isinstance(s, nodes.Call) else getattr(s, "location", None)
            self.begin(s, location)
            self.statement(s)

    def statement(self, s: Statement) -> None:
        match s:
            case nodes.Allocate():
                rows = "" if s.rows is None else f" rows({self.size(s.rows)})"
                self.line(f"{self.typed(s.buffer)} = allocate{rows}")
            case nodes.Reuse():
                self.line(f"{self.typed(s.buffer)} = reuse {self.value(s.donor)}")
            case nodes.AllocateRing():
                self.line(f"{self.typed(s.ring)} = allocate_ring slots({s.slots})")
            case nodes.RingSlot():
                self.line(f"{self.typed(s.buffer)} = ring_slot {self.value(s.ring)}")
            case nodes.ArenaSlot():
                place = f"offset({self.size(s.offset)}) stride({self.size(s.stride)})"
                self.line(f"{self.typed(s.buffer)} = arena_slot {place}")
            case nodes.Bind():
                sources = ", ".join(map(self.operand, s.sources))
                self.line(f"{self.values(s.targets)} = bind {sources}" if s.targets else "bind")
            case nodes.Free():
                self.line(f"free {self.values(s.buffers)}")
            case nodes.RecallCapacity():
                self.line(f"{self.number(s.capacity)} = recall_capacity @{s.owner}")
            case nodes.RecordCapacity():
                self.line(f"record_capacity @{s.owner}, {self.number(s.count)}")
            case nodes.GrowTapes():
                self.line(f"grow {self.values(s.tapes)} used({self.number(s.used)})")
            case nodes.TrimTapes():
                self.line(f"trim {self.values(s.tapes)} rows({self.number(s.count)})")
            case nodes.Launch():
                self.line(self.launch(s.kernel))
            case nodes.TapedLaunch():
                self.taped_launch(s)
            case nodes.Call():
                results = f"{', '.join(map(self.typed, s.op.results))} = " if s.op.results else ""
                operands = ", ".join(map(self.operand, s.operands))
                seed = f" seed({self.number(s.seed)})" if s.seed else ""
                self.line(f"{results}call {s.op.attrs.get('target', s.op.name)}({operands}){seed}")
            case nodes.Read():
                self.line(f"{self.number(s.value)} = read {self.operand(s.source)}")
            case nodes.Define():
                self.line(f"{self.number(s.value)} = {self.expression(s.expression)}")
            case nodes.Check():
                self.line(f"check {self.number(s.condition)}, {json.dumps(s.report)}")
            case nodes.For():
                self.for_loop(s)
            case nodes.While():
                head = f"while {self.value(s.condition)} index({self.number(s.index)})"
                with self.braces(f"{self.number(s.count)} = {head}"):
                    self.block(s.body)
            case nodes.NativeLoop():
                self.native_loop(s)
            case nodes.If():
                heads = f"if {self.operand(s.condition)}", "else"
                for head, body in zip(heads, s.bodies, strict=False):
                    with self.braces(head):
                        self.block(body)
            case _:
                assert_never(s)

    def for_loop(self, s: nodes.For) -> None:
        head = f"for {self.number(s.index)} in {self.size(s.length)}"
        if s.reverse:
            head += " reverse"
        if replay := s.replay:
            head += f" replay @{replay.name}({self.value(replay.shifts)})"
            head += clause("sizes", map(self.number, replay.sizes))
            head += clause("moved", map(self.value, replay.moved))
            head += clause("fixed", map(self.value, replay.fixed))
            head += clause("key", map(self.number, replay.key))
        with self.braces(head):
            self.block(s.body)

    def taped_launch(self, s: nodes.TapedLaunch) -> None:
        read = s.count, *s.also_read
        with self.braces(f"retry until {self.number(s.count)} <= {self.number(s.capacity)}"):
            self.block(s.allocations)
            self.line(self.launch(s.kernel))
            self.line(f"{', '.join(map(self.number, read))} = read {self.values(read)}")

    def native_loop(self, s: nodes.NativeLoop) -> None:
        head = f"native @{s.name} {self.number(s.index)} from {self.size(s.start)}"
        if isinstance(s.stop, Value):
            head += f" to rows({self.value(s.stop)})"
        elif s.stop is not None:
            head += f" to {self.size(s.stop)}"
        if s.reverse:
            head += " reverse"
        if s.condition:
            head += f" while {self.value(s.condition)}"
        head += f" arena({self.value(s.arena)})"
        head += clause(
            "finals", (f"{self.value(y)} = {self.value(x)}" for x, y in s.finals.items())
        )
        with self.braces(head):
            self.block(s.body)

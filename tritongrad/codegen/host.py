"""Prints a host program as a Python function. `runtime.host_code` has the names that it calls.

The program's memory has been planned, so each statement is printed on its own.
"""

from __future__ import annotations

import functools
import keyword
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, assert_never

import torch

from tritongrad.codegen.writer import PythonWriter
from tritongrad.ir import Dim, Location, Value, dims, extern, host
from tritongrad.ir.host import Layout, Statement
from tritongrad.ir.kernel import Kernel

_PROVIDED = (
    *("torch", "device", "empty", "view", "cycle", "cdiv", "quot", "rem", "splitmix"),
    *("grow", "capacities", "invoke", "draw", "interruptible", "fail"),
)


def print_host(program: host.Program) -> str:
    """The host code that launches Triton kernels."""
    return HostPrinter(program).text


def grid_size(kernel: Kernel, print_size: Callable[[Dim], str]) -> str:
    """The number of a kernel's programs, as an expression that is valid in both Python and C."""
    counts = [
        str(dims.cdiv(extent, block))
        if isinstance(extent, int)
        else f"cdiv({print_size(extent)}, {block})"
        for extent, block in kernel.grid
    ]
    return " * ".join(counts) or "1"


class HostPrinter(PythonWriter):
    """A target whose kernels are not Triton's overrides `launch`, and perhaps `native_loop`."""

    def __init__(self, program: host.Program) -> None:
        loops = (s.name for s, _ in host.walk(program.body) if isinstance(s, host.NativeLoop))
        kernels = (kernel.name for kernel in program.kernels)
        super().__init__([*_PROVIDED, "run", *kernels, *loops, *program.replayed_loops])
        self.params = {x.buffer: x for x in program.params if isinstance(x, Layout)}
        with self.indented(f"def run({', '.join(map(self.operand, program.params))}):"):
            self.block(program.body)
            self.line(f"return [{', '.join(map(self.operand, program.results))}]")

    # Expressions

    def tensor(self, value: Value) -> str:
        return self.identifier(value, value.label)

    def tensors(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.tensor, values))

    def number(self, value: Value) -> str:
        hint = value.name or ("size" if value.dtype == torch.int64 else "number")
        return self.identifier((value, int), hint)

    def size(self, dim: Dim) -> str:
        return dims.to_text(dim, self.number)

    def sizes(self, shape: Iterable[Dim]) -> str:
        return f"[{', '.join(map(self.size, shape))}]"

    def expression(self, x: host.Expression) -> str:
        if isinstance(x, host.Apply):
            return host.OPERATORS[x.operator].format(*map(self.expression, x.operands))
        if isinstance(x, float | bool):
            return repr(x) if x >= 0 else f"({x!r})"
        return text if " " not in (text := self.size(x)) else f"({text})"

    def operand(self, x: Layout | Value) -> str:
        """A view of a tensor, or a number."""
        if isinstance(x, Value):
            return self.number(x)
        name = self.tensor(x.buffer)
        if x == self.params[x.buffer] if x.buffer in self.params else x.is_whole:
            return name
        offset = f", {self.size(x.offset)}" if x.offset else ""
        return f"view({name}, {self.sizes(x.shape)}, {self.sizes(x.strides)}{offset})"

    def empty(self, like: Value, rows: Dim | None = None) -> str:
        shape = like.shape if rows is None else (rows, *like.shape[1:])
        return f"empty({self.sizes(shape)}, {like.dtype})"

    def capacities(self, owner: str, tapes: Sequence[Value], location: Location | None) -> str:
        """The ever larger lengths to try for some tapes, from the one that `owner` remembers."""
        row_bytes = self.size(host.bytes_per_row(tapes))
        return f"capacities({owner}.capacity, {row_bytes}, device, {_file_and_line(location)})"

    # Statements

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, s: Statement) -> None:
        match s:
            case host.Allocate():
                self.line(f"{self.tensor(s.buffer)} = {self.empty(s.buffer, s.rows)}")
            case host.Reuse():
                self.line(f"{self.tensor(s.buffer)} = {self.tensor(s.donor)}")
            case host.AllocateRing():
                slots = f"{self.empty(s.ring)} for _ in range({s.slots})"
                self.line(f"{self.tensor(s.ring)} = cycle({slots})")
            case host.RingSlot():
                self.line(f"{self.tensor(s.buffer)} = next({self.tensor(s.ring)})")
            case host.ArenaSlot():
                raise AssertionError("the body of a native loop is not printed as Python")
            case host.Bind():
                if sources := ", ".join(map(self.operand, s.sources)):
                    self.line(f"{self.tensors(s.targets)} = {sources}")
            case host.Free():
                self.line(f"del {self.tensors(s.buffers)}")
            case host.RecallCapacity():
                capacities = self.capacities(s.owner, s.tapes, s.location)
                self.line(f"{self.number(s.capacity)} = next({capacities})")
            case host.RecordCapacity():
                self.line(f"{s.owner}.capacity = 1 << {self.number(s.count)}.bit_length()")
            case host.GrowTapes():
                tapes, where = f"[{self.tensors(s.tapes)}]", _file_and_line(s.location)
                self.line(f"{tapes} = grow({tapes}, {self.number(s.used)}, {where})")
            case host.TrimTapes():
                for name in map(self.tensor, s.tapes):
                    self.line(f"{name} = {name}[:{self.number(s.count)}]")
            case host.Launch():
                self.launch(s.kernel)
            case host.TapedLaunch():
                self.taped_launch(s)
            case host.Call():
                self.call(s)
            case host.Read():
                self.line(f"{self.number(s.value)} = int({self.operand(s.source)})")
            case host.Define():
                self.line(f"{self.number(s.value)} = {self.expression(s.expression)}")
            case host.Check():
                self.source_comment(s.location)
                with self.indented(f"if not {self.number(s.condition)}:"):
                    self.line(f"fail({s.report!r})")
            case host.For():
                self.for_loop(s)
            case host.While():
                self.while_loop(s)
            case host.NativeLoop():
                self.native_loop(s)
            case host.If():
                self.source_comment(s.location)
                headers = f"if {self.operand(s.condition)}:", "else:"
                for header, body in zip(headers, s.bodies, strict=True):
                    with self.indented(header):
                        self.block(body)
            case _:
                assert_never(s)

    def launch(self, kernel: Kernel) -> None:
        arguments = [*map(self.tensor, kernel.buffers), *map(self.size, kernel.scalars.values())]
        call = f"{kernel.name}[{grid_size(kernel, self.size)}]({', '.join(arguments)})"
        if kernel.stop_flag:
            with self.indented(f"with interruptible() as {self.tensor(kernel.stop_flag)}:"):
                self.line(call)
        else:
            self.line(call)

    def taped_launch(self, s: host.TapedLaunch) -> None:
        name, capacity, count = s.kernel.name, self.number(s.capacity), self.number(s.count)
        with self.indented(f"for {capacity} in {self.capacities(name, s.tapes, s.location)}:"):
            self.block(s.allocations)
            self.launch(s.kernel)
            if s.counts:
                numbers = ", ".join(map(self.number, (s.count, *s.also_read)))
                self.line(f"{numbers} = {name}.read({self.tensor(s.counts)})")
            else:
                self.line(f"{count} = int({self.tensor(s.count)})")
            with self.indented(f"if {count} <= {capacity}:"):
                self.line("break")
        self.line(f"{name}.capacity = {capacity}")

    def for_loop(self, s: host.For) -> None:
        self.source_comment(s.location)
        indices = f"range({self.size(s.length)})"
        if s.replay:
            self.replayed_loop(s, s.replay, f"{indices}[::-1]" if s.reverse else indices)
            return
        indices = f"reversed({indices})" if s.reverse else indices
        with self.indented(f"for {self.number(s.index)} in {indices}:"):
            self.block(s.body)

    def replayed_loop(self, s: host.For, replay: host.Replay, indices: str) -> None:
        """The body becomes a function, which `runtime.cuda_graphs` captures or calls."""
        step, carries = self.identifier(replay.name, "step"), host.last_binding(s.body).targets
        params = self.tensors([replay.shifts, *replay.fixed, *carries])
        state = f"[{self.tensors(carries)}]"
        with self.indented(f"def {step}({self.number(s.index)}, {params}):"):
            self.block(s.body)
            self.line(f"return {state}")
        lists = {
            "fixed": self.tensors(replay.fixed),
            "moved": self.tensors(replay.moved),
            "sizes": ", ".join(map(self.number, replay.sizes)),
            "key": ", ".join(map(self.number, replay.key)),
        }
        keywords = "".join(f"{name}=[{items}], " for name, items in lists.items() if items)
        keywords += f"nbytes={self.size(replay.nbytes)}"
        self.line(f"{state} = {replay.name}({step}, {indices}, {state}, {keywords})")

    def while_loop(self, s: host.While) -> None:
        index = self.number(s.index)
        self.line(f"{index} = 0")
        self.source_comment(s.location)
        with self.indented(f"while {self.tensor(s.condition)}:"):
            self.block(s.body)
            if s.increments_index:
                self.line(f"{index} += 1")
        self.line(f"{self.number(s.count)} = {index}")

    def native_loop(self, s: host.NativeLoop) -> None:
        raise AssertionError("this target has no native loops")

    def call(self, s: host.Call) -> None:
        op, operands = s.op, list(map(self.operand, s.operands))
        self.source_comment(op.location)
        results = self.tensors(op.results)
        if op.name == "dot":
            self.line(f"{results} = torch.matmul({operands[0]}, {operands[1]})")
            return
        args, kwargs = extern.arguments(op, list(map(_Code, operands)), _Code("device"))
        arguments = [
            functools.reduce(_attribute, op.attrs["target"].split("."), "torch.ops"),
            *map(_literal, args),
        ]
        if kwargs:
            items = (f"{name!r}: {_literal(value)}" for name, value in kwargs.items())
            arguments.append(f"**{{{', '.join(items)}}}")
        start = f"draw({self.number(s.seed)}, device, " if s.seed else "invoke("
        self.line(f"[{results}] = {start}{', '.join(arguments)})")


class _Code(str):
    """Source text among the arguments of an extern."""


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return str(value) if isinstance(value, _Code | torch.dtype) else repr(value)


def _attribute(owner: str, name: str) -> str:
    is_plain = name.isidentifier() and not keyword.iskeyword(name)  # unlike `aten.random.from`
    return f"{owner}.{name}" if is_plain else f"getattr({owner}, {name!r})"


def _file_and_line(location: Location | None) -> str:
    return repr(location and tuple(location))

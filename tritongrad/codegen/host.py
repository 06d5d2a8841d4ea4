"""Prints a host program as a Python function. `runtime.host_names` has the names that it calls."""

from __future__ import annotations

import contextlib
import functools
import keyword
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from tritongrad.codegen.writer import Writer
from tritongrad.ir import Dim, Location, Op, Value, dims, extern, host
from tritongrad.ir.host import Layout, Statement
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.layouts import dense

_PROVIDED = (
    *("torch", "device", "empty", "view", "cycle", "cdiv", "quot", "rem", "splitmix"),
    *("grow", "capacities", "invoke", "draw", "interruptible", "fail"),
)


def print_host(program: host.Program) -> str:
    return "\n".join(HostPrinter(program).lines) + "\n"


def spell_programs(kernel: Kernel, spell: Callable[[Dim], str]) -> str:
    """How many it has, as an expression in both Python and C."""
    counts = [
        str(dims.cdiv(extent, block))
        if isinstance(extent, int)
        else f"cdiv({spell(extent)}, {block})"
        for extent, block in kernel.grid
    ]
    return " * ".join(counts) or "1"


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


class HostPrinter(Writer):
    def __init__(self, program: host.Program) -> None:
        super().__init__([*_PROVIDED, "run", *(kernel.name for kernel in program.kernels)])
        self.whole = {x.buffer: x for x in program.params if isinstance(x, Layout)}
        self.mentioned: set[Value] = set()
        params = ", ".join(
            self.tensor(x.buffer) if isinstance(x, Layout) else self.integer(x)
            for x in program.params
        )
        with self.indented(f"def run({params}):"):
            self.block(
                program.body, keep=[x.buffer for x in program.results if isinstance(x, Layout)]
            )
            results = (
                self.view(x) if isinstance(x, Layout) else self.integer(x) for x in program.results
            )
            self.line(f"return [{', '.join(results)}]")

    def tensor(self, value: Value) -> str:
        self.mentioned.add(value)
        return self.identifier(value, value.label)

    def integer(self, value: Value) -> str:
        return self.identifier(
            (value, int), value.name or ("size" if value.dtype == torch.int64 else "number")
        )

    def size(self, dim: Dim) -> str:
        return dims.spell(dim, self.integer)

    def expression(self, x: host.Expression) -> str:
        if isinstance(x, host.Apply):
            return host.OPERATORS[x.operator].format(*map(self.expression, x.operands))
        if isinstance(x, float | bool):
            return repr(x) if x >= 0 else f"({x!r})"
        return text if " " not in (text := self.size(x)) else f"({text})"

    def sizes(self, shape: Iterable[Dim | str]) -> str:
        return f"[{', '.join(x if isinstance(x, str) else self.size(x) for x in shape)}]"

    def view(self, layout: Layout) -> str:
        name = self.tensor(layout.buffer)
        if layout == self.whole.get(layout.buffer, dense(layout.buffer)):
            return name
        offset = f", {self.size(layout.offset)}" if layout.offset else ""
        return f"view({name}, {self.sizes(layout.shape)}, {self.sizes(layout.strides)}{offset})"

    def allocate(self, buffer: Value, length: str | None = None) -> None:
        shape = buffer.shape if length is None else (length, *buffer.shape[1:])
        self.line(f"{self.tensor(buffer)} = empty({self.sizes(shape)}, {buffer.dtype})")

    def ring(self, buffer: Value) -> str:
        return self.identifier((buffer, "ring"), f"{buffer.label}_ring")

    @contextlib.contextmanager
    def host_loop(self, header: str, body: Sequence[Statement]) -> Iterator[None]:
        rings = [s for s in body if isinstance(s, host.Allocate) and s.turns]
        for s in rings:
            make = f"empty({self.sizes(s.buffer.shape)}, {s.buffer.dtype})"
            self.line(f"{self.ring(s.buffer)} = cycle({make} for _ in range({s.turns}))")
        with self.indented(header):
            yield
        if rings:
            self.line(f"del {', '.join(self.ring(s.buffer) for s in rings)}")

    def block(self, body: Sequence[Statement], keep: Iterable[Value] = ()) -> None:
        """Each buffer is freed after the last statement that mentions it."""
        outer = self.mentioned
        last: dict[Value, int] = {}
        for statement in body:
            self.mentioned = set()
            self.statement(statement)
            last.update(
                dict.fromkeys(sorted(self.mentioned, key=lambda x: x.serial), len(self.lines))
            )
        self.mentioned = outer | last.keys()
        own = {x for statement in body for x in _made_by(statement)} - set(keep)
        dying: dict[int, list[Value]] = defaultdict(list)
        for x in filter(own.__contains__, last):
            dying[last[x]].append(x)
        for position in sorted(dying, reverse=True):
            self.line(f"del {', '.join(map(self.tensor, dying[position]))}")
            self.lines.insert(position, self.lines.pop())

    def statement(self, s: Statement) -> None:
        match s:
            case host.Allocate() if s.reuses:
                self.line(f"{self.tensor(s.buffer)} = {self.tensor(s.reuses)}")
            case host.Allocate() if s.turns:
                self.line(f"{self.tensor(s.buffer)} = next({self.ring(s.buffer)})")
            case host.Allocate():
                self.allocate(s.buffer)
            case host.Launch():
                self.launch(s.kernel)
            case host.TapedLaunch():
                self.taped_launch(s)
            case host.Call():
                self.call(s.op, list(map(self.view, s.operands)), s.seed)
            case host.Read():
                self.line(f"{self.integer(s.value)} = int({self.view(s.source)})")
            case host.Define():
                self.line(f"{self.integer(s.value)} = {self.expression(s.expression)}")
            case host.Check():
                self.cite(s.location)
                with self.indented(f"if not {self.integer(s.condition)}:"):
                    self.line(f"fail({s.report!r})")
            case host.Bind() if s.targets:
                sources = ", ".join(map(self.view, s.sources))
                self.line(f"{', '.join(map(self.tensor, s.targets))} = {sources}")
            case host.For():
                self.stepped_for(s)
            case host.While():
                self.stepped_while(s)
            case host.If():
                self.cite(s.location)
                x = s.condition
                test = self.view(x) if isinstance(x, Layout) else self.integer(x)
                for header, body in zip((f"if {test}:", "else:"), s.bodies, strict=True):
                    with self.indented(header):
                        self.block(body)

    def launch(self, kernel: Kernel) -> None:
        arguments = [*map(self.tensor, kernel.buffers), *map(self.size, kernel.scalars.values())]
        call = f"{kernel.name}[{spell_programs(kernel, self.size)}]({', '.join(arguments)})"
        if kernel.stop_flag:
            with self.indented(f"with interruptible() as {self.tensor(kernel.stop_flag)}:"):
                self.line(call)
        else:
            self.line(call)

    def capacities(self, owner: str, s: host.TapedLaunch | host.While) -> str:
        """The lengths to try for a loop's tapes, from the one that `owner` remembers."""
        trip_bytes = self.size(sum(dims.product(x.shape[1:]) * x.dtype.itemsize for x in s.tapes))
        return f"capacities({owner}.capacity, {trip_bytes}, device, {_place(s.location)})"

    def taped_launch(self, s: host.TapedLaunch) -> None:
        capacity, count = self.integer(s.capacity), self.integer(s.count)
        read = f"{count} = int({self.tensor(s.count)})"
        if s.also_read:
            values, joint = (s.count, *s.also_read), self.identifier((s.count, "joint"), "counts")
            # Each is 16 bytes from the next, as kernels expect of a new buffer.
            self.line(f"{joint} = empty([{len(values)}, 2], torch.int64)")
            self.line(f"{', '.join(map(self.tensor, values))} = {joint}[:, 0]")
            read = f"{', '.join(map(self.integer, values))} = {s.kernel.name}.read({joint})"
        with self.indented(f"for {capacity} in {self.capacities(s.kernel.name, s)}:"):
            for tape in s.tapes:
                self.allocate(tape, capacity)
            self.launch(s.kernel)
            self.line(read)
            with self.indented(f"if {count} <= {capacity}:"):
                self.line("break")
        self.line(f"{s.kernel.name}.capacity = {capacity}")
        self.trim(s.tapes, count)

    def stepped_for(self, s: host.For) -> None:
        self.cite(s.location)
        steps = f"range({self.size(s.length)})"
        steps = f"reversed({steps})" if s.reverse else steps
        with self.host_loop(f"for {self.integer(s.index)} in {steps}:", s.body):
            self.block(s.body)

    def stepped_while(self, s: host.While) -> None:
        index = self.integer(s.index)
        self.cite(s.location)
        for tape in s.tapes:
            self.allocate(tape, "0")
        self.line(f"{index} = 0")
        with self.host_loop(f"while {self.tensor(s.condition)}:", s.body):
            self.grow(s)
            self.block(s.body)
            self.line(f"{index} += 1")
        self.line(f"{self.integer(s.count)} = {index}")
        self.trim(s.tapes, index)

    def grow(self, s: host.While) -> None:
        if tapes := ", ".join(map(self.tensor, s.tapes)):
            self.line(f"[{tapes}] = grow([{tapes}], {self.integer(s.index)}, {_place(s.location)})")

    def trim(self, tapes: Sequence[Value], length: str) -> None:
        for name in map(self.tensor, tapes):
            self.line(f"{name} = {name}[:{length}]")

    def call(self, op: Op, operands: list[str], seed: Value | None) -> None:
        self.cite(op.location)
        results = ", ".join(map(self.tensor, op.results))
        if op.name == "dot":
            self.line(f"{results} = torch.matmul({operands[0]}, {operands[1]})")
            return
        args, kwargs = extern.arguments(op, list(map(_Code, operands)), _Code("device"))
        arguments = [
            functools.reduce(_attribute, op.attrs["target"].split("."), "torch.ops"),
            *map(_literal, args),
            *([f"**{{{_keywords(kwargs)}}}"] if kwargs else []),
        ]
        start = f"draw({self.integer(seed)}, device, " if seed else "invoke("
        self.line(f"[{results}] = {start}{', '.join(arguments)})")


def _attribute(owner: str, name: str) -> str:
    is_plain = name.isidentifier() and not keyword.iskeyword(name)  # unlike `aten.random.from`
    return f"{owner}.{name}" if is_plain else f"getattr({owner}, {name!r})"


def _place(location: Location | None) -> str:
    return repr(location and tuple(location))


def _keywords(kwargs: dict[str, Any]) -> str:
    return ", ".join(f"{name!r}: {_literal(value)}" for name, value in kwargs.items())


def _made_by(statement: Statement) -> Sequence[Value]:
    """The buffers that a statement creates in its own block."""
    match statement:
        case host.Allocate():
            return [statement.buffer]
        case host.Call():
            return statement.op.results
        case host.TapedLaunch() | host.While():
            return statement.tapes
    return []

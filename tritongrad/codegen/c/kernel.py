"""Prints a kernel as a C function that runs one program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tritongrad.codegen.c import ops
from tritongrad.codegen.c.dots import print_dot
from tritongrad.codegen.c.nest_printer import NestPrinter
from tritongrad.codegen.c.nests import Nest, Schedule, written
from tritongrad.codegen.c.prefetch import add_prefetches
from tritongrad.codegen.c.writer import CWriter
from tritongrad.ir import dims, kernel
from tritongrad.ir.kernel import Kernel, Tile, Variable
from tritongrad.passes.lower.cpu import Cpu

_LINE = 64  # bytes in a cache line, and in the widest vector
_STACK_BYTES = 1024  # a larger tile goes on the heap, since threads have small stacks


class _OpenLoop(NamedTuple):
    written: set[Variable]
    prologue: list[str]


class KernelPrinter(CWriter):
    def __init__(self, source: Kernel, cpu: Cpu, words: ops.Vocabulary) -> None:
        super().__init__()
        self.source, self.words, self.registers = source, words, cpu.vector_registers
        self.schedule = Schedule(source, cpu.lanes)
        self.pointers = {buffer: self.fresh(buffer.label) for buffer in source.buffers}
        self.names = {variable: self.fresh(variable.name) for variable in source.scalars}
        self.work = 0  # vector operations in one program, roughly
        self.tile_bytes = 0
        self._loops: list[_OpenLoop] = []
        self._declarations = [
            f"{ops.element(ops.in_memory(buffer.dtype))} *const {name} = (void *)arguments[{i}];"
            for i, (buffer, name) in enumerate(self.pointers.items())
        ]
        for i, name in enumerate(self.names.values(), len(self.pointers)):
            self._declarations.append(f"const i64 {name} = arguments[{i}];")
        self.block(self.schedule.body)

    def text(self, name: str) -> str:
        body = "".join(f"    {line}\n" for line in (*self._declarations, *self.lines))
        # Rows that are scattered to may collide.
        adds = any(isinstance(s, kernel.Store) and s.adds for s in kernel.walk(self.source.body))
        work = 0 if adds else min(self.work, 2**40)
        return (
            f"static void {name}_program(Thread *thread, const i64 *arguments, i32 program) {{\n"
            f"    char *const tiles = thread->tiles;\n{body}}}\n"
            f"const Kernel {name} = {{{name}_program, {self.tile_bytes}, {work}}};\n"
        )

    def array(self, hint: str, dtype: torch.dtype, count: int) -> str:
        """In whole cache lines, which `fold` may fill. A line between tiles staggers their sets."""
        name, element = self.fresh(hint), ops.element(dtype)
        itemsize = 4 if dtype == torch.bool else dtype.itemsize
        nbytes = dims.cdiv(count * itemsize, _LINE) * _LINE
        if nbytes <= _STACK_BYTES:
            self._declarations.append(f"{element} {name}[{nbytes // itemsize}] ALIGNED;")
        else:
            self._declarations.append(f"{element} *{name} = (void *)(tiles + {self.tile_bytes});")
            self.tile_bytes += nbytes + _LINE
        return name

    def variable(self, tile: Tile) -> str:
        """The array or the scalar that holds `tile`."""
        variable: Variable = tile.variable
        if variable in self.schedule.definitions.inlined:
            return ops.literal(self.schedule.definitions.constant(tile), tile.dtype)
        if variable not in self.names:
            if tile.axes:
                self.names[variable] = self.array(variable.name or "tile", tile.dtype, tile.size)
            else:
                self.names[variable] = name = self.fresh(variable.name or "scalar")
                self._declarations.append(f"{ops.element(tile.dtype)} {name};")
        return self.names[variable]

    def block(self, body: Sequence[Any]) -> None:
        for s in body:
            if isinstance(s, Nest) and s.is_dot:
                print_dot(self, s)
            elif isinstance(s, Nest):
                NestPrinter(self, s).print()
            elif isinstance(s, kernel.Repeat):
                self.cite(s.location)
                self.repeat(s)
            else:
                self.cite(s.location)
                headers = f"if ({self.variable(s.condition)})", "else"
                for header, branch in zip(headers, s.bodies, strict=True):
                    with self.braces(header):
                        self.block(branch)

    def repeat(self, loop: kernel.Repeat) -> None:
        outside, self.work = self.work, 1
        if loop.index and loop.length:
            i, length = self.variable(loop.index), self.variable(loop.length)
            header = f"for ({i} = 0; {i} < {length}; {i}++)"
            header = f"for ({i} = {length} - 1; {i} >= 0; {i}--)" if loop.reverse else header
        else:
            header = f"while ({self.variable(loop.state[0].current)})"
        add_prefetches(loop, self.schedule.definitions)
        start = len(self.lines)
        self._loops.append(_OpenLoop(set(written([loop])), []))
        with self.braces(header):
            self.block(loop.body)
            if not loop.length or loop.length.variable in self.source.scalars:
                self.line(f"if (interrupted(thread, {min(self.work, 2**40)})) return;")
        self.insert(start, self._loops.pop().prologue)
        self.work = outside + self.work * self.trips(loop)

    def _unchanging(self, tile: Tile) -> list[_OpenLoop]:
        sources = {x.variable for x in self.schedule.definitions.sources([tile])}
        return [loop for loop in self._loops if sources.isdisjoint(loop.written)]

    def is_invariant(self, tile: Tile) -> bool:
        return bool(self._unchanging(tile))

    @contextlib.contextmanager
    def hoisted(self, operand: Tile) -> Iterator[None]:
        """Print in front of all the open loops that do not change `operand`."""
        start = len(self.lines)
        yield
        if loops := self._unchanging(operand):
            loops[0].prologue.extend(map(str.lstrip, self.lines[start:]))
            del self.lines[start:]

    def trips(self, loop: kernel.Repeat) -> int:
        """A guess, unless it is a constant: kernels do not change with a sequence's length."""
        known = self.schedule.definitions.constant(loop.length) if loop.length else None
        return dims.TYPICAL_SIZE if known is None else int(known)

"""A host program as one C file, and the Python that calls it."""

from __future__ import annotations

from pathlib import Path

from tritongrad.codegen.c.kernel import KernelPrinter
from tritongrad.codegen.c.ops import Vocabulary
from tritongrad.codegen.c.stepped import LoopPrinter, is_native
from tritongrad.codegen.host import HostPrinter, spell_programs
from tritongrad.ir import host
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.cpu import Cpu

INCLUDE = Path(__file__).with_name("include")


class Module:
    def __init__(self, program: host.Program, cpu: Cpu) -> None:
        words = Vocabulary()
        self.sources: dict[str, str] = {}  # by the kernel's name
        self.symbols: dict[str, str] = {}  # likewise. The layers of a model share their kernels.
        known: dict[str, str] = {}
        for kernel in program.kernels:
            printer = KernelPrinter(kernel, cpu, words)
            self.sources[kernel.name] = printer.text(kernel.name)
            self.symbols[kernel.name] = known.setdefault(printer.text(""), kernel.name)
        self.loops: dict[str, str] = {}  # the stepped loops that stay in C
        self.host = "\n".join(_HostPrinter(program, self).lines) + "\n"
        prelude = '#include "types.h"\n#include "launch.h"\n' + words.includes()
        self.text = "\n".join(
            [prelude, *(self.sources[x] for x in known.values()), *self.loops.values()]
        )


class _HostPrinter(HostPrinter):
    def __init__(self, program: host.Program, module: Module) -> None:
        self.module = module
        super().__init__(program)

    def launch(self, kernel: Kernel) -> None:
        pointers = [f"{self.tensor(buffer)}.data_ptr()" for buffer in kernel.buffers]
        scalars = map(self.size, kernel.scalars.values())
        programs = spell_programs(kernel, self.size)
        self.line(f"{kernel.name}({', '.join([programs, *pointers, *scalars])})")

    def stepped_for(self, s: host.For) -> None:
        if not is_native(s):
            super().stepped_for(s)
            return
        self.cite(s.location)
        first, end = (s.length - 1, -1) if s.reverse else (0, s.length)
        self.trips(s, self.size(first), self.size(end))

    def stepped_while(self, s: host.While) -> None:
        """It comes back to Python only to grow its tapes."""
        if not is_native(s):
            super().stepped_while(s)
            return
        index, tapes = self.integer(s.index), [*map(self.tensor, s.tapes)]
        self.cite(s.location)
        entry = self.identifier(id(s), "trips")
        self.line(f"{index} = next({self.capacities(entry, s)})")
        for tape in s.tapes:
            self.allocate(tape, index)
        self.line(f"{index} = 0")
        with self.indented(f"while {self.tensor(s.condition)}:"):
            self.grow(s)
            self.trips(s, index, f"len({tapes[0]})" if tapes else "-1")
        self.line(f"{self.integer(s.count)} = {index}")
        self.line(f"{entry}.capacity = 1 << {index}.bit_length()")
        self.trim(s.tapes, index)

    def trips(self, s: host.For | host.While, first: str, end: str) -> None:
        name, loop = self.identifier(id(s), "trips"), LoopPrinter(s, self.module.symbols)
        self.module.loops[name] = loop.text(name)
        own = [loop.memory, *loop.finals.values()]
        for buffer in own:
            self.allocate(buffer)
        pointers = [f"{self.tensor(buffer)}.data_ptr()" for buffer in loop.buffers]
        arguments = ", ".join([first, end, *pointers, *map(self.integer, loop.integers)])
        self.line(f"{self.integer(s.index)} = {name}({arguments})")
        for carry, final in loop.finals.items():
            self.line(f"{self.tensor(carry)} = {self.tensor(final)}")
        if own:
            self.line(f"del {', '.join(map(self.tensor, own))}")

"""A host program as one C file, and the Python that calls it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from tritongrad.codegen.c.host_loop import HostLoopPrinter
from tritongrad.codegen.c.kernel import print_kernel
from tritongrad.codegen.c.ops import VectorLibrary
from tritongrad.codegen.c.vectorize.planner import vectorize
from tritongrad.codegen.host import HostPrinter, grid_size
from tritongrad.ir import Value, host
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.machine.cpu import Cpu

INCLUDE = Path(__file__).with_name("include")


class CModule:
    def __init__(self, program: host.Program, cpu: Cpu) -> None:
        library = VectorLibrary()
        self.sources: dict[str, str] = {}  # the C of each kernel, by name
        # For each kernel, the first one that has the same code, as the layers of a model do.
        # Only that one is compiled.
        self.symbols: dict[str, str] = {}
        first_with_code: dict[str, str] = {}
        for kernel in program.kernels:
            function = print_kernel(vectorize(kernel, cpu), library)
            self.sources[kernel.name] = function.text(kernel.name)
            self.symbols[kernel.name] = first_with_code.setdefault(function.text(""), kernel.name)
        loops = {
            s.name: HostLoopPrinter(s, self.symbols)
            for s, _ in host.walk(program.body)
            if isinstance(s, host.NativeLoop)
        }
        self.loops = {name: loop.text for name, loop in loops.items()}  # the C of each native loop
        self.host = _HostPrinter(program, loops).text
        self.prelude = '#include "types.h"\n#include "launch.h"\n' + library.includes()
        kernels = (self.sources[name] for name in first_with_code.values())
        self.text = "\n".join([self.prelude, *kernels, *self.loops.values()])


class _HostPrinter(HostPrinter):
    """C functions take addresses and integers."""

    def __init__(self, program: host.Program, loops: Mapping[str, HostLoopPrinter]) -> None:
        self.loops = loops
        super().__init__(program)

    def address(self, buffer: Value) -> str:
        return f"{self.tensor(buffer)}.data_ptr()"

    def launch(self, kernel: Kernel) -> None:
        arguments = [*map(self.address, kernel.buffers), *map(self.size, kernel.scalars.values())]
        self.line(f"{kernel.name}({', '.join([grid_size(kernel, self.size), *arguments])})")

    def native_loop(self, s: host.NativeLoop) -> None:
        loop = self.loops[s.name]
        if isinstance(s.stop, Value):
            stop = f"len({self.tensor(s.stop)})"
        else:
            stop = "-1" if s.stop is None else self.size(s.stop)
        arguments = [*map(self.address, loop.buffers), *map(self.number, loop.integers)]
        self.source_comment(s.location)
        call = f"{s.name}({', '.join([self.size(s.start), stop, *arguments])})"
        self.line(f"{self.number(s.index)} = {call}")

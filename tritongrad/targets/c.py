"""The CPU target: kernels printed as vectorised C, and built by the system's compiler."""

from __future__ import annotations

import contextlib
import ctypes
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tritongrad.codegen.c.module import INCLUDE, CModule
from tritongrad.ir import host
from tritongrad.ir.errors import TritongradError
from tritongrad.mode import Mode
from tritongrad.passes.lower.machine.cpu import Cpu, CpuFacts
from tritongrad.passes.lower.scheduling.plan import Rejection
from tritongrad.runtime import buffers, c_library, cache, verdicts
from tritongrad.runtime.compiler_failures import CompilerFailure
from tritongrad.runtime.program import CompiledProgram, Sources
from tritongrad.runtime.toolchain import Toolchain
from tritongrad.targets.base import KernelTarget, Run
from tritongrad.targets.rejections import Replan, are_checks_on, reject_failure
from tritongrad.tuning import Tuning


def this_cpu(toolchain: Toolchain) -> CpuFacts:
    """The C compiler knows the CPU's vector registers, and torch how many threads to use."""
    macros = set(toolchain.macros.split())
    return CpuFacts(
        vector_width=16 if "__AVX512DQ__" in macros else 8 if "__AVX2__" in macros else 4,
        vector_registers=32 if macros & {"__AVX512DQ__", "__aarch64__"} else 16,
        threads=torch.get_num_threads(),
    )


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^(model name|CPU part).*", Path("/proc/cpuinfo").read_text()):
            return found[0]
    return platform.processor()


class CTarget(KernelTarget):
    name = "cpu"
    kernel_suffix = ".c"
    machine: Cpu

    def __init__(
        self, device: torch.device, tuning: Tuning, toolchain: Toolchain, mode: Mode = Mode.DEFAULT
    ) -> None:
        super().__init__(device, tuning, mode)
        self.toolchain = toolchain
        self.machine = Cpu(this_cpu(toolchain), tuning=tuning, mode=mode)

    @property
    def can_be_timed(self) -> bool:
        return True

    def fingerprint(self) -> str:
        return repr((_processor(), self.machine, self.toolchain.key("", INCLUDE)))

    def emit(self, program: host.Program) -> Sources:
        module = CModule(program, self.machine)
        library = module.text if module.symbols or module.loops else ""
        return Sources(
            module.host, module.sources, module.loops, library, module.prelude, module.symbols
        )

    def check(self, program: CompiledProgram) -> Iterator[Rejection]:
        """Rejects the kernels that the compiler has failed on before. Others are not built yet,
        since that hardly ever fails, and forward and backward are best built together."""
        for name in program.sources.kernels if are_checks_on() else ():
            if verdict := verdicts.recall(self._verdict_key(program.sources, name)):
                yield reject_failure(name, verdict)

    def _verdict_key(self, sources: Sources, kernel: str) -> str:
        nameless = sources.kernels[kernel].replace(kernel, "")
        return self.toolchain.key(f"{self.tuning.compile_seconds} s\0{nameless}", INCLUDE)

    def compile(self, programs: Sequence[CompiledProgram]) -> list[ctypes.PyDLL | None]:
        first, *others = programs
        with ThreadPoolExecutor(len(programs)) as pool:
            rest: Iterable[ctypes.PyDLL | None]
            try:
                rest = pool.map(self._build, others)
            except RuntimeError:  # no pool takes work once the main thread has ended
                rest = map(self._build, others)
            return [self._build(first), *rest]

    def _build(self, program: CompiledProgram) -> ctypes.PyDLL | None:
        """A program that only calls torch needs no library."""
        if not (text := program.sources.library):
            return None
        key = self.toolchain.key(text, INCLUDE)
        return cache.library(key, lambda: self._build_or_blame(program.sources))

    def _build_or_blame(self, sources: Sources) -> bytes:
        toolchain, seconds = self.toolchain, self.tuning.compile_seconds
        try:
            if not are_checks_on():
                return toolchain.build(sources.library, INCLUDE)
            scale = 1 + sources.library.count("\n") // self.tuning.lines_per_time_limit
            try:
                return toolchain.build(sources.library, INCLUDE, seconds * scale)
            except CompilerFailure as failure:
                self._blame_a_kernel(sources)
                if not failure.is_timeout:
                    raise
            return toolchain.build(sources.library, INCLUDE)  # it is slow only because it is large
        except CompilerFailure as failure:
            raise TritongradError(
                f"the kernels could not be built, as {failure}\n"
                "Name another compiler in $CC, or use target='reference'."
            ) from None

    def _blame_a_kernel(self, sources: Sources) -> None:
        """Build each kernel alone, the longest first, and raise `Replan` at one that fails."""
        distinct = dict.fromkeys(sources.symbols.values())
        for name in sorted(distinct, key=lambda name: -len(sources.kernels[name])):
            text = f"{sources.prelude}\n{sources.kernels[name]}"
            try:
                self.toolchain.build(text, INCLUDE, self.tuning.compile_seconds)
            except CompilerFailure as failure:
                verdicts.remember(self._verdict_key(sources, name), failure)
                raise Replan from None

    def load(self, program: CompiledProgram, binary: ctypes.PyDLL | None) -> Run:
        return c_library.load(program, binary)

    def dense_copy(self, x: torch.Tensor) -> torch.Tensor:
        return buffers.empty([*x.shape], x.dtype).copy_(x)

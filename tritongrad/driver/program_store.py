"""Compiles an optimised IR function for a signature and a target, and keeps the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tritongrad.compat.torch import torch_modes
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.dump import Dump
from tritongrad.frontend.aten.extern_gradient import pullback
from tritongrad.ir import Function, host, kernel, to_text
from tritongrad.ir.host import ArgumentKind
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import with_examples
from tritongrad.passes.autodiff.expand_gradients import with_requests_expanded
from tritongrad.passes.manager import PassManager
from tritongrad.runtime.program import CompiledProgram, Signature, SizeLimits
from tritongrad.targets.base import Run, Target
from tritongrad.targets.rejections import Replan

_PROGRAMS_KEPT = 256  # for one graph


def compile_program(
    function: Function, signature: Signature, target: Target, passes: PassManager
) -> CompiledProgram:
    """The result depends on the first three arguments alone. `passes` verifies and records."""
    sized = with_examples(function, dict(signature.sizes)) if signature.sizes else function
    latest: CompiledProgram | None = None

    def printed(lowered: host.Program) -> CompiledProgram:
        """The program that is returned is the very one that was checked."""
        nonlocal latest
        if latest is None or latest.lowered is not lowered:
            latest = CompiledProgram(
                target.name, function, signature, lowered, target.emit(lowered)
            )
        return latest

    return printed(target.lower(sized, signature, passes, lambda x: target.check(printed(x))))


@dataclass(slots=True)
class Stored:
    program: CompiledProgram
    has_limits: bool  # kept apart from `program.limits`, as every call asks
    run: Run | None = None  # once it is loaded


class Compiler:
    """The target and the passes of one graph, and the store of all its compiled programs.

    Forward, each backward and each higher derivative share it.
    """

    def __init__(
        self, captured: Function, target: Target, device: torch.device, dump: Dump | None = None
    ) -> None:
        """`captured` is the graph's function, and `device` the one that it was captured on."""
        self.target, self.device, self.dump = target, device, dump
        extern_rule = with_requests_expanded(functools.partial(pullback, device=device))
        observe = functools.partial(_dump_ir, dump)
        self.passes = PassManager(extern_rule, observe, target.tuning, target.is_asynchronous)
        # Passes make `while` loops too, as for checkpoints, but only the user's can be endless.
        self.may_not_end = any(op.name == "while" for op in walk(captured.ops))
        # The oldest come first. The key leaves out what is the same for every call of a function.
        self.store: dict[tuple[Function, tuple[ArgumentKind, ...], SizeLimits], Stored] = {}

    def program(self, function: Function, signature: Signature) -> Stored:
        """The stored program for `function` and `signature`, which is compiled if it is new."""
        key = function, signature.kinds, signature.sizes
        if found := self.store.get(key):
            return found
        with compiling(), torch_modes.without_autocast():
            if key not in self.store:  # another thread may have been first
                program = compile_program(function, signature, self.target, self.passes)
                if self.dump and self.dump.folder and self.target.has_kernels:
                    _dump_program(self.dump, program, self.target.kernel_suffix)
                if len(self.store) >= _PROGRAMS_KEPT:
                    del self.store[next(iter(self.store))]
                self.store[key] = Stored(program, bool(program.limits))
            return self.store[key]

    def load(self, wanted: Sequence[Stored]) -> bool:
        """Build the machine code of those that are not loaded yet, and load it.

        Returns False if a compiler has failed on a kernel. The caller must then ask for its
        programs again, and gets them with other plans.
        """
        with compiling():
            if missing := [x for x in wanted if x.run is None]:
                try:
                    binaries = self.target.compile([x.program for x in missing])
                except Replan:
                    self.store = {key: x for key, x in self.store.items() if x.run is not None}
                    return False
                for stored, binary in zip(missing, binaries, strict=True):
                    stored.run = self.target.load(stored.program, binary)
        return True


def _dump_ir(dump: Dump | None, stage: str, function: Function) -> None:
    if dump:
        dump.add(f"{stage}.ir", to_text(function))


def _dump_program(dump: Dump, program: CompiledProgram, suffix: str) -> None:
    sources = program.sources
    dump.add(f"{program.function.name}.hostir", host.to_text(program.lowered))
    for x in program.lowered.kernels:
        dump.add(f"{x.name}.kernelir", kernel.to_text(x))
    for name, text in {**sources.kernels, **sources.host_loops}.items():
        dump.add(name + suffix, text)
    dump.add(f"{program.function.name}.host.py", sources.host)

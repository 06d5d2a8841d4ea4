"""The reference target: the IR's interpreter, which runs each op with torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tritongrad.compat.torch import torch_modes
from tritongrad.ir import Function, host, interpret
from tritongrad.passes.manager import PassManager
from tritongrad.runtime.program import CompiledProgram, Signature, Sources
from tritongrad.targets.base import Check, Run, Target


class ReferenceTarget(Target):
    """The interpreter takes tensor IR as it is, so the host program and the sources are empty."""

    name = "reference"
    has_kernels = False

    def lower(
        self, function: Function, signature: Signature, passes: PassManager, check: Check
    ) -> host.Program:
        return host.Program(function.name, params=(), body=(), results=(), schedules=(), limits={})

    def emit(self, program: host.Program) -> Sources:
        return Sources(host="", kernels={})

    def compile(self, programs: Sequence[CompiledProgram]) -> list[Any]:
        return [program.function for program in programs]

    def load(self, program: CompiledProgram, binary: Function) -> Run:
        device = self.device
        without_autocast = torch_modes.without_autocast()  # its casts are in the IR already
        return without_autocast(lambda *args: interpret(binary, args, device))

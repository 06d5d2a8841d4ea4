"""The Triton target: kernels for NVIDIA and AMD GPUs.

Lowering and printing need no Triton. It is imported once a kernel is compiled, and by no other
target. On CPU tensors, kernels run in Triton's interpreter.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from tritongrad.codegen.host import print_host
from tritongrad.codegen.triton.kernel import print_kernel
from tritongrad.compat.torch import torch_modes
from tritongrad.ir import host
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.kernel import Kernel
from tritongrad.mode import Mode
from tritongrad.passes.lower.machine.gpu import Gpu, GpuFacts
from tritongrad.passes.lower.scheduling.plan import Defect, Rejection
from tritongrad.runtime import host_code
from tritongrad.runtime.program import CompiledProgram, Sources
from tritongrad.targets.base import KernelTarget, Run
from tritongrad.targets.rejections import are_checks_on
from tritongrad.tuning import Tuning

if TYPE_CHECKING:  # these import Triton
    from tritongrad.compat.triton.triton_compiler import Compiled
    from tritongrad.runtime.launch import Launcher


def _launch_module() -> ModuleType:
    try:
        from tritongrad.runtime import launch
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        raise TritongradError(
            "the Triton target needs Triton, which is not installed\n"
            "Install the one that belongs to your build of torch: see docs/getting-started.md."
        ) from error
    return launch


def compile_for(kernel: Kernel, architecture: str) -> Compiled:
    """Compile one kernel as a GPU of this architecture would. That GPU need not be there."""
    warp_size = GpuFacts.named(architecture).warp_size
    compiled: Compiled = _launch_module().compile_for(
        kernel, print_kernel(kernel), architecture, warp_size
    )
    return compiled


class TritonTarget(KernelTarget):
    is_asynchronous = True
    kernel_suffix = ".py"
    machine: Gpu

    def __init__(
        self,
        device: torch.device,
        tuning: Tuning,
        architecture: str = "",
        mode: Mode = Mode.DEFAULT,
    ) -> None:
        """It plans for `device`, unless `architecture` names a GPU of another kind."""
        super().__init__(device, tuning, mode)
        facts = GpuFacts.of_device(device)
        if architecture and architecture != facts.name:
            facts = GpuFacts.named(architecture)
        self.name, self.is_named = f"triton:{facts.name}", bool(architecture)
        self.machine = Gpu(
            facts,
            torch_modes.allows_tf32(),
            tuning=tuning,
            mode=mode,
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    @property
    def can_be_timed(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_available()

    def fingerprint(self) -> str:
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        return repr((gpu, self.machine, _launch_module().triton_compiler.build_identity()))

    def emit(self, program: host.Program) -> Sources:
        return Sources(print_host(program), {x.name: print_kernel(x) for x in program.kernels})

    def check(self, program: CompiledProgram) -> Iterator[Rejection]:
        """Compile each kernel for the GPU that will run it, and for the one that the user names.

        With neither, Triton's interpreter runs the kernels, and it has no limits.
        """
        gpus = [self.machine.facts] if self.is_named or self.device.type == "cuda" else []
        if self.device.type == "cuda" and torch.cuda.is_available():
            gpus.append(GpuFacts.of_device(self.device))
        if not gpus or not are_checks_on() or not importlib.util.find_spec("triton"):
            return
        from tritongrad.targets import triton_checks

        for kernel in program.lowered.kernels:
            text = program.sources.kernels[kernel.name]
            for gpu in dict.fromkeys(gpus):
                if rejection := triton_checks.check(kernel, text, gpu, self.tuning):
                    yield rejection

    def _vet(self, kernel: Kernel, text: str, args: Sequence[Any]) -> str | None:
        """Why the device cannot run a kernel that is compiled for unusual arguments, such as an
        unaligned tensor. Those are known only at the launch."""
        from tritongrad.targets import triton_checks

        gpu = GpuFacts.of_device(self.device)
        rejection = triton_checks.check(kernel, text, gpu, self.tuning, args)
        return rejection.reason if rejection and rejection.defect is not Defect.SLOW else None

    def compile(self, programs: Sequence[CompiledProgram]) -> list[dict[str, Launcher]]:
        launch = _launch_module()
        vet = self._vet if self.device.type == "cuda" and are_checks_on() else None
        return [launch.launchers(program, self.device, vet) for program in programs]

    def load(self, program: CompiledProgram, binary: dict[str, Launcher]) -> Run:
        return host_code.load(program, self.device, binary)

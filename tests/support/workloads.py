"""Measures the benchmark programs with no GPU: audited when small, compiled when large."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tritongrad
from support import kernel_audit
from support.fake_cuda import skip_without_cuda_build
from support.samples.variants import VARIANTS
from tritongrad.compat.triton.triton_compiler import Compiled
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.machine import resources
from tritongrad.passes.lower.machine.gpu import GpuFacts
from tritongrad.targets.triton import compile_for

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import programs

NAMES = list(programs.SIZES)
WHILES = "adaptive_ode", "sinkhorn"  # in bfloat16 they never finish


def sizes(name):
    return VARIANTS[name][2] if name in VARIANTS else programs.SIZES[name]


def make(name, size):
    """`size` names one of the program's sizes, or is one."""
    fn = VARIANTS[name][0] if name in VARIANTS else getattr(programs, name)
    arguments = VARIANTS[name][1] if name in VARIANTS else programs.ARGUMENTS[fn]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return fn, arguments(*sizes(name).get(size, size))


def audit_step(fn, args, watch=kernel_audit.watch):
    """The audit of forward plus backward, once any tape has its size."""
    with watch():
        wrt, cotangent = [x for x in args if x.requires_grad], torch.ones_like(fn(*args))
    with watch() as audit:
        torch.autograd.grad(fn(*args), wrt, cotangent)
    return audit


def least_bytes(fn, args):
    """Forward reads the arguments and writes the output. Backward reads the arguments and the
    output's gradient, and writes theirs."""
    return sum(x.nbytes * (2 + x.requires_grad) for x in args) + 2 * fn(*args).nbytes


@dataclass
class Plan:
    report: tritongrad.Report
    kernels: list[Kernel]

    @property
    def calls(self):
        report = self.report
        return len(report.launches) + len(report.library_calls) + len(report.externs)

    @property
    def loops(self):
        return [x for x in self.report.launches if "scan" in x.name or "while" in x.name]

    def compile(self, arch) -> list[Compiled]:
        """As for aligned tensors. Raises if a kernel fails, or does not fit in shared memory."""
        binaries = [compile_for(kernel, arch) for kernel in self.kernels]
        for x in binaries:
            limit = GpuFacts.named(arch).shared_bytes
            assert x.shared_bytes <= limit, f"{x.name} needs too much shared memory"
        return binaries

    def faults(self, arch):
        """Where the compiler's report is worse than the planner counted on."""
        for kernel, binary in zip(self.kernels, self.compile(arch), strict=True):
            if binary.shared_bytes > resources.shared_bytes(kernel.body):
                yield f"{kernel.name} takes more shared memory on {arch} than the model says"
            if arch == "sm_90" and (spilled := binary.registers_and_stack[1]) > 64:
                yield f"{kernel.name} spills {spilled} bytes"
            types = {dot.operands[0].dtype for dot in resources.lets(kernel.body, "dot")}
            if torch.bfloat16 in types and not binary.tensor_cores:
                yield f"{kernel.name} leaves the tensor cores of {arch} idle"


def plan(name, size="gpu", dtype=torch.float32, arch="sm_90", **options) -> Plan:
    """What `explain` makes of a program, captured from fake CUDA tensors."""
    skip_without_cuda_build()
    with torch.device("meta"):
        fn, examples = make(name, size)
    with FakeTensorMode():
        args = [
            torch.empty(x.shape, dtype=dtype if x.is_floating_point() else x.dtype, device="cuda")
            for x in examples
        ]
    args = [x.requires_grad_(like.requires_grad) for x, like in zip(args, examples, strict=True)]
    compiled = tritongrad.compile(fn, target=f"triton:{arch}", fullgraph=True, **options)
    return plan_of(compiled, args)


def plan_of(compiled, args) -> Plan:
    report = tritongrad.explain(compiled, *args)
    programs = report._compilation.programs.values()
    return Plan(report, [kernel for program in programs for kernel in program.lowered.kernels])

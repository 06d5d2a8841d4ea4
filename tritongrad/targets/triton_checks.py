"""Compiles a kernel for a GPU, which need not be there, and says whether that GPU should run it.

The binary stays in Triton's cache, where loading the kernel finds it. Importing this module imports
Triton.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tritongrad import source
from tritongrad.compat.triton import triton_compiler, triton_faults
from tritongrad.errors import FallbackWarning
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.machine.gpu import GpuFacts
from tritongrad.passes.lower.scheduling.plan import Defect, Rejection
from tritongrad.passes.lower.threads.traffic import intended_traffic
from tritongrad.runtime import compiler_process, launch, verdicts
from tritongrad.runtime.compiler_failures import CompilerFailure
from tritongrad.runtime.verdicts import Verdict
from tritongrad.targets.rejections import reject_failure
from tritongrad.tuning import Tuning

# These say where Triton keeps its files. Its other variables may change the binary.
_FOLDERS = "TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_DUMP_DIR"
_COMPILER_PREFIXES = "TRITON_", "PTXAS_", "DISABLE_", "LLVM_", "MLIR_", "AMDGCN_", "NVPTX_"


def check(
    kernel: Kernel, text: str, gpu: GpuFacts, tuning: Tuning, args: Sequence[Any] | None = None
) -> Rejection | None:
    """None if the kernel is accepted. It is compiled for `args`, or else for aligned tensors."""
    # One program on each multiprocessor always fits, if its shared memory does.
    if kernel.cooperation and (programs := kernel.cooperation.programs) > gpu.multiprocessors:
        reason = (
            f"its {programs} programs wait for each other, "
            f"and {gpu.name} has only {gpu.multiprocessors} multiprocessors"
        )
        return Rejection(kernel.name, Defect.UNUSABLE, reason)
    try:
        verdict = _verdict(kernel, launch.job(kernel, text, gpu.name, gpu.warp_size, args), tuning)
    except compiler_process.CannotCompile as error:
        cause = f"kernels are not checked, as a second process cannot compile them ({error})"
        message = source.describe(None, cause, "Set TRITONGRAD_CHECK_KERNELS=0 to stop trying.")
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return None
    if verdict.failure:
        return reject_failure(kernel.name, verdict)
    if verdict.shared_bytes > gpu.shared_bytes:
        reason = (
            f"it needs {verdict.shared_bytes:,} bytes of shared memory, "
            f"and {gpu.name} has {gpu.shared_bytes:,}"
        )
        return Rejection(kernel.name, Defect.UNUSABLE, reason)
    if verdict.spilled_bytes > tuning.max_spill_bytes:
        reason = f"each of its threads spills {verdict.spilled_bytes:,} bytes of registers"
        return Rejection(kernel.name, Defect.SLOW, reason)
    return _wrong_layout(kernel, verdict, gpu) if kernel.is_by_thread else None


def _wrong_layout(kernel: Kernel, verdict: Verdict, gpu: GpuFacts) -> Rejection | None:
    """Triton has the last word on layouts, and its choices change from version to version."""
    barriers, shuffles = intended_traffic(kernel, gpu.warp_size)
    if verdict.loop_barriers <= barriers and verdict.loop_shuffles <= shuffles:
        return None
    reason = (
        f"Triton gives its loop {verdict.loop_barriers} barriers and {verdict.loop_shuffles} "
        f"shuffles, where {barriers} and {shuffles} would do"
    )
    return Rejection(kernel.name, Defect.SLOW, reason)


def _verdict(kernel: Kernel, job: compiler_process.Job, tuning: Tuning) -> Verdict:
    environment = os.environ | triton_faults.environment()
    environment.pop("TRITON_INTERPRET", None)
    key = _key(job, environment, tuning.compile_seconds)
    if verdict := verdicts.recall(key):
        return verdict
    try:
        shared_bytes, files = compiler_process.compile(job, environment, tuning.compile_seconds)
    except CompilerFailure as failure:
        return verdicts.remember(key, failure)
    binary = triton_compiler.Compiled.from_files(kernel.name, shared_bytes, files)
    if mistake := triton_faults.wrong_carries(kernel, binary.asm):
        return verdicts.remember(key, Verdict(f"Triton miscompiles it ({mistake})"))
    verdict = Verdict("", False, shared_bytes, binary.spilled_bytes, *binary.loop_traffic)
    return verdicts.remember(key, verdict)


def _key(job: compiler_process.Job, environment: Mapping[str, str], seconds: float) -> str:
    """The kernel's name is left out: a new plan for one loop renumbers the kernels after it."""
    nameless = job._replace(source=job.source.replace(job.name, ""), name="", path="")
    settings = {
        name: value
        for name, value in sorted(environment.items())
        if name.startswith(_COMPILER_PREFIXES) and name not in _FOLDERS
    }
    return repr((triton_compiler.build_identity(), nameless, settings, seconds))

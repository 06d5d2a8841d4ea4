"""The jobs of `make gpu-tune` that run a program.

`load` builds its variants while other jobs run. The rest come later, in that process, and alone.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from catalog import Workload
from peers import WHILES, Step, torch_step
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import faster_kernels
from harness.gpu_device import job
from harness.gpu_judge import Judge, cotangent
from harness.gpu_peers import captured, timing
from harness.gpu_scheduler import Result
from harness.tune_planning import compiled_with, size_of
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.tuning import Tuning

Change = Mapping[str, Any] | None  # to the tuning record. None stands for the custom kernels.
_SECONDS = 0.05  # of timed calls. There are hundreds of variants.


class _Variants:
    """One program's arguments, and its compiled forms, which later jobs of the process reuse."""

    def __init__(self, device: str, label: str, size: str) -> None:
        self.work = Workload.named(label)
        self.args = self.work.arguments(size_of(label, size), device)
        self.compiled = functools.cache(self._compile)
        # The default stands where gpu_check.py has eager, which takes seconds on a long loop.
        self.judge = Judge(self.compiled(Tuning()), self.args, self.work.dtype)
        self.cotangent = cotangent(self.judge.eager["output 0"])

    def _compile(self, tuning: Tuning) -> CompiledFunction:
        """It runs nothing, so that a fault of a kernel's ends only that variant's job."""
        compiled = compiled_with(self.work, tuning)
        compiled._select(self.args, {})
        return compiled

    def step(self, change: Change) -> Step:
        if change is None:
            return faster_kernels.step(self.work.name, self.args, self.cotangent)
        # Autograd ties a leaf to the stream that first uses it, so each step has its own leaves.
        args = [x.detach().requires_grad_(x.requires_grad) for x in self.args]
        return torch_step(self.compiled(Tuning(**change)), args, self.cotangent)


_variants = functools.lru_cache(maxsize=1)(_Variants)


@job
def load(device: str, label: str, size: str, changes: Sequence[Mapping[str, Any]]) -> None:
    for change in changes:
        _variants(device, label, size).compiled(Tuning(**change))


@job
def time(device: str, label: str, size: str, change: Change) -> Result:
    """In a CUDA graph, as the model has it, unless the program reads the device or has a mode."""
    variants = _variants(device, label, size)
    step, work = variants.step(change), variants.work
    if is_graphed := device != "cpu" and work.name not in WHILES and not work.options:
        step = captured(step)
    verdict = variants.judge.verdict(step())
    if device == "cpu":
        return verdict
    return verdict | timing(step, on_device=True, seconds=_SECONDS) | {"graphed": is_graphed}


@job
def profile(device: str, label: str, size: str, change: Change) -> Result:
    """The launches and the mean microseconds of each kernel, libraries' too, by its name."""
    step = _variants(device, label, size).step(change)
    activity = ProfilerActivity.CPU if device == "cpu" else ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profiler:
        step()
        if device != "cpu":
            torch.cuda.synchronize()
    on_gpu = [x for x in profiler.key_averages() if x.device_type == DeviceType.CUDA]
    return {"kernels": {x.key: [x.count, x.device_time_total / x.count] for x in on_gpu}}

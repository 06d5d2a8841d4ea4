"""The jobs of `make gpu-tune` that run no kernel: they plan, compile and estimate."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import estimate as estimates
import torch
from catalog import Size, Workload

import faster_kernels
from harness import tune_constants
from harness.gpu_device import describe
from harness.gpu_scheduler import Result
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.inspection.compilation import Compilation
from tritongrad.options import Options
from tritongrad.tuning import Tuning, other_values, watched

_NOT_SWEPT = "cpu_", "c_", "autotune_"


def fields(names: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """Those that may bear on a GPU, with the ones that bear on nothing else first."""
    found = [x for x in dataclasses.fields(Tuning) if not x.name.startswith(_NOT_SWEPT)]
    if unknown := set(names) - {x.name for x in found}:
        raise ValueError(f"no field for a GPU is called {', '.join(sorted(unknown))}")
    return {
        x.name: {"default": x.default, "values": other_values(x.default)}
        for x in sorted(found, key=lambda x: not x.name.startswith("gpu_"))
        if not names or x.name in names
    }


def survey(device: str | None, labels: Sequence[str], names: Sequence[str]) -> Result:
    """The machine, and what there is to sweep."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    for label in (labels := [*dict.fromkeys(labels or estimates.TARGETS)]):
        Workload.named(label)
    return {
        "machine": describe(device),
        "device": device,
        "size": "tiny" if device == "cpu" else "gpu",
        "labels": labels,
        "custom": [*faster_kernels.SMALL],
        "fields": fields(names),
        "constants": tune_constants.ASSUMED,
    }


def size_of(label: str, size: str) -> Size:
    """The custom kernels cannot take the "tiny" sizes."""
    return faster_kernels.SMALL.get(label, size) if size == "tiny" else size


def compiled_with(work: Workload, tuning: Tuning) -> CompiledFunction:
    options = Options(target="triton", fullgraph=True, **work.options)
    return CompiledFunction(work.fn, options, tuning)


def plan(device: str, label: str, size: str, change: Mapping[str, Any]) -> Result:
    """A digest of the generated code. On a GPU, planning leaves its binaries in Triton's cache."""
    reads: set[str] = set()
    tuning = watched(Tuning(**change), reads)
    work = Workload.named(label)
    args = estimates.untouched(work.arguments(size_of(label, size)), device)
    programs = Compilation.of_call(compiled_with(work, tuning), args, {}).programs
    code = [(x.sources, [k.warps for k in x.lowered.kernels]) for x in programs.values()]
    found = {"change": change, "digest": hashlib.sha256(repr(code).encode()).hexdigest()[:16]}
    return found if change else found | {"reads": sorted(reads & fields().keys())}


def estimate(device: str, label: str, size: str, is_custom: bool) -> Result:
    """What the model says of the default, or of the custom kernels: in all, and for each kernel."""
    of = faster_kernels.estimated if is_custom else estimates.of_benchmark
    found = of(label, size_of(label, size))
    kernels = [
        vars(kernel) | {"launches": sum(step.kernel is kernel for step in found)}
        for kernel in found.kernels
    ]
    return {"estimated": found.device_microseconds / 1e3, "kernels": kernels}

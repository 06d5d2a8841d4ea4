"""Where a job of the GPU check runs: on a GPU, or else on CPU tensors with its PTX executed."""

from __future__ import annotations

import functools
import gc
import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
import triton

import tritongrad
from harness.gpu_scheduler import Result


def compile(fn: Callable[..., Any], fullgraph: bool = True, **options: Any) -> Callable[..., Any]:
    return tritongrad.compile(fn, target="triton", fullgraph=fullgraph, **options)


def skipped(reason: str) -> Result:
    return {"status": "skipped", "detail": reason}


def job(function: Callable[..., Result | None]) -> Callable[..., Result]:
    """Sets up the device, which is the function's first argument, and frees its memory after."""

    @functools.wraps(function)
    def on_device(device: str, *args: Any) -> Result:
        torch.manual_seed(0)
        if device == "cpu":
            from support import kernel_audit

            with kernel_audit.executing("sm_90") as launches:
                result = function(device, *args) or {}
            return result | {"launches": len(launches)}
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.backends.cudnn.allow_tf32 = False  # as for every other matmul
        torch.cuda.reset_peak_memory_stats()
        result = function(device, *args) or {}
        torch.cuda.synchronize()  # a kernel's fault belongs to this job, and not to the next
        gc.collect()
        torch.cuda.empty_cache()
        return result | {"gigabytes": round(torch.cuda.max_memory_reserved() / 1e9, 1)}

    return on_device


def describe(device: str) -> dict[str, Any]:
    """The card and the versions. "gpu" is None unless the jobs run on one."""
    machine: dict[str, Any] = {
        "gpu": None,
        "cores": len(os.sched_getaffinity(0)),
        "versions": {
            "Python": platform.python_version(),
            "torch": str(torch.__version__),
            "Triton": triton.__version__,
        },
    }
    for jax in importlib.metadata.distributions(name="jax"):
        machine["versions"]["JAX"] = jax.version
    if device != "cpu":
        card = torch.cuda.get_device_properties(torch.device(device).index or 0)
        machine |= {"gpu": card.name, "gigabytes": round(card.total_memory / 1e9, 1)}
        machine["versions"]["ROCm" if torch.version.hip else "CUDA"] = (
            torch.version.hip or torch.version.cuda
        )
    return machine

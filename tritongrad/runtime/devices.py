"""What the planner needs to know of the GPU that a program's tensors are on."""

from __future__ import annotations

import torch

from tritongrad import torch_internals
from tritongrad.passes.lower.architecture import Architecture, Limits


def _is_gpu(device: torch.device) -> bool:
    """Fake CUDA tensors exist where there is none."""
    return device.type == "cuda" and torch.cuda.is_available()


def architecture_name(device: torch.device) -> str:
    """CPU tensors get the very kernels that an H100 would, as do fake CUDA ones with no GPU."""
    if not _is_gpu(device):
        return "sm_90"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def gpu_architecture(name: str, device: torch.device) -> Architecture:
    """That of the GPU called `name`, or else of `device`. A real GPU reports its own limits."""
    own, reported = architecture_name(device), None
    if _is_gpu(device) and name in ("", own):
        properties = torch.cuda.get_device_properties(device)
        shared = "shared_memory_per_block" + ("" if torch.version.hip else "_optin")
        listed = Architecture(own).shared_bytes  # older builds for ROCm do not report it
        reported = Limits(getattr(properties, shared, listed), properties.warp_size)
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return Architecture(name or own, torch_internals.allows_tf32(), is_deterministic, reported)

"""Brings a call's CPU tensors and random seeds to its GPU, without waiting for the GPU.

A plain `.to(device)` waits for all earlier work, and is not allowed while a CUDA graph is captured.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tritongrad.ir.errors import TritongradError
from tritongrad.ir.splitmix import hash_integers

_DRAW = 4  # a CUDA generator's offset moves in steps of this


def moved(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. Gradients flow back through it."""
    if x.device == device:
        return x
    if not x.ndim:  # torch hands such an operand to its kernel by value
        return torch.ones((), dtype=x.dtype, device=device) * x
    if device.type != "cuda" or not x.numel():
        return x.to(device)
    if torch.cuda.is_current_stream_capturing():  # a graph would read freed host memory again
        return torch.stack([moved(item, device) for item in x.flatten()]).view(x.shape)
    # A pinned copy of our own, since the caller may write to `x` before the GPU has read it.
    return x.clone().pin_memory().to(device, non_blocking=True)


def seed_on_device(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


def seed_on_host(device: torch.device) -> int:
    """A seed from the device's generator, as a Python int, for a random op that torch will run."""
    if device.type != "cuda":
        return int(seed_on_device(torch.device("cpu")).numpy())
    if torch.cuda.is_current_stream_capturing():
        raise TritongradError(
            "a CUDA graph would repeat the same draws of a random operator that is left to torch\n"
            "Draw outside the compiled function. `explain` lists the operator among its externs."
        )
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset(offset := generator.get_offset() + _DRAW)
    return hash_integers(generator.initial_seed(), offset)

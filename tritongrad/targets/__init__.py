"""Where a program can run: Triton, C, and the reference interpreter.

`base.py` has the interface that they share, and `choose` picks one for a call.
"""

from __future__ import annotations

import torch

from tritongrad.errors import OptionError
from tritongrad.mode import Mode
from tritongrad.runtime import toolchain
from tritongrad.targets.base import Target
from tritongrad.targets.c import CTarget
from tritongrad.targets.reference import ReferenceTarget
from tritongrad.targets.triton import TritonTarget
from tritongrad.tuning import Tuning

__all__ = ["Target", "choose"]


def choose(option: str, device: torch.device, tuning: Tuning, mode: Mode = Mode.DEFAULT) -> Target:
    """The target for tensors on `device`, given the `target=` and `mode=` of `compile`."""
    kind, _, architecture = option.partition(":")
    if kind == "auto":
        kind = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
    if kind == "triton":
        return TritonTarget(device, tuning, architecture, mode)
    if kind == "cpu" and device.type != "cpu":
        raise OptionError(f"target='cpu' was given tensors on {device}", "Use target='auto'.")
    if kind == "cpu" and (compiler := toolchain.find()):  # it warns if there is none
        return CTarget(device, tuning, compiler, mode)
    return ReferenceTarget(device, tuning, mode)

"""The names that generated host code calls, on either target."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.ir import checks, dims, extern, tapes
from tritongrad.ir.interpreter import hash_integers
from tritongrad.runtime.interrupts import interruptible


def _view(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def _quot(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def provided(device: torch.device) -> dict[str, Any]:
    """All of them but the program's own kernels."""
    return {
        "torch": torch,
        "device": device,
        "empty": lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device),
        "cdiv": dims.cdiv,
        "quot": _quot,
        "rem": lambda a, b: a - b * _quot(a, b),
        "splitmix": hash_integers,
        "view": _view,
        "cycle": itertools.cycle,
        "grow": tapes.grow,
        "capacities": tapes.capacities,
        "invoke": extern.invoke,
        "draw": extern.draw,
        "fail": checks.fail,
        "interruptible": functools.partial(interruptible, device),
    }

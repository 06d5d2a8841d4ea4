"""Loads a program's generated host code, with the names that it calls, on any target."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.ir import check_errors, dims, extern, host, tapes
from tritongrad.ir.splitmix import hash_integers
from tritongrad.runtime import cache
from tritongrad.runtime.cuda_graphs import ReplayedLoop
from tritongrad.runtime.interrupts import interruptible
from tritongrad.runtime.program import CompiledProgram


def load(
    program: CompiledProgram, device: torch.device, names: Mapping[str, Any]
) -> Callable[..., list[Any]]:
    """The program as a function. `names` has its kernels, and may replace a provided name."""
    loops = {name: ReplayedLoop(x, device) for name, x in program.lowered.replayed_loops.items()}
    module = cache.execute(program.sources.host, {**provided(device), **loops, **names})
    run: Callable[..., list[Any]] = module["run"]
    if any(isinstance(s, host.Call) for s, _ in host.walk(program.lowered.body)):
        return torch_modes.without_autocast()(run)  # its casts are in the IR already
    return run


def _view(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def _quot(a: int, b: int) -> int:
    """Division that rounds toward zero, as in C."""
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def provided(device: torch.device) -> dict[str, Any]:
    """Every name that host code may call, other than the program's own kernels."""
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
        "fail": check_errors.fail,
        "interruptible": functools.partial(interruptible, device),
    }

"""The jobs of `make gpu-tune` that each time one of the model's constants, in h100/constants.py."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from h100 import constants
from harness.gpu_device import job
from harness.gpu_peers import captured, timing
from harness.gpu_scheduler import Result

_LINE = 32  # int32s in a line of the cache


@triton.jit
def _nothing(out):
    if tl.program_id(0) < 0:
        tl.store(out, 0)


@triton.jit
def _chase(links, at, hops):
    """Each load gives the next one's address. It goes on from where the last launch ended."""
    place = tl.load(at)
    for _ in range(hops):
        place = tl.load(links + place, cache_modifier=".cg")  # past L1
    tl.store(at, place)


class _Trial(NamedTuple):
    step: Callable[[], Any]
    work: float  # the bytes, operations, launches or cycles' worth of loads that the step does


def _copy(device: str, count: int) -> _Trial:
    a, b = torch.empty(2, count, device=device)
    return _Trial(lambda: a.copy_(b), 2 * a.nbytes)


def _matmul(dtype: torch.dtype, device: str, side: int) -> _Trial:
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return _Trial(lambda: a @ b, 2 * side**3)


def _programs(device: str, count: int) -> _Trial:
    out = torch.zeros(1, dtype=torch.int32, device=device)
    return _Trial(lambda: _nothing[(count,)](out), count)


def _calls(device: str, count: int) -> _Trial:
    launch = _programs(device, 1).step
    return _Trial(lambda: [launch() for _ in range(count)], count)


def _loads(device: str, lines: int) -> _Trial:
    """Loads that wait for each other, round one random cycle through all the lines."""
    order = torch.randperm(lines, device=device) * _LINE
    links = torch.zeros(lines * _LINE, dtype=torch.int32, device=device)
    links[order] = order.roll(1).int()
    at, hops = links.new_zeros(1), min(lines, 2**13)
    return _Trial(
        lambda: _chase[(1,)](links, at, hops, num_warps=1), hops / constants.CYCLES_PER_US
    )


_single, _half = (functools.partial(_matmul, x) for x in (torch.float32, torch.bfloat16))
# By name: the model's value, what makes the trial, and its size. A name with "PER_US" is a rate.
_TRIALS: dict[str, tuple[float, Callable[[str, int], _Trial], int]] = {
    "BYTES_PER_US": (constants.BYTES_PER_US, _copy, 2**28),
    "FLOPS_PER_US[4]": (constants.FLOPS_PER_US[4], _single, 4096),
    "FLOPS_PER_US[2]": (constants.FLOPS_PER_US[2], _half, 8192),
    "PROGRAMS_PER_US": (constants.PROGRAMS_PER_US, _programs, 2**20),
    "GAP_US": (constants.GAP_US, _calls, 512),
    "HOST_US": (constants.HOST_US, _calls, 512),
    "DRAM": (constants.DRAM, _loads, 2**21),
    "L2": (constants.L2, _loads, 2**13),
}
ASSUMED = {name: value for name, (value, _, _) in _TRIALS.items()}


@job
def measure(device: str, name: str) -> Result | None:
    """With no GPU it runs a small trial, and keeps no time."""
    _, make, size = _TRIALS[name]
    step, work = make(device, 4 if device == "cpu" else size)
    step()
    if device == "cpu":
        return None
    step = step if name == "HOST_US" else captured(step)
    microseconds = 1e3 * timing(step, on_device=True)["milliseconds"]
    return {"value": work / microseconds if "PER_US" in name else microseconds / work}

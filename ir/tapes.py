"""How the tapes of a `while` grow, on every target, and the limit that stops a runaway loop.

A tape has one row for each iteration, and a `while` does not know in advance how many it needs.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import math
import os
import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tritongrad.ir.errors import TapeLimitError
from tritongrad.ir.nodes import Location

FIRST_CAPACITY = 64  # rows. A kernel that needs more is launched again.
_VARIABLE = "TRITONGRAD_TAPE_LIMIT"
# By default a loop may tape an eighth of the memory: growing a tape holds two copies at once, and
# backward may stack as much again.
_SHARE = 8
_UNITS = {"": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}
_GROUPS, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def capacities(
    first: int, row_bytes: int, device: torch.device, loop: tuple[str, int] | None
) -> Iterator[int]:
    """Ever larger numbers of rows for a kernel to try, until the limit raises an error."""
    capacity = min(first, _most_rows(row_bytes, device))
    while True:
        yield capacity
        capacity = _larger(capacity, row_bytes, device, loop)


def grow(tapes: Sequence[Tensor], used: int, loop: tuple[str, int] | None) -> Sequence[Tensor]:
    """One loop's `tapes`, with room for one more row."""
    if not tapes or used < len(tapes[0]):
        return tapes
    row_bytes = sum(math.prod(tape.shape[1:]) * tape.itemsize for tape in tapes)
    capacity = _larger(used, row_bytes, tapes[0].device, loop)
    larger = [tape.new_empty(capacity, *tape.shape[1:]) for tape in tapes]
    for new, old in zip(larger, tapes, strict=True):
        new[:used] = old
    return larger


def _most_rows(row_bytes: int, device: torch.device) -> int:
    return max(limit(device) // max(row_bytes, 1), 1)


def _larger(full: int, row_bytes: int, device: torch.device, loop: tuple[str, int] | None) -> int:
    if full < (most := _most_rows(row_bytes, device)):
        return min(max(2 * full, 4), most)
    place = f"{Location(*loop)}: " if loop else ""
    line = linecache.getline(*loop).strip() if loop else ""
    raise TapeLimitError(
        f"{place}this loop has not ended after {full:,} iterations, and its tape of "
        f"{row_bytes:,} bytes an iteration has reached the limit of {limit(device):,} bytes\n"
        + (f"    {line}\n" if line else "")
        + "If it may never end, bound it, as with while_loop's max_iterations. If it is only long, "
        f"pass checkpoint='sqrt' or a number of slots, or raise ${_VARIABLE}."
    )


def limit(device: torch.device) -> int:
    """The bytes that one loop may tape."""
    if not (chosen := os.environ.get(_VARIABLE)):
        return _memory(device) // _SHARE
    if not (size := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMG]B|)\s*", chosen.upper())):
        raise TapeLimitError(f"${_VARIABLE} is {chosen!r}\nGive a size such as 500MB or 1.5GB.")
    return int(float(size[1]) * _UNITS[size[2]])


@functools.cache
def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ulimits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min(n for n in (physical, *ulimits, *_container_limits()) if n > 0)


def _container_limits() -> Iterator[int]:
    """The memory limits of this process's control group and its parents, in cgroup v1 or v2."""
    with contextlib.suppress(OSError):
        for version_1, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", _GROUPS.read_text()):
            name = "memory.limit_in_bytes" if version_1 else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # it is hidden, or says "max"
                    yield int((_HIERARCHY / version_1 / folder / name).read_text())

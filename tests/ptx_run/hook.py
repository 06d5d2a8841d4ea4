"""Sends Triton's launches to `run`: those for a GPU, and those for its interpreter."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from triton.runtime import interpreter, jit

from ptx_run import launch
from ptx_run.compiler import SHARED_LIMIT, Code, compile_launch
from ptx_run.counts import Counts
from ptx_run.errors import OutOfResources

# Whatever would prepare `triton.language` for interpreting must leave it fit to compile with.
_NO_PATCHES = types.SimpleNamespace(set_attr=lambda *args: None, restore=lambda: None)


@dataclass(frozen=True)
class Executed:
    """One launch."""

    name: str
    grid: tuple[int, ...]
    warps: int
    shared_bytes: int
    instructions: int  # over all threads, under the first schedule
    longest_warp: Counts
    ptx: str = field(repr=False)
    is_cooperative: bool = False


@dataclass(frozen=True)
class _Binary:
    """Stands in for the `CompiledKernel` that a launch returns, which can be launched again."""

    name: str
    code: Code
    is_passed: Sequence[bool]
    schedules: Sequence[launch.Schedule]
    log: list[Executed]

    @property
    def asm(self) -> dict[str, str]:
        return self.code.asm

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return functools.partial(self._run, (*grid, 1, 1)[:3])

    def _run(self, grid: tuple[int, ...], *args: Any) -> None:
        ptx, resources = self.asm["ptx"], (self.code.warps, self.code.shared_bytes)
        passed = list(itertools.compress(args, self.is_passed))
        programs, room = math.prod(grid), min(x.resident for x in self.schedules)
        if (is_cooperative := self.code.is_cooperative) and programs > room:
            raise OutOfResources(f"{self.name} needs {programs} programs at once, and {room} fit")
        counts = launch.run(ptx, grid, *resources, passed, self.schedules)
        self.log.append(Executed(self.name, grid, *resources, *counts, ptx, is_cooperative))


def _decorated(fn: Any) -> Any:
    """Only the decorated object knows `do_not_specialize`. It is found if it is a global."""
    owner = fn.__globals__.get(fn.__name__)
    return owner if isinstance(owner, jit.JITFunction) and owner.fn is fn else jit.JITFunction(fn)


@contextlib.contextmanager
def executing(
    arch: str = "sm_90", schedules: Sequence[launch.Schedule] = launch.SCHEDULES
) -> Iterator[list[Executed]]:
    """Inside, every Triton launch is compiled for `arch` and run as PTX. Yields their log."""
    if arch not in SHARED_LIMIT:
        raise ValueError(f"expected one of {[*SHARED_LIMIT]}, got {arch!r}")
    log: list[Executed] = []

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Binary:
        kernel = self if isinstance(self, jit.JITFunction) else _decorated(self.fn)
        code, bound = compile_launch(kernel, arch, args, kwargs)
        binary = _Binary(kernel.fn.__name__, code, bound.is_passed, schedules, log)
        if not warmup:
            binary[grid(bound.by_name) if callable(grid) else grid](*bound.by_name.values())
        return binary

    with (
        mock.patch.object(interpreter, "_patch_lang", lambda fn: _NO_PATCHES),
        mock.patch.object(interpreter.InterpretedFunction, "run", run),
        mock.patch.object(jit.JITFunction, "run", run),
    ):
        yield log

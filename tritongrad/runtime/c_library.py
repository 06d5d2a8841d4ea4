"""Loads a program whose kernels are in a C library."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from typing import Any

import torch

from tritongrad.ir import tapes
from tritongrad.runtime import buffers, host_code
from tritongrad.runtime.program import CompiledProgram, Sources

# OpenMP's threads do not survive a fork, and the child would wait for them for ever. So they are
# shut down first (a "soft pause"), and each process starts new ones when it needs them.
if _pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
    os.register_at_fork(before=functools.partial(_pause, 1))


class _Entry:
    """A C function that takes the number of threads, and then addresses and sizes."""

    def __init__(self, function: Callable[[bytes], int]) -> None:
        self.function = function
        self.capacity = tapes.FIRST_CAPACITY  # of its tapes, in iterations, if it is a `while`

    def __call__(self, *words: int) -> int:
        return self.function(struct.pack(f"{len(words) + 1}q", torch.get_num_threads(), *words))


def _entries(sources: Sources, library: ctypes.PyDLL) -> dict[str, _Entry]:
    library.run_loop.restype, library.run_kernel.restype = ctypes.c_int64, None
    functions = {x: functools.partial(library.run_loop, library[x]) for x in sources.host_loops}
    for name, symbol in sources.symbols.items():
        kernel = ctypes.byref(ctypes.c_char.in_dll(library, symbol))
        functions[name] = functools.partial(library.run_kernel, kernel)
    return {name: _Entry(function) for name, function in functions.items()}


def load(program: CompiledProgram, library: ctypes.PyDLL | None) -> Callable[..., list[Any]]:
    """`library` was built from `program.sources.library`, unless that is empty."""
    entries = _entries(program.sources, library) if library else {}
    return host_code.load(program, torch.device("cpu"), {"empty": buffers.empty, **entries})

"""Builds and loads a host program whose kernels are C."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from typing import Any

import torch

from tritongrad.codegen.c.module import Module
from tritongrad.ir import tapes
from tritongrad.runtime import buffers, cache, host_names, toolchain

# OpenMP's threads do not survive a fork, and the child would wait for them for ever. So they are
# let go first (a "soft pause"), and each process starts new ones when it needs them.
if _pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
    os.register_at_fork(before=functools.partial(_pause, 1))


class _Entry:
    """A C function that takes the number of threads, and then addresses and sizes."""

    def __init__(self, function: Callable[[bytes], int]) -> None:
        self.function = function
        self.capacity = tapes.FIRST_CAPACITY  # of its tapes, in trips, if it is a `while`

    def __call__(self, *words: int) -> int:
        return self.function(struct.pack(f"{len(words) + 1}q", torch.get_num_threads(), *words))


def _entries(module: Module) -> dict[str, _Entry]:
    compiler = toolchain.find()
    assert compiler
    library = cache.library(compiler.key(module.text), lambda: compiler.build(module.text))
    library.run_loop.restype, library.run_kernel.restype = ctypes.c_int64, None
    functions = {x: functools.partial(library.run_loop, library[x]) for x in module.loops}
    for name, symbol in module.symbols.items():
        kernel = ctypes.byref(ctypes.c_char.in_dll(library, symbol))
        functions[name] = functools.partial(library.run_kernel, kernel)
    return {name: _Entry(function) for name, function in functions.items()}


def load(module: Module) -> Callable[..., list[Any]]:
    names = host_names.provided(torch.device("cpu"))
    names |= {
        "empty": buffers.empty,
        **(_entries(module) if module.symbols or module.loops else {}),
    }
    run: Callable[..., list[Any]] = cache.execute(module.host, names)["run"]
    return run

"""Loads a host program and its kernels, and provides the names that its source calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import triton_internals
from tritongrad.codegen.host import print_host
from tritongrad.codegen.triton import print_kernel
from tritongrad.ir import dims, extern, host, kernel, tapes
from tritongrad.runtime import cache


def architecture_of(device: torch.device) -> str:
    """CPU tensors get the very kernels that an H100 would, as do fake CUDA ones with no GPU."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return "sm_90"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


@functools.lru_cache(maxsize=4096)
def _jit_function(source: str, name: str) -> Any:
    return cache.execute(source, {})[name]


class Launcher:
    """`launcher[programs](*arguments)` runs one kernel."""

    def __init__(self, source: kernel.Kernel, device: torch.device) -> None:
        self.function = _jit_function(print_kernel(source), source.name)
        self.device, self.pointers = device, len(source.buffers)
        self.binaries: dict[tuple[bool, ...], Any] = {}
        self.capacity = tapes.FIRST_CAPACITY  # of its tapes, in trips, if it is a `while`
        # Fused multiply-adds would let backward's replay of a comparison disagree with forward's.
        self.options: dict[str, Any] = {
            "num_warps": source.warps,
            "num_stages": 1,
            "enable_fp_fusion": False,
        }
        if any(isinstance(statement, kernel.Assert) for statement in kernel.walk(source.body)):
            self.options |= {"debug": True, "sanitize_overflow": False}

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *args: Any) -> None:
        if not programs:
            return
        if self.device.type == "cpu":
            triton_internals.interpret(self.function, programs, args, self.options)
        elif torch.cuda.current_device() == self.device.index:
            self.dispatch(programs, args)
        else:  # Triton launches on the current device's current stream
            with torch.cuda.device(self.device):
                self.dispatch(programs, args)

    def dispatch(self, programs: int, args: Sequence[Any]) -> None:
        """Triton's own dispatch binds and hashes every argument, so it is taken only once for each
        way that the kernel can be specialised."""
        pointers, integers = args[: self.pointers], args[self.pointers :]
        key = [x.data_ptr() % 16 == 0 for x in pointers] + [abs(n) < 2**31 for n in integers]
        if torch.version.hip:
            key += [x.untyped_storage().nbytes() < 2**31 for x in pointers]
        if (binary := self.binaries.get(tuple(key))) is not None:
            binary[programs, 1, 1](*args)
            return
        with triton_internals.lock:  # it compiles
            self.binaries[tuple(key)] = self.function[(programs,)](*args, **self.options)


def _view(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def provided(device: torch.device) -> dict[str, Any]:
    """The names that host code calls, other than its kernels."""
    return {
        "torch": torch,
        "device": device,
        "empty": lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device),
        "cdiv": dims.cdiv,
        "quot": lambda a, b: a // b if (a < 0) == (b < 0) else dims.cdiv(a, b),
        "view": _view,
        "cycle": itertools.cycle,
        "grow": tapes.grow,
        "capacities": tapes.capacities,
        "invoke": extern.invoke,
        "draw": extern.draw,
    }


def load(program: host.Program, device: torch.device) -> Callable[..., list[Any]]:
    names = provided(device) | {x.name: Launcher(x, device) for x in program.kernels}
    run: Callable[..., list[Any]] = cache.execute(print_host(program), names)["run"]
    return run

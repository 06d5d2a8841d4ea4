"""Loads a host program and its Triton kernels, and launches those. Importing it imports Triton."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tritongrad import triton_faults, triton_internals
from tritongrad.codegen.host import print_host
from tritongrad.codegen.triton import print_kernel
from tritongrad.compile_lock import lock
from tritongrad.ir import dims, host, kernel, tapes
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.runtime import cache, toolchain
from tritongrad.runtime.devices import architecture_name
from tritongrad.runtime.host_names import provided


@functools.lru_cache(maxsize=4096)
def _jit_function(source: str, name: str) -> Any:
    return cache.execute(source, {})[name]


def _options(source: kernel.Kernel, architecture: Architecture) -> dict[str, Any]:
    # Fused multiply-adds would let backward's replay of a comparison disagree with forward's.
    options: dict[str, Any] = {
        "num_warps": source.warps,
        "num_stages": 1,
        "enable_fp_fusion": False,
    }
    if any(isinstance(statement, kernel.Assert) for statement in kernel.walk(source.body)):
        options |= {"debug": True, "sanitize_overflow": False}
    return options if architecture.is_amd else options | triton_faults.nvidia_options()


@contextlib.contextmanager
def _triton_settings() -> Iterator[None]:
    """Triton reads these from the environment as it compiles. Others' kernels keep their own."""
    with lock:
        settings = triton_faults.environment() | toolchain.environment_for_triton()
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


class Launcher:
    """`launcher[programs](*arguments)` runs one kernel."""

    def __init__(self, source: kernel.Kernel, device: torch.device) -> None:
        self.function = _jit_function(print_kernel(source), source.name)
        self.source, self.device, self.pointers = source, device, len(source.buffers)
        self.binaries: dict[tuple[bool, ...], Any] = {}
        self.capacity = tapes.FIRST_CAPACITY  # of its tapes, in trips, if it is a `while`
        self.options = _options(source, Architecture(architecture_name(device)))

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *args: Any) -> None:
        if not programs or self.device.type == "meta":
            return
        if self.device.type == "cpu":
            self.interpret(programs, args)
        elif torch.cuda.current_device() == self.device.index:
            self.dispatch(programs, args)
        else:  # Triton launches on the current device's current stream
            with torch.cuda.device(self.device):
                self.dispatch(programs, args)

    def interpret(self, programs: int, args: Sequence[Any]) -> None:
        with _triton_settings():
            triton_internals.interpret(self.function, programs, args, self.options)

    def read(self, counts: torch.Tensor) -> list[int]:
        """The first column of what the kernel has written, in one copy from the device."""
        return [row[0] for row in counts.tolist()]

    def dispatch(self, programs: int, args: Sequence[Any]) -> None:
        """Triton's own dispatch binds and hashes every argument, so it is taken only once for each
        way that the kernel can be specialised."""
        pointers, integers = args[: self.pointers], args[self.pointers :]
        key = [x.data_ptr() % 16 == 0 for x in pointers] + [-(2**31) <= n < 2**31 for n in integers]
        if torch.version.hip:
            key += [x.untyped_storage().nbytes() < 2**31 for x in pointers]
        if (binary := self.binaries.get(tuple(key))) is not None:
            binary[programs, 1, 1](*args)
            return
        with _triton_settings():  # it compiles
            binary = self.function[(programs,)](*args, **self.options)
        _check(self.source, binary)
        self.binaries[tuple(key)] = binary


def _check(source: kernel.Kernel, binary: Any) -> None:
    if "source" in binary.asm:  # Triton can be told to keep nothing but the binary
        triton_faults.check_carries(source, binary.asm["source"])


def compile_for(source: kernel.Kernel, name: str) -> triton_internals.Compiled:
    """Compile as the GPU called `name` would for aligned tensors. It need not be there."""
    architecture, function = Architecture(name), _jit_function(print_kernel(source), source.name)
    buffers = [torch.empty(0, dtype=x.dtype, device="cpu") for x in source.buffers]
    args = [*buffers, *map(dims.estimate, source.scalars.values())]
    job = triton_internals.Specialization(function, args, _options(source, architecture))
    with _triton_settings():
        binary = job.compile(name, architecture.warp_size)
    _check(source, binary)
    return binary


def load(program: host.Program, device: torch.device) -> Callable[..., list[Any]]:
    names = provided(device) | {x.name: Launcher(x, device) for x in program.kernels}
    run: Callable[..., list[Any]] = cache.execute(print_host(program), names)["run"]
    return run

"""Compiles and launches Triton kernels. Importing this module imports Triton."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tritongrad import locks
from tritongrad.compat.triton import triton_compiler, triton_faults, triton_interpreter
from tritongrad.ir import dims, kernel, tapes
from tritongrad.ir.errors import TritongradError
from tritongrad.runtime import cache, toolchain
from tritongrad.runtime.compiler_process import Job
from tritongrad.runtime.program import CompiledProgram

# (a kernel, its text, a launch's arguments) -> why it cannot be compiled for them, if it cannot
Vet = Callable[[kernel.Kernel, str, Sequence[Any]], str | None]


@functools.lru_cache(maxsize=4096)
def _jit_function(source: str, name: str) -> Any:
    return cache.execute(source, {})[name]


def _options(source: kernel.Kernel, is_amd: bool) -> dict[str, Any]:
    # Fused multiply-adds would let backward's replay of a comparison disagree with forward's.
    options: dict[str, Any] = {
        "num_warps": source.warps,
        "num_stages": 1,
        "enable_fp_fusion": False,
    }
    if any(isinstance(statement, kernel.Assert) for statement in kernel.walk(source.body)):
        options |= {"debug": True, "sanitize_overflow": False}
    if source.cooperation:  # the driver then starts all programs together, or raises
        options["launch_cooperative_grid"] = True
    if source.registers and not is_amd:
        options["maxnreg"] = source.registers
    return options if is_amd else options | triton_faults.nvidia_options()


@contextlib.contextmanager
def _triton_settings() -> Iterator[None]:
    """Set the variables that Triton's compiler has no other way to be told, while it compiles."""
    with locks.compilation, locks.triton_language:
        settings = triton_faults.environment() | toolchain.environment_for_triton()
        before = {name: os.environ.get(name) for name in settings}
        try:
            os.environ.update(settings)
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


class Launcher:
    """`launcher[programs](*arguments)` runs one kernel."""

    def __init__(
        self, source: kernel.Kernel, text: str, device: torch.device, vet: Vet | None = None
    ) -> None:
        """`text` is `source`, printed as a Triton module. `vet` is asked before the kernel is
        compiled for other than the usual arguments."""
        self.function, self.text, self.vet = _jit_function(text, source.name), text, vet
        self.rejected: dict[tuple[bool, ...], str] = {}  # specialisations, and the reason for each
        self.source, self.device, self.pointers = source, device, len(source.buffers)
        self.binaries: dict[tuple[bool, ...], Any] = {}  # by what Triton specialises a kernel for
        self.capacity = tapes.FIRST_CAPACITY  # of its tapes, in iterations, if it is a `while`
        self.options = _options(source, is_amd=device.type == "cuda" and bool(torch.version.hip))

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *args: Any) -> None:
        if not programs or self.device.type == "meta":
            return
        if cooperation := self.source.cooperation:
            args[self.source.buffers.index(cooperation.counter)].zero_()
        if self.device.type == "cpu":
            self.interpret(programs, args)
        elif torch.cuda.current_device() == self.device.index:
            self.dispatch(programs, args)
        else:  # Triton launches on the current device's current stream
            with torch.cuda.device(self.device):
                self.dispatch(programs, args)

    def interpret(self, programs: int, args: Sequence[Any]) -> None:
        triton_interpreter.interpret(self.function, programs, args, self.options)

    def read(self, counts: torch.Tensor) -> list[int]:
        """The first column of what the kernel has written, in one copy from the device."""
        return [row[0] for row in counts.tolist()]

    def compile(self) -> None:
        """Compile the kernel for aligned tensors, and load it onto the current GPU."""
        args = _usual_arguments(self.source)
        with _triton_settings():
            binary = self.function.warmup(*args, grid=(1,), **self.options)
            _check(self.source, binary)
            binary[1, 1, 1]  # this loads it, and raises if the GPU has no room for it
        self.binaries[self._specialization(args)] = binary

    def dispatch(self, programs: int, args: Sequence[Any]) -> None:
        """Launch on the current GPU. Triton's own dispatch binds and hashes every argument, so it
        is taken only for a specialisation that is not compiled yet."""
        key = self._specialization(args)
        if (binary := self.binaries.get(key)) is not None:
            binary[programs, 1, 1](*args)
            return
        if key not in self.rejected and self.vet:
            with locks.compilation:
                if reason := self.vet(self.source, self.text, args):
                    self.rejected[key] = reason
        if key in self.rejected:
            self._dispatch_aligned(programs, args, self.rejected[key])
            return
        with _triton_settings():
            binary = self.function[(programs,)](*args, **self.options)
        _check(self.source, binary)
        self.binaries[key] = binary

    def _dispatch_aligned(self, programs: int, args: Sequence[Any], reason: str) -> None:
        """It is too late for another plan, so give the kernel that was accepted aligned copies."""
        pointers = enumerate(args[: self.pointers])
        views = {i: _spanned_memory(x) for i, x in pointers if x.data_ptr() % 16}
        if not views:
            raise TritongradError(
                f"the kernel {self.source.name} cannot run at these sizes, as {reason}\n"
                "Please report this, with the output of `tritongrad check`."
            )
        copies = {i: x.clone() for i, x in views.items()}
        self.dispatch(programs, [copies.get(i, x) for i, x in enumerate(args)])
        stores = (s for s in kernel.walk(self.source.body) if isinstance(s, kernel.Store))
        written = {s.address.buffer for s in stores}
        for i, view in views.items():
            if self.source.buffers[i] in written:
                view.copy_(copies[i])

    def _specialization(self, args: Sequence[Any]) -> tuple[bool, ...]:
        """Which pointers are aligned, and which integers and (on AMD) buffers fit 32 bits."""
        pointers, integers = args[: self.pointers], args[self.pointers :]
        key = [x.data_ptr() % 16 == 0 for x in pointers] + [-(2**31) <= n < 2**31 for n in integers]
        if torch.version.hip:
            key += [x.untyped_storage().nbytes() < 2**31 for x in pointers]
        return tuple(key)


def _spanned_memory(x: torch.Tensor) -> torch.Tensor:
    """A flat view from the first element of `x` to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1 if x.numel() else 0,), (1,))


def launchers(
    program: CompiledProgram, device: torch.device, vet: Vet | None = None
) -> dict[str, Launcher]:
    """One for each kernel of `program`, by name. On a GPU, each is compiled and loaded."""
    texts = program.sources.kernels
    found = {x.name: Launcher(x, texts[x.name], device, vet) for x in program.lowered.kernels}
    if _runs_binaries(device):
        with torch.cuda.device(device.index):
            for launcher in found.values():
                launcher.compile()
    return found


def _runs_binaries(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _usual_arguments(source: kernel.Kernel) -> list[Any]:
    """Arguments that Triton specialises a kernel for as it does for nearly every real launch."""
    buffers = [torch.empty(0, dtype=x.dtype, device="cpu") for x in source.buffers]
    return [*buffers, *map(dims.estimate, source.scalars.values())]


def _check(source: kernel.Kernel, binary: Any) -> None:
    if mistake := triton_faults.wrong_carries(source, binary.asm):
        raise TritongradError(
            f"Triton miscompiled {source.name}: {mistake}.\n"
            "Please report this, with the output of `tritongrad check`."
        )


def job(
    source: kernel.Kernel, text: str, gpu: str, warp_size: int, args: Sequence[Any] | None = None
) -> Job:
    """What another process needs to compile a launch with `args`, or else the usual launch.

    Launches that Triton would not tell apart give equal jobs.
    """
    args, count = _usual_arguments(source) if args is None else args, len(source.buffers)
    is_amd = gpu.startswith("gfx")

    def pointer(x: torch.Tensor) -> tuple[str, int, int]:
        is_large = is_amd and x.untyped_storage().nbytes() >= 2**31
        dtype = str(x.dtype).removeprefix("torch.")
        return dtype, 1 if x.data_ptr() % 16 else 0, 2**32 if is_large else 0

    integers = [0 if -(2**31) <= n < 2**31 else 2**32 for n in args[count:]]
    path = _jit_function(text, source.name).fn.__code__.co_filename
    pointers, options = [*map(pointer, args[:count])], _options(source, is_amd)
    return Job(text, path, source.name, pointers, integers, options, gpu, warp_size)


def compile_for(
    source: kernel.Kernel, text: str, architecture: str, warp_size: int
) -> triton_compiler.Compiled:
    """Compile as `Launcher.compile` would on this kind of GPU, which need not be there."""
    options = _options(source, is_amd=architecture.startswith("gfx"))
    function = _jit_function(text, source.name)
    job = triton_compiler.Specialization(function, _usual_arguments(source), options)
    with _triton_settings():
        binary = job.compile(architecture, warp_size)
    _check(source, binary)
    return binary

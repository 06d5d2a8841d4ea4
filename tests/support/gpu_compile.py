"""Compile an interpreted launch for a GPU, as a launch on that GPU would. No GPU is needed."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import jit

# The most shared memory one block may have. Triton itself checks this only on a real GPU.
SHARED_LIMIT = {"sm_80": 166912, "sm_90": 232448, "gfx942": 65536}


@dataclass(frozen=True)
class Compiled:
    name: str
    shared_bytes: int
    binary: Any

    @property
    def tensor_cores(self) -> bool:
        return bool(re.search(r"\b(wgmma\.mma_async|mma\.sync)", self.binary.asm["ptx"]))

    @property
    def registers_and_stack(self) -> tuple[int, int]:
        """Per thread. The stack holds register spills and local arrays, in bytes."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.binary.asm["cubin"])
            cubin.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
        registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
        return int(registers), int(stack)


class Specialization:
    """What compiling a launch needs, without keeping its tensors alive."""

    def __init__(self, kernel: jit.JITFunction, args: Any, kwargs: dict[str, Any]) -> None:
        bind = jit.create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
        bound, self.spec, self.options = bind(*args, **kwargs)
        typed = zip(bound, self.spec, strict=True)  # name, (type, hint such as alignment)
        self.values = {n: bound[n] if kind == "constexpr" else hint for n, (kind, hint) in typed}
        self.kernel = kernel
        self.key = kernel.fn, repr(self.spec), repr(sorted(self.options.items()))

    def compile(self, arch: str) -> Compiled:
        is_nvidia = arch.startswith("sm_")
        target = GPUTarget("cuda", int(arch[3:]), 32) if is_nvidia else GPUTarget("hip", arch, 64)
        options, *source = self.kernel._pack_args(
            make_backend(target), self.options, self.values, self.spec, self.options
        )
        binary = triton.compile(ASTSource(self.kernel, *source), target, options.__dict__)
        name, shared = self.kernel.fn.__name__, binary.metadata.shared
        assert shared <= SHARED_LIMIT[arch], f"{name} needs {shared} bytes of shared memory"
        return Compiled(name, shared, binary)

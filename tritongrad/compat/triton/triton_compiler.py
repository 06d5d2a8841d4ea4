"""Compiles a kernel for a named GPU, which need not be there, and reads the compiler's output."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tritongrad import locks


@dataclass(frozen=True)
class Compiled:
    """A kernel as Triton has compiled it."""

    name: str
    shared_bytes: int
    asm: Mapping[str, Any]  # "source", "ttir", "ttgir", and then "ptx" and "cubin", or "amdgcn"

    @classmethod
    def from_files(cls, name: str, shared_bytes: int, files: Mapping[str, Path]) -> Compiled:
        """Read an entry of Triton's cache. `files` has its file for each language."""
        asm = {
            language: path.read_bytes() if language in ("cubin", "hsaco") else path.read_text()
            for language, path in files.items()
        }
        return cls(name, shared_bytes, asm)

    @property
    def spilled_bytes(self) -> int:
        """The stack of one thread. 0 on AMD if Triton kept only the binary, which does not say."""
        return self.registers_and_stack[1] if self.asm.keys() & {"cubin", "amdgcn"} else 0

    @property
    def loop_traffic(self) -> tuple[int, int]:
        """The most barriers, and the most shuffles, in the PTX of one loop. 0 with no PTX."""
        ptx = self.asm.get("ptx", "")
        labels = {x[1]: x.start() for x in re.finditer(r"(?m)^(\$L__\w+):", ptx)}
        jumps = re.finditer(r"\bbra(?:\.uni)?\s+(\$L__\w+)", ptx)
        loops = [ptx[labels[x[1]] : x.start()] for x in jumps]  # empty for a forward jump
        barriers, shuffles = (
            max((len(re.findall(pattern, loop)) for loop in loops), default=0)
            for pattern in (r"\bbar(?:rier)?\.sync", r"\bshfl\.sync")
        )
        return barriers, shuffles

    @property
    def tensor_cores(self) -> bool:
        assembly = self.asm["ptx" if "ptx" in self.asm else "amdgcn"]
        return bool(re.search(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)", assembly))

    @property
    def registers_and_stack(self) -> tuple[int, int]:
        """The registers of one thread, and its bytes of stack, for spills and local arrays."""
        if "cubin" in self.asm:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
                cubin.write(self.asm["cubin"])
                cubin.flush()
                tool = triton.knobs.nvidia.cuobjdump.path
                usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
            patterns = r"REG:(\d+)", r"STACK:(\d+)"
        else:
            usage = self.asm["amdgcn"]
            patterns = r"\.vgpr_count: +(\d+)", r"\.private_segment_fixed_size: +(\d+)"
        registers, stack = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
        return registers, stack


@functools.cache
def build_identity() -> tuple[object, ...]:
    """Tells this installation of Triton from others. Its own key takes a second to compute."""
    library = Path(triton._C.libtriton.__file__).stat()
    return triton.__version__, triton.__file__, library.st_size, library.st_mtime_ns


class Specialization:
    """One launch of a kernel. Its binary depends on the types and alignments of `args`."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.kernel, self.args, self.kwargs = kernel, args, kwargs

    def compile(self, arch: str, warp_size: int = 32) -> Compiled:
        """Compile as a launch on the GPU `arch`, such as "sm_90" or "gfx942", would."""
        is_nvidia = arch.startswith("sm_")
        target = GPUTarget(*(("cuda", int(arch[3:])) if is_nvidia else ("hip", arch)), warp_size)
        kernel, backend = self.kernel, make_backend(target)
        # AMD's backend also specialises a kernel for buffers under 2 GB.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, given = bind(*self.args, **self.kwargs)
        with locks.triton_language:
            options, *source = kernel._pack_args(backend, given, bound, specialization, given)
            binary = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        return Compiled(kernel.fn.__name__, binary.metadata.shared, binary.asm)

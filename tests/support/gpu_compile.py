"""Compile a launch for a GPU, and hold it to that GPU's limits. No GPU is needed."""

from tritongrad import triton_internals
from tritongrad.triton_internals import Compiled

# The most shared memory one block may have. Triton itself checks this only on a real GPU.
SHARED_LIMIT = {"sm_80": 166912, "sm_90": 232448, "gfx942": 65536}


class Specialization(triton_internals.Specialization):
    def compile(self, arch: str) -> Compiled:
        compiled = super().compile(arch)
        name, shared = compiled.name, compiled.shared_bytes
        assert shared <= SHARED_LIMIT[arch], f"{name} needs {shared} bytes of shared memory"
        return compiled

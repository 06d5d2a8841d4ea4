"""Compile a launch for a GPU, and hold it to that GPU's limits. No GPU is needed."""

import ast
import hashlib

import triton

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

    def check(self, arch: str, passed) -> None:
        """Only see that it compiles, and note that in the folder `passed`.

        Many tests make one kernel under different names, and Triton's cache tells those apart.
        """
        key = repr((arch, _without_names(self.kernel.src), self.key[1:]))
        if not (note := passed / hashlib.sha256(key.encode()).hexdigest()).exists():
            with triton.knobs.compilation.scope():
                triton.knobs.compilation.disable_line_info = True
                triton.knobs.compilation.store_binary_only = True
                self.compile(arch)
            note.touch()


def _without_names(source: str) -> str:
    """The kernel with no comments, and with numbers for its own names."""
    (function,) = ast.parse(source).body
    function.name, numbers = "kernel", {}
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.arg = numbers.setdefault(node.arg, f"v{len(numbers)}")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            numbers.setdefault(node.id, f"v{len(numbers)}")
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            node.id = numbers.get(node.id, node.id)
    return ast.unparse(function)

"""Compiles a launch as `JITFunction.run` would on a GPU, and remembers the result."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import jit

from ptx_run.errors import OutOfResources, Unsupported

# The most shared memory that one program may have. Triton checks this only on a real GPU.
SHARED_LIMIT = {"sm_80": 166_912, "sm_90": 232_448}


class Code(NamedTuple):
    warps: int
    shared_bytes: int
    asm: dict[str, str]  # "source" is what the front end made, and "ptx" what runs
    is_cooperative: bool  # whether the driver must start all programs at once


class Bound(NamedTuple):
    """A launch's arguments, matched with the kernel's parameters."""

    by_name: dict[str, Any]
    is_passed: list[bool]  # a constexpr is compiled in


_known: dict[Any, Code] = {}


def compile_launch(
    kernel: Any, arch: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Code, Bound]:
    target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    backend = make_backend(target)
    kwargs["debug"] = bool(kwargs.get("debug", kernel.debug))
    bind = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, spec, given = bind(*args, **kwargs)
    settings = spec, sorted(given.items()), sorted(get_cache_invalidating_env_vars().items())
    key = arch, _identity(kernel), repr(settings)
    if key not in _known:
        options, *source = kernel._pack_args(backend, kwargs, bound, spec, given)
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True
            binary = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        metadata = binary.metadata
        if metadata.global_scratch_size or metadata.num_ctas > 1:
            raise Unsupported("scratch memory and clusters of programs")
        if metadata.shared > SHARED_LIMIT[arch]:
            raise OutOfResources(f"{metadata.name} needs {metadata.shared} bytes of shared memory")
        asm = {name: binary.asm[name] for name in ("source", "ptx")}
        _known[key] = Code(
            metadata.num_warps, metadata.shared, asm, metadata.launch_cooperative_grid
        )
    return _known[key], Bound(bound, [kind != "constexpr" for kind, _ in spec])


def _identity(kernel: Any) -> tuple[str, ...]:
    """Many tests make one kernel under different names, which Triton's cache tells apart."""
    text, names = _without_names(kernel.src)
    called = (kernel.fn.__globals__.get(name) for name in names)
    return text, *(x.src for x in called if isinstance(x, jit.JITFunction))


@functools.lru_cache(maxsize=256)
def _without_names(source: str) -> tuple[str, list[str]]:
    """The kernel with no comments and with numbers for its own names, and the globals it reads."""
    (function,) = ast.parse(source).body
    function.name, numbers, others = "kernel", {}, set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.arg = numbers.setdefault(node.arg, f"v{len(numbers)}")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            numbers.setdefault(node.id, f"v{len(numbers)}")
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            others |= {node.id} - numbers.keys()
            node.id = numbers.get(node.id, node.id)
    return ast.unparse(function), sorted(others)

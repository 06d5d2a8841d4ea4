"""Every private Triton API that tritongrad relies on: running a kernel in its interpreter, and
compiling one for a GPU that is not there.

TRITON_INTERPRET=1 is process-wide and rules out compiling, so the interpreter is switched on for
one launch at a time instead. A few of its faults are mended for that launch too.
"""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

from tritongrad.compile_lock import lock
from tritongrad.ir import checks

_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal


def _erfc(x: Any) -> Any:
    return torch.special.erfc(torch.tensor(x)).numpy()


# The interpreter has no libdevice.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ("expm1", "log10", "log1p", "tan", "sinh", "cosh", "tanh", "trunc", "fmod")
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{"pow": np.power, "nearbyint": np.rint, "erfc": _erfc},
}


def interpret(kernel: Any, programs: int, args: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Run `kernel` on CPU tensors. A failed device assertion raises the error that it names."""
    with lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # padded lanes hold garbage
        scope = interpreter._patch_lang(_LANGUAGE)
        try:
            _interpret_calls(scope)
            _mend(scope)
            _interpreted(kernel.fn)[(programs,)](*args, **options)
        except interpreter.InterpreterError as error:
            if isinstance(error.__cause__, _FailedAssertion):
                raise checks.failure(str(error.__cause__)) from None
            raise
        finally:
            scope.restore()


@functools.cache
def _interpreted(fn: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(fn)


def _interpret_calls(scope: Any) -> None:
    """`tl.sum` and its kin are jit functions, which refuse to be called outside the compiler."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    scope.set_attr(JITFunction, "__call__", call)
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, inner: Any) -> None:  # Triton 3.6's fails on NumPy 2.4
        patch_tensor(tensor, inner)
        inner.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    scope.set_attr(interpreter, "_patch_lang_tensor", patch_with_index)


class _FailedAssertion(Exception):
    pass


def _device_assert(condition: Any, message: str) -> None:
    if not condition.handle.data.all():
        raise _FailedAssertion(message)


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    operands = tl.broadcast(*operands) if len(operands) == 2 else operands
    first = operands[0]
    data = np.asarray(function(*(x.handle.data for x in operands)), first.handle.data.dtype)
    return tl.tensor(interpreter.TensorHandle(data, first.dtype.scalar), first.type)


def _widened(handle: Any) -> Any:
    """bfloat16 is held as the upper 16 bits of a float32."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(
        (handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32
    )


def _mend(scope: Any) -> None:
    scope.set_attr(tl, "device_assert", _device_assert)
    for name, function in _LIBDEVICE.items():
        scope.set_attr(libdevice, name, functools.partial(_elementwise, function))
    builder = interpreter.InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def typed_binary(self: Any, a: Any, b: Any, op: Any) -> Any:
        """A comparison's result is labelled with its operands' type, which a broadcast believes."""
        if op in _COMPARISONS:
            return interpreter.TensorHandle(op(a.data, b.data), tl.int1)
        return binary(self, a, b, op)

    def rounding_cast(self: Any, source: Any, type: Any) -> Any:
        if type.scalar != tl.bfloat16:
            return cast(self, _widened(source), type)
        single = _widened(source).data.astype(np.float32)
        bits = single.view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return interpreter.TensorHandle(
            np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16
        )

    scope.set_attr(builder, "binary_op", typed_binary)
    scope.set_attr(builder, "cast_impl", rounding_cast)
    scope.set_attr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    )


@dataclass(frozen=True)
class Compiled:
    name: str
    shared_bytes: int
    asm: Mapping[str, Any]  # "source", "ttir", "ttgir", and then "ptx" and "cubin", or "amdgcn"

    @property
    def tensor_cores(self) -> bool:
        assembly = self.asm["ptx" if "ptx" in self.asm else "amdgcn"]
        return bool(re.search(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)", assembly))

    @property
    def registers_and_stack(self) -> tuple[int, int]:
        """Per thread. The stack holds register spills and local arrays, in bytes."""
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


class Specialization:
    """What compiling a launch needs, without keeping its tensors alive."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        bind = create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
        bound, self.spec, self.options = bind(*args, **kwargs)
        typed = zip(bound, self.spec, strict=True)  # name, (type, hint such as alignment)
        self.values = {n: bound[n] if kind == "constexpr" else hint for n, (kind, hint) in typed}
        self.kernel = kernel

    def compile(self, arch: str, warp_size: int = 32) -> Compiled:
        """As a launch on that GPU would."""
        is_nvidia = arch.startswith("sm_")
        target = GPUTarget(*(("cuda", int(arch[3:])) if is_nvidia else ("hip", arch)), warp_size)
        with lock:
            options, *source = self.kernel._pack_args(
                make_backend(target), self.options, self.values, self.spec, self.options
            )
            binary = triton.compile(ASTSource(self.kernel, *source), target, options.__dict__)
        return Compiled(self.kernel.fn.__name__, binary.metadata.shared, binary.asm)

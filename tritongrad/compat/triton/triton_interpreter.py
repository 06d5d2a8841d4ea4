"""Runs a kernel on CPU tensors, in Triton's interpreter.

TRITON_INTERPRET=1 is process-wide and rules out compiling, so we patch the interpreter in for one
launch at a time instead. For that launch we also patch what it lacks or gets wrong: libdevice,
device assertions, bfloat16, the type of a comparison, fused multiply-adds, and the speed of our
reductions.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tritongrad import locks
from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.compat.triton import triton_turns
from tritongrad.ir import check_errors
from tritongrad.ir.ops import ARITHMETIC

_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
# The device functions that the printer passes to `tl.reduce`. The interpreter would call one for
# each element.
_REDUCTIONS: dict[str, Callable[..., Any]] = {"maximum": np.max, "minimum": np.min}


def _on_arrays(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *arrays: function(*(torch.tensor(x, device="cpu") for x in arrays)).numpy()


# The interpreter has no libdevice. NumPy has most of its functions, and any other is computed as
# the op of the same name is defined.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{
        name: _on_arrays(op.function)
        for name, op in ARITHMETIC.items()
        if hasattr(libdevice, name) and name != "round"  # libdevice rounds ties away from zero
    },
    **{
        name: getattr(np, name)
        for name in ("expm1", "log10", "log1p", "tan", "sinh", "cosh", "tanh", "trunc", "fmod")
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{"pow": np.power, "nearbyint": np.rint},
}


def interpret(kernel: Any, programs: int, args: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Run `kernel` on CPU tensors. A failed device assertion raises the error that it names."""
    # Masked lanes hold garbage, which NumPy would warn about.
    with locks.triton_language, np.errstate(all="ignore"), ignoring_warnings(RuntimeWarning):
        scope = interpreter._patch_lang(_LANGUAGE)
        try:
            _interpret_calls(scope)
            _patch_operations(scope)
            _patch_reductions(scope)
            if options.get("launch_cooperative_grid"):
                triton_turns.run_programs_together(scope)
            _interpreted(kernel.fn)[(programs,)](*args, **options)
        except interpreter.InterpreterError as error:
            if isinstance(error.__cause__, _FailedAssertion):
                raise check_errors.failure(str(error.__cause__)) from None
            raise
        finally:
            scope.restore()


@functools.cache
def _interpreted(fn: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(fn)


def _interpret_calls(scope: Any) -> None:
    """Interpret `tl.sum` and other jit functions, which raise when called outside the compiler."""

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
    """A bfloat16 tile as float32. The interpreter holds it as the upper 16 bits of a float32."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(
        (handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32
    )


def _patch_operations(scope: Any) -> None:
    scope.set_attr(tl, "device_assert", _device_assert)
    for name, function in _LIBDEVICE.items():
        scope.set_attr(libdevice, name, functools.partial(_elementwise, function))
    builder = interpreter.InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def typed_binary(self: Any, a: Any, b: Any, op: Any) -> Any:
        """The interpreter gives a comparison its operands' type, and that misleads a broadcast."""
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

    def fused(self: Any, a: Any, b: Any, c: Any) -> Any:
        """The interpreter rounds the product. In float64, that of two float32 is exact."""
        exact = a.data.astype(np.float64) * b.data + c.data
        return interpreter.TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)

    scope.set_attr(builder, "create_fma", fused)
    scope.set_attr(builder, "binary_op", typed_binary)
    scope.set_attr(builder, "cast_impl", rounding_cast)
    scope.set_attr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    )


def _patch_reductions(scope: Any) -> None:
    one_by_one = interpreter.ReduceOps.generic_reduce

    def reduce(self: Any, operands: Any) -> Any:
        at_once = _REDUCTIONS.get(self.combine_fn.fn.__name__)
        return self.min_max(operands[0], at_once) if at_once else one_by_one(self, operands)

    scope.set_attr(interpreter.ReduceOps, "generic_reduce", reduce)

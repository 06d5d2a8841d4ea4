"""Run-time checks on operands' values, for the errors that torch's own kernels would raise.

A rule replaces torch's kernel, and with it that kernel's checks. These put them back:

    a // b          on the CPU, no integer in b is zero
    x.fill_(t)      the symbolic scalar t fits the dtype of x
    x.max()         x is not empty, if its size is symbolic

`argument_errors.py` finds the errors that are already certain during capture.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes, torch_symbols
from tritongrad.frontend.aten.rules.table import arithmetic_dtype
from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Size, Value, build
from tritongrad.ir.types import dtype_kind


def check(name: str, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Emit the checks for the operator `name`, if it has any. The arguments are those
    of its rule."""
    if precondition := _PRECONDITIONS.get(name):
        precondition(result, *args, **kwargs)


@functools.cache
def error_for_no_tensors(join: Callable[..., Any]) -> tuple[type[Exception], str]:
    """What `torch.stack` or `torch.cat` raises for an empty list, which varies with the version."""
    try:
        with torch_modes.without_modes(), torch_modes.without_overrides():
            join([])
    except (RuntimeError, ValueError) as error:
        return type(error), str(error)
    raise AssertionError(f"{join} takes an empty list")


def require_fit(number: Value, dtype: torch.dtype, sites: frozenset[LoopSite]) -> None:
    """Check that `number` fits `dtype`, which is float16 or an integer dtype.

    Torch converts a Python number on the host, and raises if it overflows.
    """
    if dtype == torch.float16:
        size = build.apply("abs", build.cast(number, torch.float64))
        fits = ~((size > torch.finfo(dtype).max) & (size < math.inf))
    elif number.dtype in (dtype, torch.bool):
        return
    elif number.dtype.is_floating_point:
        fits = (number > torch.iinfo(dtype).min - 1.0) & (number < torch.iinfo(dtype).max + 1.0)
    else:  # a negative integer may wrap into an unsigned dtype
        most = torch.iinfo(dtype).max
        fits = (number >= (torch.iinfo(dtype).min or -most)) & (number <= most)
    message = f"value cannot be converted to type {dtype} without overflow"
    emit.require(fits, RuntimeError, message, sites)


def require_no_overlap(target: Tensor, source: Tensor) -> None:
    """Raise as torch does if an elementwise write to `target` partly overlaps its `source`."""
    tracer, pair = active(), (target, source)
    if tracer.storage(target) is not tracer.storage(source):
        return
    if any(op.name == "gather" for x in pair for op in tracer.alias(x).chain):
        return  # its position in the storage is known only at run time
    layouts = [(x.storage_offset(), *x.shape, *x.stride()) for x in pair]
    if not all(tracer.sizes.is_known(n) for layout in layouts for n in layout):
        return
    first, second = (_dense_span(x, tracer.sizes.example) for x in pair)
    strides = [[*map(tracer.sizes.example, x.stride())] for x in pair]
    is_same = first == second and strides[0] == strides[1]
    if not is_same and max(first.start, second.start) < min(first.stop, second.stop):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor "
            "refer to a single memory location. Clone the input first."
        )


def _dense_span(x: Tensor, example: Callable[[Any], int]) -> range:
    """The range of its storage that `x` covers. It is empty if `x` has gaps, since torch then does
    not test for overlap.
    """
    count, start = 1, example(x.storage_offset())
    for stride, size in sorted(zip(map(example, x.stride()), map(example, x.shape), strict=True)):
        if size > 1 and stride != count:
            return range(0)
        count *= size
    return range(start, start + count)


def _division(result: Tensor, _: Any, divisor: Any, **__: Any) -> None:
    """Integer division by zero raises on the CPU, but not on a GPU."""
    if dtype_kind(result.dtype) == "i" and result.is_cpu and isinstance(divisor, Value | Size):
        divisor = build.size(divisor) if isinstance(divisor, Size) else divisor
        is_valid = build.apply("ne", build.cast(divisor, result.dtype), 0)
        if not torch_symbols.is_known_true(result.numel() == 0):
            emit.require(is_valid, RuntimeError, "ZeroDivisionError")


def _require_probability(p: Any, message: str) -> None:
    if isinstance(p, Value):
        p = build.cast(build.stop_gradient(p), arithmetic_dtype(p.dtype))
        emit.require((p >= 0) & (p <= 1), RuntimeError, message)


def _bernoulli(_: Tensor, x: Value, p: Any = None, **__: Any) -> None:
    _require_probability(x if p is None else p, "a probability must be between 0 and 1")


def _binary_cross_entropy(_: Tensor, p: Value, target: Value, *__: Any) -> None:
    _require_probability(p, "all elements of input should be between 0 and 1")
    _require_probability(target, "all elements of target should be between 0 and 1")


def _extreme(error: type[Exception]) -> Callable[..., None]:
    """The precondition of a maximum or minimum: no reduced axis is empty.

    Torch raises `error` for a reduction over all axes, and IndexError for one over given axes.
    """

    def precondition(_: Tensor, x: Value, dim: Any = None, *__: Any, **___: Any) -> None:
        axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
        for size in (x.shape[axis] for axis in axes if x.rank):
            if isinstance(size, Size):
                raised = error if dim in (None, []) else IndexError
                message = "an empty tensor has no greatest or least element"
                emit.require(build.size(size) > 0, raised, message, frozenset())

    return precondition


_PRECONDITIONS: dict[str, Callable[..., None]] = {
    **{f"aten.{name}": _division for name in ("div", "floor_divide", "remainder", "fmod")},
    **{
        f"aten.{name}": _extreme(RuntimeError) for name in ("max", "min", "amax", "amin", "aminmax")
    },
    **{f"aten.{name}": _extreme(IndexError) for name in ("argmax", "argmin")},
    "aten.bernoulli": _bernoulli,
    "aten.binary_cross_entropy": _binary_cross_entropy,
}

"""Rules for reductions, the softmax family and matrix products.

The IR's `reduce` drops its axes and has one dtype, so a rule widens the operand, reduces it, and
then casts and reshapes the result:

    x.mean(1, keepdim=True), on f16[4, 8]      reshape(cast(reduce_sum(cast(x, f32), [1]) / 8, f16))
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritongrad.errors import InputError
from tritongrad.frontend.aten.rules.indexing import take_along
from tritongrad.frontend.aten.rules.table import (
    RULES,
    arithmetic_dtype,
    axis_of,
    conform,
    overwritten,
    rule_for,
    widened,
)
from tritongrad.ir import Dim, TensorType, Value, build
from tritongrad.ir.build import apply, equal, reduce, select
from tritongrad.ir.dims import product

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis_of(x, dim) for dim in chosen) if x.rank else []


def _count(x: Value, axes: Sequence[int]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def finish(result: Value, out: TensorType) -> Value:
    """`result`, cast and reshaped to `out`. The reshape restores the axes that `keepdim` keeps."""
    return build.reshape(build.cast(result, out.dtype), out.shape)


def _reduction(*names: str) -> Callable[[Callable[[Value, list[int]], Value]], Any]:
    """Register `formula(x, axes)` for operators that take (x, dim, keepdim)."""

    def register(formula: Callable[[Value, list[int]], Value]) -> Any:
        @rule_for(*names)
        def rule(out: TensorType, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
            return finish(formula(widened(x, out.dtype), _axes(x, dim)), out)

        return formula

    return register


for _name, _kind in {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}.items():
    _reduction(_name)(functools.partial(reduce, _kind))


@_reduction("mean")
def _mean(x: Value, axes: list[int]) -> Value:
    total = reduce("sum", x, axes)
    return total / conform(_count(x, axes), total.type)


@rule_for("any")
def _any(out: TensorType, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = [] if dim == [] else _axes(x, dim)
    return finish(reduce("sum", widened(x, torch.bool), axes) > 0, out)


@rule_for("all")
def _all(out: TensorType, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return build.cast(~_any(out.with_dtype(torch.bool), ~build.cast(x, torch.bool), dim), out.dtype)


def _shift(x: Value, axes: list[int]) -> Value:
    """The maximum, to subtract before `exp`. It cancels out, so it needs no gradient."""
    if 0 in x.shape:
        return reduce("sum", build.zeros(x.type), axes)
    return reduce("max", build.stop_gradient(x), axes)


@_reduction("logsumexp")
def logsumexp(x: Value, axes: list[int]) -> Value:
    shift = _shift(x, axes)
    shift = select(equal(apply("abs", shift), math.inf), 0, shift)
    total = reduce("sum", apply("exp", x - build.spread(shift, x.shape, axes)), axes)
    return apply("log", total) + shift


def _softmax_parts(
    out: TensorType, x: Value, dim: int
) -> tuple[Value, Value, Callable[[Value], Value]]:
    """`x - max`, the sum of its exponentials, and a function that broadcasts a row's value back."""
    x, axes = widened(x, out.dtype), _axes(x, dim)
    shifted = x - build.spread(_shift(x, axes), x.shape, axes)
    total = reduce("sum", apply("exp", shifted), axes)
    return shifted, total, lambda row: build.spread(row, x.shape, axes)


@rule_for("_softmax")
def _softmax(out: TensorType, x: Value, dim: int, _: bool) -> Value:
    shifted, total, spread = _softmax_parts(out, x, dim)
    return build.cast(apply("exp", shifted) / spread(total), out.dtype)


@rule_for("_safe_softmax")
def _safe_softmax(out: TensorType, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    """A row that is all -inf gives zeros, and no NaN in its gradient."""
    x, axes = widened(x, out.dtype), _axes(x, dim)
    is_masked = build.spread(equal(_shift(x, axes), -math.inf), x.shape, axes)
    return select(is_masked, 0, _softmax(out, select(is_masked, 0, x), dim, False))


@rule_for("_log_softmax")
def _log_softmax(out: TensorType, x: Value, dim: int, _: bool) -> Value:
    shifted, total, spread = _softmax_parts(out, x, dim)
    return build.cast(shifted - spread(apply("log", total)), out.dtype)


def _root(total: Value, order: float) -> Value:
    """total ** (1 / order), with the gradient of a norm at zero taken to be zero."""
    is_zero = equal(total, 0)
    safe = select(is_zero, 1, total)
    return select(is_zero, 0, apply("sqrt", safe) if order == 2 else apply("pow", safe, 1 / order))


def _moments(
    is_std: bool,
    out: TensorType,
    x: Value,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    """The variance, or the standard deviation, and the mean."""
    x, axes = widened(x, out.dtype), _axes(x, dim)
    mean = _mean(x, axes)
    centred = x - build.spread(mean, x.shape, axes)
    count = conform(_count(x, axes), mean.type)
    freedom = apply("max", count - (1 if correction is None else correction), 0)
    variance = reduce("sum", centred * centred, axes) / freedom
    return [finish(_root(variance, 2) if is_std else variance, out), finish(mean, out)]


rule_for("var", "var_mean")(functools.partial(_moments, False))
rule_for("std", "std_mean")(functools.partial(_moments, True))


@rule_for("linalg_vector_norm", "norm")
def _norm(
    out: TensorType, x: Value, order: float | None = 2, dim: Dims = None, *_: Any, **__: Any
) -> Any:
    x, axes, order = widened(x, out.dtype), _axes(x, dim), 2 if order is None else order
    if order == 2:
        return finish(_root(reduce("sum", x * x, axes), 2), out)
    magnitude = apply("abs", x)
    if order == 1 or (math.isinf(order) and 0 not in x.shape):
        kind = "sum" if order == 1 else "max" if order > 0 else "min"
        return finish(reduce(kind, magnitude, axes), out)
    if 1 < order < math.inf:
        return finish(_root(reduce("sum", apply("pow", magnitude, order), axes), order), out)
    if order == 0:  # `trunc` is there to give a gradient of zeros, as torch does, and not None
        return finish(reduce("sum", select(equal(x, 0), apply("trunc", magnitude), 1), axes), out)
    if math.isinf(order):
        return NotImplemented
    is_zero = equal(x, 0)  # where the slope is infinite, torch takes it to be zero
    powers = apply("pow", select(is_zero, 1, magnitude), order)
    if order > 0:
        return finish(_root(reduce("sum", select(is_zero, 0, powers), axes), order), out)
    has_zero = reduce("sum", build.cast(is_zero, torch.int32), axes) > 0
    return finish(select(has_zero, 0, apply("pow", reduce("sum", powers, axes), 1 / order)), out)


def _first_extreme(kind: str, x: Value, axis: int) -> Value:
    """The position of the first maximum or minimum. NaN beats every number."""
    x = build.cast(build.stop_gradient(x), arithmetic_dtype(x.dtype))
    wins = equal(x, build.spread(reduce(kind, x, [axis]), x.shape, [axis])) | build.is_nan(x)
    position = build.iota(x.shape, axis)
    return reduce("min", select(wins, position, conform(x.shape[axis] - 1, position.type)), [axis])


def _arg_extreme(kind: str, out: TensorType, x: Value, dim: int | None = None, *_: Any) -> Value:
    if dim is None or not x.rank:
        x, dim = build.reshape(x, [x.type.numel]), 0
    return finish(_first_extreme(kind, x, axis_of(x, dim)), out)


def _extreme(kind: str, out: TensorType, x: Value, dim: int | None = None, *_: Any) -> Any:
    if dim is None:
        return RULES[f"aten.a{kind}"](out, x)
    # Unlike amax, this gives the whole gradient to the element whose index it returns.
    x = x if x.rank else build.reshape(x, [1])
    axis = axis_of(x, dim)
    index = _first_extreme(kind, x, axis)
    values = take_along(x, axis, build.reshape(index, build.resized(x.type, axis, 1).shape))
    return [finish(values, out), build.reshape(index, out.shape)]


for _kind in ("max", "min"):
    rule_for(f"arg{_kind}")(functools.partial(_arg_extreme, _kind))
    rule_for(_kind)(functools.partial(_extreme, _kind))


@rule_for("aminmax")
def _aminmax(out: TensorType, x: Value, dim: int | None = None, **_: Any) -> list[Value]:
    return [RULES[f"aten.a{kind}"](out, x, dim) for kind in ("min", "max")]


@rule_for("mm", "bmm", "mv", "dot", "vdot")
def _matmul(out: TensorType, a: Value, b: Value) -> Value:
    a = build.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = build.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if a.dtype != b.dtype:
        cause = f"expected both matrices to have one dtype, but got {a.dtype} and {b.dtype}"
        raise InputError(cause, "Convert one of them with .to().")
    return build.reshape(build.dot(a, b), out.shape)


@rule_for("addmm", "addmv", "baddbmm")
def _add_matmul(
    out: TensorType, bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1
) -> Value:
    result = widened(_matmul(out, a, b), out.dtype)
    result = result if alpha == 1 else result * alpha
    bias = conform(bias, result.type)
    if beta == 0:  # even a NaN in the bias is ignored
        result = overwritten(bias, result)
    else:
        result = result + (bias if beta == 1 else bias * beta)
    return build.cast(result, out.dtype)

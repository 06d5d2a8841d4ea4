"""Rules for arithmetic, comparisons, logic and casts.

The IR's elementwise ops need operands of one shape and dtype, so a rule makes torch's implicit
broadcasting and promotion explicit:

    x + y, on f16[3, 4] and f16[4]      cast(add(cast(x, f32), broadcast(cast(y, f32))), f16)

An operator that has no op of its own is written from others, so that its gradient matches torch's
too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tritongrad.compat.torch.torch_autograd import passes_gradient
from tritongrad.frontend.aten.rules.table import (
    arithmetic_dtype,
    conform,
    overwritten,
    pointwise,
    rule_for,
)
from tritongrad.frontend.trace.aliasing import unrecorded_write
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Size, TensorType, Value, build
from tritongrad.ir.build import apply, equal, select
from tritongrad.ir.nodes import Operand, Scalar
from tritongrad.ir.ops import ARITHMETIC, Trait


def _rounded(name: str, x: Value, decimals: int = 0) -> Any:
    if not x.dtype.is_floating_point:
        return NotImplemented if decimals else x  # integers are round already
    scale = 10.0 ** abs(decimals)
    if decimals:
        return apply(name, x * scale) / scale if decimals > 0 else apply(name, x / scale) * scale
    return apply(name, x)


# The operators that are one op each. That op's definition names them.
for _op in ARITHMETIC.values():
    _formula = _rounded if Trait.PIECEWISE_CONSTANT in _op.traits else apply
    pointwise(*_op.operators, operands=_op.operands)(functools.partial(_formula, _op.name))


def _bitwise(name: str, out: TensorType, *operands: Operand) -> Value:
    return apply(name, *(conform(x, out) for x in operands))


def _logical(name: str, out: TensorType, *operands: Operand) -> Value:
    return build.cast(_bitwise(name, out.with_dtype(torch.bool), *operands), out.dtype)


for _name in ("and", "or", "xor", "not"):
    rule_for(f"bitwise_{_name}", f"prims.bitwise_{_name}")(functools.partial(_bitwise, _name))
    rule_for(f"logical_{_name}")(functools.partial(_logical, _name))


@pointwise("bitwise_left_shift", "__lshift__", operands=2)
def _shift_left(x: Value, bits: Value) -> Value:
    fits = (bits >= 0) & (bits < 8 * x.dtype.itemsize)
    return select(fits, apply("shl", x, select(fits, bits, 0)), 0)


@pointwise("bitwise_right_shift", "__rshift__", operands=2)
def _shift_right(x: Value, bits: Value) -> Value:
    fits = (bits >= 0) & (bits < 8 * x.dtype.itemsize)
    return select(fits, apply("shr", x, select(fits, bits, 0)), -build.cast(x < 0, x.dtype))


def _compare(name: str, swap: bool, out: TensorType, *operands: Operand) -> Value:
    """Compare in the operands' promoted dtype. `swap` exchanges them, to make `gt` from `lt`."""

    def dummy(x: Operand | Size) -> Any:
        if isinstance(x, Value):
            return torch.empty((1,) * min(x.rank, 1), dtype=x.dtype)
        return 0 if isinstance(x, Size) else x

    common = out.with_dtype(torch.result_type(*map(dummy, operands)))
    x, y = (build.cast(conform(x, common), arithmetic_dtype(common.dtype)) for x in operands)
    return apply(name, y, x) if swap else apply(name, x, y)


for _name, _primitive in {
    "eq": "eq",
    "ne": "ne",
    "lt": "lt",
    "le": "le",
    "gt": "lt",
    "ge": "le",
}.items():
    rule_for(_name, f"prims.{_name}")(functools.partial(_compare, _primitive, _name != _primitive))


@rule_for("isnan")
def _isnan(out: TensorType, x: Value) -> Value:
    return build.is_nan(x)


@pointwise("add", "prims.add", operands=2)
def _add(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return x + (y if alpha == 1 else y * alpha)


@pointwise("sub", "prims.sub", operands=2)
def _sub(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return x - (y if alpha == 1 else y * alpha)


@pointwise("rsub", operands=2)
def _rsub(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return _sub(y, x, alpha)


@pointwise("reciprocal", "prims.reciprocal")
def _reciprocal(x: Value) -> Value:
    return 1 / x


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    """Whether division that rounds towards zero, as the IR's does, differs from rounding down."""
    return apply("ne", remainder, 0) & ((remainder < 0) ^ (divisor < 0))


@pointwise("remainder", operands=2)
def _remainder(x: Value, y: Value) -> Value:
    remainder = apply("rem", x, y)
    return select(_signs_differ(remainder, y), remainder + y, remainder)


@pointwise("floor_divide", operands=2)
def _floor_divide(x: Value, y: Value) -> Value:
    remainder = apply("rem", x, y)
    borrow = build.cast(_signs_differ(remainder, y), x.dtype)
    if not x.dtype.is_floating_point:
        return apply("quot", x, y) - borrow
    # Not floor(x / y): the division may round up to a whole number.
    exact = apply("round", (x - remainder) / y - borrow)
    return select(equal(y, 0), apply("floor", x / y), exact)


@pointwise("div", "true_divide", operands=2)
def _div(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    return apply("trunc", x / y) if x.dtype.is_floating_point else apply("quot", x, y)


_POWERS: dict[Scalar | None, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise("pow", "prims.pow", operands=2)
def _pow(x: Value, exponent: Value) -> Any:
    known = exponent.constant
    if x.dtype.is_floating_point:
        return _POWERS[known](x) if known in _POWERS else apply("pow", x, exponent)
    if known is None or not 0 <= known <= 8:
        return NotImplemented
    return math.prod([x] * int(known), start=build.constant(1, x.type))


@pointwise("sign", "sgn", "prims.sign")
def _sign(x: Value) -> Value:
    sign = build.sign(x)
    # `trunc` is there to give a gradient of zeros, as torch does, and not None.
    return select(equal(x, 0), apply("abs", _rounded("trunc", x)), sign)


@rule_for("where", "prims.where")
def _where(out: TensorType, pred: Value, x: Operand, y: Operand) -> Value:
    return select(conform(pred, out.with_dtype(torch.bool)), conform(x, out), conform(y, out))


@rule_for("masked_fill")
def _masked_fill(out: TensorType, x: Value, mask: Value, fill: Operand) -> Value:
    return _where(out, mask, fill, x)


@functools.cache
def _bounds_pass_gradient() -> bool:
    """Whether an element that equals a clamp's bound gets the gradient. Torch's versions differ."""
    return passes_gradient(lambda x: x.clamp(min=0))


@rule_for("clamp", "clamp_min")
def _clamp(
    out: TensorType, x: Value, low: Operand | None = None, high: Operand | None = None
) -> Value:
    wide = out.with_dtype(arithmetic_dtype(out.dtype))
    x = conform(x, wide)
    for name, given in (("max", low), ("min", high)):
        if given is None:
            continue
        bound = conform(given, wide)
        sides = (x, bound) if name == "max" else (bound, x)
        if _bounds_pass_gradient():
            x = select(apply("lt", *sides) | build.is_nan(bound), bound, x)
        elif isinstance(given, Value) and given in active().scalars.by_operand:
            x = select(apply("le", *sides) | build.is_nan(bound), bound, x)
        elif isinstance(given, Value) or math.isnan(given):
            x = apply(name, x, bound)
        else:
            x = select(apply("le", *sides), bound, x)
    return build.cast(x, out.dtype)


@rule_for("clamp_max")
def _clamp_max(out: TensorType, x: Value, high: Operand) -> Value:
    return _clamp(out, x, None, high)


@pointwise("xlogy", operands=2)
def _xlogy(x: Value, y: Value) -> Value:
    return x * apply("log", select(equal(x, 0) & (y <= 0), 1, y))


@pointwise("special_xlog1py", operands=2)
def _xlog1py(x: Value, y: Value) -> Value:
    return x * apply("log1p", select(equal(x, 0) & (y <= -1), 0, y))


@pointwise("sinc")
def _sinc(x: Value) -> Value:
    angle = select(equal(x, 0), 1, x) * math.pi
    return select(equal(x, 0), 1 - x * x * (math.pi**2 / 6), apply("sin", angle) / angle)


@pointwise("hypot", operands=2)
def _hypot(x: Value, y: Value) -> Value:
    """The operands are scaled down so that their squares do not overflow, and the result up."""
    sizes = [apply("abs", build.stop_gradient(side)) for side in (x, y)]
    scale = apply("max", *sizes)
    scale = select(equal(scale, 0), 1, scale)
    x, y = x / scale, y / scale
    is_infinite = equal(sizes[0], math.inf) | equal(sizes[1], math.inf)
    return select(is_infinite, math.inf, apply("sqrt", x * x + y * y) * scale)


@rule_for("nextafter")
def _nextafter(out: TensorType, x: Value, towards: Value) -> Any:
    """By Rump and others, "Computing predecessor and successor in rounding to nearest" (2009).

    Adding a little more than half a unit in the last place rounds to the neighbour. Near the
    subnormal numbers that amount would itself be rounded, so small numbers are scaled up first.
    """
    if out.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    x, towards = conform(x, out), conform(towards, out)
    info, start, goal = torch.finfo(x.dtype), build.stop_gradient(x), build.stop_gradient(towards)
    unit, size = info.eps / 2, apply("abs", start)
    sign = build.sign(goal - start)

    def neighbour(y: Value) -> Value:
        return y + sign * (apply("abs", y) * (unit * (1 + 2 * unit)))

    found = select(size < info.tiny / unit, neighbour(start / unit) * unit, neighbour(start))
    found = select(size < 2 * info.tiny, start + sign * (info.tiny * info.eps), found)
    found = select(equal(size, math.inf), -sign * info.max, found)
    found = select(equal(found, 0), start * 0, found)  # it keeps the sign
    found = select(equal(start, goal) | build.is_nan(goal), goal, found)
    # The slope is 1 for `x` unless it stays, and 0 for `towards`.
    moving = select(equal(start, goal), start, select(size < 0, towards, x))
    return unrecorded_write(moving, found)


@rule_for("_to_copy", "clone", "prims.clone", "prims.convert_element_type", "alias", "lift_fresh")
def _convert(out: TensorType, x: Value, *_: Any, **__: Any) -> Value:
    return build.cast(x, out.dtype)


@rule_for("copy", "fill", "zero")
def _overwrite(out: TensorType, old: Value, x: Operand = 0, *_: Any) -> Value:
    return overwritten(old, conform(x, out))

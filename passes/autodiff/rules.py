"""The derivative of each primitive, as a linear function of its operands' tangents.

At kinks and ties these agree with torch's conventions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tritongrad.ir import Op, Value, build
from tritongrad.ir.build import apply, select
from tritongrad.ir.ops import VIEWS

# Flat wherever they have a derivative, so they cut the gradient.
STEP_FUNCTIONS = frozenset({"floor", "ceil", "trunc", "round"})

_ERF_SLOPE = 2 / math.sqrt(math.pi)

# (tangent, operand, result) -> tangent of the result
_UNARY: dict[str, Callable[[Value, Value, Value], Value]] = {
    "neg": lambda t, x, y: -t,
    "abs": lambda t, x, y: t * build.sign(x),
    "exp": lambda t, x, y: t * y,
    "exp2": lambda t, x, y: t * (y * math.log(2)),
    "expm1": lambda t, x, y: t * (y + 1),
    "log": lambda t, x, y: t / x,
    "log2": lambda t, x, y: t / (x * math.log(2)),
    "log10": lambda t, x, y: t / (x * math.log(10)),
    "log1p": lambda t, x, y: t / (x + 1),
    "sqrt": lambda t, x, y: t / (y * 2),
    "rsqrt": lambda t, x, y: t * (y * y * y * -0.5),
    "sigmoid": lambda t, x, y: t * (y * (1 - y)),
    "sin": lambda t, x, y: t * apply("cos", x),
    "cos": lambda t, x, y: t * -apply("sin", x),
    "tan": lambda t, x, y: t * (1 + y * y),
    "asin": lambda t, x, y: t * apply("rsqrt", 1 - x * x),
    "acos": lambda t, x, y: t * -apply("rsqrt", 1 - x * x),
    "atan": lambda t, x, y: t / (1 + x * x),
    "sinh": lambda t, x, y: t * apply("cosh", x),
    "cosh": lambda t, x, y: t * apply("sinh", x),
    "tanh": lambda t, x, y: t * (1 - y * y),
    "asinh": lambda t, x, y: t * apply("rsqrt", x * x + 1),
    "acosh": lambda t, x, y: t * apply("rsqrt", x * x - 1),
    "atanh": lambda t, x, y: t / (1 - x * x),
    "erf": lambda t, x, y: t * (apply("exp", -(x * x)) * _ERF_SLOPE),
    "erfc": lambda t, x, y: t * (apply("exp", -(x * x)) * -_ERF_SLOPE),
    "cast": lambda t, x, y: build.cast(t, y.dtype),
}


def _winner(t: Value, loses: Value, tied: Value) -> Value:
    return select(loses, 0, select(tied, t * 0.5, t))


def _pow_base(t: Value, a: Value, b: Value, y: Value) -> Value:
    """The inner `select` keeps 0 ** -1, whose slope is infinite, out of the second derivative."""
    is_flat = build.equal(b, 0)
    return t * select(is_flat, 0, b * apply("pow", a, select(is_flat, 0, b - 1)))


def _pow_exponent(t: Value, a: Value, b: Value, y: Value) -> Value:
    return t * select(build.equal(a, 0) & (b >= 0), 0, y * apply("log", a))


def _atan2(t: Value, numerator: Value, a: Value, b: Value) -> Value:
    radius = a * a + b * b
    at_origin = build.equal(radius, 0)
    return t * select(at_origin, 0, numerator / select(at_origin, 1, radius))


# One partial derivative per operand: (its tangent, first operand, second operand, result)
_Partial = Callable[[Value, Value, Value, Value], Value]
_BINARY: dict[str, tuple[_Partial, _Partial]] = {
    "add": (lambda t, a, b, y: t, lambda t, a, b, y: t),
    "sub": (lambda t, a, b, y: t, lambda t, a, b, y: -t),
    "mul": (lambda t, a, b, y: t * b, lambda t, a, b, y: t * a),
    "div": (lambda t, a, b, y: t / b, lambda t, a, b, y: t * -(y / b)),
    "rem": (lambda t, a, b, y: t, lambda t, a, b, y: t * -apply("trunc", a / b)),
    "pow": (_pow_base, _pow_exponent),
    "atan2": (lambda t, a, b, y: _atan2(t, b, a, b), lambda t, a, b, y: _atan2(t, -a, a, b)),
    "max": (
        lambda t, a, b, y: _winner(t, a < b, build.equal(a, b)),
        lambda t, a, b, y: _winner(t, b < a, build.equal(a, b)),
    ),
    "min": (
        lambda t, a, b, y: _winner(t, a > b, build.equal(a, b)),
        lambda t, a, b, y: _winner(t, b > a, build.equal(a, b)),
    ),
    "dot": (lambda t, a, b, y: build.dot(t, b), lambda t, a, b, y: build.dot(a, t)),
}

# Linear in all their floating-point operands together: the tangent is the op itself.
_LINEAR = VIEWS | {"select", "concat", "gather", "scatter", "copy", "fence"}

DIFFERENTIABLE = frozenset({*_UNARY, *_BINARY, *_LINEAR, "reduce"})


def tangent(op: Op, tangents: Sequence[Value | None]) -> Value:
    """The tangent of `op`'s result. None stands for zeros; at least one tangent is not None."""
    if op.name in _BINARY:
        a, b = op.operands
        pairs = zip(_BINARY[op.name], tangents, strict=True)
        return build.total(partial(t, a, b, op.result) for partial, t in pairs if t)
    if op.name in _LINEAR or op.attrs.get("kind") == "sum":
        operands = [
            t or (build.zeros(x.type) if x.dtype == op.result.dtype else x)
            for x, t in zip(op.operands, tangents, strict=True)
        ]
        return build.one(op.name, operands, op.result.type, **op.attrs)
    (x,), (t,) = op.operands, tangents
    assert t
    if op.name == "reduce":
        axes = op.attrs["axes"]
        weights = _cofactors(x, axes) if op.attrs["kind"] == "prod" else _shares(x, op.result, axes)
        return build.reduce("sum", t * weights, axes)
    return _UNARY[op.name](t, x, op.result)


def _over(kind: str, x: Value, axes: Sequence[int]) -> Value:
    return build.spread(build.reduce(kind, x, axes), x.shape, axes)


def _shares(x: Value, extreme: Value, axes: Sequence[int]) -> Value:
    """The elements that tie for a maximum or minimum share its gradient evenly."""
    wins = build.cast(build.equal(x, build.spread(extreme, x.shape, axes)), x.dtype)
    return wins / _over("sum", wins, axes)


def _cofactors(x: Value, axes: Sequence[int]) -> Value:
    """For each element, the product of the others, without dividing by zero.

    A lone other zero stays in as a factor, so that this is right when differentiated again.
    """
    is_zero = build.equal(x, 0)
    nonzero, zero = select(is_zero, 1, x), select(is_zero, x, 0)
    counts = build.cast(is_zero, torch.int32)
    other_zeros = _over("sum", counts, axes) - counts
    lone_zero = select(build.equal(other_zeros, 1), _over("sum", zero, axes) - zero, 0)
    return _over("prod", nonzero, axes) / nonzero * select(other_zeros < 1, 1, lone_zero)

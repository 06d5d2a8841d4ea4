"""The derivative of each op: its result's tangent, as a linear function of its operands' tangents.

    y = tanh(x)        has the tangent        d_y = d_x * (1 - y * y)

A new elementwise op needs one line in `DERIVATIVE_RULES`. Its backward pass follows by
transposition, so a rule may apply only linear ops to a tangent: see `transpose_rules`. At kinks and
ties, the rules follow torch's conventions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tritongrad.ir import Op, Value, build
from tritongrad.ir.build import apply, select
from tritongrad.ir.ops import ARITHMETIC, Trait, has_trait, names_with

Tangents = Sequence[Value | None]  # one for each operand. None stands for zeros.
Rule = Callable[[Op, Tangents], Value]

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def tangent(op: Op, tangents: Tangents) -> Value:
    """Emit the tangent of `op`'s result. At least one of `tangents` is not None."""
    rule = DERIVATIVE_RULES[op.name]
    assert rule, f"no tangent passes through {op.name}"
    return rule(op, tangents)


def _partials(*partials: Callable[..., Value]) -> Rule:
    """A rule with one term for each operand: (its tangent, *operands, result) -> that term."""

    def rule(op: Op, tangents: Tangents) -> Value:
        pairs = zip(partials, tangents, strict=True)
        return build.total(partial(t, *op.operands, op.result) for partial, t in pairs if t)

    return rule


def _same_op(op: Op, tangents: Tangents) -> Value:
    """A linear op is its own derivative. Its masks and indices stay as they are."""
    operands = [
        t or (build.zeros(x.type) if x.dtype == op.result.dtype else x)
        for x, t in zip(op.operands, tangents, strict=True)
    ]
    return build.one(op.name, operands, op.result.type, **op.attrs)


def _if_chosen(t: Value, loses: Value, is_tied: Value) -> Value:
    """For one operand of `max` or `min`. At a tie, each operand gets half."""
    return select(loses, 0, select(is_tied, t * 0.5, t))


def _pow_base(t: Value, a: Value, b: Value, y: Value) -> Value:
    """The inner `select` keeps 0 ** -1, whose slope is infinite, out of the second derivative."""
    is_flat = build.equal(b, 0)
    return t * select(is_flat, 0, b * apply("pow", a, select(is_flat, 0, b - 1)))


def _pow_exponent(t: Value, a: Value, b: Value, y: Value) -> Value:
    return t * select(build.equal(a, 0) & (b >= 0), 0, y * apply("log", a))


def _atan2(t: Value, numerator: Value, a: Value, b: Value) -> Value:
    squared_radius = a * a + b * b
    at_origin = build.equal(squared_radius, 0)
    return t * select(at_origin, 0, numerator / select(at_origin, 1, squared_radius))


def _reduce(op: Op, tangents: Tangents) -> Value:
    if has_trait(op, Trait.LINEAR):
        return _same_op(op, tangents)
    (x,), (t,), axes = op.operands, tangents, op.attrs["axes"]
    assert t
    is_product = op.attrs["kind"] == "prod"
    slopes = _product_of_others(x, axes) if is_product else _share_of_extreme(x, op.result, axes)
    return build.reduce("sum", t * slopes, axes)


def _reduce_and_spread(kind: str, x: Value, axes: Sequence[int]) -> Value:
    return build.spread(build.reduce(kind, x, axes), x.shape, axes)


def _share_of_extreme(x: Value, extreme: Value, axes: Sequence[int]) -> Value:
    """The elements that tie for a maximum or minimum share its gradient evenly."""
    is_extreme = build.cast(build.equal(x, build.spread(extreme, x.shape, axes)), x.dtype)
    return is_extreme / _reduce_and_spread("sum", is_extreme, axes)


def _product_of_others(x: Value, axes: Sequence[int]) -> Value:
    """For each element, the product of all the others, computed without dividing by zero.

    If exactly one of the others is zero, it remains a factor, and is not replaced by the constant
    0. The second derivative needs that.
    """
    is_zero = build.equal(x, 0)
    nonzero, zero = select(is_zero, 1, x), select(is_zero, x, 0)
    counts = build.cast(is_zero, torch.int32)
    other_zeros = _reduce_and_spread("sum", counts, axes) - counts
    lone_zero = select(build.equal(other_zeros, 1), _reduce_and_spread("sum", zero, axes) - zero, 0)
    others = _reduce_and_spread("prod", nonzero, axes) / nonzero
    return others * select(other_zeros < 1, 1, lone_zero)


# The rule of each op, or None if no tangent passes through it. Later entries override. The ops
# that are missing have regions or call other code, and are in `linearize.SPECIAL_CASES`.
DERIVATIVE_RULES: dict[str, Rule | None] = {
    **{name: None for name, op in ARITHMETIC.items() if "f" not in op.dtypes},
    **dict.fromkeys(names_with(Trait.COMPARISON, Trait.PIECEWISE_CONSTANT)),
    **dict.fromkeys(names_with(Trait.GENERATOR, Trait.EFFECT) - {"event"}),
    "check_index": None,
    "stop_gradient": None,
    **dict.fromkeys(names_with(Trait.LINEAR), _same_op),
    # These are linear too, but need no tensor of zeros for an operand without a tangent.
    "add": _partials(lambda t, a, b, y: t, lambda t, a, b, y: t),
    "sub": _partials(lambda t, a, b, y: t, lambda t, a, b, y: -t),
    "abs": _partials(lambda t, x, y: t * build.sign(x)),
    "exp": _partials(lambda t, x, y: t * y),
    "exp2": _partials(lambda t, x, y: t * (y * math.log(2))),
    "expm1": _partials(lambda t, x, y: t * (y + 1)),
    "log": _partials(lambda t, x, y: t / x),
    "log2": _partials(lambda t, x, y: t / (x * math.log(2))),
    "log10": _partials(lambda t, x, y: t / (x * math.log(10))),
    "log1p": _partials(lambda t, x, y: t / (x + 1)),
    "sqrt": _partials(lambda t, x, y: t / (y * 2)),
    "rsqrt": _partials(lambda t, x, y: t * (y * y * y * -0.5)),
    "sigmoid": _partials(lambda t, x, y: t * (y * (1 - y))),
    "sin": _partials(lambda t, x, y: t * apply("cos", x)),
    "cos": _partials(lambda t, x, y: t * -apply("sin", x)),
    "tan": _partials(lambda t, x, y: t * (1 + y * y)),
    "asin": _partials(lambda t, x, y: t * apply("rsqrt", 1 - x * x)),
    "acos": _partials(lambda t, x, y: t * -apply("rsqrt", 1 - x * x)),
    "atan": _partials(lambda t, x, y: t / (1 + x * x)),
    "sinh": _partials(lambda t, x, y: t * apply("cosh", x)),
    "cosh": _partials(lambda t, x, y: t * apply("sinh", x)),
    "tanh": _partials(lambda t, x, y: t * (1 - y * y)),
    "asinh": _partials(lambda t, x, y: t * apply("rsqrt", x * x + 1)),
    "acosh": _partials(lambda t, x, y: t * apply("rsqrt", x * x - 1)),
    "atanh": _partials(lambda t, x, y: t / (1 - x * x)),
    "erf": _partials(lambda t, x, y: t * (apply("exp", -(x * x)) * _ERF_SLOPE)),
    "erfc": _partials(lambda t, x, y: t * (apply("exp", -(x * x)) * -_ERF_SLOPE)),
    "erfinv": _partials(lambda t, x, y: t * (apply("exp", y * y) * (1 / _ERF_SLOPE))),
    "mul": _partials(lambda t, a, b, y: t * b, lambda t, a, b, y: t * a),
    "div": _partials(lambda t, a, b, y: t / b, lambda t, a, b, y: t * -(y / b)),
    "rem": _partials(lambda t, a, b, y: t, lambda t, a, b, y: t * -apply("trunc", a / b)),
    "pow": _partials(_pow_base, _pow_exponent),
    "atan2": _partials(
        lambda t, a, b, y: _atan2(t, b, a, b), lambda t, a, b, y: _atan2(t, -a, a, b)
    ),
    "max": _partials(
        lambda t, a, b, y: _if_chosen(t, a < b, build.equal(a, b)),
        lambda t, a, b, y: _if_chosen(t, b < a, build.equal(a, b)),
    ),
    "min": _partials(
        lambda t, a, b, y: _if_chosen(t, a > b, build.equal(a, b)),
        lambda t, a, b, y: _if_chosen(t, b > a, build.equal(a, b)),
    ),
    "dot": _partials(lambda t, a, b, y: build.dot(t, b), lambda t, a, b, y: build.dot(a, t)),
    "reduce": _reduce,
}

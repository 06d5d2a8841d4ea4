"""Rules for the activations and losses whose decompositions in torch have the wrong gradient.

Some have the other one-sided derivative at a kink. Others overflow in the branch of a `where` that
is not chosen, so that the gradient is 0 * inf. The rules here keep that branch finite:

    torch's elu:    where(x > 0, x, expm1(x))
    here:           select(x > 0, x, expm1(select(x > 0, 0, x)))
"""

from __future__ import annotations

import math
from typing import Any

from tritongrad.frontend.aten.rules.table import conform, pointwise, rule_for, widened
from tritongrad.ir import TensorType, Value, build
from tritongrad.ir.build import apply, select
from tritongrad.ir.nodes import Scalar


@pointwise("relu")
def _relu(x: Value) -> Value:
    return select(x <= 0, 0, x)


@pointwise("elu")
def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    negative = apply("expm1", select(x > 0, 0, x) * input_scale) * (alpha * scale)
    return select(x > 0, x * scale, negative)


@pointwise("celu")
def _celu(x: Value, alpha: float = 1) -> Value:
    return _elu(x, alpha, 1, 1 / alpha)


@pointwise("softplus")
def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    is_linear = x * beta > threshold
    return select(is_linear, x, _log1p_exp(select(is_linear, 0, x * beta)) / beta)


def _log1p_exp(x: Value) -> Value:
    return apply("log1p", apply("exp", x))


@rule_for("log_sigmoid_forward")
def _log_sigmoid(out: TensorType, x: Value) -> list[Value | None]:
    x = widened(x, out.dtype)
    result = select(x < 0, x, 0) - _log1p_exp(select(x < 0, x, -x))
    return [build.cast(result, out.dtype), None]


def _high_and_gap(x: Value, y: Value) -> tuple[Value, Value]:
    """`max(x, y)` and `-|x - y|`. The gap between two equal infinities is 0, and not NaN."""
    high, low = select(x < y, y, x), select(x < y, x, y)
    same_infinity = build.equal(x, y) & build.equal(apply("abs", x), math.inf)
    return high, select(same_infinity, 0, low - high)


@pointwise("logaddexp", operands=2)
def _logaddexp(x: Value, y: Value) -> Value:
    high, gap = _high_and_gap(x, y)
    return high + _log1p_exp(gap)


@pointwise("logaddexp2", operands=2)
def _logaddexp2(x: Value, y: Value) -> Value:
    high, gap = _high_and_gap(x, y)
    return high + apply("log1p", apply("exp2", gap)) / math.log(2)


@pointwise("hardtanh")
def _hardtanh(x: Value, low: Scalar = -1, high: Scalar = 1) -> Any:
    if not x.dtype.is_floating_point:
        return NotImplemented
    return select(x <= low, low, select(x >= high, high, x))


@pointwise("hardsigmoid")
def _hardsigmoid(x: Value) -> Value:
    return select(x <= -3, 0, select(x >= 3, 1, (x + 3) / 6))


@pointwise("hardswish")
def _hardswish(x: Value) -> Value:
    return x * _hardsigmoid(x)


@rule_for("binary_cross_entropy")
def _binary_cross_entropy(
    out: TensorType, p: Value, target: Value, weight: Value | None = None, reduction: int = 1
) -> Value:
    p, target = widened(p, out.dtype), widened(target, out.dtype)
    log_p, log_q = apply("log", p), apply("log1p", -p)
    loss = (target - 1) * apply("max", log_q, -100) - target * apply("max", log_p, -100)

    def backward(_: Value, g: Value) -> list[Value]:
        """Torch's gradient, which is finite at p = 0 and p = 1, where the logs are clamped."""
        return [g * (p - target) / apply("max", p * (1 - p), 1e-12), g * (log_q - log_p)]

    region = build.region(backward, [p.type] * 2)
    (loss,) = build.emit("custom_gradient", [loss, p, target], [p.type], regions=[region])
    if weight:
        loss = loss * conform(weight, loss.type)
    if reduction:
        count: Any = loss.type.numel if reduction == 1 else 1
        loss = build.reduce("sum", loss, range(loss.rank)) / count
    return build.cast(loss, out.dtype)

"""Rules for random draws.

A draw is a hash of the call's seed, the draw's place in the program, the enclosing loops' indices
and the element's position (`Tracer.random_bits`):

    torch.rand(n)       (random_bits([n]) & (2**24 - 1)) * 2**-24

That is a pure function, so backward can recompute the same numbers and need not save them.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from tritongrad.frontend.aten.rules.table import conform, overwritten, rule_for
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import TensorType, Value, build
from tritongrad.ir.build import apply
from tritongrad.ir.nodes import Operand
from tritongrad.ir.types import compute_dtype


def _bits(type: TensorType, count: int) -> Value:
    return active().random_bits(type.shape) & int(2**count - 1)


def _uniform(type: TensorType) -> Value:
    """Uniform in [0, 1), with as many random bits as the dtype holds exactly."""
    bits = 1 - round(math.log2(torch.finfo(type.dtype).eps))
    mantissa = _bits(type, bits)
    return build.cast(build.cast(mantissa, compute_dtype(type.dtype)) * 2.0**-bits, type.dtype)


def _wide(out: TensorType) -> TensorType:
    return out.with_dtype(torch.float64 if out.dtype == torch.float64 else torch.float32)


@rule_for("rand", "rand_like")
def _rand(out: TensorType, *_: Any, **__: Any) -> Value:
    return _uniform(out)


@rule_for("uniform")
def _uniform_between(out: TensorType, x: Value, low: float = 0, high: float = 1) -> Value:
    return overwritten(x, _uniform(out) * (high - low) + low)


@rule_for("randn", "randn_like")
def _randn(out: TensorType, *_: Any, **__: Any) -> Value:
    """The Box-Muller transform."""
    radius = apply("sqrt", apply("log", 1 - _uniform(_wide(out))) * -2)
    return build.cast(radius * apply("cos", _uniform(_wide(out)) * math.tau), out.dtype)


@rule_for("normal_functional")
def _normal(out: TensorType, x: Value, mean: float = 0, std: float = 1) -> Value:
    return overwritten(x, build.cast(_randn(_wide(out)) * std + mean, out.dtype))


@rule_for("randint")
def _randint(out: TensorType, *args: Any, **_: Any) -> Any:
    low, high = args[:-1] if len(args) == 3 else (0, args[0])
    if not isinstance(high - low, int) or high - low > 2**32:  # the remainder would be biased
        return NotImplemented
    return build.cast(apply("rem", _bits(out, 63), high - low) + low, out.dtype)


@rule_for("exponential")
def _exponential(out: TensorType, x: Value, rate: float = 1) -> Value:
    """The result is never zero, because the Gumbel trick takes its logarithm."""
    draw = apply("log1p", -_uniform(_wide(out))) / -rate
    return overwritten(x, build.cast(apply("max", draw, torch.finfo(out.dtype).tiny), out.dtype))


@rule_for("bernoulli")
def _bernoulli(out: TensorType, x: Value, p: Operand | None = None) -> Value:
    chance = conform(x if p is None else p, _wide(out))
    return overwritten(x, build.cast(_uniform(_wide(out)) < chance, out.dtype))

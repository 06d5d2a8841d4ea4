"""Transposes in which a zero of the cotangent stands for no gradient, and so makes no NaN.

    ys = [x.sqrt() for x in xs]; return ys[3]

Eager never runs the backward of the other square roots, whose slopes may be infinite. Compiled,
the list is one tensor, and the rows of its cotangent that were not picked are zeros. So here

    g * slope     becomes     select(g == 0 and isnan(g * slope), 0, g * slope)

Only what is not finite is replaced, as a higher derivative may need the slope even where g is zero.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch

from tritongrad.ir import Function, Value, build
from tritongrad.ir.nodes import walk


def of_product(product: Value, g: Value) -> Value:
    """For `g` times or over a slope."""
    return _without_nan(product, build.equal(g, 0))


def of_matmul(product: Value, g: Value, is_right: bool) -> Value:
    """For a matmul of which `g` is the left or the right operand."""
    summed = [g.rank - 2 if is_right else g.rank - 1]
    return _without_nan(product, build.spread(_all_zero(g, summed), product.shape, summed))


def of_factor(factor: Value, g: Value, is_right: bool) -> Value:
    """For the other operand of such a matmul, so that its result is still that of a `dot`."""
    free = [g.rank - 1 if is_right else g.rank - 2]
    is_absent = build.spread(_all_zero(g, free), factor.shape, free)
    return build.select(is_absent & ~(build.apply("abs", factor) < math.inf), 0, factor)


def of_call(gradient: Value, cotangents: Sequence[Value]) -> Value:
    """For what an opaque backward has made of the `cotangents`, which count as one."""
    if any(x.dtype.is_complex for x in (gradient, *cotangents)):
        return gradient
    is_absent = functools.reduce(operator.and_, [_all_zero(g, range(g.rank)) for g in cotangents])
    return _without_nan(gradient, build.broadcast(is_absent, gradient.shape, ()))


def is_used_in(backward: Function) -> bool:
    """If so, the gradient of `backward` itself sends zeros to the same unused values."""
    return any(op.name == "ne" and op.operands[0] is op.operands[1] for op in walk(backward.ops))


def _without_nan(x: Value, is_absent: Value) -> Value:
    return build.select(is_absent & build.apply("ne", x, x), 0, x)


def _all_zero(g: Value, axes: Sequence[int]) -> Value:
    nonzero = build.cast(build.apply("ne", g, 0), torch.int32)
    return build.equal(build.reduce("sum", nonzero, axes) if axes else nonzero, 0)

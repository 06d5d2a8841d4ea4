"""Keep the unused rows of a gradient from turning into NaN.

    ys = [x.sqrt() for x in xs]; return ys[3]

Eager never runs the backward of the other square roots, whose slopes may be infinite. Compiled,
the list is one tensor, and the unused rows of its cotangent are zeros. So in such a loop

    g * slope     becomes     select(g == 0 and isnan(g * slope), 0, g * slope)

Only what is not finite is replaced: a higher derivative may need the slope even where g is zero.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch

from tritongrad.ir import Function, Value, build
from tritongrad.ir.nodes import walk


def mask_product(product: Value, g: Value) -> Value:
    """`product` is the cotangent `g`, multiplied or divided by a slope."""
    return _replace_nan(product, build.equal(g, 0))


def mask_matmul(product: Value, g: Value, g_is_right: bool) -> Value:
    """`product` is a matmul that has the cotangent `g` as one operand."""
    contracted = [g.rank - 2 if g_is_right else g.rank - 1]
    return _replace_nan(product, build.spread(_all_zero(g, contracted), product.shape, contracted))


def mask_matmul_factor(factor: Value, g: Value, g_is_right: bool) -> Value:
    """Mask the other operand of such a matmul, where the result has to remain a bare `dot`."""
    free = [g.rank - 1 if g_is_right else g.rank - 2]
    is_unused = build.spread(_all_zero(g, free), factor.shape, free)
    return build.select(is_unused & ~(build.apply("abs", factor) < math.inf), 0, factor)


def mask_call(gradient: Value, cotangents: Sequence[Value]) -> Value:
    """`gradient` comes from an opaque backward. It is masked only if all `cotangents` are zero."""
    if any(x.dtype.is_complex for x in (gradient, *cotangents)):
        return gradient
    is_unused = functools.reduce(operator.and_, [_all_zero(g, range(g.rank)) for g in cotangents])
    return _replace_nan(gradient, build.broadcast(is_unused, gradient.shape, ()))


def is_used_in(backward: Function) -> bool:
    """Whether `backward` has such masks. Its own gradient then has the same unused rows."""
    return any(op.name == "ne" and op.operands[0] is op.operands[1] for op in walk(backward.ops))


def _replace_nan(x: Value, is_unused: Value) -> Value:
    return build.select(is_unused & build.is_nan(x), 0, x)


def _all_zero(g: Value, axes: Sequence[int]) -> Value:
    nonzero = build.cast(build.apply("ne", g, 0), torch.int32)
    return build.equal(build.reduce("sum", nonzero, axes), 0)

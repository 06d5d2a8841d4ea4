"""What the kernels of this package share."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def exp(x):
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid(x):
    return libdevice.fast_dividef(1.0, 1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x):
    """libdevice's two formulas, with a select in place of its branch."""
    s = x * x
    p = ((0.015739683 * s - 0.052303962) * s + 0.13315298) * s - 0.33332768
    return tl.where(tl.abs(x) < 0.6, p * s * x + x, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def lanes(n: tl.constexpr):
    """Triton is not told that these are contiguous, so it gives threads to a tile's last axes,
    one element each, and keeps the first axes in each thread's registers."""
    return tl.max_contiguous(tl.arange(0, n), 1)


@triton.jit
def spread(x):
    """A vector as a tile [terms, 1, 4]: each of four neighbouring threads holds a quarter of it."""
    return tl.trans(tl.reshape(x, (4, x.shape[0] // 4)))[:, None, :]


@triton.jit
def total(x):
    return tl.sum(tl.sum(x, 0), 1)


@triton.jit
def pack(a, b, c, d):
    """Each of the four neighbours stores one of four vectors, so no store changes a layout."""
    q = lanes(4)[None, :]
    return tl.where(
        q < 2, tl.where(q == 0, a[:, None], b[:, None]), tl.where(q == 2, c[:, None], d[:, None])
    )

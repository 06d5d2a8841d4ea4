"""Functions of a float32 that a loop often waits for, as device functions with no branch.

libdevice's `tanh`, `log1p` and `pow` branch, so a thread's elements go through them one after
another. `tl.sigmoid` spends most of its instructions on subnormals that cannot change its result.
Here each is one or two approximate instructions, and a few exact ones.
"""

from __future__ import annotations

from tritongrad.compat.triton.triton_backend import COMPILES_TO_PTX

# The most that a result is off, in units of its last place, if each approximate instruction is as
# far off as the PTX manual allows. tests/codegen/test_formulas.py holds them to this.
MAX_ULPS = {"tanh": 4, "sigmoid": 13, "log1p": 4, "pow": 16}

# The constant exponents that `half_power32` is for, and the whole part of each.
HALF_POWERS = {sign * (whole + 0.5): sign * whole for sign in (1, -1) for whole in (1, 2, 3)}


def _one_instruction(name: str, instruction: str, elsewhere: str) -> str:
    """Triton's own functions keep subnormals, for which each needs three more instructions."""
    return f"""\
def {name}(x):
    if {COMPILES_TO_PTX}:
        y = tl.inline_asm_elementwise("{instruction} $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = {elsewhere}
    return y
"""


# Near zero, x * (1 + x^2 * p(x^2)), which keeps subnormals and the sign of zero. Elsewhere,
# 1 - 2 / (1 + exp(2|x|)) with the sign of x.
_TANH = """\
def tanh32(x):
    square = x * x
    p = tl.fma(tl.fma(square, 0.015739683, -0.052303962), square, 0.13315298)
    p = tl.fma(p, square, -0.33332768)
    near_zero = x * tl.fma(p, square, 1.0)
    sign = ((x.to(tl.int32, bitcast=True) & -0x80000000) | 0x3F800000).to(tl.float32, bitcast=True)
    gap = rough_reciprocal(tl.fma(rough_exp2(tl.abs(x) * 2.88539), 0.5, 0.5))
    return tl.where(tl.abs(x) < 0.6, near_zero, tl.fma(gap, sign * -1.0, sign))
"""

# 1 / (1 + exp(-x)), as torch computes it. `excess` is what rounding added to the exponent, which
# would otherwise cost about |x| ulps. Both sides of the quotient are divided by 16, so that the
# reciprocal is never subnormal, and only the last product can be.
_SIGMOID = """\
def sigmoid32(x):
    exponent = x * -1.442695
    excess = tl.fma(exponent, 0.6931472, x)
    scale = tl.where(tl.abs(x) < 128.0, tl.fma(excess, -0.0625, 0.0625), 0.0625)
    return rough_reciprocal(tl.fma(rough_exp2(exponent), scale, 0.0625)) * 0.0625
"""

# The logarithm of the rounded sum, and a first-order term for what the rounding lost.
_LOG1P = """\
def log1p32(x):
    total = 1.0 + x
    lost = (x - (total - 1.0)) * rough_reciprocal(total)
    return tl.where(total == 1.0, x, tl.log(total) + tl.where(lost == lost, lost, 0.0))
"""

# As in an inverse-square law. Where the reciprocal would be subnormal or overflow, the power is
# zero or infinite anyway. `pow` takes no notice of the sign of a zero or an infinity.
_HALF_POWER = """\
def half_power32(x, whole: tl.constexpr):
    base = tl.where(x == float("-inf"), float("inf"), x)
    if whole < 0:
        power, factor = tl.rsqrt(base), rough_reciprocal(base)
    else:
        power, factor = tl.sqrt_rn(base), base
    for _ in tl.static_range(-whole if whole < 0 else whole):
        power = power * factor
    return tl.abs(power)
"""

HELPERS = {
    "rough_exp2": _one_instruction("rough_exp2", "ex2.approx.ftz.f32", "tl.exp2(x)"),
    "rough_reciprocal": _one_instruction("rough_reciprocal", "rcp.approx.ftz.f32", "1.0 / x"),
    "tanh32": _TANH,
    "sigmoid32": _SIGMOID,
    "log1p32": _LOG1P,
    "half_power32": _HALF_POWER,
}

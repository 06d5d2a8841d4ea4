"""How Triton spells each elementwise op and constant."""

from __future__ import annotations

import math

import numpy as np
import torch

from tritongrad import triton_faults
from tritongrad.ir.interpreter import HASH_INCREMENT, HASH_ROUNDS
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.ops import FLOAT_FUNCTIONS

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "quot": "//", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_BUILT_IN = ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "floor", "ceil", "sigmoid", "abs")
_ANY_DTYPE = {
    **{name: f"libdevice.{name}({{}})" for name in FLOAT_FUNCTIONS},
    **{name: f"tl.{name}({{}})" for name in _BUILT_IN},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in INFIX.items()},
    "select": "tl.where({}, {}, {})",
    "not": "~{}",
    "hash": "splitmix({}, {})",
    "round_to_tf32": "round_to_tf32({})",
}
_INTEGER = {
    "neg": "-{}",
    "rem": "{} % {}",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
}
_FLOAT64 = {
    "neg": triton_faults.negated("{}"),
    "div": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "1.0 / tl.sqrt({})",
    "round": "libdevice.nearbyint({})",
    "rem": "libdevice.fmod({}, {})",
    "pow": "libdevice.pow({}, {})",
    "atan2": "libdevice.atan2({}, {})",
    "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
}
# The plain forms are approximate in float32, so that 6 / 3 need not be 2.
_FLOAT32 = _FLOAT64 | {
    "div": "tl.div_rn({}, {})",
    "sqrt": "tl.sqrt_rn({})",
    "rsqrt": "tl.rsqrt({})",
}

_MIXING = "".join(
    f"    z = (z ^ (z >> {shift})) * tl.full([], {multiplier % 2**64:#x}, tl.uint64)\n"
    for shift, multiplier in HASH_ROUNDS
)
_KEEPS_NAN = (
    "    return tl.{0}(x, axis) + tl.sum(tl.where(x == x, -0.0, x), axis)  # tl.{0} drops NaN\n"
)

_TRIPS_BETWEEN_POLLS = 1024  # of the flag that stops a `while`

# Device functions, each printed above the kernels that call it.
HELPERS = {
    **triton_faults.HELPERS,
    # One thread does a scalar atomic and tells the others, so all leave the loop on the same trip.
    "may_go_on": (
        "def may_go_on(stop_ptr, trips):\n"
        "    stop = tl.full([], 0, tl.int32)\n"
        f"    if (trips & {_TRIPS_BETWEEN_POLLS - 1}) == 0:\n"
        '        stop = tl.atomic_or(stop_ptr, 0, sem="relaxed")\n'
        "    return stop == 0\n"
    ),
    "amax": "def amax(x, axis: tl.constexpr):\n" + _KEEPS_NAN.format("max"),
    "amin": "def amin(x, axis: tl.constexpr):\n" + _KEEPS_NAN.format("min"),
    "multiply": "def multiply(a, b):\n    return a * b\n",
    "splitmix": (
        "def splitmix(key, counter):\n"
        f"    step = tl.full([], {HASH_INCREMENT % 2**64:#x}, tl.uint64)\n"
        f"    z = key.to(tl.uint64) + (counter + 1).to(tl.uint64) * step\n{_MIXING}"
        "    return z.to(tl.int64)\n"
    ),
}


def template(op: str, dtype: torch.dtype) -> str:
    if (op, dtype) == ("not", torch.uint8):  # the interpreter cannot make an unsigned -1
        return "{} ^ 255"
    special = {torch.float32: _FLOAT32, torch.float64: _FLOAT64}.get(dtype, _INTEGER)
    return special.get(op) or _ANY_DTYPE[op]


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def _as_float32(value: Scalar) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(value)


def literal(value: Scalar, dtype: torch.dtype) -> str | None:
    """A bare number, where Triton reads it as this very value beside a tensor of `dtype`."""
    if dtype in (torch.int32, torch.int64):
        return str(int(value)) if abs(value) < 2**31 else None
    single = _as_float32(value)
    is_normal = np.finfo(np.float32).tiny <= abs(single) < math.inf or str(single) == "0.0"
    if dtype == torch.float32 and is_normal:
        return str(single)
    return (
        repr(float(value))
        if dtype == torch.float64 and is_normal and float(single) == value
        else None
    )


def full(value: Scalar, dtype: torch.dtype, shape: list[int]) -> str:
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {int(value)}, {type_name(dtype)})"
    number = float(_as_float32(value) if dtype == torch.float32 else value)
    if math.isfinite(number) and str(number) != "-0.0":
        return f"tl.full({shape}, {literal(number, dtype) or repr(number)}, {type_name(dtype)})"
    if not math.isfinite(number):
        return f'tl.full({shape}, float("{number}"), {type_name(dtype)})'
    return triton_faults.negative_zero(dtype, shape)

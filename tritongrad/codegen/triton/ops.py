"""Elementwise ops, literals and device functions in Triton."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np
import torch

from tritongrad.codegen.triton import formulas
from tritongrad.compat.triton import triton_faults
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.splitmix import HASH_INCREMENT, HASH_ROUNDS


class ByDtype(NamedTuple):
    """The templates of an op that is written differently for some dtypes."""

    floats: str
    integers: str = ""
    float32: str = ""  # if that differs from `floats`


INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "quot": "//", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_BUILT_IN = ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "floor", "ceil", "abs")
_IN_LIBDEVICE = (
    *("expm1", "log10", "tan", "asin", "acos", "atan", "sinh", "cosh"),
    *("asinh", "acosh", "atanh", "erfc", "erfinv", "trunc"),
)
_KEEPING_NAN = "propagate_nan=tl.PropagateNan.ALL"

# Each elementwise op as a template for `str.format`. A new op needs one entry.
TEMPLATES: dict[str, str | ByDtype] = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in INFIX.items()},
    **{name: f"tl.{name}({{}})" for name in _BUILT_IN},
    **{name: f"libdevice.{name}({{}})" for name in _IN_LIBDEVICE},
    "round": "libdevice.nearbyint({})",
    "pow": "libdevice.pow({}, {})",
    "atan2": "libdevice.atan2({}, {})",
    "not": "~{}",
    "hash": "splitmix({}, {})",
    "select": "tl.where({}, {}, {})",
    "round_to_tf32": "round_to_tf32({})",
    "neg": ByDtype(triton_faults.negated("{}"), integers="-{}"),
    "rem": ByDtype("libdevice.fmod({}, {})", integers="{} % {}"),
    "max": ByDtype(f"tl.maximum({{}}, {{}}, {_KEEPING_NAN})", integers="tl.maximum({}, {})"),
    "min": ByDtype(f"tl.minimum({{}}, {{}}, {_KEEPING_NAN})", integers="tl.minimum({}, {})"),
    "tanh": ByDtype("libdevice.tanh({})", float32="tanh32({})"),
    "log1p": ByDtype("libdevice.log1p({})", float32="log1p32({})"),
    "sigmoid": ByDtype("tl.sigmoid({})", float32="sigmoid32({})"),
    # In float32 the plain forms of these two are approximate, so that 6 / 3 need not be 2.
    "div": ByDtype("{} / {}", float32="tl.div_rn({}, {})"),
    "sqrt": ByDtype("tl.sqrt({})", float32="tl.sqrt_rn({})"),
    "rsqrt": ByDtype("1.0 / tl.sqrt({})", float32="tl.rsqrt({})"),
}


def template(op: str, dtype: torch.dtype) -> str:
    if (op, dtype) == ("not", torch.uint8):  # the interpreter cannot make an unsigned -1
        return "{} ^ 255"
    if isinstance(entry := TEMPLATES[op], str):
        return entry
    if dtype == torch.float32 and entry.float32:
        return entry.float32
    return entry.floats if dtype.is_floating_point else entry.integers


_MIXING = "".join(
    f"    z = (z ^ (z >> {shift})) * tl.full([], {multiplier % 2**64:#x}, tl.uint64)\n"
    for shift, multiplier in HASH_ROUNDS
)
_ITERATIONS_BETWEEN_POLLS = 1024  # of the flag that stops a `while`
_SELDOM_RUN = {"read_flag"}  # device functions that stay out of their loop's code

# Device functions, each printed above the kernels that call it.
HELPERS = {
    **triton_faults.HELPERS,
    **formulas.HELPERS,
    # One thread does a scalar atomic and tells the others, so that all leave the loop together.
    "read_flag": 'def read_flag(ptr):\n    return tl.atomic_or(ptr, 0, sem="relaxed")\n',
    "may_go_on": (
        "def may_go_on(stop_ptr, iteration):\n"
        "    stop = tl.full([], 0, tl.int32)\n"
        f"    if (iteration & {_ITERATIONS_BETWEEN_POLLS - 1}) == 0:\n"
        "        stop = read_flag(stop_ptr)\n"
        "    return stop == 0\n"
    ),
    "maximum": f"def maximum(a, b):\n    return tl.maximum(a, b, {_KEEPING_NAN})\n",
    "minimum": f"def minimum(a, b):\n    return tl.minimum(a, b, {_KEEPING_NAN})\n",
    # One thread does the atomics. The barriers around them extend its release and its acquire to
    # the accesses of the program's other threads. The counter only grows, so it needs no reset.
    "grid_barrier": (
        "def grid_barrier(counter_ptr, number):\n"
        "    tl.debug_barrier()\n"
        '    tl.atomic_add(counter_ptr, 1, sem="release", scope="gpu")\n'
        "    everyone = number * tl.num_programs(0)\n"
        '    while tl.atomic_add(counter_ptr, 0, sem="acquire", scope="gpu") < everyone:\n'
        "        pass\n"
        "    tl.debug_barrier()\n"
    ),
    "multiply": "def multiply(a, b):\n    return a * b\n",
    "splitmix": (
        "def splitmix(key, counter):\n"
        f"    step = tl.full([], {HASH_INCREMENT % 2**64:#x}, tl.uint64)\n"
        f"    z = key.to(tl.uint64) + (counter + 1).to(tl.uint64) * step\n{_MIXING}"
        "    return z.to(tl.int64)\n"
    ),
}


def helpers_for(code: str) -> list[str]:
    """The source of each device function that `code` needs, directly or through another."""
    needed, unread = set[str](), [code]
    while unread:
        new = (HELPERS.keys() & re.findall(r"(?<![\w.])\w+", unread.pop())) - needed
        needed |= new
        unread += [HELPERS[name] for name in new]
    return [
        f"@triton.jit{'(noinline=True)' if name in _SELDOM_RUN else ''}\n{text}"
        for name, text in HELPERS.items()
        if name in needed
    ]


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def _as_float32(value: Scalar) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(value)


def literal(value: Scalar, dtype: torch.dtype) -> str | None:
    """A bare number, if Triton reads that as exactly `value` beside a tensor of `dtype`."""
    if dtype in (torch.int32, torch.int64):
        return str(int(value)) if abs(value) < 2**31 else None
    single = _as_float32(value)
    if not (np.finfo(np.float32).tiny <= abs(single) < math.inf or str(single) == "0.0"):
        return None
    if dtype == torch.float32:
        return str(single)
    return repr(float(value)) if dtype == torch.float64 and float(single) == value else None


def full(value: Scalar, dtype: torch.dtype, shape: list[int]) -> str:
    """A tile, or a scalar, with `value` in every lane."""
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {int(value)}, {type_name(dtype)})"
    number = float(_as_float32(value) if dtype == torch.float32 else value)
    if not math.isfinite(number):
        return f'tl.full({shape}, float("{number}"), {type_name(dtype)})'
    if str(number) == "-0.0":
        return triton_faults.negative_zero(dtype, shape)
    return f"tl.full({shape}, {literal(number, dtype) or repr(number)}, {type_name(dtype)})"

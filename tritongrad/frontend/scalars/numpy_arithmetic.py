"""NumPy's ufuncs on symbolic scalars.

Unlike Python's arithmetic, NumPy's raises nothing, and computes in the dtype of its operands:

    NumPy                       IR
    np.log(x.item())            log %x, in f64, which is -inf at 0
    np.float32(0.1) * t         mul 0.1, cast(%t), in f32

A result is held in 64 bits, as every symbolic scalar is, beside its NumPy class.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritongrad.frontend.aten.rules import RULES
from tritongrad.frontend.state.host_values import BOOLS, NUMBERS
from tritongrad.ir import TensorType, Value, build

_SAME_NAME = (
    *("add", "floor_divide", "remainder", "fmod", "maximum", "minimum", "sign", "hypot"),
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "isnan"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_not"),
)
# The ufunc for each ATen operator.
UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"neg": np.negative, "abs": np.absolute, "round": np.rint, "bitwise_not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_OPERATORS = {ufunc: name for name, ufunc in UFUNCS.items()} | {np.fabs: "abs"}
_FORMULAS: dict[np.ufunc, Callable[[Value], Value]] = {
    np.square: lambda x: x * x,
    np.isinf: lambda x: build.apply("abs", build.cast(x, torch.float64)) >= math.inf,
    np.isfinite: lambda x: build.apply("abs", build.cast(x, torch.float64)) < math.inf,
}


def dtype_of(cls: Any) -> torch.dtype:
    """Torch's dtype for a NumPy class or dtype."""
    return getattr(torch, np.dtype(cls).name)  # type: ignore[no-any-return]


def compute(
    ufunc: np.ufunc, examples: Sequence[Any], values: Callable[[TensorType], list[Value]]
) -> tuple[Value, type] | None:
    """Emit `ufunc`. Returns the result and its NumPy class, or None if it cannot be compiled.

    `examples` are numbers of the operands' classes, and `values` gives the operands at a type.
    """
    if ufunc not in _OPERATORS and ufunc not in _FORMULAS:
        return None
    with np.errstate(all="ignore"):
        cls = type(ufunc(*examples))
    if cls not in NUMBERS:
        return None
    out = TensorType(dtype_of(cls))
    xs = values(TensorType(dtype_of(np.result_type(*examples))) if cls in BOOLS else out)
    if ufunc in _FORMULAS:
        return _FORMULAS[ufunc](*xs), cls
    rule = RULES[f"aten.{_OPERATORS[ufunc]}"]
    if ufunc in (np.floor_divide, np.remainder, np.fmod) and not out.dtype.is_floating_point:
        is_zero = build.equal(xs[1], 0)
        return build.select(is_zero, 0, rule(out, xs[0], build.select(is_zero, 1, xs[1]))), cls
    result = rule(out, *xs)
    return None if result is NotImplemented else (result, cls)

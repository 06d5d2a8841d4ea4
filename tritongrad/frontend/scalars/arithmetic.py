"""Arithmetic on symbolic scalars, where Python's differs from torch's.

Python raises where torch returns inf or NaN, and its integers do not wrap. So each operation is
torch's rule for the same operator, plus checks:

    Python          IR
    1 / t           check t != 0 (ZeroDivisionError); div 1, t
    math.log(t)     check not t <= 0 (ValueError); log t
    p * t           mul p, t, which checks/integer_overflow.py examines later
"""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritongrad.frontend.aten.rules import RULES
from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import TensorType, Value, build
from tritongrad.ir.build import apply, equal
from tritongrad.ir.errors import NumberLimitError

_DOMAIN = "math domain error"
# `x % m` becomes `x & (m - 1)` for a power of two from this one on. A mask is right even if `x` has
# wrapped, so it needs no check for overflow.
_LEAST_MASKED = 256
# Python's own function for each ATen operator that a special method applies.
PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(python, name) for name in ("add", "sub", "mul", "pow", "neg", "abs")},
    **{name: getattr(python, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"bitwise_{name}": getattr(python, f"__{name}__") for name in ("and", "or", "xor")},
    **{"div": python.truediv, "floor_divide": python.floordiv, "remainder": python.mod},
    **{"__lshift__": python.lshift, "__rshift__": python.rshift, "bitwise_not": python.invert},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round},
}


class Arithmetic:
    def __init__(self, sites: frozenset[LoopSite]) -> None:
        """`sites` are the loops whose unrolling would make the operands known to Python."""
        self.sites = sites

    def forbid(self, fails: Value, error: type[Exception], message: str) -> None:
        """Raise `error` at run time if `fails` is true."""
        emit.require(~fails, error, message, self.sites)

    def compute(self, operator: str, out: TensorType, xs: Sequence[Value]) -> Any:
        """Emit `operator`, which is an ATen name or "math.pow", with Python's checks.

        Returns NotImplemented if it cannot be compiled, so that Python needs the operands' values.
        """
        self.check_operands(operator, *xs)
        if xs[0].dtype == torch.int64 and (result := self.on_integers(operator, *xs)):
            return result
        result = RULES[f"aten.{operator.removeprefix('math.')}"](out, *xs)
        if operator in ("exp", "pow", "math.pow") and out.dtype == torch.float64:
            fails = _is_infinite(result)
            for x in (x for x in xs if x.constant is None):
                fails &= ~_is_infinite(x)
            if all(math.isfinite(x.constant or 0) for x in xs):
                self.forbid(fails, OverflowError, "math range error")
        return result

    def check_operands(self, operator: str, x: Value, y: Value | None = None) -> None:
        match operator:
            case "div" | "floor_divide" | "remainder" if y and not y.constant:
                self.forbid(equal(y, 0), ZeroDivisionError, "division by zero")
            case "__lshift__" | "__rshift__" if y and (y.constant is None or y.constant < 0):
                self.forbid(y < 0, ValueError, "negative shift count")
            case "log" | "log2" | "log10":
                self.forbid(x <= 0, ValueError, _DOMAIN)
            case "log1p":
                self.forbid(x <= -1, ValueError, _DOMAIN)
            case "sqrt":
                self.forbid(x < 0, ValueError, _DOMAIN)
            case "sin" | "cos" | "tan":
                self.forbid(_is_infinite(x), ValueError, _DOMAIN)
            case "pow" | "math.pow" if y and x.dtype == torch.float64:
                self.check_power(x, y, is_math=operator == "math.pow")

    def check_power(self, x: Value, y: Value, is_math: bool) -> None:
        if x.constant is not None and x.constant > 0:
            return
        if y.constant is None or y.constant < 0:
            error = ValueError if is_math else ZeroDivisionError
            message = _DOMAIN if is_math else "0.0 cannot be raised to a negative power"
            self.forbid(equal(x, 0) & (y < 0) & (y > -math.inf), error, message)
        if y.made_by("cast") or (y.constant is not None and not y.constant % 1):
            return  # a whole exponent cannot give a complex result
        fails = (x < 0) & (x > -math.inf) & (apply("floor", y) < y)
        if is_math:
            self.forbid(fails, ValueError, _DOMAIN)
        else:
            build.check(~fails, NumberLimitError, "a power of a negative number is complex")

    def on_integers(self, operator: str, x: Value, y: Value | None = None) -> Value | None:
        """Emit an integer operation that could wrap, or return None to use torch's rule."""
        known = y.constant if y else None
        match operator:
            case "add" | "sub" | "mul" if y:
                return self.unbounded(apply(operator, x, y))
            case "pow" if isinstance(known, int) and 0 < known <= 8:
                power = x
                for _ in range(known - 1):
                    power = self.unbounded(power * x)
                return power
            case "__lshift__" if y:
                part = apply("shl", 1, apply("min", y, 62))
                rest = build.select(y > 62, build.size(4), 1)  # enough to overflow
                return self.unbounded(self.unbounded(x * part) * rest)
            case "remainder" if isinstance(known, int) and known >= _LEAST_MASKED:
                return None if known & (known - 1) else x & (known - 1)
        return None

    def unbounded(self, result: Value) -> Value:
        """Record that `result` is a Python integer, and so must not wrap."""
        active().checks.python_integers[result] = self.sites
        return result

    def to_integer(self, x: Value) -> Value:
        """`int(x)`, for a float."""
        x = build.cast(x, torch.float64)
        self.forbid(build.is_nan(x), ValueError, "cannot convert float NaN to integer")
        self.forbid(_is_infinite(x), OverflowError, "cannot convert float infinity to integer")
        fits = apply("abs", x) < 2.0**63
        build.check(fits, NumberLimitError, "a Python integer does not fit in 64 bits")
        return build.cast(x, torch.int64)


def operand_class(operator: str, wide: type, operands: Sequence[int | float | Value]) -> type:
    """The class that `operator` computes in, given that the operands' widest class is `wide`."""
    if wide is not int:
        return wide
    if operator in ("lt", "le", "gt", "ge") and any(map(is_too_wide, operands)):
        return float  # as in `count < 10**20`
    if operator == "pow":  # a negative power is a fraction
        power = operands[1]
        most = emit.known_ranges().of(power).high if isinstance(power, Value) else power
        return float if most < 0 else int
    return int


def is_too_wide(x: object) -> bool:
    """Whether `x` is a Python integer that does not fit in 64 bits."""
    return isinstance(x, int) and not -(2**63) <= x < 2**63


def _is_infinite(x: Value) -> Value:
    return apply("abs", x) >= math.inf

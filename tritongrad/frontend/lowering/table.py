"""The table of lowering rules, and helpers for torch's implicit broadcasting and promotion.

A rule takes the type of the operator's first result, then its arguments with IR values in the
place of tensors. It returns the result or results, or NotImplemented to leave the call to torch.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tritongrad.frontend.tracer import active
from tritongrad.ir import Dim, Size, TensorType, Value, build
from tritongrad.ir.nodes import Operand
from tritongrad.ir.types import compute_dtype

Rule = Callable[..., Any]
F = TypeVar("F", bound=Rule)

RULES: dict[str, Rule] = {}  # by operator name, such as "aten.add"; overloads share a rule


def lowers(*names: str) -> Callable[[F], F]:
    def register(rule: F) -> F:
        RULES.update({name if "." in name else f"aten.{name}": rule for name in names})
        return rule

    return register


def takes(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a rule has a parameter for each argument. Torch adds overloads that have more."""
    out = [] if hasattr(rule, "__wrapped__") else [None]  # a pointwise formula does not get it
    try:
        inspect.signature(rule).bind(*out, *args, **kwargs)
    except TypeError:
        return False
    return True


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The IR has no arithmetic on bools, and half types compute in float32."""
    return torch.int32 if dtype == torch.bool else compute_dtype(dtype)


def conform(x: Operand | Dim, type: TensorType) -> Value:
    """A tensor, number or size, cast and broadcast to `type`."""
    x = build.size(x) if isinstance(x, Size) else x
    if isinstance(x, Value):
        x = active().staging.scalars.get(x, x)  # a Python number is not rounded to a tensor's dtype
        return build.expand(build.cast(x, type.dtype), type.shape)
    return build.constant(x, type)


def widened(x: Value, dtype: torch.dtype) -> Value:
    """`x` as an operator with results of `dtype` computes on it."""
    return build.cast(build.cast(x, dtype), arithmetic_dtype(dtype))


def overwritten(old: Value, new: Value) -> Value:
    """`new`, through which `old` gets a gradient of zeros, as in torch, and not None."""
    return build.select(build.constant(True, new.type.with_dtype(torch.bool)), new, old)


def pointwise(*names: str, operands: int = 1) -> Callable[[F], F]:
    """Register a formula whose first `operands` arguments it gets promoted and broadcast."""

    def register(formula: F) -> F:
        @lowers(*names)
        @functools.wraps(formula)
        def rule(out: TensorType, *args: Any, **kwargs: Any) -> Any:
            wide = out.with_dtype(arithmetic_dtype(out.dtype))
            values = [x if x is None else conform(x, wide) for x in args[:operands]]
            result = formula(*values, *args[operands:], **kwargs)
            return result if result is NotImplemented else build.cast(result, out.dtype)

        return formula

    return register


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def length(x: Value, axis: int) -> int:
    """For a rule that cannot do with a symbolic size."""
    return active().sizes.constant(x.shape[axis])

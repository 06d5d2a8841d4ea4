"""The table of rules for ATen operators, and helpers for torch's broadcasting and promotion.

A rule takes the type of the operator's first result, and then the operator's arguments, with IR
values instead of tensors. It returns the result or results, or NotImplemented to leave the call to
torch. For an elementwise operator, `pointwise` promotes and broadcasts the operands:

    @rule_for("expand")                     @pointwise("relu")
    def _expand(out, x, *_):                def _relu(x):
        return build.expand(x, out.shape)       return select(x <= 0, 0, x)

A rule needs no gradient of its own, since autodiff differentiates the ops that it emits. But the
gradient of those must match torch's, including at kinks and infinities.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Size, TensorType, Value, build
from tritongrad.ir.nodes import Operand
from tritongrad.ir.types import compute_dtype

Rule = Callable[..., Any]
F = TypeVar("F", bound=Rule)

RULES: dict[str, Rule] = {}  # by operator name, such as "aten.add"; overloads share a rule


def rule_for(*names: str) -> Callable[[F], F]:
    """Register a rule for the operators `names`, which are in `aten` unless they have a dot."""

    def register(rule: F) -> F:
        for name in (name if "." in name else f"aten.{name}" for name in names):
            assert name not in RULES, f"{name} has two rules. An op's definition counts as one."
            RULES[name] = rule
        return rule

    return register


def takes(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `rule` accepts these arguments. A newer torch may add an overload with more."""
    out = [] if hasattr(rule, "__wrapped__") else [None]  # a `pointwise` formula has no `out`
    try:
        inspect.signature(rule).bind(*out, *args, **kwargs)
    except TypeError:
        return False
    return True


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: int32 for bools, and float32 for half-precision floats."""
    return torch.int32 if dtype == torch.bool else compute_dtype(dtype)


def conform(x: Operand | Dim, type: TensorType) -> Value:
    """A tensor, number or size, cast and broadcast to `type`."""
    x = build.size(x) if isinstance(x, Size) else x
    if isinstance(x, Value):
        # a symbolic scalar keeps its full precision
        x = active().scalars.by_operand.get(x, x)
        return build.expand(build.cast(x, type.dtype), type.shape)
    return build.constant(x, type)


def widened(x: Value, dtype: torch.dtype) -> Value:
    """`x`, cast to `dtype` and then to the dtype that arithmetic on `dtype` is done in."""
    return build.cast(build.cast(x, dtype), arithmetic_dtype(dtype))


def overwritten(old: Value, new: Value) -> Value:
    """`new`, with a dependence on `old` that gives `old` a gradient of zeros and not None.

    Torch does that for a tensor that is overwritten.
    """
    return build.select(build.constant(True, new.type.with_dtype(torch.bool)), new, old)


def pointwise(*names: str, operands: int = 1) -> Callable[[F], F]:
    """Register an elementwise formula. Its first `operands` arguments arrive broadcast to the
    result's shape and cast to its arithmetic dtype, and what it returns is cast back.
    """

    def register(formula: F) -> F:
        @rule_for(*names)
        @functools.wraps(formula)
        def rule(out: TensorType, *args: Any, **kwargs: Any) -> Any:
            wide = out.with_dtype(arithmetic_dtype(out.dtype))
            values = [x if x is None else conform(x, wide) for x in args[:operands]]
            result = formula(*values, *args[operands:], **kwargs)
            return result if result is NotImplemented else build.cast(result, out.dtype)

        return formula

    return register


def axis_of(x: Value, dim: int) -> int:
    """Torch's `dim`, which may be negative, as an axis of `x`."""
    return dim % max(x.rank, 1)


def length(x: Value, axis: int) -> int:
    """The size of an axis as an int, for a rule that cannot work with a symbolic size."""
    return active().sizes.constant(x.shape[axis])

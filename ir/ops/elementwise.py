"""Ops that compute each element from the operands' elements at the same position.

Their operands have one shape: the IR has no implicit broadcasting, and no implicit casts.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritongrad.ir.errors import VerifyError
from tritongrad.ir.nodes import Op
from tritongrad.ir.ops.axis_maps import SAME_AXES
from tritongrad.ir.ops.schema import OpDef, Trait
from tritongrad.ir.ops.type_checks import operand_type, require_types
from tritongrad.ir.splitmix import hash_tensors
from tritongrad.ir.types import TensorType, dtype_kind

_TRAITS = {Trait.ELEMENTWISE, Trait.CHEAP}


@dataclass(frozen=True, eq=False, kw_only=True)
class ArithmeticDef(OpDef):
    """An elementwise op that has no attributes, and whose operands all have one type.

    Kernels hold such an op under its own name, so a target needs only a spelling for it.
    """

    operands: int
    function: Callable[..., Tensor]  # the eager function that defines it
    dtypes: (
        str  # the kinds of dtype that it takes: float, integer, bool, complex, by their initials
    )
    # The torch operators that are exactly this op, once their operands are promoted and broadcast.
    operators: tuple[str, ...]
    # For range analysis: the op on Python's numbers, if it is monotonic in each operand...
    monotonic: Callable[..., Any] | None
    bounds: tuple[float, float] | None  # ... or else the least and the greatest of all its values


def _arithmetic(
    name: str,
    description: str,
    function: Callable[..., Tensor],
    operands: int,
    dtypes: str,
    *traits: Trait,
    operators: tuple[str, ...] = (),
    monotonic: Callable[..., Any] | None = None,
    bounds: tuple[float, float] | None = None,
    conditional_traits: Mapping[Trait, Callable[[Op], bool]] | None = None,
) -> ArithmeticDef:
    def type_rule(op: Op) -> TensorType:
        type = operand_type(op)
        require_types("operands", op.operands, [type] * operands)
        if dtype_kind(type.dtype) not in dtypes:
            raise VerifyError(f"not defined on {type}")
        return type.with_dtype(torch.bool) if Trait.COMPARISON in traits else type

    return ArithmeticDef(
        name,
        description,
        operands=operands,
        type_rule=type_rule,
        evaluate=lambda run, op, *xs: function(*xs),
        traits={*_TRAITS, *traits},
        conditional_traits=conditional_traits or {},
        axes=SAME_AXES,
        function=function,
        dtypes=dtypes,
        operators=operators,
        monotonic=monotonic,
        bounds=bounds,
    )


def _like_torch(
    name: str, operands: int, dtypes: str, *traits: Trait, torch_name: str = "", **options: Any
) -> ArithmeticDef:
    """The op that `torch.<name>` is. Capture turns calls of that operator into it."""
    torch_name = torch_name or name
    options.setdefault("operators", (f"aten.{torch_name}", f"prims.{torch_name}"))
    description, function = f"As `torch.{torch_name}`", getattr(torch, torch_name)
    return _arithmetic(name, description, function, operands, dtypes, *traits, **options)


def _float_function(name: str, *traits: Trait, **options: Any) -> ArithmeticDef:
    return _like_torch(name, 1, "f", Trait.FLOAT_FUNCTION, *traits, **options)


def _with_own_capture(
    name: str, operands: int, dtypes: str, *traits: Trait, **options: Any
) -> ArithmeticDef:
    """For a torch operator that needs a rule in the frontend, as `add` does for its `alpha`."""
    return _like_torch(name, operands, dtypes, *traits, operators=(), **options)


def _select_type(op: Op) -> TensorType:
    type = op.result.type
    require_types("operands", op.operands, [type.with_dtype(torch.bool), type, type])
    return type


OPS = (
    _like_torch("neg", 1, "fi", Trait.LINEAR, Trait.MODULAR, monotonic=operator.neg),
    _like_torch("abs", 1, "fi"),
    _with_own_capture("add", 2, "fic", Trait.LINEAR, Trait.MODULAR, monotonic=operator.add),
    _with_own_capture("sub", 2, "fi", Trait.LINEAR, Trait.MODULAR, monotonic=operator.sub),
    _like_torch("mul", 2, "fi", Trait.BILINEAR, Trait.MODULAR, monotonic=operator.mul),
    _with_own_capture("div", 2, "f"),
    _arithmetic(
        "quot",
        "Integer division that rounds towards zero",
        functools.partial(torch.div, rounding_mode="trunc"),
        2,
        "i",
        Trait.MAY_FAULT,
    ),
    _like_torch(
        "rem",
        2,
        "fi",
        torch_name="fmod",
        conditional_traits={Trait.MAY_FAULT: lambda op: not op.result.dtype.is_floating_point},
    ),
    _like_torch("max", 2, "fi", torch_name="maximum", monotonic=max),
    _like_torch("min", 2, "fi", torch_name="minimum", monotonic=min),
    _with_own_capture("pow", 2, "f"),
    _like_torch("atan2", 2, "f"),
    # Functions of one float.
    _float_function("exp", Trait.EAGER_SAVES_RESULT, monotonic=math.exp),
    _float_function("exp2", Trait.EAGER_SAVES_RESULT),
    _float_function("expm1", Trait.EAGER_SAVES_RESULT),
    _float_function("log", monotonic=math.log),
    _float_function("log2", monotonic=math.log2),
    _float_function("log10", monotonic=math.log10),
    _float_function("log1p", monotonic=math.log1p),
    _float_function("sqrt", Trait.EAGER_SAVES_RESULT, monotonic=math.sqrt),
    _float_function("rsqrt", Trait.EAGER_SAVES_RESULT),
    _float_function("sigmoid", Trait.EAGER_SAVES_RESULT),
    _float_function("sin", bounds=(-1, 1)),
    _float_function("cos", bounds=(-1, 1)),
    _float_function("tan", Trait.EAGER_SAVES_RESULT),
    _float_function("asin"),
    _float_function("acos"),
    _float_function("atan"),
    _float_function("sinh"),
    _float_function("cosh"),
    _float_function("tanh", Trait.EAGER_SAVES_RESULT, bounds=(-1, 1)),
    _float_function("asinh"),
    _float_function("acosh"),
    _float_function("atanh"),
    _float_function("erf"),
    _float_function("erfc"),
    _float_function("erfinv"),
    _float_function("floor", Trait.PIECEWISE_CONSTANT, monotonic=math.floor),
    _float_function("ceil", Trait.PIECEWISE_CONSTANT, monotonic=math.ceil),
    _float_function("trunc", Trait.PIECEWISE_CONSTANT, monotonic=math.trunc),
    _float_function("round", Trait.PIECEWISE_CONSTANT, monotonic=round),
    # Comparisons. `a > b` is written `lt b, a`.
    _with_own_capture("eq", 2, "fib", Trait.COMPARISON),
    _with_own_capture("ne", 2, "fib", Trait.COMPARISON),
    _with_own_capture("lt", 2, "fi", Trait.COMPARISON),
    _with_own_capture("le", 2, "fi", Trait.COMPARISON),
    # Bits.
    _with_own_capture("and", 2, "ib", Trait.MODULAR, torch_name="bitwise_and"),
    _with_own_capture("or", 2, "ib", Trait.MODULAR, torch_name="bitwise_or"),
    _with_own_capture("xor", 2, "ib", Trait.MODULAR, torch_name="bitwise_xor"),
    _with_own_capture("not", 1, "ib", torch_name="bitwise_not"),
    _with_own_capture("shl", 2, "i", torch_name="bitwise_left_shift"),
    _with_own_capture("shr", 2, "i", torch_name="bitwise_right_shift"),
    _arithmetic("hash", "SplitMix64 of a key and a counter", hash_tensors, 2, "i"),
    OpDef(
        "select",
        "The second operand where the first is true, and elsewhere the third",
        operands=3,
        type_rule=_select_type,
        evaluate=lambda run, op, pred, x, y: torch.where(pred, x, y),
        traits={*_TRAITS, Trait.LINEAR},
        axes=SAME_AXES,
    ),
    OpDef(
        "cast",
        "Its operand in the result's dtype",
        operands=1,
        type_rule=lambda op: operand_type(op).with_dtype(op.result.dtype),
        evaluate=lambda run, op, x: x.to(op.result.dtype),
        traits={*_TRAITS, Trait.LINEAR},
        axes=SAME_AXES,
    ),
)

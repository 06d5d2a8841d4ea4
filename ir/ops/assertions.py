"""Ops that raise, at run time, the errors that eager code would raise."""

from __future__ import annotations

import torch
from torch import Tensor

from tritongrad.ir import check_errors
from tritongrad.ir.nodes import Op
from tritongrad.ir.ops.attributes import DIMENSION, INTEGER, STRING, Attribute, one_of, optional
from tritongrad.ir.ops.axis_maps import SAME_AXES
from tritongrad.ir.ops.schema import Evaluator, OpDef, Trait
from tritongrad.ir.ops.stages import Stage
from tritongrad.ir.ops.type_checks import operand_type, require
from tritongrad.ir.types import TensorType

_ERROR = one_of(*check_errors.ERRORS)


def _check_type(op: Op) -> list[TensorType]:
    require(operand_type(op).dtype == torch.bool, "the condition must be bool")
    return []


def _check(run: Evaluator, op: Op, condition: Tensor) -> list[Tensor]:
    if not condition.is_meta and not condition.all():
        check_errors.fail(check_errors.report(op))
    return []


def _check_index_type(op: Op) -> TensorType:
    require(operand_type(op).dtype == torch.int64, "indices must be i64")
    return operand_type(op)


def _check_index(run: Evaluator, op: Op, index: Tensor) -> Tensor:
    _check(run, op, (index >= 0) & (index < run.size(op.attrs["size"])))
    return index


OPS = (
    OpDef(
        "check",
        "Has no result, and raises an error unless every element of its operand is true",
        operands=1,
        attributes={
            "error": Attribute(_ERROR, "The class of the error"),
            "message": Attribute(STRING, "Its message"),
        },
        type_rule=_check_type,
        evaluate=_check,
        traits={Trait.MAY_FAULT, Trait.EFFECT},
        axes=SAME_AXES,
    ),
    OpDef(
        "check_index",
        "Its operand, or an error if an element is out of range",
        operands=1,
        attributes={
            "size": Attribute(DIMENSION, "The range is from 0 to `size - 1`"),
            "error": optional(_ERROR, "The class of the error, if not `IndexError`"),
            "message": optional(STRING, "Its message, if not the usual one"),
        },
        type_rule=_check_index_type,
        evaluate=_check_index,
        traits={Trait.ELEMENTWISE, Trait.CHEAP, Trait.MAY_FAULT},
        axes=SAME_AXES,
    ),
    OpDef(
        "event",
        "Has no result. Here Python raises an error or prints a line, which shows its operands. "
        "Capture ends by replacing it with results of the function",
        operands=None,
        attributes={"number": Attribute(INTEGER, "Which of the call's events it is")},
        type_rule=lambda op: [],
        evaluate=None,
        traits={Trait.MAY_FAULT, Trait.EFFECT},
        stages={Stage.CAPTURED},
    ),
)

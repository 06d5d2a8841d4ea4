"""Ops that make a tensor out of no operands."""

from __future__ import annotations

import torch
from torch import Tensor

from tritongrad.ir.nodes import Op, Scalar
from tritongrad.ir.ops.attributes import DIMENSION, Attribute, of_type
from tritongrad.ir.ops.schema import Evaluator, OpDef, Trait
from tritongrad.ir.ops.type_checks import require
from tritongrad.ir.types import INDEX, TensorType, dtype_kind

_TRAITS = {Trait.GENERATOR, Trait.CHEAP}


def filled(run: Evaluator, op: Op, number: Scalar) -> Tensor:
    """The result of `op`, with `number` in every element."""
    scalar = torch.tensor(number, dtype=op.result.dtype, device=run.device)
    return scalar.expand(run.shape(op.result))


def _constant_type(op: Op) -> TensorType:
    expected = {"f": float, "c": float, "i": int, "b": bool}[dtype_kind(op.result.dtype)]
    require(type(op.attrs["value"]) is expected, "`value` is the wrong kind of number for the type")
    return op.result.type


def _iota_type(op: Op) -> TensorType:
    require(op.result.rank == 1, "the result must have one axis")
    return INDEX.with_shape(op.result.shape)


OPS = (
    OpDef(
        "constant",
        "One number in every element",
        operands=0,
        attributes={"value": Attribute(of_type("a number", bool, int, float), "The number")},
        type_rule=_constant_type,
        evaluate=lambda run, op: filled(run, op, op.attrs["value"]),
        traits=_TRAITS,
    ),
    OpDef(
        "iota",
        "The vector 0, 1, 2, ...",
        operands=0,
        type_rule=_iota_type,
        evaluate=lambda run, op: torch.arange(run.shape(op.result)[0], device=run.device),
        traits=_TRAITS,
    ),
    OpDef(
        "size",
        "A dimension, as an `i64` value",
        operands=0,
        attributes={"dim": Attribute(DIMENSION, "The dimension")},
        type_rule=lambda op: INDEX,
        evaluate=lambda run, op: filled(run, op, run.size(op.attrs["dim"])),
        traits=_TRAITS,
    ),
)

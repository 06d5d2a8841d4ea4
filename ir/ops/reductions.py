"""Ops that combine many elements into one."""

from __future__ import annotations

from torch import Tensor

from tritongrad.ir.dims import without
from tritongrad.ir.nodes import Op
from tritongrad.ir.ops.attributes import AXES, Attribute, one_of
from tritongrad.ir.ops.axis_maps import AxisMap, Links, same_axes, unlinked
from tritongrad.ir.ops.generators import filled
from tritongrad.ir.ops.schema import Evaluator, OpDef, Trait
from tritongrad.ir.ops.stages import Stage
from tritongrad.ir.ops.type_checks import operand_type, require, require_axes, require_types
from tritongrad.ir.types import INDEX, TensorType, dtype_kind

_ATTRIBUTES = {
    "kind": Attribute(one_of("sum", "prod", "max", "min"), "How elements combine"),
    "axes": Attribute(AXES, "The axes that are reduced"),
}


def _reduce_type(op: Op) -> TensorType:
    x = operand_type(op)
    require_axes(op.attrs["axes"], x.rank)
    require(dtype_kind(x.dtype) in "fi", "only floats and integers can be reduced")
    return x.with_shape(without(x.shape, *op.attrs["axes"]))


def _reduced(how: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if how == "sum":
        return x.sum(axes, dtype=x.dtype)
    if how == "prod":
        for axis in reversed(axes):
            x = x.prod(axis, dtype=x.dtype)
        return x
    return x.amax(axes) if how == "max" else x.amin(axes)


def _reduce(run: Evaluator, op: Op, x: Tensor) -> Tensor:
    return _reduced(op.attrs["kind"], x, op.attrs["axes"])


def _reduce_links(op: Op, position: int) -> Links:
    """The axes that are kept are the result's last: a `partial` has one more before them."""
    kept = [axis for axis in range(op.operands[0].rank) if axis not in op.attrs["axes"]]
    return {source: axis for axis, source in enumerate(kept, op.result.rank - len(kept))}


def _dot_type(op: Op) -> TensorType:
    a, b = op.operands
    require(min(a.rank, b.rank) >= 2, "the operands must have at least two axes")
    *batch, rows, inner = a.shape
    expected = [a.type, a.type.with_shape((*batch, inner, b.shape[-1]))]
    require_types("operands", op.operands, expected)
    return a.type.with_shape((*batch, rows, b.shape[-1]))


def _dot(run: Evaluator, op: Op, a: Tensor, b: Tensor) -> Tensor:
    if dtype_kind(op.result.dtype) == "f":
        return a @ b
    # Torch has no integer matmul on a GPU.
    return _reduced("sum", a[..., None] * b[..., None, :, :], (a.ndim - 1,))


def _dot_links(op: Op, position: int) -> Links:
    contracted = op.result.rank - 1 - position
    return {axis: axis for axis in same_axes(op, position) if axis != contracted}


OPS = (
    OpDef(
        "reduce",
        "The sum, product, maximum or minimum along some axes",
        operands=1,
        attributes=_ATTRIBUTES,
        type_rule=_reduce_type,
        evaluate=_reduce,
        conditional_traits={Trait.LINEAR: lambda op: op.attrs["kind"] == "sum"},
        axes=AxisMap(_reduce_links, lambda links, rank: {"axes": unlinked(links, rank)}),
    ),
    OpDef(
        "dot",
        "A matrix product. Leading axes are a batch, and are the same in both operands",
        operands=2,
        type_rule=_dot_type,
        evaluate=_dot,
        traits={Trait.BILINEAR},
        axes=AxisMap(_dot_links),
    ),
    OpDef(
        "parts",
        "The number of programs that share a `partial`, which its kernel's grid decides",
        operands=0,
        type_rule=lambda op: INDEX,
        evaluate=lambda run, op: filled(run, op, 1),
        stages={Stage.LOWERED},
    ),
    OpDef(
        "partial",
        "Each program's share of a `reduce`, along a new first axis whose size is a `parts`",
        operands=1,
        attributes=_ATTRIBUTES,
        type_rule=lambda op: _reduce_type(op).stacked(op.result.shape[0]),
        evaluate=lambda run, op, x: _reduce(run, op, x)[None],
        axes=AxisMap(_reduce_links),
        stages={Stage.LOWERED},
    ),
)

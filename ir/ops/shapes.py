"""Ops that rearrange elements and compute nothing. The result's type gives the new sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from tritongrad.ir import dims
from tritongrad.ir.nodes import Op
from tritongrad.ir.ops.attributes import AXES, BOOL, DIMENSION, INTEGER, POSITIVE, Attribute
from tritongrad.ir.ops.axis_maps import ALONG_AXIS, AxisMap, Links
from tritongrad.ir.ops.schema import Evaluator, OpDef, Trait
from tritongrad.ir.ops.stages import Stage
from tritongrad.ir.ops.type_checks import operand_type, require, require_axes, require_types
from tritongrad.ir.types import TensorType

_VIEW = {Trait.VIEW, Trait.LINEAR, Trait.CHEAP}
_AXIS = Attribute(INTEGER, "The axis")


def _broadcast_type(op: Op) -> TensorType:
    require_axes(op.attrs["axes"], op.result.rank)
    kept = [op.result.shape[axis] for axis in op.attrs["axes"]]
    require_types("operands", op.operands, [op.result.type.with_shape(kept)])
    return op.result.type


def _broadcast(run: Evaluator, op: Op, x: Tensor) -> Tensor:
    shape = run.shape(op.result)
    with_ones = [size if axis in op.attrs["axes"] else 1 for axis, size in enumerate(shape)]
    return x.reshape(with_ones).expand(shape)


def _transpose_type(op: Op) -> TensorType:
    x = operand_type(op)
    require(sorted(op.attrs["order"]) == list(range(x.rank)), "`order` is not a permutation")
    return x.with_shape(x.shape[axis] for axis in op.attrs["order"])


def _reshape_type(op: Op) -> TensorType:
    x = operand_type(op)
    require(x.numel == op.result.type.numel, "the number of elements changes")
    return x.with_shape(op.result.shape)


def _reshape_links(op: Op, position: int) -> Links:
    groups = dims.reshape_groups(op.operands[0].shape, op.result.shape)
    return {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1}


def _slice_type(op: Op) -> TensorType:
    x, axis, start, step = operand_type(op), op.attrs["axis"], op.attrs["start"], op.attrs["step"]
    require_axes([axis], x.rank)
    size = op.result.shape[axis]
    room = x.shape[axis] - (start + (size - 1) * step)
    fits = not isinstance(room, int) or room > 0 or size == 0
    require(fits and not (isinstance(start, int) and start < 0), "the slice is out of range")
    return x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _slice(run: Evaluator, op: Op, x: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    tail = x.movedim(axis, 0)[run.size(op.attrs["start"]) :: op.attrs["step"]]
    return tail[: run.size(op.result.shape[axis])].movedim(0, axis)


def _flip_type(op: Op) -> TensorType:
    require_axes([op.attrs["axis"]], operand_type(op).rank)
    return operand_type(op)


def _concat_type(op: Op) -> TensorType:
    first, axis = operand_type(op), op.attrs["axis"]
    require_axes([axis], first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    sizes = [x.shape[axis] for x in op.operands]
    require_types("operands", op.operands, [first.with_shape((*before, n, *after)) for n in sizes])
    return first.with_shape((*before, sum(sizes), *after))


def _join_type(op: Op) -> TensorType:
    (chunks, rest), row = op.operands, op.result.type.with_shape(op.result.shape[1:])
    expected = [row.stacked(chunks.shape[1]).stacked(chunks.shape[0]), row.stacked(rest.shape[0])]
    require_types("operands", op.operands, expected)
    return op.result.type


def _join(run: Evaluator, op: Op, chunks: Tensor, rest: Tensor) -> Tensor:
    rows, kept = chunks.transpose(0, 1).flatten(0, 1), run.shape(op.result)[0] - len(rest)
    is_reverse = op.attrs["reverse"]
    return torch.cat([rest, rows[len(rows) - kept :]] if is_reverse else [rows[:kept], rest])


OPS = (
    OpDef(
        "broadcast",
        "Its operand, repeated along new axes",
        operands=1,
        attributes={"axes": Attribute(AXES, "Where the operand's axes are in the result")},
        type_rule=_broadcast_type,
        evaluate=_broadcast,
        traits=_VIEW,
        axes=AxisMap(
            lambda op, position: dict(enumerate(op.attrs["axes"])),
            lambda links, rank: {"axes": tuple(sorted(links.values()))},
        ),
    ),
    OpDef(
        "transpose",
        "Its operand, with its axes in another order",
        operands=1,
        attributes={"order": Attribute(AXES, "The operand's axis for each of the result's")},
        type_rule=_transpose_type,
        evaluate=lambda run, op, x: x.permute(op.attrs["order"]),
        traits=_VIEW,
        axes=AxisMap(
            lambda op, position: {source: axis for axis, source in enumerate(op.attrs["order"])},
            lambda links, rank: {"order": tuple(sorted(links, key=links.__getitem__))},
        ),
    ),
    OpDef(
        "reshape",
        "The same elements in row-major order, in another shape",
        operands=1,
        type_rule=_reshape_type,
        evaluate=lambda run, op, x: x.reshape(run.shape(op.result)),
        traits=_VIEW,
        axes=AxisMap(_reshape_links, lambda links, rank: {}),
    ),
    OpDef(
        "slice",
        "Evenly spaced positions along one axis",
        operands=1,
        attributes={
            "axis": _AXIS,
            "start": Attribute(DIMENSION, "The first position"),
            "step": Attribute(POSITIVE, "The distance between positions"),
        },
        type_rule=_slice_type,
        evaluate=_slice,
        traits={*_VIEW, Trait.SHIFTS},
        axes=ALONG_AXIS,
    ),
    OpDef(
        "flip",
        "Its operand, reversed along one axis",
        operands=1,
        attributes={"axis": _AXIS},
        type_rule=_flip_type,
        evaluate=lambda run, op, x: x.flip(op.attrs["axis"]),
        traits={*_VIEW, Trait.SHIFTS},
        axes=ALONG_AXIS,
    ),
    OpDef(
        "concat",
        "Its operands, joined along one axis",
        operands=None,
        attributes={"axis": _AXIS},
        type_rule=_concat_type,
        evaluate=lambda run, op, *parts: torch.cat(parts, op.attrs["axis"]),
        traits={Trait.LINEAR, Trait.CHEAP, Trait.SHIFTS},
        axes=ALONG_AXIS,
    ),
    OpDef(
        "join",
        "`join chunks, rest` lays the chunks `chunks[:, i]` end to end, and has `rest` in the "
        "place of the last rows",
        operands=2,
        attributes={"reverse": Attribute(BOOL, "The chunks come last, and `rest` first")},
        type_rule=_join_type,
        evaluate=_join,
        stages={Stage.LOWERED},
    ),
)

"""The ops that a `Let` may have, and the type rule of each.

They are the elementwise ops of the tensor IR, and a few that exist only in kernels. Every target
has a table that prints each of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir.errors import VerifyError
from tritongrad.ir.kernel.nodes import Axis, Let, Tile
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.ops import ARITHMETIC, Trait
from tritongrad.ir.types import compute_dtype
from tritongrad.ir.types import dtype_kind as kind_of

INDEX_DTYPES = torch.int32, torch.int64
# For each kind of reduction, the elementwise op that combines two terms.
COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def identity(kind: str, dtype: torch.dtype) -> Scalar:
    """The term that does not change a reduction of this kind."""
    if kind in ("sum", "prod"):
        return 1 if kind == "prod" else 0
    if dtype.is_floating_point:
        return -math.inf if kind == "max" else math.inf
    return torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max


def reduced_axis(let: Let) -> Axis:
    """The axis that a `reduce` or a `dot` sums over."""
    return next(axis for axis in let.operands[0].axes if axis not in let.result.axes)


class TakeOperands(NamedTuple):
    source: Tile
    indices: dict[Axis, Tile]  # for the axes of `source` that are indexed
    masks: Sequence[Tile]


def take_operands(take: Let) -> TakeOperands:
    source, *rest = take.operands
    axes = [source.axes[position] for position in take.attrs["positions"]]
    return TakeOperands(source, dict(zip(axes, rest, strict=False)), rest[len(axes) :])


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyError(message)


def check_types(let: Let) -> None:
    """Raise VerifyError unless the op exists, and its attributes, dtypes and axes are right."""
    if not (rule := RULES.get(let.op)):
        raise VerifyError(f"the kernel IR has no op {let.op!r}")
    if rule.arity is not None and len(let.operands) != rule.arity:
        raise VerifyError(f"the op takes {rule.arity} operands, and has {len(let.operands)}")
    if let.attrs.keys() - rule.optional != set(rule.attributes):
        raise VerifyError(f"the op takes attributes {[*rule.attributes]}, and has {[*let.attrs]}")
    rule.check(let)


def _result_is(let: Let, dtype: torch.dtype, axes: Collection[Axis]) -> None:
    if let.result.dtype != dtype:
        raise VerifyError(f"the result must be {dtype}")
    require({*let.result.axes} == {*axes}, "the result's axes do not follow from the operands'")


def _broadcast_axes(let: Let) -> set[Axis]:
    return {axis for x in let.operands for axis in x.axes}


def _is_half(dtype: torch.dtype) -> bool:
    return compute_dtype(dtype) != dtype


def _arithmetic(let: Let) -> None:
    """Half types are only stored, selected and multiplied as matrices: they have no arithmetic."""
    dtype, definition = let.operands[0].dtype, ARITHMETIC[let.op]
    require(kind_of(dtype) in definition.dtypes, "the op is not defined on this dtype")
    require(let.operands[-1].dtype == dtype, "the operands have different dtypes")
    require(not _is_half(dtype), "a half type must be cast to float32 for arithmetic")
    is_comparison = Trait.COMPARISON in definition.traits
    _result_is(let, torch.bool if is_comparison else dtype, _broadcast_axes(let))


def _select(let: Let) -> None:
    condition, if_true, if_false = let.operands
    require(condition.dtype == torch.bool, "the condition must be bool")
    require(if_true.dtype == if_false.dtype, "the operands have different dtypes")
    _result_is(let, if_true.dtype, _broadcast_axes(let))


def _cast(let: Let) -> None:
    """The targets agree with torch only on these conversions. The others take several steps."""
    dtypes = let.operands[0].dtype, let.result.dtype
    require(let.result.dtype != torch.bool, "compare with zero to get a bool")
    is_direct = torch.float32 in dtypes or not any(map(_is_half, dtypes))
    require(is_direct, "a half type converts only from and to float32")
    require(let.result.axes == let.operands[0].axes, "the result must have the operand's axes")


def _constant(let: Let) -> None:
    """A scalar with the number `value`."""
    _result_is(let, compute_dtype(let.result.dtype), ())


def _program_id(let: Let) -> None:
    """The number of this program in the grid, in which the last axis counts fastest."""
    _result_is(let, torch.int32, ())


def _arange(let: Let) -> None:
    """The number of each lane of one axis."""
    require(len(let.result.axes) == 1, "the result must have one axis")
    _result_is(let, torch.int32, let.result.axes)


def _copy(let: Let) -> None:
    """The operand in a new variable, for a target that overwrites a loop's state in place."""
    _result_is(let, let.operands[0].dtype, let.operands[0].axes)


def _expand(let: Let) -> None:
    """The operand, broadcast and transposed. `order` says where each of its axes goes."""
    (x,), axes = let.operands, let.result.axes
    _result_is(let, x.dtype, {*x.axes, *axes})
    require(let.attrs["order"] == tuple(map(axes.index, x.axes)), "`order` does not match the axes")


def _reshape(let: Let) -> None:
    """The operand's lanes in the same order, the last axis counting fastest, under other axes."""
    (x,), axes = let.operands, let.result.axes
    _result_is(let, x.dtype, axes)
    require(x.size == let.result.size, "the result must have as many lanes as the operand")
    require(not any(axis.is_padded for axis in (*x.axes, *axes)), "the op takes no padded axis")


def _take(let: Let) -> None:
    """A gather from a tile. After the tile come an index for each of its axes at `positions`, and
    then any masks."""
    count = len(positions := let.attrs["positions"])
    require(len(let.operands) > count, "the op needs a tile, and an index for each position")
    require({*positions} <= {*range(len(let.operands[0].axes))}, "a position is out of range")
    source, indices, masks = take_operands(let)
    require(all(x.dtype in INDEX_DTYPES for x in indices.values()), "indices must be i32 or i64")
    require(all(x.dtype == torch.bool for x in masks), "masks must be bool")
    added = (axis for x in let.operands[1:] for axis in x.axes)
    _result_is(let, source.dtype, {*source.axes}.difference(indices).union(added))


def _reduce(let: Let) -> None:
    """A reduction of this `kind` along the operand's axis at `position`."""
    (x,), position = let.operands, let.attrs["position"]
    require(let.attrs["kind"] in COMBINE, "there is no reduction of this kind")
    require(0 <= position < len(x.axes), "the position is out of range")
    _result_is(let, compute_dtype(x.dtype), x.axes[:position] + x.axes[position + 1 :])
    require(not _is_half(x.dtype), "a half type must be cast to float32 for arithmetic")


def _dot(let: Let) -> None:
    """The product of two matrices that share one axis. `precision` is "ieee" or "tf32". On a GPU,
    the operands and the result may also start with one same axis, for a batch of products."""
    a, b = let.operands
    require(a.dtype == b.dtype and a.dtype.is_floating_point, "the op takes floats of one dtype")
    batch = {*a.axes[:-2]} if a.axes[:-2] == b.axes[:-2] == let.result.axes[:-2] else set()
    left, right = {*a.axes} - batch, {*b.axes} - batch
    is_product = len(left) == len(right) == 2 and len(left & right) == 1 and len(batch) <= 1
    require(is_product, "the op takes two matrices that share exactly one axis")
    require(let.attrs["precision"] in ("ieee", "tf32"), "there is no such precision")
    _result_is(let, compute_dtype(a.dtype), batch | left ^ right)


def _round_to_tf32(let: Let) -> None:
    """The operand, rounded to the bits that a tensor core reads."""
    require(let.operands[0].dtype == torch.float32, "the operand must be float32")
    _result_is(let, torch.float32, let.operands[0].axes)


def _may_go_on(let: Let) -> None:
    """False once the host has set the buffer `flag`, as it does on Ctrl-C. The operand is the
    number of the iteration, so that the flag need not be read on every one."""
    (x,) = let.operands
    require(x.dtype in INDEX_DTYPES and not x.axes, "the operand must be an integer scalar")
    _result_is(let, torch.bool, ())


class Rule(NamedTuple):
    check: Callable[[Let], None]
    arity: int | None
    attributes: Sequence[str] = ()
    optional: Collection[str] = ()


RULES = {
    **{name: Rule(_arithmetic, op.operands) for name, op in ARITHMETIC.items()},
    # `is_position` promises that the dividend is not negative in any lane that is used.
    **dict.fromkeys(("quot", "rem"), Rule(_arithmetic, 2, optional=["is_position"])),
    "select": Rule(_select, 3),
    "cast": Rule(_cast, 1),
    "constant": Rule(_constant, 0, ["value"]),
    "program_id": Rule(_program_id, 0),
    "arange": Rule(_arange, 0),
    "copy": Rule(_copy, 1),
    "expand": Rule(_expand, 1, ["order"]),
    "reshape": Rule(_reshape, 1),
    "take": Rule(_take, None, ["positions"]),
    "reduce": Rule(_reduce, 1, ["kind", "position"]),
    "dot": Rule(_dot, 2, ["precision"]),
    "round_to_tf32": Rule(_round_to_tf32, 1),
    "may_go_on": Rule(_may_go_on, 1, ["flag"]),
}

"""Branches and loops. `nodes.Loop` names the parts of a loop."""

from __future__ import annotations

from torch import Tensor

from tritongrad.ir.nodes import Loop, Op
from tritongrad.ir.ops.attributes import DIMENSION, Attribute
from tritongrad.ir.ops.schema import Evaluator, OpDef, Trait
from tritongrad.ir.ops.type_checks import require, require_types, types_of
from tritongrad.ir.types import INDEX, PREDICATE, TensorType


def _cond_type(op: Op) -> list[TensorType]:
    require_types("operands", op.operands, [PREDICATE])
    if_true, if_false = op.regions
    require(not if_true.params and not if_false.params, "branches take no parameters")
    require_types("the false branch's results", if_false.results, types_of(if_true.results))
    return types_of(if_true.results)


def _loop_type(op: Op) -> list[TensorType]:
    assert isinstance(op, Loop)
    require_types("the index and count", [op.index, op.count or op.index], [INDEX, INDEX])
    state = [carry.init.type for carry in op.carries]
    require_types("the carries", [carry.current for carry in op.carries], state)
    require_types("the next carries", [carry.next for carry in op.carries], state)
    require_types("xs", [x.whole for x in op.xs], [x.item.type.stacked(op.trips) for x in op.xs])
    stacks = [y.item.type.stacked(op.trips) for y in op.ys]
    if not op.count:
        return [*state, *stacks]
    require(state[:1] == [PREDICATE], "the first carry of a while must be one bool")
    require(not op.xs and not op.reverse, "only a scan has xs or runs in reverse")
    return [INDEX, *state, *stacks]


def _loop(run: Evaluator, op: Loop, *operands: Tensor) -> list[Tensor]:
    return run.loop(op, operands)


OPS = (
    OpDef(
        "cond",
        "Runs its first region if its operand is true, and otherwise its second",
        operands=1,
        regions=(2,),
        type_rule=_cond_type,
        evaluate=lambda run, op, pred: run.region(op.regions[0 if pred else 1]),
        traits={Trait.CONTROL_FLOW, Trait.YIELDS},
    ),
    OpDef(
        "scan",
        "A loop with a known trip count. Its results are the carries, and then the stacked `ys`",
        operands=None,
        regions=(1,),
        attributes={"trips": Attribute(DIMENSION, "The trip count, which text gives after `in`")},
        type_rule=_loop_type,
        evaluate=_loop,
        traits={Trait.CONTROL_FLOW},
    ),
    OpDef(
        "while",
        "Loops while its first carry is true. Its results are the trip count, the carries and `ys`",
        operands=None,
        regions=(1,),
        type_rule=_loop_type,
        evaluate=_loop,
        traits={Trait.CONTROL_FLOW, Trait.MAY_FAULT},
    ),
)

"""Ops that direct autodiff or the optimizer. Most of them only pass values on when they run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from tritongrad.ir.nodes import Op, Value
from tritongrad.ir.ops.attributes import (
    BOOL,
    INTEGER,
    OPERANDS,
    POSITIVE,
    STRING,
    Attribute,
    AttributeType,
    list_of,
    one_of,
    optional,
)
from tritongrad.ir.ops.axis_maps import SAME_AXES
from tritongrad.ir.ops.schema import OpDef, Trait
from tritongrad.ir.ops.stages import BEFORE_OPTIMIZING, EVERY_STAGE, Stage
from tritongrad.ir.ops.type_checks import operand_type, require, require_types, types_of
from tritongrad.ir.types import TensorType

_REVERSE_ONLY = optional(BOOL, "Forward mode ignores the op, as it ignores `torch.no_grad`")
_POLICY = AttributeType('"sqrt" or a number of slots', lambda x: x == "sqrt" or POSITIVE.accepts(x))


def custom_parts(op: Op) -> tuple[Sequence[Value], Sequence[Value]]:
    """The (outputs, inputs) among the operands of a `custom_gradient`."""
    return op.operands[: len(op.results)], op.operands[len(op.results) :]


def _identity(
    name: str, description: str, *traits: Trait, stages: Set[Stage], **attributes: Attribute
) -> OpDef:
    return OpDef(
        name,
        description,
        operands=1,
        attributes=attributes,
        type_rule=operand_type,
        evaluate=lambda run, op, x: x,
        traits={Trait.IDENTITY, Trait.CHEAP, *traits},
        axes=SAME_AXES,
        stages=stages,
    )


def _wrapper(
    name: str, description: str, stages: Set[Stage], attributes: Mapping[str, Attribute]
) -> OpDef:
    """An op that runs its one region."""

    def type_rule(op: Op) -> list[TensorType]:
        require(not op.regions[0].params, "the region takes no parameters: it captures its inputs")
        return types_of(op.regions[0].results)

    return OpDef(
        name,
        description,
        operands=0,
        regions=(1,),
        attributes=attributes,
        type_rule=type_rule,
        evaluate=lambda run, op: run.region(op.regions[0]),
        traits={Trait.YIELDS},
        stages=stages,
    )


def _custom_gradient_type(op: Op) -> list[TensorType]:
    (outputs, inputs), (backward, *forward) = custom_parts(op), op.regions
    for jvp in forward:
        require_types("the second region's parameters", jvp.params, types_of([*outputs, *inputs]))
        require_types("the tangents", jvp.results, types_of(outputs))
    require_types("the region's parameters", backward.params, types_of(outputs) * 2)
    require_types("the gradients", backward.results, types_of(inputs))
    return types_of(outputs)


def _gradients_type(op: Op) -> list[TensorType]:
    ys, seeds, wrt = (
        [op.operands[ref.position] for ref in op.attrs[name]] for name in ("ys", "seeds", "wrt")
    )
    seeded, answered = (wrt, ys) if op.attrs.get("forward") else (ys, wrt)
    require_types("the seeds", seeds, types_of(seeded))
    return types_of(answered)


def _linear_call_type(op: Op) -> list[TensorType]:
    (transposed,) = op.regions
    require_types("the region's results", transposed.results, types_of(op.operands))
    return types_of(transposed.params)


OPS = (
    _identity(
        "identity",
        "Its operand as a second value, which `gradients` can tell from the first",
        Trait.VIEW,
        Trait.LINEAR,
        stages=BEFORE_OPTIMIZING,
    ),
    _identity("copy", "Its operand, in a buffer of its own", Trait.LINEAR, stages=EVERY_STAGE),
    _identity(
        "fence",
        "Its operand, behind an optimization barrier",
        Trait.LINEAR,
        stages=EVERY_STAGE,
        against=Attribute(
            one_of("fusion", "sinking", "zeros"),
            '"fusion" stores the operand to memory. "sinking" keeps its sum over a loop inside '
            'that loop. "zeros" marks a list whose unused items must not give a NaN gradient',
        ),
    ),
    _identity(
        "stop_gradient",
        "Its operand, with no gradient",
        stages=BEFORE_OPTIMIZING,
        reverse_only=_REVERSE_ONLY,
    ),
    _wrapper(
        "recompute",
        "Runs its region, which backward runs again so that none of its values are saved",
        BEFORE_OPTIMIZING,
        {
            "bounded": optional(
                BOOL,
                "It is a segment of a checkpointed loop: no pass may stack all segments' tapes",
            )
        },
    ),
    _wrapper(
        "checkpoint",
        "Runs its region, and gives the last loop in it a checkpoint policy",
        {Stage.CAPTURED},
        {"policy": Attribute(_POLICY, "How many states of the loop backward may keep")},
    ),
    OpDef(
        "custom_gradient",
        "`custom_gradient outputs..., inputs...` returns the outputs. Its region maps (results, "
        "cotangents) to the inputs' gradients. A second region maps (results, the inputs' "
        "tangents) to the results' tangents",
        operands=None,
        regions=(1, 2),
        attributes={
            "function": optional(STRING, "The `torch.autograd.Function` that it was captured from"),
            "refuse": optional(STRING, "Differentiating the op raises an error with this message"),
            "ignored": optional(
                list_of("a list of positions", INTEGER), "The inputs whose gradient is `None`"
            ),
            "reverse_only": _REVERSE_ONLY,
        },
        type_rule=_custom_gradient_type,
        evaluate=lambda run, op, *operands: operands[: len(op.results)],
        stages=BEFORE_OPTIMIZING,
    ),
    OpDef(
        "gradients",
        "A request for gradients in the middle of a program, as `torch.autograd.grad` makes",
        operands=None,
        attributes={
            "ys": Attribute(OPERANDS, "What is differentiated"),
            "seeds": Attribute(OPERANDS, "The cotangent of each of `ys`"),
            "wrt": Attribute(OPERANDS, "The op has one result for each: the gradient by it"),
            "stops": Attribute(OPERANDS, "No gradient flows through these"),
            "group": Attribute(POSITIVE, "How many terms of a gradient one kernel adds up"),
            "weights_first": Attribute(
                BOOL, "Whether a matmul's gradient by its weights comes before that by its input"
            ),
            "forward": optional(
                BOOL, "The seeds are the tangents of `wrt`, and the results those of `ys`"
            ),
            "zero_means_unused": optional(
                BOOL, "A zero in a seed gives zero, even times an infinity"
            ),
        },
        type_rule=_gradients_type,
        evaluate=None,
        stages={Stage.CAPTURED},
    ),
    OpDef(
        "linear_call",
        "A linear map of its operands, known only by its transpose, which is its region",
        operands=None,
        regions=(1,),
        type_rule=_linear_call_type,
        evaluate=None,
        stages={Stage.LINEARIZED},
    ),
)

"""The ops of the tensor IR: one definition for each, in a module for each family.

An `Op` holds only its name. Passes look up what they need to know about it:

    definition(op).evaluate                           its `OpDef`
    has_trait(op, Trait.VIEW, Trait.GENERATOR)        whether it has either trait
    axis_links(op, 0)                                 where its first operand's axes go

Test `op.name` only where one particular op is meant. docs/extending.md shows how to add an op.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from tritongrad.ir.dims import Shape
from tritongrad.ir.nodes import Op, Value, walk
from tritongrad.ir.ops import (
    assertions,
    calls,
    control,
    elementwise,
    generators,
    indexing,
    markers,
    reductions,
    shapes,
)
from tritongrad.ir.ops.attributes import OperandRef, TorchName
from tritongrad.ir.ops.axis_maps import Links, counted_axis
from tritongrad.ir.ops.elementwise import ArithmeticDef
from tritongrad.ir.ops.markers import custom_parts
from tritongrad.ir.ops.schema import OpDef, Trait
from tritongrad.ir.ops.stages import Stage

__all__ = [
    "ARITHMETIC",
    "DEFINITIONS",
    "OpDef",
    "OperandRef",
    "Stage",
    "TorchName",
    "Trait",
    "axis_links",
    "batched_attributes",
    "can_fault",
    "counted_axis",
    "custom_parts",
    "definition",
    "has_trait",
    "legal_at",
    "merged_attributes",
    "names_with",
    "producer_with",
]

FAMILIES = (
    generators,
    elementwise,
    shapes,
    reductions,
    indexing,
    assertions,
    control,
    markers,
    calls,
)
DEFINITIONS: Mapping[str, OpDef] = MappingProxyType(
    {op.name: op for family in FAMILIES for op in family.OPS}
)
ARITHMETIC: Mapping[str, ArithmeticDef] = MappingProxyType(
    {name: op for name, op in DEFINITIONS.items() if isinstance(op, ArithmeticDef)}
)


def definition(op: Op) -> OpDef:
    return DEFINITIONS[op.name]


def has_trait(op: Op, *traits: Trait) -> bool:
    """Whether `op` has at least one of `traits`."""
    found = DEFINITIONS[op.name]
    if not found.traits.isdisjoint(traits):
        return True
    conditional = found.conditional_traits
    return bool(conditional) and any(x in conditional and conditional[x](op) for x in traits)


def producer_with(value: Value, *traits: Trait) -> Op | None:
    """The op that defines `value`, if that op has at least one of `traits`."""
    return value.op if value.op is not None and has_trait(value.op, *traits) else None


def names_with(*traits: Trait) -> frozenset[str]:
    """The ops that have at least one of `traits` whatever their attributes and types."""
    return frozenset(name for name, op in DEFINITIONS.items() if not op.traits.isdisjoint(traits))


def legal_at(stage: Stage) -> frozenset[str]:
    """The ops that a function may hold at `stage`, and so those that its next pass must handle."""
    return frozenset(name for name, op in DEFINITIONS.items() if stage in op.stages)


def can_fault(op: Op) -> bool:
    """Whether `op`, or an op nested in it, may raise or never end.

    Such an op must stay inside the branch or loop that guards it.
    """
    return any(has_trait(inner, Trait.MAY_FAULT) for inner in walk([op]))


def axis_links(op: Op, position: int) -> Links:
    """The axes of the operand at `position` that pass through `op`, and where each one ends up."""
    axes = DEFINITIONS[op.name].axes
    return axes.links(op, position) if axes else {}


def batched_attributes(op: Op) -> dict[str, Any] | None:
    """The attributes with which `op` does the same work for each item of a new leading axis.

    None if it takes more than other attributes to do that, as for `gather`.
    """
    axes = DEFINITIONS[op.name].axes
    return axes.batched(op) if axes else None


def merged_attributes(op: Op, sizes: Shape) -> dict[str, Any] | None:
    """The attributes with which `op` works once leading axes of these `sizes` are one axis.

    None if it treats those axes differently from each other, or has no such axes.
    """
    axes = DEFINITIONS[op.name].axes
    return axes.merged(op, sizes) if axes else None

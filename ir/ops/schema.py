"""What the definition of an op consists of."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Protocol

import torch
from torch import Tensor

from tritongrad.ir.dims import Dim
from tritongrad.ir.nodes import Loop, Op, Region, Value
from tritongrad.ir.ops.attributes import Attribute
from tritongrad.ir.ops.axis_maps import AxisMap
from tritongrad.ir.ops.stages import EVERY_STAGE, Stage
from tritongrad.ir.types import TensorType


class Trait(enum.StrEnum):
    """A property that several ops share, and that passes ask about in place of their names."""

    # Each element of the result depends only on the operands' elements at the same position.
    ELEMENTWISE = enum.auto()
    # An elementwise test of two operands, whose result is bool.
    COMPARISON = enum.auto()
    # A function of one float that a math library provides, such as `exp` or `floor`.
    FLOAT_FUNCTION = enum.auto()
    # Flat wherever it has a derivative, so that no gradient passes through.
    PIECEWISE_CONSTANT = enum.auto()
    # On integers, the result's low bits depend only on the operands' low bits.
    MODULAR = enum.auto()
    # Selects, repeats or reorders the elements of its one operand, by index arithmetic alone.
    VIEW = enum.auto()
    # Along some axis, each element comes from another position of an operand than its own.
    SHIFTS = enum.auto()
    # Returns its one operand unchanged.
    IDENTITY = enum.auto()
    # Has no operands: each element follows from its position and the op's attributes.
    GENERATOR = enum.auto()
    # Linear in all its floating-point operands together. Any other operands only select.
    LINEAR = enum.auto()
    # Linear in each of its two operands while the other is held fixed.
    BILINEAR = enum.auto()
    # Takes a few instructions for each element, so that computing it again beats saving it.
    CHEAP = enum.auto()
    # Eager autograd saves this op's result for backward, and not its operand.
    EAGER_SAVES_RESULT = enum.auto()
    # May raise an error, or never end.
    MAY_FAULT = enum.auto()
    # Exists only to raise an error, and so is live although nothing reads it.
    EFFECT = enum.auto()
    # Decides at run time whether, or how often, its regions run.
    CONTROL_FLOW = enum.auto()
    # Runs one of its regions once, and its results are the values that this region yields.
    YIELDS = enum.auto()


class Evaluator(Protocol):
    """What the interpreter offers to an op's `evaluate`."""

    device: torch.device

    def size(self, dim: Dim) -> int: ...
    def shape(self, value: Value) -> list[int]: ...
    def region(self, region: Region, args: Sequence[Tensor] = ()) -> list[Tensor]: ...
    def loop(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]: ...
    def scatter(self, op: Op, table: Tensor, indices: Sequence[Tensor], rows: Tensor) -> Tensor: ...
    def extern(self, op: Op, operands: Sequence[Tensor]) -> list[Tensor]: ...


# Checks an op's operands and regions, and returns the types that its results must have.
TypeRule = Callable[[Op], TensorType | list[TensorType]]
# (evaluator, op, one tensor for each operand) -> the result, or the list of results
Evaluation = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class OpDef:
    """Everything that the compiler knows about an op, apart from the rules of each transform."""

    name: str
    description: str  # one line, as docs/ir.md shows it
    _: KW_ONLY
    operands: int | None  # None if the number varies
    type_rule: TypeRule
    evaluate: Evaluation | None  # None if a pass must replace the op before anything can run it
    regions: tuple[int, ...] = (0,)  # the numbers of regions that it may have
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    traits: Set[Trait] = frozenset()
    # The traits that it has only with certain attributes or types, each with its test.
    conditional_traits: Mapping[Trait, Callable[[Op], bool]] = field(default_factory=dict)
    axes: AxisMap | None = None  # None if no axis of an operand passes through to a result
    stages: Set[Stage] = EVERY_STAGE

    def __post_init__(self) -> None:
        for name in ("attributes", "conditional_traits"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
        for name in ("traits", "stages"):
            object.__setattr__(self, name, frozenset(getattr(self, name)))

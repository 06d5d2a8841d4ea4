"""The checks that type rules are written with. Each raises VerifyError."""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir.errors import VerifyError
from tritongrad.ir.nodes import Op, Value
from tritongrad.ir.types import TensorType


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyError(message)


def types_of(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def require_types(what: str, values: Sequence[Value], expected: Sequence[TensorType]) -> None:
    if types_of(values) != list(expected):
        found, wanted = (", ".join(map(str, types)) for types in (types_of(values), expected))
        raise VerifyError(f"{what} have types ({found}), expected ({wanted})")


def require_axes(axes: Sequence[int], rank: int) -> None:
    if list(axes) != sorted(set(axes) & set(range(rank))):
        raise VerifyError(f"bad axes {list(axes)}: they must increase, and lie in range({rank})")


def operand_type(op: Op) -> TensorType:
    """The type of the first operand. It is also the whole type rule of an op that keeps it."""
    return op.operands[0].type

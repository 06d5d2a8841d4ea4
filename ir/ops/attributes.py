"""The types of attributes. An op's definition gives one for each attribute that it takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tritongrad.ir.dims import Size


@dataclass(frozen=True)
class OperandRef:
    """A reference, inside an attribute, to the op's operand at this position. Its text is `$0`."""

    position: int


@dataclass(frozen=True)
class TorchName:
    """In the arguments of an `extern`: `torch.<name>`, or "device" for the program's device."""

    name: str


class AttributeType(NamedTuple):
    description: str  # it completes the message "`axis` must be ..."
    accepts: Callable[[Any], bool]
    may_name_operands: bool = False


class Attribute(NamedTuple):
    type: AttributeType
    meaning: str  # as docs/ir.md shows it
    is_required: bool = True


def optional(type: AttributeType, meaning: str) -> Attribute:
    return Attribute(type, meaning, is_required=False)


def of_type(description: str, *types: type) -> AttributeType:
    """Subclasses do not count, or else `true` would pass for an integer."""
    return AttributeType(
        description, lambda x: type(x) in types, OperandRef in types or tuple in types
    )


def list_of(description: str, item: AttributeType) -> AttributeType:
    def accepts(items: Any) -> bool:
        return type(items) is tuple and all(map(item.accepts, items))

    return AttributeType(description, accepts, item.may_name_operands)


def one_of(*words: str) -> AttributeType:
    return AttributeType(" or ".join(f'"{word}"' for word in words), words.__contains__)


BOOL = of_type("true or false", bool)
STRING = of_type("a string", str)
INTEGER = of_type("an integer", int)
POSITIVE = AttributeType("a positive integer", lambda x: type(x) is int and x > 0)
DIMENSION = of_type("a dimension", int, Size)
AXES = list_of("a list of axes", INTEGER)
OPERAND = of_type("an operand, such as $0", OperandRef)
OPERANDS = list_of("a list of operands", OPERAND)

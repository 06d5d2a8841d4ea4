"""How a call got hold of a value that was there before it, and what must hold of that value.

    layer.scale["a"]      p0 = roots[3]                      type(p0) is Layer
                          p1 = getattr(p0, "__dict__")
                          p2 = dict.get(p1, "scale", EMPTY)  type(p2) is dict
                          p3 = dict.get(p2, "a", EMPTY)      p3 equals 0.5

A guard follows the same paths on a later call, in the same order, and tests what it finds.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Test(enum.Enum):
    NONE = enum.auto()  # it is only a step to other values
    EQUAL = enum.auto()  # see `same_value`
    SAME = enum.auto()  # the very object
    TYPE = enum.auto()  # any object of its class, as long as the paths that go on from it hold
    SETTING = enum.auto()  # equal to what the getter gives outside capture
    ALIAS = enum.auto()  # the object that the path `same_as` leads to


@dataclass(eq=False, slots=True)
class Path:
    """`value` is `getter(*operands)`, where an operand that is a path stands for its value."""

    getter: Callable[..., Any] | None  # None for a constant, such as a module's globals
    operands: tuple[Any, ...]
    label: str  # as the user would spell it
    value: Any
    is_internal: bool = False  # whether it is a library's own state, such as a registry
    test: Test = Test.NONE
    same_as: Path | None = None
    owner: Any = None  # if it leads to a namespace: the instance, class or module that has it

    @property
    def parent(self) -> Path | None:
        return next((x for x in self.operands if isinstance(x, Path)), None)


ARGUMENTS = Path(None, (), "", None)  # the roots of the call that is being guarded

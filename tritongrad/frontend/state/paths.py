"""Access paths: how a call reached a value that existed before it, and what to check about it.

Reading `layer.scale["a"]`, where `layer` is the fourth root of the call, records:

    access path                            guard test
    p0 = roots[3]                          type(p0) is Layer
    p1 = vars(p0)                          type(p1) is dict
    p2 = dict.get(p1, "scale", EMPTY)      type(p2) is dict
    p3 = dict.get(p2, "a", EMPTY)          p3 equals 0.5

On a later call, the guard follows the same paths in the same order, and applies each test. If all
of them pass, the compiled function is reused.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class GuardTest(enum.Enum):
    """What a guard requires of the value at the end of a path."""

    NONE = enum.auto()  # nothing: the value only leads to others
    EQUAL = enum.auto()  # an equal value, in the sense of `same_value`
    SAME = enum.auto()  # the same object
    TYPE = enum.auto()  # the same class. Longer paths check whatever was read from it.
    CLASS = enum.auto()  # the same class, of a number that varies. See host_values.py.
    SETTING = enum.auto()  # the value that the getter gives outside capture
    ALIAS = enum.auto()  # the same object as the path `same_as` leads to


@dataclass(eq=False, slots=True)
class AccessPath:
    """One step from known values to another: `value` is `getter(*operands)`.

    An operand that is itself a path stands for that path's value.
    """

    getter: Callable[..., Any] | None  # None for a constant, such as a module's globals
    operands: tuple[Any, ...]
    label: str  # the expression that the user would write, for messages
    value: Any
    is_internal: bool = False  # whether the value is a library's own state, such as a registry
    test: GuardTest = GuardTest.NONE
    same_as: AccessPath | None = None
    owner: Any = None  # if the value is a `__dict__`: its instance, class or module

    @property
    def parent(self) -> AccessPath | None:
        """The path that this one extends, if any."""
        return next((x for x in self.operands if isinstance(x, AccessPath)), None)


# the root of all paths: the function and arguments of a call
ARGUMENTS = AccessPath(None, (), "", None)

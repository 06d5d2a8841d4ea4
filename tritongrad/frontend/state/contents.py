"""Compares and overwrites the contents of Python objects, without running the user's code.

Guards and snapshots both need a stricter test than `==`, and a way to put old contents back that
bypasses `__setattr__`.
"""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

# Immutable types, whose values are compared by value and not by identity.
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
EMPTY = object()  # stands for a missing key, attribute or variable


def same_value(a: Any, b: Any) -> bool:
    """Whether a program could not tell `a` from `b`.

    This is stricter than `==`: 1, 1.0 and True differ, as do 0.0 and -0.0. But NaN equals NaN.
    """
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_value, a, b)))
    return repr(a) == repr(b) if isinstance(a, float | complex | np.generic) else bool(a == b)


def cell_contents(cell: types.CellType) -> Any:
    """The value of a closure variable, or EMPTY if it is unassigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def slots_of(kind: type) -> list[str]:
    """The names of the `__slots__` of a class and its bases, except any that a subclass hides."""
    slot = types.MemberDescriptorType
    names = {k for cls in kind.__mro__ for k, v in vars(cls).items() if type(v) is slot}
    return sorted(name for name in names if type(getattr(kind, name)) is slot)


def set_attributes(instance: Any, assigned: Mapping[str, Any], removed: Iterable[str]) -> None:
    """Set and delete attributes directly.

    A custom `__setattr__` is bypassed, because capture has already traced it and recorded its
    effects.
    """
    slots = slots_of(type(instance))
    for name in removed:
        object.__delattr__(instance, name) if name in slots else vars(instance).pop(name)
    for name, value in assigned.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value


def refill(container: Any, contents: Any) -> None:
    """Replace all the items of a list, deque, dict or set, in place."""
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(contents)


def refill_cell(cell: types.CellType, old: dict[int, Any]) -> None:
    """Restore a closure variable to `old[0]`, or unassign it if that is EMPTY."""
    if old[0] is EMPTY:
        del cell.cell_contents
    else:
        cell.cell_contents = old[0]

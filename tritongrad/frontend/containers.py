"""Mutable Python objects: whether one has changed, and how to put its contents back."""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
EMPTY = object()


@dataclass(frozen=True, eq=False)
class Container:
    """Something mutable, seen as a dict."""

    label: str
    owner: Any  # a cell, list, dict or other collection, or None for a namespace
    contents: Callable[[], dict[Any, Any]]
    before: dict[Any, Any]
    restore: Callable[[dict[Any, Any]], Any]
    is_cache: Callable[[Any], bool]  # whether a change at a key is undone without complaint
    instance: Any = None  # the object whose attributes a namespace holds

    @property
    def is_keyed(self) -> bool:
        return not isinstance(self.owner, set | np.ndarray)

    def is_reordered(self, now: dict[Any, Any]) -> bool:
        before = self.before if isinstance(self.owner, dict) else {}
        return [k for k in now if k in before] != [k for k in before if k in now]

    def changes(self) -> tuple[dict[Any, Any], list[Any]]:
        """The contents, and the keys at which they have changed."""
        now, before = self.contents(), self.before
        return now, [k for k in before | now if _differ(now.get(k, EMPTY), before.get(k, EMPTY))]


def same_value(a: Any, b: Any) -> bool:
    """Stricter than `==`: 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_value, a, b)))
    return repr(a) == repr(b) if isinstance(a, float | complex | np.generic) else bool(a == b)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def slots_of(kind: type) -> list[str]:
    slot = types.MemberDescriptorType
    names = {k for cls in kind.__mro__ for k, v in vars(cls).items() if type(v) is slot}
    return sorted(name for name in names if type(getattr(kind, name)) is slot)


def set_attributes(instance: Any, assigned: Mapping[str, Any], removed: Iterable[str]) -> None:
    """Past any `__setattr__`: what that did has been seen already."""
    slots = slots_of(type(instance))
    for name in removed:
        object.__delattr__(instance, name) if name in slots else vars(instance).pop(name)
    for name, value in assigned.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value


def _differ(a: Any, b: Any) -> bool:
    return a is not b and not (isinstance(a, PLAIN) and same_value(a, b))


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(contents)


def refill_cell(cell: types.CellType, old: dict[int, Any]) -> None:
    if old[0] is EMPTY:
        del cell.cell_contents
    else:
        cell.cell_contents = old[0]

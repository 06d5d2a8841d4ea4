"""Watches mutable Python objects: saves their contents, finds what changed, and restores them.

Every kind of object is viewed as a dict, so that snapshots can treat them all alike:

    [a, b]                  {0: a, 1: b}
    {a, b}                  {a: None, b: None}
    an object's attributes  {"weight": w, "bias": b}
    a closure variable      {0: its value}
"""

from __future__ import annotations

import collections
import contextvars
import copy
import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tritongrad.compat.torch.torch_nn import is_filled_on_first_use
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import (
    EMPTY,
    PLAIN,
    cell_contents,
    refill,
    refill_cell,
    same_value,
    set_attributes,
    slots_of,
)
from tritongrad.frontend.state.getters import listed, values_of
from tritongrad.frontend.state.value_kinds import is_a

# How often capture has cleared each `functools` cache. Clearing resets the count of misses, so
# without this an enclosing snapshot could take a changed cache for an unchanged one.
_times_cleared: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class WatchedObject:
    """A mutable object viewed as a dict, with its contents from when the watch began."""

    label: str
    owner: Any  # a cell, list, dict or other collection, or None for a namespace
    contents: Callable[[], dict[Any, Any]]  # gives the present contents
    before: dict[Any, Any]
    restore: Callable[[dict[Any, Any]], Any]  # overwrites the contents
    is_cache: Callable[[Any], bool]  # whether a change at a key is undone, but never refused
    instance: Any = None  # the object whose attributes a namespace holds

    @property
    def is_keyed(self) -> bool:
        """Whether its entries can be assigned one by one, unlike those of a set or an array."""
        return not isinstance(self.owner, set | np.ndarray)

    def is_reordered(self, now: dict[Any, Any]) -> bool:
        """Whether this is a dict whose surviving keys are in another order than before."""
        before = self.before if isinstance(self.owner, dict) else {}
        return [k for k in now if k in before] != [k for k in before if k in now]

    def changes(self) -> tuple[dict[Any, Any], list[Any]]:
        """The present contents, and the keys that were added, removed or assigned."""
        now, before = self.contents(), self.before
        return now, [k for k in before | now if _differ(now.get(k, EMPTY), before.get(k, EMPTY))]


def _differ(a: Any, b: Any) -> bool:
    return a is not b and not (isinstance(a, PLAIN) and same_value(a, b))


def _watch(
    label: str,
    owner: Any,
    contents: Callable[[], dict[Any, Any]],
    restore: Callable[[dict[Any, Any]], Any],
    is_cache: Callable[[Any], bool] = lambda key: False,
    instance: Any = None,
) -> WatchedObject:
    return WatchedObject(label, owner, contents, contents(), restore, is_cache, instance)


def makers(value: Any) -> dict[str, Callable[[str, Any], WatchedObject]]:
    """For each part of `value` that can change, besides its `__dict__`, a function to watch it."""
    found: dict[str, Callable[[str, Any], WatchedObject]] = {}
    if is_a(value, (dict, set, list, collections.deque)):
        found["items"] = _collection
    elif is_a(value, kinds.BUFFERS) and (not is_a(value, np.ndarray) or value.flags.writeable):
        found["items"] = _buffer
    elif is_a(value, kinds.MEMOIZED):
        found["entries"] = memoized
    elif is_a(value, contextvars.ContextVar):
        found["value"] = _context_variable
    if kinds.can_change(type(value)) and slots_of(type(value)):
        found["slots"] = slots
    return found


def _collection(label: str, value: Any) -> WatchedObject:
    put_back = functools.partial(refill, value)
    if is_a(value, dict):
        return _watch(
            label, value, lambda: dict(zip(listed(value), values_of(value), strict=True)), put_back
        )
    if is_a(value, set):
        return _watch(label, value, lambda: dict.fromkeys(listed(value)), put_back)
    return _watch(
        label, value, lambda: dict(enumerate(listed(value))), lambda x: put_back(x.values())
    )


def _buffer(label: str, value: Any) -> WatchedObject:
    saved, is_numpy = copy.copy(value), is_a(value, np.ndarray)
    return _watch(
        label,
        value,
        lambda: {0: value.tobytes() if is_numpy else bytes(value)},
        lambda _: value.__setitem__(... if is_numpy else slice(None), saved),
    )


def _context_variable(label: str, value: contextvars.ContextVar[Any]) -> WatchedObject:
    """A context variable cannot be unset. That is harmless, as capture runs in a copied context."""

    def restore(old: dict[int, Any]) -> None:
        if old[0] is not EMPTY:
            value.set(old[0])

    return _watch(label, value, lambda: {0: value.get(EMPTY)}, restore)


def contents_of(value: Any) -> WatchedObject:
    """Watch a collection's items, a variable, or an object's attributes, never to restore them."""
    if kinds.collection_class(value):
        return _collection("", value)
    if type(value) is types.CellType:
        return variable("", value)
    fixed, found = slots("", value), kinds.namespace_of(value)
    members = {} if found is None else found

    def contents() -> dict[str, Any]:
        added = members.keys() - before
        kept = members.keys() - {name for name in added if is_filled_on_first_use(value, name)}
        return fixed.contents() | {name: members[name] for name in kept}

    before = set(members)
    return _watch("", None, contents, lambda _: None, instance=value)


def variable(label: str, cell: types.CellType) -> WatchedObject:
    """Watch a closure variable."""
    put_back = functools.partial(refill_cell, cell)
    return _watch(label, cell, lambda: {0: cell_contents(cell)}, put_back)


def memoized(label: str, function: Any) -> WatchedObject:
    """Watch a `functools` cache. Entries made during capture may hold fake tensors, and cannot be
    removed one by one, so restoring it clears it.
    """

    def contents() -> dict[str, int]:
        return {"misses": function.cache_info().misses, "cleared": _times_cleared.get(function, 0)}

    def clear(_: Any) -> None:
        function.cache_clear()
        _times_cleared[function] = _times_cleared.get(function, 0) + 1

    return _watch(label, function, contents, clear, is_cache=lambda key: True)


def slots(label: str, instance: Any, names: list[str] | None = None) -> WatchedObject:
    """Watch the attributes `names` of `instance`, which by default are its `__slots__`."""
    watched = slots_of(type(instance)) if names is None else names

    def contents() -> dict[str, Any]:
        found = ((name, getattr(instance, name, EMPTY)) for name in watched)
        return {name: value for name, value in found if value is not EMPTY}

    def restore(old: dict[str, Any]) -> None:
        changed = {k: v for k, v in old.items() if getattr(instance, k, EMPTY) is not v}
        set_attributes(instance, changed, contents().keys() - old.keys())

    return _watch(label, None, contents, restore, instance=instance)


def namespace(label: str, members: Any, owner: Any) -> WatchedObject:
    """Watch `members`, the `__dict__` of `owner`, which is an instance, a class or a module."""
    is_class, is_module = is_a(owner, type), is_a(owner, types.ModuleType)
    original = set(members)

    def contents() -> dict[str, Any]:
        if not is_class and not is_module:
            return dict(members)
        # Python itself adds submodules to a package, and notes such as `__warningregistry__`.
        return {
            name: value
            for name, value in dict(members).items()
            if name in original or not (is_a(value, types.ModuleType) or name[:2] == "__")
        }

    def restore(old: dict[str, Any]) -> None:
        now = contents()
        for name in now.keys() - old.keys():
            type.__delattr__(owner, name) if is_class else members.pop(name)
        for name, value in old.items():
            if now.get(name, EMPTY) is not value:
                type.__setattr__(owner, name, value) if is_class else members.update({name: value})

    instance = None if is_class or is_module or is_a(owner, torch.Tensor) else owner
    return _watch(
        label, None, contents, restore, functools.partial(is_filled_on_first_use, owner), instance
    )

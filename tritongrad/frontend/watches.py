"""Each kind of mutable object as a `Container`: how to see its contents, and to put them back."""

from __future__ import annotations

import collections
import contextvars
import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributions import Transform
from torch.distributions.utils import lazy_property

from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.containers import (
    EMPTY,
    Container,
    cell_contents,
    refill,
    refill_cell,
    set_attributes,
    slots_of,
)
from tritongrad.frontend.reads import listed, values_of
from tritongrad.frontend.value_kinds import is_a

# Clearing a cache resets its count of misses, which an enclosing snapshot has noted.
_times_cleared: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _watch(
    label: str,
    owner: Any,
    contents: Callable[[], dict[Any, Any]],
    restore: Callable[[dict[Any, Any]], Any],
    is_cache: Callable[[Any], bool] = lambda key: False,
    instance: Any = None,
) -> Container:
    return Container(label, owner, contents, contents(), restore, is_cache, instance)


def makers(value: Any) -> dict[str, Callable[[str, Any], Container]]:
    """What can change about `value`, besides its `__dict__`, and how to watch each."""
    found: dict[str, Callable[[str, Any], Container]] = {}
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


def _collection(label: str, value: Any) -> Container:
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


def _buffer(label: str, value: Any) -> Container:
    saved, is_numpy = copy.copy(value), is_a(value, np.ndarray)
    return _watch(
        label,
        value,
        lambda: {0: value.tobytes() if is_numpy else bytes(value)},
        lambda _: value.__setitem__(... if is_numpy else slice(None), saved),
    )


def _context_variable(label: str, value: contextvars.ContextVar[Any]) -> Container:
    """It cannot be unset again, but capture runs in a context of its own."""

    def restore(old: dict[int, Any]) -> None:
        if old[0] is not EMPTY:
            value.set(old[0])

    return _watch(label, value, lambda: {0: value.get(EMPTY)}, restore)


def contents_of(value: Any) -> Container:
    """Of a collection, or else of an object's attributes."""
    if kinds.collection_class(value):
        return _collection("", value)
    return slots("", value, [*getattr(value, "__dict__", ()), *slots_of(type(value))])


def variable(label: str, cell: types.CellType) -> Container:
    put_back = functools.partial(refill_cell, cell)
    return _watch(label, cell, lambda: {0: cell_contents(cell)}, put_back)


def memoized(label: str, function: Any) -> Container:
    """Entries made during capture may hold fake tensors, and can only be dropped together."""

    def contents() -> dict[str, int]:
        return {"misses": function.cache_info().misses, "cleared": _times_cleared.get(function, 0)}

    def clear(_: Any) -> None:
        function.cache_clear()
        _times_cleared[function] = _times_cleared.get(function, 0) + 1

    return _watch(label, function, contents, clear, is_cache=lambda key: True)


def slots(label: str, instance: Any, names: list[str] | None = None) -> Container:
    watched = slots_of(type(instance)) if names is None else names

    def contents() -> dict[str, Any]:
        found = ((name, getattr(instance, name, EMPTY)) for name in watched)
        return {name: value for name, value in found if value is not EMPTY}

    def restore(old: dict[str, Any]) -> None:
        changed = {k: v for k, v in old.items() if getattr(instance, k, EMPTY) is not v}
        set_attributes(instance, changed, contents().keys() - old.keys())

    return _watch(label, None, contents, restore, instance=instance)


def namespace(label: str, members: Any, owner: Any) -> Container:
    """The `members` of an `owner`, which is an instance, a class or a module."""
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
    return _watch(label, None, contents, restore, functools.partial(_is_lazy, owner), instance)


def _is_lazy(instance: Any, name: str) -> bool:
    """Whether torch.distributions fills in the attribute `name` on first use."""
    if isinstance(instance, Transform) and name == "_inv":
        return True
    return isinstance(getattr(type(instance), name, None), lazy_property)

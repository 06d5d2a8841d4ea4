"""Each kind of mutable object as a `Container`: how to see its contents, and to put them back."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from inspect import ismodule
from typing import Any

import numpy as np
import torch
from torch.distributions import Transform
from torch.distributions.utils import lazy_property

from tritongrad.frontend.containers import (
    EMPTY,
    Container,
    cell_contents,
    refill,
    refill_cell,
    set_attributes,
    slots_of,
)
from tritongrad.frontend.readable import is_opaque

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


def collection(label: str, value: Any) -> Iterator[Container]:
    """Nothing, unless `value` is a mutable one."""
    put_back = functools.partial(refill, value)
    if isinstance(value, dict):
        yield _watch(label, value, lambda: dict(value), put_back)
    elif isinstance(value, set):
        yield _watch(label, value, lambda: dict.fromkeys(value), put_back)
    elif isinstance(value, list | collections.deque):
        yield _watch(label, value, lambda: dict(enumerate(value)), lambda x: put_back(x.values()))
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        saved = value.copy()
        yield _watch(label, value, lambda: {0: value.tobytes()}, lambda _: np.copyto(value, saved))


def contents_of(value: Any) -> Container:
    """Of a collection, or else of an object's attributes."""
    names = [*getattr(value, "__dict__", ()), *slots_of(type(value))]
    return next(collection("", value), None) or slots("", value, names)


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


def slots(label: str, instance: Any, names: list[str]) -> Container:
    def contents() -> dict[str, Any]:
        return {name: getattr(instance, name) for name in names if hasattr(instance, name)}

    def restore(old: dict[str, Any]) -> None:
        changed = {k: v for k, v in old.items() if getattr(instance, k, EMPTY) is not v}
        set_attributes(instance, changed, contents().keys() - old.keys())

    return _watch(label, None, contents, restore, instance=instance)


def namespace(
    label: str, members: Any, names: set[str], in_internals: bool, owner: Any, instance: Any
) -> Container:
    """The `members` of an `owner`, a class or a module, of an `instance`, or of neither."""
    watches_all = instance is not None and not is_opaque(instance)
    original = {name: members[name] for name in members.keys() & names}

    def contents() -> dict[str, Any]:
        now = {k: members[k] for k in (members if watches_all else members.keys() & names)}
        if in_internals:  # a package may set itself up on first use, but not keep our tensors
            return original | {k: v for k, v in now.items() if isinstance(v, torch.Tensor)}
        if ismodule(owner):  # importing a submodule adds it to its package
            return {k: v for k, v in now.items() if k in original or not ismodule(v)}
        return now

    def restore(old: dict[str, Any]) -> None:
        now = contents()
        for name in now.keys() - old.keys():
            delattr(owner, name) if owner else members.pop(name)
        for name, value in old.items():
            if now.get(name, EMPTY) is not value:
                setattr(owner, name, value) if owner else members.update({name: value})

    is_cache, is_tensor = functools.partial(_is_lazy, instance), isinstance(instance, torch.Tensor)
    return _watch(label, None, contents, restore, is_cache, None if is_tensor else instance)


def _is_lazy(instance: Any, name: str) -> bool:
    """Whether torch.distributions fills in the attribute `name` on first use."""
    if isinstance(instance, Transform) and name == "_inv":
        return True
    return isinstance(getattr(type(instance), name, None), lazy_property)

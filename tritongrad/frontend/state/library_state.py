"""Lets a library set itself up and fill its caches during capture.

A compiled function must either repeat or refuse each side effect. But many libraries change their
own globals on first use, and never again:

    if _backend is None:            accepted: it happens once, as it would in eager mode
        _backend = load_backend()
    _calls += 1                     not accepted: a counter changes on every call
    _cache[key] = x * 2             not accepted: it holds a fake tensor

An accepted change is neither undone nor refused. Any other is treated like a change by the user.
"""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch

from tritongrad.compat.torch.torch_fakes import FakeTensor
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.getters import listed, values_of
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.state.watches import WatchedObject


def accept_changes(watched_objects: Mapping[WatchedObject, Any], reads: Reads) -> None:
    """Treat the acceptable changes as if they had been made before the call.

    `watched_objects` maps each watch on a library's state to the object that it watches.
    """
    _undo_resets(watched_objects)
    for watched, changed in watched_objects.items():
        now, keys = watched.changes()
        for key in keys:
            old, new = watched.before.get(key, EMPTY), now.get(key, EMPTY)
            if is_traced(new) or (type(old) in (int, float) and type(new) is type(old)):
                continue
            if new is EMPTY:
                del watched.before[key]
            else:
                watched.before[key] = new
            if old is EMPTY:
                reads.filled(changed, key, new)


def _undo_resets(watched_objects: Mapping[WatchedObject, Any]) -> None:
    """If a cache was empty, was filled, and was then replaced by a new empty one, put the old one
    back empty. The call has had no lasting effect on it.
    """
    were_empty = {id(x.owner): x for x in watched_objects if not x.before and x.owner is not None}
    for watched in watched_objects:
        now, keys = watched.changes()
        for key in keys:
            old, new = watched.before.get(key), now.get(key)
            if type(new) is type(old) and type(old) in (dict, list, set) and not new:
                if cache := were_empty.get(id(old)):
                    cache.restore(cache.before)
                if not old:
                    watched.restore(now := now | {key: old})


def is_traced(value: Any) -> bool:
    """Whether `value` holds a fake tensor, or another of capture's placeholders."""
    pending, seen = [value], set()
    while pending:
        if id(x := pending.pop()) in seen or is_a(x, (type, types.ModuleType)):
            continue
        seen.add(id(x))
        if is_a(x, (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
            return True
        if type(x).__module__.startswith("tritongrad.frontend."):
            return True
        if base := kinds.collection_class(x):
            pending += values_of(x) if base in kinds.MAPPINGS else listed(x)
        if not kinds.is_data(x):
            pending += (kinds.namespace_of(x) or {}).values()
    return False

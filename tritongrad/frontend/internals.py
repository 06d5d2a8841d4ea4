"""What a library does to its own globals: it may set itself up, and fill its caches.

Such a change is made once, as it would be eagerly, and is neither undone nor refused. A count, and
anything that holds a traced value, is a change like the user's own.
"""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch

from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.containers import EMPTY, Container
from tritongrad.frontend.reads import Reads, listed, values_of
from tritongrad.frontend.value_kinds import is_a
from tritongrad.torch_internals import FakeTensor


def settle(containers: Mapping[Container, Any], reads: Reads) -> None:
    """Make those changes part of how things were before. Each container comes with its object."""
    _undo_resets(containers)
    for container, changed in containers.items():
        now, keys = container.changes()
        for key in keys:
            old, new = container.before.get(key, EMPTY), now.get(key, EMPTY)
            if is_traced(new) or (type(old) in (int, float) and type(new) is type(old)):
                continue
            if new is EMPTY:
                del container.before[key]
            else:
                container.before[key] = new
            if old is EMPTY:
                reads.filled(changed, key, new)


def _undo_resets(containers: Mapping[Container, Any]) -> None:
    """A cache that was empty, was filled, and has been replaced by an empty one, is as it was."""
    were_empty = {id(x.owner): x for x in containers if not x.before and x.owner is not None}
    for container in containers:
        now, keys = container.changes()
        for key in keys:
            old, new = container.before.get(key), now.get(key)
            if type(new) is type(old) and type(old) in (dict, list, set) and not new:
                if cache := were_empty.get(id(old)):
                    cache.restore(cache.before)
                if not old:
                    container.restore(now := now | {key: old})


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

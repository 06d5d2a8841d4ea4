"""Repeats a call's assignments to attributes and items after every compiled call.

    self.last = y           replayed: after each call, `self.last` is that call's `y`
    self.calls += 1         replayed if frontend/counters.py has kept the count from being guarded
    self.log.append(y)      refused

Replaying an assignment is safe, because the guards check every value that it was computed from. But
a guarded counter or a growing list would fail its own guard, and be compiled again on every call.
So those changes are left in place here, and capture then refuses them. They are allowed on
arguments, which are often new objects on each call.
"""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

from torch import Tensor

from tritongrad.frontend.state.contents import refill, set_attributes
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.state.watches import WatchedObject


class DeferredCall:
    """Pickles as `function(*args)`, so that the call is made each time its template is rebuilt."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


def take_writes(
    state: Snapshot, counters: Collection[tuple[WatchedObject, Any]] = ()
) -> list[DeferredCall]:
    """Undo the changes that can be replayed, and return the calls that will repeat them."""
    writes = []
    for watched in state.watched_objects:
        now, keys = watched.changes()
        keys = [key for key in keys if not watched.is_cache(key)]
        if keys and (write := _write(state, watched, now, keys, counters)):
            writes.append(write)
            watched.restore(watched.before)
    return writes


def _write(
    state: Snapshot,
    watched: WatchedObject,
    now: dict[Any, Any],
    keys: list[Any],
    counters: Collection[tuple[WatchedObject, Any]],
) -> DeferredCall | None:
    """The call that repeats the changes at `keys`, or None if they cannot be replayed."""
    target = watched.owner if watched.instance is None else watched.instance
    if state.position_of(target) is None:
        return None
    assigned = {key: now[key] for key in keys if key in now}
    removed = [key for key in keys if key not in now]
    is_sequence = isinstance(watched.owner, list | collections.deque)
    is_counter = any(
        type(watched.before.get(key)) in (int, float) and not isinstance(new, bool | Tensor)
        for key, new in assigned.items()
        if (watched, key) not in counters
    )
    grows = is_sequence and len(now) != len(watched.before)
    if (is_counter or grows) and not state.is_argument(target):
        return None
    if watched.instance is not None:
        return DeferredCall(set_attributes, target, assigned, removed)
    if is_sequence:
        return DeferredCall(refill, target, list(now.values()))
    return DeferredCall(_set_items, target, assigned, removed) if isinstance(target, dict) else None


def _set_items(target: dict[Any, Any], assigned: dict[Any, Any], removed: list[Any]) -> None:
    for key in removed:
        del target[key]
    target.update(assigned)


def _last(*values: Any) -> Any:
    return values[-1]


def after(writes: list[DeferredCall], result: Any) -> DeferredCall:
    """A deferred call that makes the `writes`, and then returns `result`."""
    return DeferredCall(_last, *writes, result)

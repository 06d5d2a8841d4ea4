"""What a call assigns to attributes and items, done again after every compiled call.

That is right because the guards cover whatever the new values were made from. For that very reason
a count, or a list that grows, would be compiled anew on every call, so those are left to be
refused. An argument's are not: its caller may well pass a fresh one each time.
"""

from __future__ import annotations

import collections
from typing import Any

from torch import Tensor

from tritongrad.frontend.containers import Container, refill, set_attributes
from tritongrad.frontend.python_state import Snapshot


class Call:
    """Pickles as a call, so that rebuilding a template makes it."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


def take_writes(state: Snapshot) -> list[Call]:
    """Undo the changes that can be replayed, and return the calls that make them again."""
    writes = []
    for container in state.containers:
        now, keys = container.changes()
        keys = [key for key in keys if not container.is_cache(key)]
        if keys and (write := _write(state, container, now, keys)):
            writes.append(write)
            container.restore(container.before)
    return writes


def _write(
    state: Snapshot, container: Container, now: dict[Any, Any], keys: list[Any]
) -> Call | None:
    target = container.owner if container.instance is None else container.instance
    if state.position_of(target) is None:
        return None
    assigned = {key: now[key] for key in keys if key in now}
    removed = [key for key in keys if key not in now]
    is_sequence = isinstance(container.owner, list | collections.deque)
    counts = any(
        type(container.before.get(key)) in (int, float) and not isinstance(new, bool | Tensor)
        for key, new in assigned.items()
    )
    grows = is_sequence and len(now) != len(container.before)
    if (counts or grows) and not state.is_argument(target):
        return None
    if container.instance is not None:
        return Call(set_attributes, target, assigned, removed)
    if is_sequence:
        return Call(refill, target, list(now.values()))
    return Call(_set_items, target, assigned, removed) if isinstance(target, dict) else None


def _set_items(target: dict[Any, Any], assigned: dict[Any, Any], removed: list[Any]) -> None:
    for key in removed:
        del target[key]
    target.update(assigned)


def _last(*values: Any) -> Any:
    return values[-1]


def after(writes: list[Call], result: Any) -> Call:
    """What is rebuilt as `result`, once the `writes` are made."""
    return Call(_last, *writes, result)

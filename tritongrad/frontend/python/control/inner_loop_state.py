"""Finds an inner loop's lvalues again, when a later trace of the outer loop reaches it.

Each trace of the outer loop makes new Python objects, so an lvalue is remembered by its name, such
as `h` or `self.h`. One that cannot be found by name is discovered again, which only costs one more
trace.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tritongrad.frontend.python.control.lvalues import Lvalue, LvalueTracker
from tritongrad.frontend.python.histories.past import Layout
from tritongrad.frontend.python.values.abstract_values import Poison
from tritongrad.frontend.state import snapshot
from tritongrad.frontend.state.watches import WatchedObject


class LoopState(NamedTuple):
    """The state that a `StagedLoop` has found. Most fields are its attributes too."""

    is_scan: bool
    carried: dict[Lvalue, Any]
    unreadable: dict[Lvalue, Poison]
    layouts: dict[Any, Layout | None]  # of all that it makes longer, by its `Place`


class LvalueFinder:
    """Maps the lvalues and watched objects of an earlier trace to those of the current one."""

    def __init__(self, tracker: LvalueTracker) -> None:
        self.snapshot = tracker.snapshot
        # The loop's own variables, and what they hold.
        self.objects = {path.label: path.value for path in self.snapshot.paths}

    def watched(self, old: WatchedObject) -> WatchedObject | None:
        if not self._named_like(old) and old.label in self.objects:
            with self.snapshot.recording():
                snapshot.will_change(self.objects[old.label])
        found = self._named_like(old)
        return found[0] if len(found) == 1 else None

    def lvalue(self, old: Lvalue) -> Lvalue | None:
        watched = self.watched(old.watched)
        if watched is None or not isinstance(old.key, str | int):
            return None
        is_item = isinstance(watched.owner, list)
        return None if is_item and old.key not in watched.before else Lvalue(watched, old.key)

    def _named_like(self, old: WatchedObject) -> list[WatchedObject]:
        return [x for x in self.snapshot.watched_objects if _name(x) == _name(old)]


def _name(watched: WatchedObject) -> tuple[Any, ...]:
    return watched.label, type(watched.owner), type(watched.instance)

"""Finds the places of an inner loop's state again, when a later trace reaches the loop.

Each trace of the enclosing loop makes its own objects, so a place is remembered by its name: `h`,
`self.h` or `row`. One that cannot be found by name is learned anew, which only costs a trace.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tritongrad.frontend import python_state
from tritongrad.frontend.containers import Container
from tritongrad.frontend.staging.forms import Lost
from tritongrad.frontend.staging.places import Place, Places


class State(NamedTuple):
    """What a `StagedLoop` has learned. See its attributes."""

    is_scan: bool
    forms: dict[Place, Any]
    unreadable: dict[Place, Lost]
    lasts: dict[Container, Any]
    strides: dict[Container, int | None]


class Finder:
    def __init__(self, places: Places) -> None:
        self.snapshot = places.snapshot
        # The loop's own variables, and what they hold.
        self.objects = {path.label: path.value for path in self.snapshot.facts}

    def container(self, old: Container) -> Container | None:
        if not self._named_like(old) and old.label in self.objects:
            with self.snapshot.recording():
                python_state.will_change(self.objects[old.label])
        found = self._named_like(old)
        return found[0] if len(found) == 1 else None

    def place(self, old: Place) -> Place | None:
        container = self.container(old.container)
        if container is None or not isinstance(old.key, str | int):
            return None
        is_item = isinstance(container.owner, list)
        return None if is_item and old.key not in container.before else Place(container, old.key)

    def _named_like(self, old: Container) -> list[Container]:
        return [x for x in self.snapshot.containers if _name(x) == _name(old)]


def _name(container: Container) -> tuple[Any, ...]:
    return container.label, type(container.owner), type(container.instance)

"""The Python state that a call can read: arguments, closures, globals, attributes and items.

A dispatch mode sees none of those reads, so a snapshot has all that the function's code could name.
It says what to guard, where each tensor is found on the next call, and whether capture changed
anything.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

from tritongrad.errors import CaptureError
from tritongrad.frontend.readable import Readable
from tritongrad.frontend.state_walk import Walk

_IMPLICIT = "fget", "__len__", "__bool__", "__iter__", "__reversed__", "__getitem__", "__contains__"


class Snapshot:
    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        """The first of the labelled `roots` is the function."""
        readable, known = Readable(roots[0][1]), 0
        # Attributes lead to code, and code names more attributes.
        while known != (known := len(readable)):
            walk = Walk(roots, readable)
        self.facts, self.containers, self._seen = walk.facts, walk.containers, walk.seen
        self.hidden_state = walk.hidden_state

    @functools.cached_property
    def names_read_implicitly(self) -> set[str]:
        """Those in properties, and in the methods that make an object a collection."""
        codes = (fact for fact in self.facts if isinstance(fact.expected, types.CodeType))
        implicit = (fact.expected for fact in codes if self.facts[fact.parent].key in _IMPLICIT)
        return {name for code in implicit for name in code.co_names}

    def position_of(self, value: Any) -> int | None:
        """That of the fact about `value`, if the walk came to this very object."""
        return self._seen.get(id(value), (None, None))[0]

    def value_at(self, position: int) -> Any:
        return next(value for here, value in self._seen.values() if here == position)

    def is_argument(self, value: Any) -> bool:
        """Whether `value` is data in a root other than the first, which is the function."""
        fact = self.facts[self._seen[id(value)][0]]
        while fact.parent >= 0 and fact.expected is not types.FunctionType and fact.test != "is":
            fact = self.facts[fact.parent]
        return fact.parent < 0 and fact.key != 0 and fact.expected is not types.FunctionType

    def undo_changes(self) -> str | None:
        """Put back whatever has been changed since. Returns the name of one such thing."""
        changed = None
        for container in self.containers:
            label, (now, keys) = container.label, container.changes()
            keys += [None] * container.is_reordered(now)
            if keys:
                container.restore(container.before)
            for key in keys:
                if not changed and not container.is_cache(key):
                    changed = f"{label}.{key}".lstrip(".") if isinstance(key, str) else label
        return changed

    def refuse_changes(self, where: str) -> None:
        if changed := self.undo_changes():
            raise CaptureError(
                f"{where} changes `{changed}`, which compiled code would do only once",
                "Return the new value instead, or update a tensor in place with .copy_().",
            )

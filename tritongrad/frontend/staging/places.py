"""The places that the body of a loop or branch changes: variables, items and attributes.

They are found by comparing a snapshot with what the body leaves behind. So a change counts
wherever it is made, in a function that the body calls too.
"""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tritongrad import blame
from tritongrad.errors import CaptureError
from tritongrad.frontend import modes
from tritongrad.frontend.containers import EMPTY, Container
from tritongrad.frontend.python_state import Snapshot, read_tree
from tritongrad.frontend.staging import copies, forms
from tritongrad.frontend.tracer import Site, active
from tritongrad.ir import Location
from tritongrad.source import location_in

RESULT = "the result"  # the key of what a function is about to return


class Place(NamedTuple):
    container: Container
    key: Any

    @property
    def before(self) -> Any:
        return self.container.before.get(self.key, EMPTY)

    @property
    def is_variable(self) -> bool:
        return isinstance(self.container.owner, types.CellType)

    @property
    def label(self) -> str:
        label = self.container.label
        if self.is_variable or not isinstance(self.container.owner, list | dict):
            return label if self.is_variable else f"{label}.{self.key}".lstrip(".")
        return f"{label}[{self.key!r}]" if label else str(self.key)

    def get(self) -> Any:
        return self.container.contents().get(self.key, EMPTY)

    def set(self, value: Any) -> None:
        self.container.restore(self.container.contents() | {self.key: value})


class Changes(NamedTuple):
    assigned: dict[Place, Any]
    appended: dict[Container, list[Any]]  # by list

    def touch(self, value: Any, form: Any) -> bool:
        """Whether a copy of `value` would miss some of these changes, which have been undone."""
        changed = [*(place.container for place in self.assigned), *self.appended]
        return any(
            x is c.owner or x is c.instance for x in forms.copied(value, form) for c in changed
        )


class Merge(NamedTuple):
    form: Any
    values: Sequence[Any]  # on each path
    place: Place | None = None


def merge_all(
    merges: Sequence[Merge], tensors: Iterator[Tensor], sites: frozenset[Site]
) -> list[Any]:
    """Make the values that hold a region's results, and put them in their places."""
    made = [forms.rebuild(merge.form, tensors, sites) for merge in merges]
    originals, uses = [], Counter[tuple[int, int]]()
    for value, (form, values, place) in zip(made, merges, strict=True):
        originals.append(
            [(path, x) for path, v in enumerate(values) for x in forms.copied(v, form)]
        )
        if place:
            place.set(value)
        if not place or place.key != RESULT:  # its other names end with the function
            uses.update((path, id(x)) for path, x in originals[-1])
    for value, merge, found in zip(made, merges, originals, strict=True):
        if any(uses[path, id(x)] > 1 or copies.has_a_name(x) for path, x in found):
            copies.watch([*(x for _, x in found), *forms.copied(value, merge.form)], sites)
    return made


class Places:
    def __init__(self, what: str, roots: Sequence[Any]) -> None:
        """`what` is the statement, for messages. Its bodies are among the `roots`."""
        self.tracer, self.what = active(), what
        self.snapshot = Snapshot([("", root) for root in roots])
        for root in roots:
            if isinstance(root, dict):
                self.snapshot.watch(root)

    def trace(self, body: Callable[[], Any]) -> tuple[Any, Changes]:
        """Run `body`, and undo what it changes."""
        tracer = self.tracer
        outer, tracer.refusal = tracer.refusal, None
        tracer.staging.depth += 1
        try:
            with self.snapshot.recording(), modes.kept(tracer, self.what):
                result = body()
            tracer.name_variables()
            if tracer.refusal:  # the body caught it
                raise tracer.refusal
            copies.refuse_changes()
            return result, self._changes()
        except CaptureError:
            raise
        except Exception as error:
            if blame.is_ours(error):
                raise
            raise self._conditional(error, location_in(error)) from error
        finally:
            tracer.staging.depth -= 1
            tracer.refusal = outer
            self.snapshot.undo_changes()

    def _conditional(self, error: Exception, location: Location | None) -> CaptureError:
        cause = f"{self.what} raises {type(error).__name__}({str(error)!r}) if it runs"
        return CaptureError(cause, "Compiled code cannot raise it: check outside.", location)

    def _changes(self) -> Changes:
        changes = Changes({}, {})
        for container in self.snapshot.containers:
            now, keys = container.changes()
            keys = [key for key in keys if not container.is_cache(key)]
            added = [key for key in keys if key not in container.before]
            owner = container.owner
            if container.is_reordered(now):
                raise self._unsupported(container)
            if type(owner) is list and added and added == keys:
                changes.appended[container] = [now[key] for key in sorted(added)]
            elif container.before.keys() <= now.keys() and (container.is_keyed or not keys):
                if added and not isinstance(owner, dict | types.NoneType):
                    raise self._unsupported(container)
                changes.assigned.update({Place(container, key): now[key] for key in keys})
            else:
                raise self._unsupported(container)
        # The next trace may find the objects in these under a rebuilt list or dict.
        read_tree([place.before for place in changes.assigned], [self.snapshot])
        return changes

    def _unsupported(self, container: Container) -> CaptureError:
        cause = f"{self.what} changes `{container.label}` in a way that cannot be compiled"
        return CaptureError(cause, "Only assign to items and attributes, or append to a list.")

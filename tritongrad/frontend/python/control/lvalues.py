"""Finds the lvalues that the body of a loop or branch changes: variables, items and attributes.

There is no static analysis. A snapshot from before the body is compared with what the body leaves
behind, so a change is found wherever it is made, even in a function that the body calls.
"""

from __future__ import annotations

import collections
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from tritongrad import blame
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.python.histories import warm_up
from tritongrad.frontend.python.values import abstract_values, copies
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.snapshot import Snapshot, read_tree
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace import long_backwards, modes
from tritongrad.frontend.trace.decisions import LoopSite, Retrace
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Location
from tritongrad.source import location_in

RESULT = "the result"  # the key of what a function is about to return


class Lvalue(NamedTuple):
    """Something that can be assigned to: one variable, item or attribute of a watched object."""

    watched: WatchedObject
    key: Any

    @property
    def before(self) -> Any:
        return self.watched.before.get(self.key, EMPTY)

    @property
    def is_variable(self) -> bool:
        return isinstance(self.watched.owner, types.CellType)

    @property
    def may_be_absent(self) -> bool:
        """Whether it can hold a placeholder for a value that only some paths give it."""
        return self.is_variable or self.key is RESULT

    @property
    def label(self) -> str:
        label = self.watched.label
        if self.is_variable or not isinstance(self.watched.owner, list | dict):
            return label if self.is_variable else f"{label}.{self.key}".lstrip(".")
        return f"{label}[{self.key!r}]" if label else str(self.key)

    def get(self) -> Any:
        return self.watched.contents().get(self.key, EMPTY)

    def set(self, value: Any) -> None:
        self.watched.restore(self.watched.contents() | {self.key: value})


class Changes(NamedTuple):
    """What one trace of a body did to Python objects."""

    assigned: dict[Lvalue, Any]
    appended: dict[WatchedObject, list[Any]]  # by list
    prepended: dict[WatchedObject, list[Any]]

    @property
    def objects(self) -> list[WatchedObject]:
        return [*(lvalue.watched for lvalue in self.assigned), *self.appended, *self.prepended]

    def reach(self, value: Any) -> bool:
        """Whether one of these changes was made to `value`, or to a collection inside it."""
        owners = {id(x.owner) for x in self.objects}
        return any(id(x) in owners for x in pytree.tree_leaves(value, lambda x: id(x) in owners))

    def touch(self, value: Any, abstract: Any) -> bool:
        """Whether one of these changes was made to a part of `value` that will be copied.

        The changes have been undone by now, so the copy would miss them.
        """
        changed = self.objects
        return any(
            x is c.owner or x is c.instance
            for x in abstract_values.copied(value, abstract)
            for c in changed
        )


class Merge(NamedTuple):
    """A Python value that differs between paths, and so becomes results of a region."""

    abstract: Any
    values: Sequence[Any]  # on each path
    lvalue: Lvalue | None = None


def merge_all(
    merges: Sequence[Merge], tensors: Iterator[Tensor], sites: frozenset[LoopSite]
) -> list[Any]:
    """Build each merged value from a region's result `tensors`, and assign it to its lvalue.

    A list or dict comes out as a copy. If the original has another name, both are watched from now
    on.
    """
    made = [abstract_values.unflatten(merge.abstract, tensors, sites) for merge in merges]
    originals, uses = [], Counter[tuple[int, int]]()
    for value, (abstract, values, lvalue) in zip(made, merges, strict=True):
        originals.append(
            [
                (path, x)
                for path, v in enumerate(values)
                for x in abstract_values.copied(v, abstract)
            ]
        )
        if lvalue:
            lvalue.set(value)
        # a returned value's other names die with the function
        if not lvalue or lvalue.key != RESULT:
            uses.update((path, id(x)) for path, x in originals[-1])
    for value, merge, found in zip(made, merges, originals, strict=True):
        is_repeated = len({(path, id(x)) for path, x in found}) < len(found)
        if is_repeated or any(uses[path, id(x)] > 1 or copies.has_a_name(x) for path, x in found):
            copies.watch(
                [*(x for _, x in found), *abstract_values.copied(value, merge.abstract)], sites
            )
    return made


class LvalueTracker:
    """Traces the bodies of one staged statement, and reports what each changes."""

    def __init__(self, what: str, roots: Sequence[Any]) -> None:
        """`what` names the statement in messages. `roots` include the functions for its bodies."""
        self.tracer, self.what = active(), what
        self.snapshot = Snapshot([("", root) for root in roots])
        for root in roots:
            if isinstance(root, dict):
                self.snapshot.watch(root)
            elif isinstance(root, types.FunctionType):  # `lambda: x` calls no hook to report `x`
                self.snapshot.reads.function(root)
                for cell in root.__closure__ or ():
                    self.snapshot.reads.variable(cell)

    def trace(self, body: Callable[[], Any]) -> tuple[Any, Changes]:
        """Run `body`, and return its result and its changes, which are then undone."""
        tracer = self.tracer
        long_backwards.check(tracer)
        outer, tracer.refusal = tracer.refusal, None
        tracer.staging.depth += 1
        try:
            with self.snapshot.recording(), modes.preserved(tracer, self.what):
                result = body()
            tracer.name_variables()
            if isinstance(tracer.fatal_error, Retrace):  # the body has swallowed it
                raise tracer.fatal_error
            if tracer.refusal:  # the body has swallowed it in a `try`
                raise tracer.refusal
            copies.refuse_changes()
            return result, self._changes()
        except CaptureError:
            raise
        except Retrace as signal:
            tracer.fatal_error = None if tracer.fatal_error is signal else tracer.fatal_error
            raise
        except Exception as error:
            if blame.is_ours(error):
                raise
            raise self._conditional(error, location_in(error)) from error
        finally:
            tracer.staging.depth -= 1
            tracer.refusal, tracer.staging.last_snapshot = outer, self.snapshot
            self.snapshot.undo_changes()

    def _conditional(self, error: Exception, location: Location | None) -> CaptureError:
        cause = f"{self.what} raises {type(error).__name__}({str(error)!r}) if it runs"
        return CaptureError(
            cause, "Only a `raise` or an `assert` under a condition can be compiled.", location
        )

    def _changes(self) -> Changes:
        changes = Changes({}, {}, {})
        for watched in self.snapshot.watched_objects:
            now, keys = watched.changes()
            keys = [key for key in keys if not watched.is_cache(key)]
            added = [key for key in keys if key not in watched.before]
            owner = watched.owner
            if watched.is_reordered(now):
                raise self._unsupported(watched)
            grows = bool(added) and type(owner) in (list, collections.deque)
            if grows and getattr(owner, "maxlen", None) is not None:
                self._fill_up(watched, len(added))
            if grows and added == keys:
                changes.appended[watched] = [now[key] for key in sorted(added)]
            elif grows and all(now[i + len(added)] is x for i, x in watched.before.items()):
                changes.prepended[watched] = [now[key] for key in range(len(added))]
            elif watched.before.keys() <= now.keys() and (watched.is_keyed or not keys):
                if added and not isinstance(owner, dict | types.NoneType):
                    raise self._unsupported(watched)
                changes.assigned.update({Lvalue(watched, key): now[key] for key in keys})
            else:
                raise self._unsupported(watched)
        # Record these objects now, since the next trace may reach them only through a copy of their
        # list or dict.
        read_tree([lvalue.before for lvalue in changes.assigned], [self.snapshot])
        return changes

    def _fill_up(self, watched: WatchedObject, stride: int) -> NoReturn:
        """A deque that drops items when it is full has a constant length only from then on."""
        if loops := self.tracer.staging.loops:
            missing = watched.owner.maxlen - len(watched.before)
            warm_up.peel([*loops][-1], -(-missing // stride))
        cause = f"{self.what} appends to `{watched.label}`, a deque that is far from its `maxlen`"
        raise CaptureError(cause, "Fill it before the loop, with zeros for example.")

    def _unsupported(self, watched: WatchedObject) -> CaptureError:
        cause = f"{self.what} changes `{watched.label}` in a way that cannot be compiled"
        return CaptureError(cause, "Only assign to items and attributes, or append to a list.")

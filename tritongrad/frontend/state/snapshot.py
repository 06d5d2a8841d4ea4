"""Tracks the Python state that a call, or the body of a loop or branch, reads and changes.

A dispatch mode sees only tensor ops. So rewritten code reports everything else, through `read` and
`will_change`, to each snapshot that is recording. The call has one, and so has each loop or branch
that is being traced.

    self.h = self.h * decay     reads `self.h` and `decay`, and saves `vars(self)` before the write

A snapshot has four uses:

- `paths` are what a guard tests, and how it finds each input tensor on a later call.
- `watched_objects` hold the earlier contents of whatever may have changed. Comparing them with the
  present contents shows which variables a loop must carry.
- `undo_changes` restores those contents. `replay.py` repeats the changes after each compiled call.
- `label_of` gives the user's name for an input.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec

from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_bytecode import stored_by
from tritongrad.compat.cpython.python_features import resolve_lazy_import
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.state import library_state, watches
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import cell_contents
from tritongrad.frontend.state.getters import listed, values_of
from tritongrad.frontend.state.paths import ARGUMENTS, AccessPath, GuardTest
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.source import is_rewritten

P = ParamSpec("P")


class _Thread(threading.local):
    snapshots: tuple[Snapshot, ...] = ()  # the outermost first


_thread = _Thread()


def recording_snapshots() -> tuple[Snapshot, ...]:
    """The snapshots that are recording on this thread, outermost first."""
    return _thread.snapshots


def read(note: Callable[Concatenate[Reads, P], Any], *args: P.args, **kwargs: P.kwargs) -> None:
    """Report a read, as in `read(Reads.item, table, key)`."""
    for snapshot in _thread.snapshots:
        note(snapshot.reads, *args, **kwargs)


def will_change(value: Any, is_direct: bool = False) -> None:
    """Report that a collection, or the attributes of an object, may be about to change.

    `is_direct` says that the running line itself writes to it, and not some code that it calls.
    """
    actor = source.acting_module() if is_direct else None
    for snapshot in _thread.snapshots:
        snapshot.watch(value, actor)


def will_load(members: dict[str, Any], name: str) -> None:
    """Call it before a read of a global or an attribute, which may set off a `lazy import`.

    The import then counts as made before the call, so it is neither undone nor guarded against.
    """
    if resolve_lazy_import(members, name):
        for snapshot in _thread.snapshots:
            if name in (original := snapshot.reads.originals.get(id(members), {})):
                original[name] = members[name]


def will_run(function: types.FunctionType, reads_defaults: bool = True) -> None:
    """Report that `function` is about to run. The caller may report its defaults by itself."""
    for snapshot in _thread.snapshots:
        snapshot.enter(function, reads_defaults)
        snapshot.open(function)


def read_parts(value: Any, snapshots: Sequence[Snapshot] | None = None) -> list[Any]:
    """Report that capture itself takes `value` apart, one level deep, and return the parts.

    It looks into what pytree would, and into dataclasses. The report goes to `snapshots`, or by
    default to all that are recording.
    """
    parts: list[Any] = []
    readers = [x.reads for x in (_thread.snapshots if snapshots is None else snapshots)]
    if base := kinds.collection_class(value):
        parts += values_of(value) if base in kinds.MAPPINGS else listed(value)
        for reads in readers:
            reads.contents(value)
    if type(value) in pytree.SUPPORTED_NODES or hasattr(type(value), "__dataclass_fields__"):
        members = kinds.namespace_of(value) or {}
        fields = watches.slots("", value).before
        parts += [*members.values(), *fields.values()]
        for reads in readers:
            if members:
                reads.namespace(value, members)
                reads.contents(members)
            for name, field in fields.items():
                reads.field(value, name, field)
    return parts


def read_tree(tree: Any, snapshots: Sequence[Snapshot] | None = None) -> None:
    """Like `read_parts`, but recursively, down to the leaves of `tree`."""
    pending, seen = [tree], {}
    while pending:
        if not kinds.is_data(value := pending.pop()) and id(value) not in seen:
            seen[id(value)] = value
            pending += read_parts(value, snapshots)


class Snapshot:
    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        """`roots` are (label, value) pairs: first the function, and then its arguments."""
        outer = _thread.snapshots
        function: Any = roots[0][1] if roots else None
        home = kinds.module_of(function) if is_a(function, types.FunctionType) else ""
        self.reads: Reads = Reads(roots, outer[0].reads.home if outer else home.partition(".")[0])
        self.location = source.caller()  # of the call, the loop or the branch
        self.watched_objects: list[WatchedObject] = []
        self._watched: dict[tuple[int, str], WatchedObject] = {}
        # The watches on state that only libraries have changed, each with the object it watches.
        self._internals: dict[WatchedObject, Any] = {}
        self._opened: set[int] = set()
        for _, root in roots:
            self.open(root)

    def add_root(self, position: int, label: str, root: Any) -> None:
        self.reads.follow(operator.getitem, (ARGUMENTS, position), label, root)
        self.open(root)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Receive this thread's reports of reads and changes during the block."""
        outer = _thread.snapshots
        _thread.snapshots = (*outer, self)
        try:
            yield
        finally:
            _thread.snapshots = outer
            library_state.accept_changes(self._internals, self.reads)

    # What has been read

    @property
    def paths(self) -> Sequence[AccessPath]:
        return self.reads.paths

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that existed before and have been read, each once."""
        return [
            x.value for x in self.paths if x.test is not GuardTest.ALIAS and is_a(x.value, Tensor)
        ]

    def observe(self, observer: Callable[[AccessPath], Any]) -> None:
        """Call `observer` with the path of every object that is known, now or later."""
        for path in [x for x in self.paths if self.reads.path_of(x.value) is x]:
            observer(path)
        self.reads.observers.append(observer)

    def label_of(self, value: Any) -> str | None:
        """The user's name for `value`, if it was there before."""
        return path.label if (path := self.reads.path_of(value)) else None

    def position_of(self, value: Any) -> int | None:
        """The index in `paths` of the path to `value`, or None if the call made `value`."""
        return self.paths.index(path) if (path := self.reads.path_of(value)) else None

    def value_at(self, position: int) -> Any:
        return self.paths[position].value

    def is_argument(self, value: Any) -> bool:
        """Whether `value` was reached through an argument, and not through a function's closure, a
        class or a module.
        """
        path = self.reads.path_of(value)
        while path and path.test is not GuardTest.SAME and not is_a(path.value, types.FunctionType):
            if path.parent is ARGUMENTS:
                return bool(path.operands[1])
            path = path.parent
        return False

    # What has been changed

    def open(self, value: Any, is_ours: bool = False) -> None:
        """Record all the closure variables of `value`, if it is a function that does not report
        them.

        Such are tritongrad's own closures, and the functions that rewriting makes of loop bodies
        and branches. `is_ours` says that `value` was found in one of tritongrad's closures.
        """
        if id(value) in self._opened or kinds.is_data(value):
            return
        self._opened.add(id(value))
        if type(value) is functools.partial:
            for part in (value.func, *value.args):
                self.open(part)
        elif type(value) is list and is_ours:
            self.watch(value)
        elif is_a(value, types.FunctionType):
            is_own = kinds.module_of(value).startswith("tritongrad.")
            if is_own or is_rewritten(value.__code__):
                self.enter(value)
                for cell in value.__closure__ or ():
                    self.reads.variable(cell)
                    if is_own:
                        self.open(cell_contents(cell), is_ours=True)

    def enter(self, function: types.FunctionType, reads_defaults: bool = True) -> None:
        """Watch the closure variables and globals that `function` may assign.

        They also count as read. An assignment of the value that a variable already has is not seen
        as a change and so is not replayed, which is right only while the variable starts with that
        value.
        """
        self.reads.function(function, reads_defaults)
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in stored_by(code).variables and (path := self.reads.path_of(cell)):
                self.reads.variable(cell)
                make = functools.partial(watches.variable, name, cell)
                self._add(cell, "", path, make, kinds.module_of(function))
        self.enter_globals(code, function.__globals__)

    def enter_globals(self, code: types.CodeType, members: dict[str, Any]) -> None:
        """Watch the globals `members`, if `code` may assign to any of them."""
        for name in stored_by(code).globals:
            self.reads.globals(members)
            self.reads.item(members, name, as_global=True)
            self.watch(members, actor=str(members.get("__name__")))

    def watch(self, value: Any, actor: str | None = None) -> None:
        """Save the contents of `value` before it changes, unless the call itself made it.

        `actor` is the module whose code makes the change, if that is known.
        """
        if is_a(value, type):
            if path := self.reads.class_members(value):
                self._watch_namespace(path, actor)
            return
        if (members := kinds.namespace_of(value)) is not None:
            self.reads.namespace(value, members)
            self.watch(members, actor)
        if not (path := self.reads.path_of(value)):
            return
        if path.owner is not None:
            self._watch_namespace(path, actor)
            return
        if is_a(value, kinds.BUFFERS):
            self.reads.buffer(value)
        elif kinds.collection_class(value) not in (None, *kinds.MAPPINGS):
            self.reads.contents(value)  # a change may move its items, so read them all first
        for kind, maker in watches.makers(value).items():
            make = functools.partial(maker, path.label, value)
            watched = self._add(value, kind, path, make, actor)
            if watched.owner is value and is_a(value, dict):
                self.reads.originals[id(value)] = watched.before

    def _watch_namespace(self, path: AccessPath, actor: str | None) -> None:
        make = functools.partial(watches.namespace, path.label, path.value, path.owner)
        self.reads.originals[id(path.value)] = self._add(path.value, "", path, make, actor).before

    def _add(
        self,
        value: Any,
        kind: str,
        path: AccessPath,
        make: Callable[[], WatchedObject],
        actor: str | None = None,
    ) -> WatchedObject:
        """The watch on one `kind` of contents of `value`. `make` creates it if there is none yet.

        It counts as a library's own state until the user's code changes it.
        """
        is_foreign, is_module = self.reads.is_foreign, is_a(path.owner, types.ModuleType)
        if not (watched := self._watched.get((id(value), kind))):
            self.watched_objects.append(
                watched := self._watched.setdefault((id(value), kind), make())
            )
            if path.is_internal or (is_module and is_foreign(value.get("__name__"))):
                self._internals[watched] = value
        if watched in self._internals and actor and not is_foreign(actor):
            del self._internals[watched]
        return watched

    def undo_changes(self) -> str | None:
        """Restore every watched object. Returns the name of one that had changed, caches aside."""
        changed = None
        for watched in self.watched_objects:
            label, (now, keys) = watched.label, watched.changes()
            if watched.is_reordered(now):
                keys.append(None)
            if keys:
                watched.restore(watched.before)
            for key in keys:
                if not changed and not watched.is_cache(key):
                    changed = f"{label}.{key}".lstrip(".") if isinstance(key, str) else label
        return changed

    def refuse_changes(self, where: str) -> None:
        """Undo all changes, and refuse them if there were any. `where` says who made them."""
        if changed := self.undo_changes():
            raise CaptureError(
                f"{where} changes `{changed}`, which compiled code would do only once",
                "Return the new value instead, or update a tensor in place with .copy_().",
            )

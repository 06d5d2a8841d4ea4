"""The Python state that a call, or the body of a loop or branch, really reads and changes.

A dispatch mode sees none of that, so rewritten code reports it, with `read` and `will_change`, to
every snapshot that is recording. A snapshot has four uses:

- `facts` are what a guard tests, and how it finds each tensor on a later call.
- `containers` are the objects that may have changed, each with its earlier contents. They show what
  a loop must carry.
- `undo_changes` puts those contents back. `replay.py` makes the changes again after each call.
- `label_of` names an input.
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
from tritongrad.errors import CaptureError
from tritongrad.frontend import internals, watches
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.code_names import is_rewritten, stored_by
from tritongrad.frontend.containers import Container, cell_contents
from tritongrad.frontend.paths import ARGUMENTS, Path, Test
from tritongrad.frontend.reads import Reads, listed, values_of
from tritongrad.frontend.value_kinds import is_a
from tritongrad.torch_internals import pytree

P = ParamSpec("P")


class _Thread(threading.local):
    snapshots: tuple[Snapshot, ...] = ()  # the outermost first


_thread = _Thread()


def recording_snapshots() -> tuple[Snapshot, ...]:
    return _thread.snapshots


def read(note: Callable[Concatenate[Reads, P], Any], *args: P.args, **kwargs: P.kwargs) -> None:
    """Report a read, as in `read(Reads.item, table, key)`."""
    for snapshot in _thread.snapshots:
        note(snapshot.reads, *args, **kwargs)


def will_change(value: Any) -> None:
    """Report that a collection, or the attributes of an object, may be about to change."""
    for snapshot in _thread.snapshots:
        snapshot.watch(value)


def will_run(function: types.FunctionType) -> None:
    for snapshot in _thread.snapshots:
        snapshot.enter(function)
        snapshot.open(function)


def read_parts(value: Any, snapshots: Sequence[Snapshot] | None = None) -> list[Any]:
    """Report that our own code takes `value` apart, as pytree would. Returns the parts."""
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
    """The same, down to its leaves."""
    pending, seen = [tree], {}
    while pending:
        if not kinds.is_data(value := pending.pop()) and id(value) not in seen:
            seen[id(value)] = value
            pending += read_parts(value, snapshots)


class Snapshot:
    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        """The first of the labelled `roots` is the function."""
        outer = _thread.snapshots
        function: Any = roots[0][1] if roots else None
        home = kinds.module_of(function) if is_a(function, types.FunctionType) else ""
        self.reads: Reads = Reads(roots, outer[0].reads.home if outer else home.partition(".")[0])
        self.location = source.caller()  # of the call, the loop or the branch
        self.containers: list[Container] = []
        self._watched: dict[tuple[int, str], Container] = {}
        self._internals: dict[Container, Any] = {}  # which only libraries change; with each object
        self._opened: set[int] = set()
        for _, root in roots:
            self.open(root)

    def add_root(self, position: int, label: str, root: Any) -> None:
        self.reads.follow(operator.getitem, (ARGUMENTS, position), label, root)
        self.open(root)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        outer = _thread.snapshots
        _thread.snapshots = (*outer, self)
        try:
            yield
        finally:
            _thread.snapshots = outer
            internals.settle(self._internals, self.reads)

    # What has been read

    @property
    def facts(self) -> Sequence[Path]:
        return self.reads.paths

    @property
    def tensors(self) -> list[Tensor]:
        return [x.value for x in self.facts if x.test is not Test.ALIAS and is_a(x.value, Tensor)]

    def observe(self, observer: Callable[[Path], Any]) -> None:
        """Tell it of every object that has been read, and that will be."""
        for path in [x for x in self.facts if self.reads.path_of(x.value) is x]:
            observer(path)
        self.reads.observers.append(observer)

    def label_of(self, value: Any) -> str | None:
        """The user's name for `value`, if it was there before."""
        return path.label if (path := self.reads.path_of(value)) else None

    def position_of(self, value: Any) -> int | None:
        """That of the fact about `value`, if it was there before."""
        return self.facts.index(path) if (path := self.reads.path_of(value)) else None

    def value_at(self, position: int) -> Any:
        return self.facts[position].value

    def is_argument(self, value: Any) -> bool:
        """Whether `value` is data in a root other than the first, which is the function."""
        path = self.reads.path_of(value)
        while path and path.test is not Test.SAME and not is_a(path.value, types.FunctionType):
            if path.parent is ARGUMENTS:
                return bool(path.operands[1])
            path = path.parent
        return False

    # What has been changed

    def open(self, value: Any, is_ours: bool = False) -> None:
        """Capture's own closures, and the bodies that it makes, do not report their variables."""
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

    def enter(self, function: types.FunctionType) -> None:
        """What it assigns counts as read: an assignment that changes nothing is not replayed."""
        self.reads.function(function)
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in stored_by(code).variables and (path := self.reads.path_of(cell)):
                self.reads.variable(cell)
                make = functools.partial(watches.variable, name, cell)
                self._add(cell, "", path, make, kinds.module_of(function))
        self.enter_globals(code, function.__globals__)

    def enter_globals(self, code: types.CodeType, members: dict[str, Any]) -> None:
        for name in stored_by(code).globals:
            self.reads.globals(members)
            self.reads.item(members, name, as_global=True)
            self.watch(members, actor=str(members.get("__name__")))

    def watch(self, value: Any, actor: str | None = None) -> None:
        """Keep the contents of `value`, if it was there before. The module `actor` changes it."""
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
            self.reads.contents(value)  # its items may move
        for kind, maker in watches.makers(value).items():
            make = functools.partial(maker, path.label, value)
            container = self._add(value, kind, path, make, actor)
            if container.owner is value and is_a(value, dict):
                self.reads.originals[id(value)] = container.before

    def _watch_namespace(self, path: Path, actor: str | None) -> None:
        make = functools.partial(watches.namespace, path.label, path.value, path.owner)
        self.reads.originals[id(path.value)] = self._add(path.value, "", path, make, actor).before

    def _add(
        self,
        value: Any,
        kind: str,
        path: Path,
        make: Callable[[], Container],
        actor: str | None = None,
    ) -> Container:
        is_foreign, is_module = self.reads.is_foreign, is_a(path.owner, types.ModuleType)
        if not (container := self._watched.get((id(value), kind))):
            self.containers.append(container := self._watched.setdefault((id(value), kind), make()))
            if path.is_internal or (is_module and is_foreign(value.get("__name__"))):
                self._internals[container] = value
        if container in self._internals and not is_foreign(actor or source.acting_module()):
            del self._internals[container]
        return container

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

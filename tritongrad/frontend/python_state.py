"""The Python state that a call can read: arguments, closures, globals, attributes and items.

A dispatch mode sees none of those reads, so this walks from the function to everything that its
code could name. The walk says what to guard, where each tensor is found on the next call, and
whether capture changed anything.
"""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tritongrad.errors import CaptureError
from tritongrad.source import is_library
from tritongrad.torch_internals import MODULE_HOOKS, MODULE_MEMBERS, pytree

PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
_ALWAYS_READ = {"forward", "backward", "vjp", "setup_context", "training", "__wrapped__"}
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_HIDDEN_STATE = Iterator, random.Random, np.random.Generator, np.random.RandomState
_EMPTY = object()


class Fact(NamedTuple):
    """One value that was found, and what must hold of it."""

    parent: int  # the position of the fact it is reached from, or -1 for a root
    access: str  # a Python expression over `{parent}` and `{key}`
    key: Any
    label: str  # as the user would spell it
    test: str  # "is", "equal", "type", "length", "keys", "names", "tensor" or "alias"
    expected: Any


class _Container(NamedTuple):
    label: str
    contents: Callable[[], dict[Any, Any]]
    before: dict[Any, Any]
    restore: Callable[[dict[Any, Any]], Any]


def same_value(a: Any, b: Any) -> bool:
    """Stricter than `==`: 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return repr(a) == repr(b) if isinstance(a, float | complex | np.generic) else bool(a == b)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


class Snapshot:
    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        self.names = set(_ALWAYS_READ)
        known = 0
        while known != len(self.names):  # attributes lead to code, and code names more attributes
            known = len(self.names)
            self.facts: list[Fact] = []
            self.hidden_state: str | None = None
            self._containers: list[_Container] = []
            self._seen: dict[int, tuple[int, Any]] = {}
            self._pending: collections.deque[tuple[int, str, Any, str, Any]] = collections.deque(
                (-1, "{parent}[{key}]", i, label, root) for i, (label, root) in enumerate(roots)
            )
            while self._pending:
                self._visit(*self._pending.popleft())

    def undo_changes(self) -> str | None:
        """Put back whatever has been changed since. Returns the name of one such thing."""
        changed = None
        for label, contents, before, restore in self._containers:
            now = contents()
            for key in now.keys() | before.keys():
                a, b = now.get(key, _EMPTY), before.get(key, _EMPTY)
                if a is not b and not (isinstance(a, PLAIN) and same_value(a, b)):
                    changed = changed or (
                        f"{label}.{key}".lstrip(".") if isinstance(key, str) else label
                    )
                    restore(before)
                    break
        return changed

    def refuse_changes(self, where: str) -> None:
        if changed := self.undo_changes():
            raise CaptureError(
                f"{where} changes `{changed}`, which compiled code would do only once",
                "Return the new value instead, or update a tensor in place with .copy_().",
            )

    def _watch(
        self, label: str, contents: Callable[[], dict[Any, Any]], restore: Callable[..., Any]
    ) -> None:
        self._containers.append(_Container(label, contents, contents(), restore))

    def _visit(self, parent: int, access: str, key: Any, label: str, value: Any) -> None:
        here = len(self.facts)

        def note(test: str, expected: Any) -> None:
            self.facts.append(Fact(parent, access, key, label, test, expected))

        def follow(access: str, key: Any, label: str, child: Any) -> None:
            self._pending.append((here, access, key, label, child))

        def attributes(*names: str) -> None:
            for name in names:
                follow("getattr({parent}, {key})", name, label, getattr(value, name))

        if isinstance(value, PLAIN):
            if isinstance(value, str) and value.isidentifier() and self.names & _REFLECTION:
                self.names.add(value)
            return note("equal", value)
        if id(value) in self._seen and not isinstance(value, tuple):
            return note("alias", self._seen[id(value)][0])
        self._seen[id(value)] = here, value

        if isinstance(value, torch.Tensor):
            note("tensor", value)
        elif isinstance(value, np.ndarray | set | frozenset):
            note("equal", value.copy())
            if isinstance(value, set):
                self._watch(label, lambda: dict.fromkeys(value), lambda old: _refill(value, old))
        elif isinstance(value, tuple | list | collections.deque):
            note("length", (type(value), len(value)))
            for i, item in enumerate(value):
                follow("{parent}[{key}]", i, f"{label}[{i}]", item)
            if not isinstance(value, tuple):
                self._watch(
                    label, lambda: dict(enumerate(value)), lambda old: _refill(value, old.values())
                )
        elif isinstance(value, dict):
            note("keys", (type(value), list(value)))
            for name, item in value.items():
                follow("{parent}[{key}]", name, f"{label}[{name!r}]", item)
            self._watch(label, lambda: dict(value), lambda old: _refill(value, old))
        elif isinstance(value, types.FunctionType):
            note("type", type(value))
            self._function(here, value)
        elif isinstance(
            value, types.MethodType | functools.partial | property | staticmethod | classmethod
        ):
            note("type", type(value))
            attributes(*filter(functools.partial(hasattr, value), _parts(value)))
        elif isinstance(value, types.BuiltinMethodType) and not isinstance(
            value.__self__, types.ModuleType | None
        ):
            note("type", type(value))
            attributes("__name__", "__self__")
        elif isinstance(value, type | types.ModuleType):
            note("is", value)
            self._class_or_module(here, label, value)
        else:
            note(*(("is", value) if _is_opaque(value) else ("type", type(value))))
            if isinstance(value, _HIDDEN_STATE):
                self.hidden_state = label
            self._instance(here, label, value)
        return None

    def _function(self, here: int, function: types.FunctionType) -> None:
        code = function.__code__
        self.facts.append(Fact(here, "{parent}.__code__", None, code.co_name, "is", code))
        for i, (name, cell) in enumerate(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        ):
            access = "cell_contents({parent}.__closure__[{key}])"
            self._pending.append((here, access, i, name, cell_contents(cell)))
            self._watch(
                name, functools.partial(_cell_as_dict, cell), functools.partial(_refill_cell, cell)
            )
        if is_library(function.__globals__.get("__name__")):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            label = f"a default of {code.co_name}"
            self._pending.append(
                (here, "getattr({parent}, {key})", name, label, getattr(function, name))
            )
        used = _names_in(code)
        self.names |= used
        self._namespace(here, "{parent}.__globals__", "", function.__globals__, used)
        self._namespace(here, "{parent}.__dict__", code.co_name, vars(function), self.names)

    def _class_or_module(self, here: int, label: str, value: Any) -> None:
        is_class = isinstance(value, type)
        if is_library(value.__module__ if is_class else value.__name__) and not is_class:
            return
        if is_class:
            for i, base in enumerate(value.__bases__):
                self._pending.append((here, "{parent}.__bases__[{key}]", i, base.__name__, base))
            if is_library(value.__module__):
                return
        members = vars(value)
        special = {
            k
            for k, v in members.items()
            if k.startswith("__") and isinstance(v, types.FunctionType)
        }
        if is_class and issubclass(value, torch.nn.Module):
            special.discard("__init__")  # it has run, and names much that `forward` never reads
        names = (self.names - {"__init__", "__dict__"}) | (special if is_class else set())
        self._namespace(here, "{parent}.__dict__", label, members, names, owner=value)

    def _instance(self, here: int, label: str, value: Any) -> None:
        self._pending.append((here, "type({parent})", None, type(value).__name__, type(value)))
        for name in sorted(self.names):
            if isinstance(getattr(type(value), name, None), types.MemberDescriptorType) and hasattr(
                value, name
            ):
                self._pending.append(
                    (
                        here,
                        "getattr({parent}, {key})",
                        name,
                        f"{label}.{name}",
                        getattr(value, name),
                    )
                )
        members = getattr(value, "__dict__", None)
        if not isinstance(members, dict):
            return
        names = self.names
        reads_all = bool(names & _REFLECTION) and not is_library(type(value).__module__)
        if isinstance(value, torch.nn.Module):
            names = names | {*MODULE_MEMBERS, *MODULE_HOOKS}
            # torch's own layers read their settings in code that this walk does not enter.
            layers = [c for c in type(value).__mro__ if c.__module__.startswith("torch.")]
            reads_all |= layers != [torch.nn.Module]
        if type(value) in pytree.SUPPORTED_NODES:  # flattening reads it, unseen
            names = names | members.keys()
        if reads_all:
            names = names | {name for name in members if not name.startswith("_")}
        self._namespace(
            here, "{parent}.__dict__", label, members, names, watch_all=not _is_opaque(value)
        )

    def _namespace(
        self,
        parent: int,
        access: str,
        label: str,
        members: Any,
        names: set[str],
        *,
        owner: Any = None,
        watch_all: bool = False,
    ) -> None:
        """Follow the `members` that have one of `names`. Which of them exist is a fact too."""
        here, present = len(self.facts), members.keys() & names
        self.facts.append(Fact(parent, access, None, label or "globals", "names", (names, present)))
        for name in sorted(present):
            shown = label if name in MODULE_MEMBERS else f"{label}.{name}".lstrip(".")
            self._pending.append((here, "{parent}[{key}]", name, shown, members[name]))

        def contents() -> dict[str, Any]:
            return {k: members[k] for k in (members if watch_all else members.keys() & names)}

        def restore(old: dict[str, Any]) -> None:
            for name in contents().keys() - old.keys():
                delattr(owner, name) if owner else members.pop(name)
            for name, value in old.items():
                if members.get(name, _EMPTY) is not value:
                    setattr(owner, name, value) if owner else members.update({name: value})

        self._watch(label, contents, restore)


def _parts(value: Any) -> tuple[str, ...]:
    if isinstance(value, functools.partial):
        return "func", "args", "keywords"
    return ("fget",) if isinstance(value, property) else ("__func__", "__self__")


def _is_opaque(value: Any) -> bool:
    """Whether `value` is a library's object, and more than a bag of attributes."""
    is_bag = isinstance(value, torch.nn.Module | types.SimpleNamespace | argparse.Namespace)
    return (
        is_library(type(value).__module__)
        and not is_bag
        and type(value) not in pytree.SUPPORTED_NODES
    )


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> set[str]:
    names = set(filter(str.isidentifier, code.co_names))  # not those that tools inject
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return names


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(contents)


def _cell_as_dict(cell: types.CellType) -> dict[int, Any]:
    return {0: cell_contents(cell)}


def _refill_cell(cell: types.CellType, old: dict[int, Any]) -> None:
    if old[0] is _EMPTY:
        del cell.cell_contents
    else:
        cell.cell_contents = old[0]

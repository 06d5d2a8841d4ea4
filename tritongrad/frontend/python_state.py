"""The Python state that a call can read: arguments, closures, globals, attributes and items.

A dispatch mode sees none of those reads, so this walks from the function to everything that its
code could name. The walk says what to guard, where each tensor is found on the next call, and
whether capture changed anything.

What is reached through the globals of a third-party function is that package's *internals*. There
the walk follows only code, plain values and tensors: the rest is registries, caches and streams.
"""

from __future__ import annotations

import argparse
import collections
import contextvars
import enum
import functools
import io
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from inspect import ismodule
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint
from torch.distributions.utils import lazy_property

from tritongrad.errors import CaptureError
from tritongrad.frontend.code_names import imports_in, names_in
from tritongrad.frontend.containers import (
    EMPTY,
    PLAIN,
    Container,
    cell_as_dict,
    cell_contents,
    refill,
    refill_cell,
    set_attributes,
    slots_of,
)
from tritongrad.source import is_installed, is_library
from tritongrad.torch_internals import MODULE_HOOKS, MODULE_MEMBERS, pytree

_ALWAYS_READ = {"forward", "backward", "vjp", "setup_context", "training", "__wrapped__"}
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_HIDDEN_STATE = Iterator, random.Random, np.random.Generator, np.random.RandomState
_FILE_READS = {"read", "readline", "readlines", "readinto", "getvalue", "next", "load"}
_MEMOIZED = type(functools.cache(len))
_DATA = (*PLAIN, torch.Tensor)
_FOLLOWED_IN_INTERNALS = (
    *(*_DATA, type, types.ModuleType, types.FunctionType, _MEMOIZED),
    *(types.MethodType, property, staticmethod, classmethod),
)
# Their methods read their attributes, in library code that the walk does not enter.
_READ_WHOLE = (
    *(collections.UserDict, collections.UserList, collections.ChainMap),
    *(weakref.WeakValueDictionary, Distribution, Transform, Constraint),
)
_EXTENSIBLE = torch.Tensor, dict, list, tuple, set, frozenset, collections.deque
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_INTERNALS_VISITED = 2000  # nearest first: one call into sympy can name tens of thousands
# Clearing a cache resets its count of misses, which an enclosing snapshot has noted.
_times_cleared: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Fact(NamedTuple):
    """One value that was found, and what must hold of it."""

    parent: int  # the position of the fact it is reached from, or -1 for a root
    access: str  # a Python expression over `{parent}` and `{key}`
    key: Any
    label: str  # as the user would spell it
    test: str  # "is", "equal", "type", "length", "keys", "names", "tensor" or "alias"
    expected: Any


class _Step(NamedTuple):
    """A value still to visit. The first four fields are those of its `Fact`."""

    parent: int
    access: str
    key: Any
    label: str
    value: Any


class Snapshot:
    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        self.names = set(_ALWAYS_READ)
        self._user_names = set(_ALWAYS_READ)  # without those that only third-party code uses
        # The package that defines the function is the user's, even if it is installed.
        function = roots[0][1]
        is_function = isinstance(function, types.FunctionType)
        self._home = _package(function.__module__) if is_function else None
        known = 0
        # Attributes lead to code, and code names more attributes.
        while known != (known := len(self.names) + len(self._user_names)):
            self._walk(roots)

    def _walk(self, roots: Sequence[tuple[str, Any]]) -> None:
        self.facts: list[Fact] = []
        self.hidden_state: str | None = None
        self.containers: list[Container] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._pending = collections.deque(
            _Step(-1, "{parent}[{key}]", i, label, root) for i, (label, root) in enumerate(roots)
        )
        self._pending_internals: collections.deque[_Step] = collections.deque()
        # Internals come last, so that what the user also reaches is walked in full.
        budget = _INTERNALS_VISITED
        while self._pending or (self._pending_internals and budget):
            self._in_internals = not self._pending
            budget -= self._in_internals
            step = (self._pending or self._pending_internals).popleft()
            if not self._in_internals or issubclass(type(step.value), _FOLLOWED_IN_INTERNALS):
                self._visit(*step)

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
            label, (_, keys) = container.label, container.changes()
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

    def _watch(
        self,
        label: str,
        owner: Any,
        contents: Callable[[], dict[Any, Any]],
        restore: Callable[..., Any],
        is_cache: Callable[[Any], bool] = lambda key: False,
        instance: Any = None,
    ) -> None:
        before = contents()
        self.containers.append(
            Container(label, owner, contents, before, restore, is_cache, instance)
        )

    def _follow(self, parent: int, access: str, key: Any, label: str, value: Any) -> None:
        queue = self._pending_internals if self._in_internals else self._pending
        queue.append(_Step(parent, access, key, label, value))

    def _is_third_party(self, module: str | None) -> bool:
        return is_installed(module) and _package(module) != self._home

    def _visit(self, parent: int, access: str, key: Any, label: str, value: Any) -> None:
        here = len(self.facts)

        def note(test: str, expected: Any) -> None:
            self.facts.append(Fact(parent, access, key, label, test, expected))

        follow, put_back = functools.partial(self._follow, here), functools.partial(refill, value)

        def attributes(*names: str) -> None:
            for name in names:
                follow("getattr({parent}, {key})", name, label, getattr(value, name))

        if isinstance(value, PLAIN):
            if isinstance(value, str) and value.isidentifier() and self.names & _REFLECTION:
                self.names.add(value)
                if not self._in_internals:
                    self._user_names.add(value)
            if isinstance(value, enum.Enum) and not is_library(type(value).__module__):
                follow("type({parent})", None, type(value).__name__, type(value))  # its methods
            return note("equal", value)
        is_bare_tuple = isinstance(value, tuple) and not getattr(value, "__dict__", None)
        if id(value) in self._seen and not is_bare_tuple:
            return note("alias", self._seen[id(value)][0])
        self._seen[id(value)] = here, value

        if isinstance(value, torch.Tensor):
            note("tensor", value)
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                self._namespace(here, "{parent}.__dict__", label, vars(value), self.names)
        elif isinstance(value, np.ndarray | set | frozenset):
            note("equal", value.copy())
            if isinstance(value, set):
                self._watch(label, value, lambda: dict.fromkeys(value), put_back)
            elif isinstance(value, np.ndarray) and value.flags.writeable:
                saved = self.facts[-1].expected
                self._watch(
                    label, value, lambda: {0: value.tobytes()}, lambda _: np.copyto(value, saved)
                )
        elif isinstance(value, tuple | list | collections.deque):
            note("length", (type(value), len(value)))
            for i, item in enumerate(value):
                follow("{parent}[{key}]", i, f"{label}[{i}]", item)
            if not isinstance(value, tuple):
                self._watch(
                    label, value, lambda: dict(enumerate(value)), lambda old: put_back(old.values())
                )
        elif isinstance(value, dict | types.MappingProxyType):
            note("keys", (type(value), list(value)))
            for name, item in value.items():
                follow("{parent}[{key}]", name, f"{label}[{name!r}]", item)
            if isinstance(value, dict):
                self._watch(label, value, lambda: dict(value), put_back)
        elif isinstance(value, weakref.ref):
            note("type", type(value))
            follow("{parent}()", None, f"{label}()", value())
        elif isinstance(value, contextvars.ContextVar):
            note("is", value)
            follow("{key}({parent})", _context_value, f"{label}.get()", _context_value(value))
        elif value is os.environ or value is os.getenv:
            note("is", value)
            variables = vars(os.environ)["_data"]  # os.environ itself decodes each item it gives
            self.facts.append(Fact(here, "{key}", variables, "os.environ", "equal", {**variables}))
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
            if isinstance(value, _HIDDEN_STATE) and not self._is_log_file(value):
                self.hidden_state = label
            if isinstance(value, _MEMOIZED) and not is_library(value.__module__):
                self._memoized(label, value)
            self._instance(here, label, value)
            return None
        if isinstance(value, _EXTENSIBLE) and not is_library(type(value).__module__):
            self._instance(here, label, value)
        return None

    def _is_log_file(self, value: Any) -> bool:
        if not isinstance(value, io.IOBase):
            return False
        if value.closed or not value.readable():
            return True
        return value.writable() and not self._user_names & _FILE_READS

    def _memoized(self, label: str, function: Any) -> None:
        """Entries made during capture may hold fake tensors, and can only be dropped together."""

        def contents() -> dict[str, int]:
            cleared = _times_cleared.get(function, 0)
            return {"misses": function.cache_info().misses, "cleared": cleared}

        def clear(_: Any) -> None:
            function.cache_clear()
            _times_cleared[function] = _times_cleared.get(function, 0) + 1

        self._watch(label, function, contents, clear, is_cache=lambda key: True)

    def _function(self, here: int, function: types.FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        self.facts.append(Fact(here, "{parent}.__code__", None, code.co_name, "is", code))
        for i, (name, cell) in enumerate(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        ):
            access = "cell_contents({parent}.__closure__[{key}])"
            self._follow(here, access, i, name, cell_contents(cell))
            if not self._in_internals and id(cell) not in self._seen:
                self._seen[id(cell)] = here, cell
                put_back = functools.partial(refill_cell, cell)
                self._watch(name, cell, functools.partial(cell_as_dict, cell), put_back)
        if is_library(module):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            label = f"a default of {code.co_name}"
            self._follow(here, "getattr({parent}, {key})", name, label, getattr(function, name))
        used = names_in(code)
        # Some helper deep in any package calls getattr, which would have everything guarded.
        self.names |= used - _REFLECTION if self._in_internals else used
        self._in_internals = self._is_third_party(module)
        self._namespace(here, "{parent}.__globals__", "", function.__globals__, used)
        self._namespace(here, "{parent}.__dict__", code.co_name, vars(function), self.names)
        if self._in_internals:
            return
        self._user_names |= used
        for name in sorted(imports_in(code, function.__globals__.get("__package__") or "")):
            if name == "os" or not is_library(name):
                # If capture is the first to import it, the next call compiles again and guards it.
                find = functools.partial(sys.modules.get, name)
                self._follow(here, "{key}()", find, name, find())

    def _class_or_module(self, here: int, label: str, value: Any) -> None:
        is_class = isinstance(value, type)
        if is_class:
            for i, base in enumerate(value.__bases__):
                self._follow(here, "{parent}.__bases__[{key}]", i, base.__name__, base)
        if value is os and self._user_names & {"environ", "getenv"}:
            self._follow(here, "{parent}.environ", None, "os.environ", os.environ)
        module = value.__module__ if is_class else value.__name__
        if is_library(module):
            return
        members, names = vars(value), self.names
        if not is_class and not self._in_internals and self._is_third_party(module):
            names = self._user_names
        names = names - {"__init__", "__dict__"}
        if self.names & _REFLECTION and not self._in_internals:
            names |= {k for k, v in members.items() if k[:2] != "__" and isinstance(v, _DATA)}
        if is_class:
            names |= {
                k for k, v in members.items() if k[:2] == "__" and isinstance(v, types.FunctionType)
            }
            if issubclass(value, torch.nn.Module):
                names.discard("__init__")  # it has run, and names much that `forward` never reads
        self._namespace(here, "{parent}.__dict__", label, members, names, owner=value)

    def _instance(self, here: int, label: str, value: Any) -> None:
        kind, is_opaque = type(value), _is_opaque(value)
        names = self._user_names if is_opaque else self.names
        self._follow(here, "type({parent})", None, kind.__name__, kind)
        if slots := [name for name in slots_of(kind) if name in names]:
            self._follow_slots(here, label, value, slots)
        members = getattr(value, "__dict__", None)
        if not isinstance(members, dict):
            return
        public = {name for name in members if not name.startswith("_")}
        if self.names & _REFLECTION and not is_library(kind.__module__):
            # A private iterator is far more often a data loader than the target of a getattr.
            stems = tuple(name for name in self._user_names if name.startswith("_"))
            names = (
                names
                | public
                | {
                    name
                    for name in members.keys() - _MODULE_BOOKKEEPING
                    if name.startswith(stems) or not isinstance(members[name], _HIDDEN_STATE)
                }
            )
        if isinstance(value, torch.nn.Module):
            names = names | {*MODULE_MEMBERS, *MODULE_HOOKS}
            # torch's own layers read their settings in code that this walk does not enter.
            if [c for c in kind.__mro__ if c.__module__.startswith("torch.")] != [torch.nn.Module]:
                names |= public
        if kind in pytree.SUPPORTED_NODES or isinstance(value, _READ_WHOLE):
            names = names | members.keys()
        self._namespace(here, "{parent}.__dict__", label, members, names, instance=value)

    def _follow_slots(self, here: int, label: str, value: Any, slots: list[str]) -> None:
        def contents() -> dict[str, Any]:
            return {name: getattr(value, name) for name in slots if hasattr(value, name)}

        def restore(old: dict[str, Any]) -> None:
            changed = {k: v for k, v in old.items() if getattr(value, k, EMPTY) is not v}
            set_attributes(value, changed, contents().keys() - old.keys())

        for name, slot in contents().items():
            self._follow(here, "getattr({parent}, {key})", name, f"{label}.{name}", slot)
        if not _is_opaque(value):
            self._watch(label, None, contents, restore, instance=value)

    def _namespace(
        self,
        parent: int,
        access: str,
        label: str,
        members: Any,
        names: set[str],
        *,
        owner: Any = None,
        instance: Any = None,
    ) -> None:
        """Follow the `members` that have one of `names`. Which of them exist is a fact too."""
        here, present = len(self.facts), members.keys() & names
        self.facts.append(Fact(parent, access, None, label or "globals", "names", (names, present)))
        for name in sorted(present):
            shown = label if name in MODULE_MEMBERS else f"{label}.{name}".lstrip(".")
            self._follow(here, "{parent}[{key}]", name, shown, members[name])
        watches_all = instance is not None and not _is_opaque(instance)
        in_internals, original = self._in_internals, {name: members[name] for name in present}

        def contents() -> dict[str, Any]:
            now = {k: members[k] for k in (members if watches_all else members.keys() & names)}
            if in_internals:  # a package may set itself up on first use, but not keep our tensors
                return original | {k: v for k, v in now.items() if isinstance(v, torch.Tensor)}
            if isinstance(owner, types.ModuleType):  # importing a submodule adds it to its package
                return {k: v for k, v in now.items() if k in present or not ismodule(v)}
            return now

        def restore(old: dict[str, Any]) -> None:
            now = contents()
            for name in now.keys() - old.keys():
                delattr(owner, name) if owner else members.pop(name)
            for name, value in old.items():
                if now.get(name, EMPTY) is not value:
                    setattr(owner, name, value) if owner else members.update({name: value})

        is_cache = functools.partial(_is_lazy, instance)
        is_tensor = isinstance(instance, torch.Tensor)
        self._watch(label, None, contents, restore, is_cache, None if is_tensor else instance)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return EMPTY


def _is_lazy(instance: Any, name: str) -> bool:
    """Whether torch.distributions fills in the attribute `name` on first use."""
    if isinstance(instance, Transform) and name == "_inv":
        return True
    return isinstance(getattr(type(instance), name, None), lazy_property)


def _parts(value: Any) -> tuple[str, ...]:
    if isinstance(value, functools.partial):
        return "func", "args", "keywords"
    return ("fget",) if isinstance(value, property) else ("__func__", "__self__")


def _is_opaque(value: Any) -> bool:
    """Whether `value` is a library's object, and more than a bag of attributes."""
    is_bag = isinstance(
        value, (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, *_READ_WHOLE)
    )
    return (
        is_library(type(value).__module__)
        and not is_bag
        and type(value) not in pytree.SUPPORTED_NODES
    )

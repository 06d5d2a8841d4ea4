"""One walk from a function to all that is `readable`, noting a fact about each value on the way.

In a third-party package's internals it follows only code, plain values and tensors: the rest is
registries, caches and streams.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import os
import sys
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tritongrad.frontend import watches
from tritongrad.frontend.code_names import imports_in, names_in
from tritongrad.frontend.containers import EMPTY, PLAIN, Container, cell_contents
from tritongrad.frontend.readable import DATA, Readable, is_opaque
from tritongrad.source import is_library
from tritongrad.torch_internals import MODULE_MEMBERS

_MEMOIZED = type(functools.cache(len))
_FOLLOWED_IN_INTERNALS = (
    *(*DATA, type, types.ModuleType, types.FunctionType, _MEMOIZED),
    *(types.MethodType, property, staticmethod, classmethod),
)
_EXTENSIBLE = torch.Tensor, dict, list, tuple, set, frozenset, collections.deque
_DICT_VIEWS: Any = type({}.keys()), type({}.values()), type({}.items())
_INTERNALS_VISITED = 2000  # nearest first: one call into sympy can name tens of thousands
_ITEM, _ATTRIBUTE, _MEMBERS = "{parent}[{key}]", "getattr({parent}, {key})", "{parent}.__dict__"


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


class Walk:
    def __init__(self, roots: Sequence[tuple[str, Any]], readable: Readable) -> None:
        self.readable = readable
        self.facts: list[Fact] = []
        self.containers: list[Container] = []
        self.hidden_state: str | None = None
        self.seen: dict[int, tuple[int, Any]] = {}  # by id: the position of its fact, and itself
        self._pending = collections.deque(
            _Step(-1, _ITEM, i, *root) for i, root in enumerate(roots)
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

    def _follow(self, parent: int, access: str, key: Any, label: str, value: Any) -> None:
        queue = self._pending_internals if self._in_internals else self._pending
        queue.append(_Step(parent, access, key, label, value))

    def _visit(self, parent: int, access: str, key: Any, label: str, value: Any) -> None:
        here = len(self.facts)
        follow = functools.partial(self._follow, here)

        def note(test: str, expected: Any) -> None:
            self.facts.append(Fact(parent, access, key, label, test, expected))

        if isinstance(value, PLAIN):
            if isinstance(value, str):
                self.readable.note_string(value, self._in_internals)
            if isinstance(value, enum.Enum) and not is_library(type(value).__module__):
                follow("type({parent})", None, type(value).__name__, type(value))  # its methods
            return note("equal", value)
        is_bare_tuple = isinstance(value, tuple) and not getattr(value, "__dict__", None)
        if id(value) in self.seen and not is_bare_tuple:
            return note("alias", self.seen[id(value)][0])
        self.seen[id(value)] = here, value
        self.containers += watches.collection(label, value)

        if isinstance(value, torch.Tensor):
            note("tensor", value)
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                self._namespace(here, _MEMBERS, label, vars(value), self.readable.names)
        elif isinstance(value, np.ndarray | set | frozenset):
            note("equal", value.copy())
            self._keys(here, label, () if isinstance(value, np.ndarray) else value)
        elif isinstance(value, tuple | list | collections.deque):
            note("length", (type(value), len(value)))
            for i, item in enumerate(value):
                follow(_ITEM, i, f"{label}[{i}]", item)
        elif isinstance(value, dict | types.MappingProxyType):
            note("keys", (type(value), list(value)))
            for name, item in value.items():
                follow(_ITEM, name, f"{label}[{name!r}]", item)
            self._keys(here, label, value)
        elif isinstance(value, _DICT_VIEWS):
            note("type", type(value))
            follow(_ATTRIBUTE, "mapping", label, value.mapping)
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
        elif parts := _parts(value):
            note("type", type(value))
            for name in parts:
                follow(_ATTRIBUTE, name, label, getattr(value, name))
        elif isinstance(value, type | types.ModuleType):
            note("is", value)
            self._class_or_module(here, label, value)
        else:
            note(*(("is", value) if is_opaque(value) else ("type", type(value))))
            if self.readable.hides_state(value):
                self.hidden_state = label
            if isinstance(value, _MEMOIZED) and not is_library(value.__module__):
                self.containers.append(watches.memoized(label, value))
            self._instance(here, label, value)
        if isinstance(value, _EXTENSIBLE) and not is_library(type(value).__module__):
            self._instance(here, label, value)
        return None

    def _keys(self, here: int, label: str, keys: Iterable[Any]) -> None:
        """The objects among them have state of their own."""
        for key in keys:
            if (
                not self._in_internals
                and not isinstance(key, (*DATA, tuple))
                and not is_opaque(key)
            ):
                self._follow(here, "{key}", key, f"a key of {label}", key)

    def _function(self, here: int, function: types.FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        self.facts.append(Fact(here, "{parent}.__code__", None, code.co_name, "is", code))
        for i, cell in enumerate(function.__closure__ or ()):
            name, access = code.co_freevars[i], "cell_contents({parent}.__closure__[{key}])"
            self._follow(here, access, i, name, cell_contents(cell))
            if not self._in_internals and id(cell) not in self.seen:
                self.seen[id(cell)] = here, cell
                self.containers.append(watches.variable(name, cell))
        if is_library(module):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            label = f"a default of {code.co_name}"
            self._follow(here, _ATTRIBUTE, name, label, getattr(function, name))
        self.readable.note_code(names_in(code), module, self._in_internals)
        self._in_internals = self.readable.is_third_party(module)
        self._namespace(here, "{parent}.__globals__", "", function.__globals__, names_in(code))
        self._namespace(here, _MEMBERS, code.co_name, vars(function), self.readable.names)
        if self._in_internals:
            return
        for name in sorted(imports_in(code, function.__globals__.get("__package__") or "")):
            if name == "os" or not is_library(name):
                # If capture is the first to import it, the next call compiles again and guards it.
                find = functools.partial(sys.modules.get, name)
                self._follow(here, "{key}()", find, name, find())

    def _class_or_module(self, here: int, label: str, value: Any) -> None:
        readable, is_class = self.readable, isinstance(value, type)
        for i, base in enumerate(value.__bases__ if is_class else ()):
            self._follow(here, "{parent}.__bases__[{key}]", i, base.__name__, base)
        if value is os and readable.user_names & {"environ", "getenv"}:
            self._follow(here, "{parent}.environ", None, "os.environ", os.environ)
        if not is_library(value.__module__ if is_class else value.__name__):
            names = (readable.of_class if is_class else readable.of_module)(
                value, self._in_internals
            )
            self._namespace(here, _MEMBERS, label, vars(value), names, owner=value)

    def _instance(self, here: int, label: str, value: Any) -> None:
        self._follow(here, "type({parent})", None, type(value).__name__, type(value))
        if names := self.readable.of_slots(value):
            slots = watches.slots(label, value, names)
            for name, slot in slots.before.items():
                self._follow(here, _ATTRIBUTE, name, f"{label}.{name}", slot)
            if not is_opaque(value):
                self.containers.append(slots)
        if isinstance(members := getattr(value, "__dict__", None), dict):
            read = self.readable.of_instance(value, members)
            self._namespace(here, _MEMBERS, label, members, read, instance=value)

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
            self._follow(here, _ITEM, name, shown, members[name])
        watched = watches.namespace(label, members, names, self._in_internals, owner, instance)
        self.containers.append(watched)


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return EMPTY


def _parts(value: Any) -> tuple[str, ...]:
    """The attributes that say what `value` calls, if it only wraps something."""
    match value:
        case functools.partial():
            return "func", "args", "keywords"
        case property():
            return ("fget",)
        case staticmethod() | classmethod():
            return ("__func__",)
        case types.MethodType():
            return "__func__", "__self__"
        case types.BuiltinMethodType() if not isinstance(value.__self__, types.ModuleType | None):
            return "__name__", "__self__"
    return ()

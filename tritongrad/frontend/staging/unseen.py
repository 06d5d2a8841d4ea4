"""Calls to code that is not rewritten: native code, most libraries, and functions with no source.

Such code reports no read, so all that it could read counts as read. It is *held*: at first the
arguments, and whatever is in the collections among them. Most often that is only data.

An object may have methods, and those may be Python. So the call then runs under `call_events`,
which tells of each function that really starts, and of each native one that it calls. Any name in
such a function may be an attribute of a held object, or one of its globals, and is held in turn.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from tritongrad import source
from tritongrad.frontend import call_events
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.code_names import imports_in, is_rewritten, names_in
from tritongrad.frontend.containers import EMPTY, cell_contents, slots_of
from tritongrad.frontend.python_state import read, recording_snapshots, will_change, will_run
from tritongrad.frontend.reads import Reads, listed, values_of
from tritongrad.frontend.staging import effects, leaks
from tritongrad.frontend.value_kinds import is_a, is_data
from tritongrad.torch_internals import FakeTensor

# What these modules do is not the program's business, and nor is what they call.
_IGNORED = ("tritongrad", "importlib", "_frozen_importlib", "warnings", "linecache", "logging")
_PASS_CALLS_ON = tuple(
    f"tritongrad.frontend.staging.{x}" for x in ("natives", "builtins", "unseen", "operators")
)
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "__dict__", "__reduce_ex__", "attrgetter"}
_FUNCTION_FIELDS = {"__code__", "__defaults__", "__kwdefaults__"}  # as `inspect` reads them


def reads(x: Any, names: types.CodeType | None = None) -> None:
    """Native code is about to read `x`, or code that uses the `names`."""
    if not is_data(x):
        effects.refuse_if_hidden_state(x)
        (reach := _Reach()).hold(x)
        if names:
            reach.learn(names_in(names), is_users=True)


def call(function: Callable[..., Any], /, *args: Any, given: Any = None) -> Any:
    """`function(*args)`, which may also read what it was `given` before."""
    if given is None and all(map(is_data, args)):
        return function(*args)
    with watching(given, *args):
        return function(*args)


@contextlib.contextmanager
def watching(*given: Any) -> Iterator[_Reach]:
    """The block runs code that is not rewritten, and hands it what is `given`."""
    reach = _Reach()
    for x in given:
        if not is_data(x):
            effects.refuse_if_hidden_state(x)
        reach.hold(x)
    with reach.running():
        yield reach


def _is_ignored(module: str) -> bool:
    return module.startswith(_IGNORED) and not effects.is_seen_into(module)


def _is_logging(x: Any) -> bool:
    """A logger leads to every other, and those change as capture runs."""
    return type(x).__module__ == "logging"


class _Reach:
    def __init__(self) -> None:
        self._exits: contextlib.ExitStack | None = None  # while the call runs
        self._is_listening = False
        self._held: dict[int, Any] = {}
        self._objects: list[Any] = []  # those that have attributes
        self._dormant: list[Any] = []  # which only the user's code would look into, or advance
        self._functions: dict[types.CodeType, list[Any]] = defaultdict(list)  # not yet started
        self._started: set[types.CodeType] = set()
        self._placeholders: list[Any] = []
        self._names = {"__wrapped__"}
        self._is_users = self._reflects = False  # whether such code has started
        self._ignored: types.FrameType | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._exits:
            try:
                self._listen()
                yield
            finally:
                self._exits = None

    def _listen(self) -> None:
        if self._exits and self._objects and not self._is_listening:
            self._is_listening = True
            self._exits.enter_context(call_events.listening(self._event))

    def passing(self, items: Iterable[Any]) -> Iterator[Any]:
        """Hold each of the `items` as native code takes it."""
        for item in items:
            if not is_data(item):
                self.hold(item)
                self._listen()
            yield item

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._ignored:
            if event == "return" and frame is self._ignored:
                self._ignored = None
        elif not self._exits or (module := str(frame.f_globals.get("__name__"))) in _PASS_CALLS_ON:
            return
        elif event == "call" and (_is_ignored(module) or is_rewritten(frame.f_code)):
            self._ignored = frame
        elif event == "call":
            self.start(frame.f_code, frame.f_globals)
        elif event == "c_call" and not module.startswith(
            ("torch", "numpy", "contextlib", "tritongrad")
        ):
            effects.refuse_if_impure(argument)
        if not self._ignored and event == "c_call" and argument.__name__ in _REFLECTION:
            for x in list(frame.f_locals.values()) if source.is_library(module) else ():
                if id(x) in self._held and not is_a(x, (type, types.ModuleType)):
                    self._hold_all(self._attributes(x, None))

    def start(self, code: types.CodeType, members: dict[str, Any]) -> None:
        """`code` is about to run, with the globals `members`."""
        if code in self._started:
            return
        self._started.add(code)
        is_users, names = not source.is_library(members.get("__name__")), names_in(code)
        found = [x for function in self._functions.pop(code, ()) for x in self._enter(function)]
        if is_users:
            for snapshot in recording_snapshots():
                snapshot.enter_globals(code, members)
            for name in sorted(members.keys() if "globals" in names else names):
                read(Reads.global_variable, members, name)
                found.append(members.get(name))
            if "globals" in names:
                found.append(members)
            for name in sorted(imports_in(code, members.get("__package__") or "")):
                read(Reads.constant, sys.modules, "sys.modules")
                read(Reads.item, sys.modules, name)
                found.append(sys.modules.get(name))
        self._hold_all(found)
        self.learn(names, is_users)
        if is_users:
            leaks.prevent(code, self._placeholders)

    def learn(self, names: set[str], is_users: bool) -> None:
        new, self._names = names - self._names, self._names | names
        for x in list(self._objects):
            self._hold_all(self._attributes(x, new))
        if is_users and not names.isdisjoint(_REFLECTION):
            self.reflect()
        if is_users and not self._is_users:
            self._is_users = True
            for x in self._dormant:
                del self._held[id(x)]
            self._hold_all(self._dormant)

    def reflect(self) -> None:
        """Attributes may be read by names that are computed."""
        if not self._reflects:
            self._reflects = True
            for x in list(self._objects):
                self._hold_all(self._attributes(x, None))

    def _enter(self, function: types.FunctionType) -> Iterator[Any]:
        will_run(function)
        for cell in function.__closure__ or ():
            read(Reads.variable, cell)
            yield cell_contents(cell)
        yield from (function.__defaults__, function.__kwdefaults__)

    def hold(self, x: Any) -> None:
        self._hold_all([x])

    def _hold_all(self, values: Iterable[Any]) -> None:
        pending = list(values)[::-1]
        while pending:
            x = pending.pop()
            self._placeholders += [x] * leaks.may_leak(x)
            is_real = is_a(x, Tensor) and not is_a(x, FakeTensor)
            if x is not EMPTY and id(x) not in self._held and (is_real or not is_data(x)):
                self._held[id(x)] = x
                pending += list(self._parts(x))[::-1]

    def _parts(self, x: Any) -> Iterator[Any]:
        """Report what can be read of `x` by now."""
        if is_data(x) or effects.has_hidden_state(x):
            if not self._is_users:
                self._dormant.append(x)
                return
            effects.refuse_if_hidden_state(x)
        if base := kinds.collection_class(x):
            read(Reads.contents, x)
            will_change(x)
            yield from listed(x)
            yield from values_of(x) if base in kinds.MAPPINGS else ()
            if type(x) is base:
                return
            yield from (effects.native_state(x) or ()) if is_a(x, defaultdict) else ()
        elif is_a(x, kinds.BUFFERS):
            will_change(x)
            yield from x.flat if is_a(x, np.ndarray) and x.dtype == object else ()
            return
        elif is_a(x, types.FunctionType):
            if is_rewritten(x.__code__) or kinds.module_of(x).startswith("tritongrad.frontend."):
                return
            if x.__code__ in self._started or _is_ignored(kinds.module_of(x)):
                yield from self._enter(x)
            else:
                self._functions[x.__code__].append(x)
            if source.is_library(kinds.module_of(x)) and not vars(x):
                self._objects.append(x)  # it may run, but has no attribute to guard
                return
        elif parts := kinds.wrapped_parts(x):
            yield from (getattr(x, name) for name in parts)
            return
        elif is_a(x, kinds.NATIVE_FUNCTIONS) or (is_a(x, type) and not kinds.can_change(x)):
            return
        elif (hidden := effects.native_state(x)) is not None:
            yield from hidden
            if not kinds.namespace_of(x) and not kinds.can_change(type(x)):
                return
        yield from self._object(x)

    def _object(self, x: Any) -> Iterator[Any]:
        self._objects.append(x)
        names = self._names
        if is_a(x, type):
            yield from x.__bases__
            if not source.is_library(x.__module__):
                will_change(x)
                names = names | {
                    name for name in vars(x) if name[:2] == "__" and callable(vars(x)[name])
                }
        elif is_a(x, types.ModuleType):
            if not source.is_library(x.__name__):
                will_change(x)
        elif not _is_logging(x):
            will_change(x)
            yield type(x)
            if (members := kinds.namespace_of(x)) is not None:
                read(Reads.namespace, x, members)
                read(Reads.keys, members)
        is_native = is_a(x, (types.SimpleNamespace, BaseException))
        yield from self._attributes(x, None if self._reflects or is_native else names)

    def _attributes(self, x: Any, names: set[str] | None) -> Iterator[Any]:
        """Those that have one of the `names`, or with None, any that `getattr` might be after."""
        members: Any = vars(x) if is_a(x, type) else kinds.namespace_of(x) or {}
        is_shared = is_a(x, (type, types.ModuleType))
        if names is not None:
            found = members.keys() & names
        elif _is_logging(x) or (
            is_shared and source.is_library(x.__module__ if is_a(x, type) else x.__name__)
        ):
            found = members.keys() & self._names
        else:  # an iterator is far more often a data loader than the target of a getattr
            found = {
                name
                for name, value in members.items()
                if name in self._names
                or (
                    not effects.has_hidden_state(value)
                    and not (is_shared and name[:2] == "__" and not callable(value))
                )
            }
        for name in sorted(found - {"__dict__"}):
            read(Reads.class_member, x, name, True) if is_a(x, type) else read(
                Reads.member, x, members, name
            )
            yield members[name]
        if is_a(x, types.FunctionType):
            for name in sorted(_FUNCTION_FIELDS & (names or self._names)):
                read(Reads.field, x, name, value := getattr(x, name))
                yield value
        elif not is_shared and not is_a(x, Tensor):
            for name in slots_of(type(x)):
                if names is None or name in names:
                    read(Reads.field, x, name, value := getattr(x, name, EMPTY))
                    yield value

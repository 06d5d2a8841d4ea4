"""Guards the calls to code that is not rewritten: native code, libraries, and sourceless functions.

Such code reports none of its reads, so everything that it could read must count as read. We say
that those objects are *held*. At first they are the arguments, and the contents of any collections
among them. Usually that is only data, and nothing more is needed.

But an object may have methods that are written in Python. If such an object is held, the call runs
under `python_events`, which reports each function that really starts and each native function that
it calls. Every name in such a function could be an attribute of a held object, or one of the
function's globals, so those are held in turn.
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
from tritongrad.compat.cpython import python_events
from tritongrad.compat.cpython.python_bytecode import imports_in, names_in
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.cpython.python_library import IMPORT_MACHINERY
from tritongrad.compat.torch.torch_fakes import FakeTensor
from tritongrad.frontend.python.objects import side_effects
from tritongrad.frontend.python.values import leaks
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY, cell_contents, slots_of
from tritongrad.frontend.state.getters import listed, values_of
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, recording_snapshots, will_change, will_run
from tritongrad.frontend.state.value_kinds import is_a, is_data
from tritongrad.source import is_rewritten

# Calls into these modules are not the program's, and nor are the calls that they make.
_IGNORED = ("tritongrad", *IMPORT_MACHINERY, "warnings", "linecache", "logging")
_PASS_CALLS_ON = (
    "tritongrad.frontend.python.calls.natives",
    "tritongrad.frontend.python.calls.builtins",
    "tritongrad.frontend.python.objects.opaque_calls",
    "tritongrad.frontend.python.calls.operators",
)
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "__dict__", "__reduce_ex__", "attrgetter"}
_FUNCTION_FIELDS = {"__code__", "__defaults__", "__kwdefaults__"}  # as `inspect` reads them


def reads(x: Any, names: types.CodeType | None = None) -> None:
    """Count all of `x` as read by native code, or by the Python code `names`."""
    if not is_data(x):
        side_effects.refuse_if_hidden_state(x)
        (reach := _ReachableReads()).hold(x)
        if names:
            reach.learn(names_in(names), is_users=True)


def call(function: Callable[..., Any], /, *args: Any, given: Any = None) -> Any:
    """Return `function(*args)`. `given` is anything else that the function can reach."""
    if given is None and all(map(is_data, args)):
        return function(*args)
    with watching(given, *args):
        return function(*args)


@contextlib.contextmanager
def watching(*given: Any) -> Iterator[_ReachableReads]:
    """Run a block of code that is not rewritten, which can reach the objects in `given`."""
    reach = _ReachableReads()
    for x in given:
        if not is_data(x):
            side_effects.refuse_if_hidden_state(x)
        reach.hold(x)
    with reach.running():
        yield reach


def _is_ignored(module: str) -> bool:
    return module.startswith(_IGNORED) and not side_effects.is_rewritten_library(module)


def _is_logging(x: Any) -> bool:
    """Loggers are left unguarded: each leads to all the others, which change during capture."""
    return type(x).__module__ == "logging"


class _ReachableReads:
    """The objects that one opaque call could read. Each is reported as it becomes reachable."""

    def __init__(self) -> None:
        self._exits: contextlib.ExitStack | None = None  # while the call runs
        self._is_listening = False
        self._held: dict[int, Any] = {}
        self._objects: list[Any] = []  # those that have attributes
        self._dormant: list[Any] = []  # objects that only the user's code would inspect or advance
        self._functions: dict[types.CodeType, list[Any]] = defaultdict(list)  # not yet started
        self._started: set[types.CodeType] = set()
        self._placeholders: list[Any] = []
        self._names = {"__wrapped__"}
        self._is_users = self._reflects = False  # whether user code, or reflection, has run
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
            self._exits.enter_context(python_events.listening(self._event))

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
            side_effects.refuse_if_impure(argument)
        if not self._ignored and event == "c_call" and argument.__name__ in _REFLECTION:
            for x in list(locals_of(frame).values()) if source.is_library(module) else ():
                if id(x) in self._held and not is_a(x, (type, types.ModuleType)):
                    self._hold_all(self._attributes(x, None))

    def start(self, code: types.CodeType, members: dict[str, Any]) -> None:
        """Hold what `code` can reach, as it is about to run with the globals `members`."""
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
        leaks.prevent_choices(self._placeholders)
        if is_users:
            leaks.prevent(code, self._placeholders)

    def learn(self, names: set[str], is_users: bool) -> None:
        """Code that uses `names` is running, so hold the attributes that have those names."""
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
        """Hold every attribute, since the running code may compute the names that it reads."""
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
            if leaks.may_leak(x):
                self._placeholders.append(x)
            is_real = is_a(x, Tensor) and not is_a(x, FakeTensor)
            if x is not EMPTY and id(x) not in self._held and (is_real or not is_data(x)):
                self._held[id(x)] = x
                pending += list(self._parts(x))[::-1]

    def _parts(self, x: Any) -> Iterator[Any]:
        """Report what the call could read of `x` so far, and yield the objects found there."""
        if is_data(x) or side_effects.has_hidden_state(x):
            if not self._is_users:
                self._dormant.append(x)
                return
            side_effects.refuse_if_hidden_state(x)
        if base := kinds.collection_class(x):
            read(Reads.contents, x)
            will_change(x)
            yield from listed(x)
            yield from values_of(x) if base in kinds.MAPPINGS else ()
            if type(x) is base:
                return
            yield from (side_effects.native_state(x) or ()) if is_a(x, defaultdict) else ()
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
            for name in parts:
                read(Reads.field, x, name, part := getattr(x, name))
                yield part
            return
        elif is_a(x, kinds.NATIVE_FUNCTIONS) or (is_a(x, type) and not kinds.can_change(x)):
            return
        elif (hidden := side_effects.native_state(x)) is not None:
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
        """Report and yield the attributes of `x` that are in `names`, or nearly all for None."""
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
                    not side_effects.has_hidden_state(value)
                    and not (is_shared and name[:2] == "__" and not callable(value))
                )
            }
        for name in sorted(found - {"__dict__"}):
            if is_a(x, type):
                read(Reads.class_member, x, name, True)
            else:
                read(Reads.member, x, members, name)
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

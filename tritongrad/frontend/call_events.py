"""Tells a listener of the calls that this thread makes, beside any profiler or debugger.

The events are those of `sys.setprofile`, and a profiler that is in place still gets each one. A
native profiler, such as torch's, could not be put back once it was replaced. Beside one of those
the events come from `sys.settrace`, which does not tell of native calls. So each native function
that a function names counts as called when that function starts.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from tritongrad.frontend.value_kinds import is_a

Listener: TypeAlias = Callable[[types.FrameType, str, Any], Any]
R = TypeVar("R")


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    profiler: Any = sys.getprofile()
    debugger: Any = sys.gettrace()

    def profile(frame: types.FrameType, event: str, argument: Any) -> None:
        if profiler:
            profiler(frame, event, argument)
        listener(frame, event, argument)

    def trace(frame: types.FrameType, event: str, _: Any) -> Listener:
        listener(frame, event, None)
        for native in _natives_named(frame):
            listener(frame, "c_call", native)
        local = debugger and debugger(frame, event, None)
        sys.settrace(trace)  # a coverage tool installs itself again whenever it is called
        return _reporting_return(listener, local)

    can_chain = profiler is None or callable(profiler)
    install: Any = sys.setprofile if can_chain else sys.settrace
    try:
        install(profile if can_chain else trace)
        yield
    finally:
        install(profiler if can_chain else debugger)


def _reporting_return(listener: Listener, local: Any) -> Listener:
    """The trace function of one frame. `local` is the debugger's, if it has one."""

    def trace(frame: types.FrameType, event: str, argument: Any) -> Listener:
        if local:
            local(frame, event, argument)
        if event == "return":
            listener(frame, event, argument)
        return trace

    return trace


def _natives_named(frame: types.FrameType) -> Iterator[Any]:
    """Those among its globals, and in the modules and classes that are, two levels down."""
    names = frame.f_code.co_names
    scopes: list[Any] = [frame.f_globals, frame.f_builtins]
    for _ in range(3):
        found = [scope[name] for scope in scopes for name in names if name in scope]
        yield from (x for x in found if is_a(x, types.BuiltinFunctionType))
        for cls in (x for x in found if is_a(x, type)):
            members = (vars(cls).get(name) for name in names)
            yield from (
                x.__get__(None, cls) for x in members if is_a(x, types.ClassMethodDescriptorType)
            )
        scopes = [vars(x) for x in found if is_a(x, types.ModuleType)]


def audible(function: Callable[..., R], *args: Any) -> R:
    """`function(*args)`, with events. Python sends none for a call at a debugger's prompt."""
    events: list[Any] = []
    with listening(lambda frame, event, _: events.append(event)):
        (lambda: None)()
    if events:
        return function(*args)
    debugger = sys.gettrace()
    sys.settrace(None)
    try:
        return sys.call_tracing(function, args)
    finally:
        sys.settrace(debugger)

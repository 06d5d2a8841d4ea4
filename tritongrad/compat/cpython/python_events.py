"""Reports the calls that this thread makes, without displacing a profiler or a debugger.

Capture uses this to learn which functions really run inside code that it cannot rewrite.

The events come from `sys.setprofile`, and a profiler that is installed still gets each one. But a
native profiler, such as torch's, cannot be put back once it is replaced. While one of those runs,
the events come from `sys.settrace` instead, which does not report calls of native functions. Each
native function that a Python function names then counts as called when that function starts.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

# It takes a frame, an event such as "call", "return" or "c_call", and the event's argument.
_Listener: TypeAlias = Callable[[types.FrameType, str, Any], Any]
_R = TypeVar("_R")


@contextlib.contextmanager
def listening(listener: _Listener) -> Iterator[None]:
    """Tell `listener` of each call and return that this thread makes inside the block.

    That leaves out the finalizers that the garbage collector happens to run meanwhile.
    """
    thread, is_collecting = threading.get_ident(), False

    def note_collection(phase: str, _: Any) -> None:
        nonlocal is_collecting
        if threading.get_ident() == thread:
            is_collecting = phase == "start"

    def unless_collecting(frame: types.FrameType, event: str, argument: Any) -> None:
        if not is_collecting and frame.f_code is not note_collection.__code__:
            listener(frame, event, argument)

    gc.callbacks.append(note_collection)
    try:
        with _installed(unless_collecting):
            yield
    finally:
        gc.callbacks.remove(note_collection)


@contextlib.contextmanager
def _installed(listener: _Listener) -> Iterator[None]:
    profiler: Any = sys.getprofile()
    debugger: Any = sys.gettrace()

    def profile(frame: types.FrameType, event: str, argument: Any) -> None:
        if profiler:
            profiler(frame, event, argument)
        listener(frame, event, argument)

    def trace(frame: types.FrameType, event: str, _: Any) -> _Listener:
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
        # Python removes a hook that raises. Any other hook is a tool that has started meanwhile.
        if (sys.getprofile() if can_chain else sys.gettrace()) in (profile, trace, None):
            install(profiler if can_chain else debugger)


def _reporting_return(listener: _Listener, local: Any) -> _Listener:
    """Our trace function for one frame. `local` is the debugger's for that frame, or None."""

    def trace(frame: types.FrameType, event: str, argument: Any) -> _Listener:
        if local:
            local(frame, event, argument)
        if event == "return":
            listener(frame, event, argument)
        return trace

    return trace


def _natives_named(frame: types.FrameType) -> Iterator[Any]:
    """The native functions that the frame's code names, as `f`, `a.f` or `a.b.f` from a global."""
    names = frame.f_code.co_names
    scopes: list[Any] = [frame.f_globals, frame.f_builtins]
    for _ in range(3):
        found = [scope[name] for scope in scopes for name in names if name in scope]
        yield from (x for x in found if issubclass(type(x), types.BuiltinFunctionType))
        for cls in (x for x in found if issubclass(type(x), type)):
            members = (vars(cls).get(name) for name in names)
            yield from (
                x.__get__(None, cls)
                for x in members
                if issubclass(type(x), types.ClassMethodDescriptorType)
            )
        scopes = [vars(x) for x in found if issubclass(type(x), types.ModuleType)]


def audible(function: Callable[..., _R], *args: Any) -> _R:
    """Call `function(*args)` in such a way that `listening` works inside it.

    Python reports no events while a trace function runs, which includes a debugger's prompt.
    """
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

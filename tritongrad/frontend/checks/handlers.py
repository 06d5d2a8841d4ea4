"""Finds whether the user's code would catch an error that is raised at this point of the trace.

    try:
        y = x[i]            capture is here, and asks about IndexError: the answer is the `try`
    except IndexError:
        y = x[0]

A compiled program raises from its kernels, long after the `try` has ended, so the handler would
never run. Capture therefore asks here before it emits an op that can raise.

A `try` is found from the running frames and their source, which also works for code that is not
rewritten. A context manager cannot be reached from a frame, so rewritten code reports it to
`managed`.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from tritongrad import source
from tritongrad.compat.cpython import python_bytecode, python_library
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.frontend.syntax.trees import walk
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.ir import Location

Error = type[BaseException]
_UNKNOWN: Any = object()  # the value of an expression that only running it would show


def catcher(error: Error, is_exact: bool = False) -> Location | None:
    """The line of an enclosing `try` or `with` that may swallow or replace `error`, if any.

    `is_exact` also counts a handler that ends by raising such an error, perhaps with other words.
    """
    if active().global_state is None:  # none of the user's code is being traced
        return None
    tracer = active()
    for frame in source.user_frames(tracer.call.caller):
        if line := _catching_line(frame, error, is_exact):
            return Location(frame.f_code.co_filename, line)
    return next((x.location for x in tracer.checks.managers if _swallows(x.manager, error)), None)


def names_in_handler(frame: FrameType, error: Error) -> bool:
    """Whether `frame` is inside a `try` with an `except` clause that names `error` itself."""
    body = _definition(frame.f_code, frame.f_lineno, frame.f_globals) or []
    handlers = (x for node in _around(body, frame.f_lineno) for x in getattr(node, "handlers", ()))
    return any(getattr(x.type, "id", None) == error.__name__ for x in handlers)


def leads_to_raise(frame: FrameType, line: int) -> bool:
    """Whether `line` of a rewritten `frame` is in a `raise`, or in a branch that ends in one."""
    code = frame.f_code
    for node in walk(_definition(code, line, frame.f_globals) or []):
        if isinstance(
            node, ast.Assert
        ):  # its message, unlike its test, is in a function of its own
            if code.co_name == "@then" and code.co_firstlineno == node.lineno:
                return True
            continue
        blocks: Any = (node.body, node.orelse) if isinstance(node, ast.If) else ([node],)
        for block in blocks:
            last = block[-1] if block else None
            if isinstance(last, ast.Raise) and block[0].lineno <= line <= (last.end_lineno or 0):
                jumps = (
                    x for x in walk(block) if isinstance(x, ast.Return | ast.Break | ast.Continue)
                )
                if not any(jumps):
                    return True
    return False


def managed(manager: Any) -> Any:
    """What a rewritten `with` enters instead of `manager`, so that `catcher` can find it."""
    is_manager = hasattr(type(manager), "__enter__") and hasattr(type(manager), "__exit__")
    module = type(manager).__module__
    is_harmless = source.is_library(module) and module != "contextlib"
    return _TrackedManager(manager) if is_manager and not is_harmless and current() else manager


class _TrackedManager:
    """Wraps a context manager, and keeps it in the tracer's list while its block is open."""

    def __init__(self, manager: Any) -> None:
        self.manager, self.location = manager, source.caller()

    def __enter__(self) -> Any:
        entered = self._method("__enter__")()
        active().checks.managers.append(self)
        return entered

    def __exit__(self, *raised: Any) -> Any:
        tracer = current()  # a generator may be closed after the capture
        if tracer and self in tracer.checks.managers:
            tracer.checks.managers.remove(self)
        return self._method("__exit__")(*raised)

    def _method(self, name: str) -> Any:
        callee = tracer.callee if (tracer := current()) else lambda function: function
        return functools.partial(callee(callee(getattr)(type(self.manager), name)), self.manager)


def _swallows(manager: Any, error: Error) -> bool:
    """Whether leaving `manager` may swallow `error`, or raise another in its place."""
    if isinstance(manager, contextlib.suppress):
        return issubclass(error, python_library.suppressed_errors(manager))
    if isinstance(manager, contextlib.ExitStack):
        return any(_swallows(x, error) for x in python_library.entered_managers(manager))
    leave = type(manager).__exit__
    if not source.is_library(getattr(leave, "__module__", None)) and inspect.isfunction(leave):
        body = _definition(leave.__code__, leave.__code__.co_firstlineno, leave.__globals__)
        return body is None or any(map(_overrules, walk(body)))
    # A manager made by `contextlib.contextmanager` throws the error into its generator.
    frame = python_library.suspended_frame(manager)
    is_users = frame is not None and not source.is_library(frame.f_globals.get("__name__"))
    return bool(frame and is_users and _catching_line(frame, error))


def _overrules(node: ast.AST) -> bool:
    """Whether this statement of an `__exit__` may swallow the error, or raise another."""
    match node:
        case ast.Return(ast.Constant(value)):
            return bool(value)
        case ast.Return(ast.Call(ast.Attribute(attr="__exit__"))):  # it wraps another manager
            return False
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Return) and node.value is not None)


def _catching_line(frame: FrameType, error: Error, is_exact: bool = False) -> int | None:
    """The line of a `try`, or of a `with suppress(...)`, that may catch `error` in `frame`."""
    if not python_bytecode.has_handlers(frame.f_code):
        return None
    line = frame.f_lineno
    body = _definition(frame.f_code, line, frame.f_globals)
    if body is None:
        return line if python_bytecode.may_catch(frame) else None
    names = ChainMap(locals_of(frame), frame.f_globals, vars(builtins))
    for node in _around(body, line):
        if isinstance(node, ast.With):
            calls = [x.context_expr for x in node.items if isinstance(x.context_expr, ast.Call)]
            given = (x.args for x in calls if _value(x.func, names) is contextlib.suppress)
            if any(_matches(x, error, names) for classes in given for x in classes):
                return node.lineno
            continue
        if any(isinstance(x, ast.Return | ast.Break | ast.Continue) for x in walk(node.finalbody)):
            return node.lineno
        for handler in node.handlers:
            is_bare = ast.unparse(handler.body[0]) == "raise"
            passes_on = is_bare if is_exact else _passes_on(handler, error, names)
            if _matches(handler.type, error, names) and not passes_on:
                return node.lineno
            if handler.type is None or _is_subclass(error, _value(handler.type, names)):
                break
    return None


def _around(body: Sequence[ast.stmt], line: int) -> list[ast.Try | ast.TryStar | ast.With]:
    """The `try` and `with` statements whose main block contains `line`."""
    guards = (x for x in walk(body) if isinstance(x, ast.Try | ast.TryStar | ast.With))
    return [x for x in guards if x.body[0].lineno <= line <= (x.body[-1].end_lineno or 0)]


def _matches(classes: ast.expr | None, error: Error, names: Mapping[str, Any]) -> bool:
    """Whether `except classes:` may catch `error`."""
    found = _value(classes, names) if classes else BaseException
    return found is _UNKNOWN or _is_subclass(error, found)


def _is_subclass(error: Error, classes: Any) -> bool:
    if isinstance(classes, tuple):
        return any(_is_subclass(error, x) for x in classes)
    return isinstance(classes, type) and issubclass(error, classes)


def _passes_on(handler: ast.ExceptHandler, error: Error, names: Mapping[str, Any]) -> bool:
    """Whether every way out of `handler` raises the error again, or one of a base class."""
    for node in walk(handler.body):
        match node:
            case ast.Return() | ast.Break() | ast.Continue():
                return False
            case ast.Raise(ast.Name(name)) if name == handler.name:
                pass
            case ast.Raise(ast.Call(raised) | raised) if raised:
                if not _is_subclass(error, _value(raised, names)):
                    return False
    return isinstance(handler.body[-1], ast.Raise)


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Evaluate a name, a dotted name or a tuple of those, without running the user's code."""
    match node:
        case ast.Name(name):
            return names.get(name, _UNKNOWN)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value(owner, names), name, _UNKNOWN)
        case ast.Tuple(items):
            values = tuple(_value(item, names) for item in items)
            return _UNKNOWN if any(x is _UNKNOWN for x in values) else values
    return _UNKNOWN


def _definition(code: CodeType, line: int, scope: dict[str, Any]) -> list[ast.stmt] | None:
    """The body of the innermost function that contains `line`, or None if there is no source."""
    text = "".join(linecache.getlines(code.co_filename, scope))
    holders = (body for first, last, body in _functions(text) if first <= line <= last)
    return min(holders, key=lambda body: (body[-1].end_lineno or 0) - body[0].lineno, default=None)


@functools.lru_cache(maxsize=64)
def _functions(text: str) -> list[tuple[int, int, list[ast.stmt]]]:
    """The first and last line, and the body, of each function in a file."""
    try:
        with ignoring_warnings():
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return []
    named = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    return [
        (
            min([node.lineno, *(x.lineno for x in node.decorator_list)]),
            node.end_lineno or 0,
            node.body,
        )
        for node in named
    ]

"""The user's call stack at an event, and calls that the host makes as if from there.

A traceback, a warning and a logger's record all take their file and line from the running frames.
So the host makes each call through stand-ins for the frames that eager code would have had.
"""

from __future__ import annotations

import ast
import functools
import itertools
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tritongrad.compat.cpython.python_frames import frame_at


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    globals: dict[str, Any]


def of(frames: Iterable[tuple[types.FrameType, int]]) -> Iterator[Frame]:
    """The frames that eager code has, given the running ones and their lines, innermost first.

    Rewriting splits a function into many. They count as one, at the line of the innermost.
    """
    inner_line = None
    for frame, line in frames:
        code = frame.f_code
        if str(frame.f_globals.get("__name__")).startswith("tritongrad."):
            continue
        inner_line = inner_line or line
        if code.co_name[0] != "@" and not (code.co_name[0] == "<" and "@" in code.co_qualname):
            yield Frame(code.co_filename, inner_line, code.co_name, frame.f_globals)
            inner_line = None


def running(until: types.FrameType | None = None) -> Iterator[Frame]:
    yield from of(running_frames(until))


def running_frames(until: types.FrameType | None) -> Iterator[tuple[types.FrameType, int]]:
    return itertools.takewhile(lambda x: x[0] is not until, traceback.walk_stack(frame_at(1)))


def call_from(
    stack: Sequence[Frame],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    for frame in stack:
        function, args, kwargs = _stand_in(frame, "return f(*a, **k)"), (function, args, kwargs), {}
    return function(*args, **kwargs)


def raise_from(stack: Sequence[Frame], error: BaseException) -> None:
    call_from(stack[1:], _stand_in(stack[0], "raise f"), (error, (), {}), {})


def has_raised(error: BaseException) -> bool:
    """Whether `error` comes from `call_from` or `raise_from`."""
    return any(x.f_code is call_from.__code__ for x, _ in traceback.walk_tb(error.__traceback__))


def _stand_in(frame: Frame, statement: str) -> Callable[..., Any]:
    return types.FunctionType(_code(*frame[:3], statement), frame.globals)


@functools.lru_cache(maxsize=1024)
def _code(file: str, line: int, name: str, statement: str) -> types.CodeType:
    module = ast.parse(f"def stand_in(f, a, k): {statement}")
    node: Any
    for node in ast.walk(module):
        node.lineno = node.end_lineno = line
        node.col_offset = node.end_col_offset = -1  # so that a traceback underlines nothing
    code = next(x for x in compile(module, file, "exec").co_consts if isinstance(x, types.CodeType))
    return code.replace(co_name=name, co_qualname=name)

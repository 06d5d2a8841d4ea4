"""Recursion along a chain of ops, which can be as long as the user's program.

Prefer a loop over `dataflow.ancestors`. `@deep` is for a walk that learns only on the way which
operands it needs, or that emits code as it goes. It continues in a new thread every 50 levels,
since each thread has a stack and a recursion count of its own. Raising Python's limit instead would
raise it for every thread, let the C stack overflow on Python 3.11, and not lift the separate limit
that 3.12 has on calls through C.

Context variables, such as the block being built, go along to the new thread. Thread-local state
does not: torch's modes and default device, and the ownership of a lock. So a function that is
marked `@deep` must only read and build IR. It must not run torch operators or take a lock.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_LEVELS = 50  # At up to eight frames a level, that is well within Python's usual limit of 1,000.


class _Stack(threading.local):
    depth = 0


_stack = _Stack()


def deep(function: Callable[P, R]) -> Callable[P, R]:
    """Lets `function` recurse to any depth, by continuing in a new thread while this one waits."""

    @functools.wraps(function)
    def counted(*args: P.args, **kwargs: P.kwargs) -> R:
        if (depth := _stack.depth) == _LEVELS:
            rest = functools.partial(counted, *args, **kwargs)
            with ThreadPoolExecutor(1) as fresh:
                return fresh.submit(contextvars.copy_context().run, rest).result()
        _stack.depth = depth + 1
        try:
            return function(*args, **kwargs)
        finally:
            _stack.depth = depth

    return counted

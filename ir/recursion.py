"""Recursion along a chain of ops, which can be as long as the user's program.

Raising Python's limit would do so for every thread, let C's stack overflow on Python 3.11, and not
lift 3.12's own limit on calls through C. A new thread has a stack and a count of its own.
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

_LEVELS = 50  # of up to eight frames each, within Python's usual limit of 1,000


class _Stack(threading.local):
    depth = 0


_stack = _Stack()


def deep(function: Callable[P, R]) -> Callable[P, R]:
    """Lets `function` recurse to any depth, by going on in another thread while this one waits."""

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

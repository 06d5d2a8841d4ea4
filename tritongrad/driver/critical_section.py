"""One thread compiles at a time, out of sight of the caller's dispatch modes and transforms."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from tritongrad import locks
from tritongrad.compat.torch import torch_modes, torch_transforms

P = ParamSpec("P")
R = TypeVar("R")

_YOUNG_OBJECTS = 100_000
_RESULTS_KEPT = 256


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """All capture, lowering and loading happens inside this block. It may be nested."""
    with (
        locks.compilation,
        torch_modes.without_modes(),
        torch_transforms.without_functorch(),
        _collecting_seldom(),
    ):
        yield


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Raise the garbage collector's first threshold for a while.

    Each pass's IR lives long enough to count as old, and so would set off full collections, which
    go through all of torch's objects. Those took a fifth of the time of a compilation.
    """
    before = gc.get_threshold()
    try:
        if before[0]:  # 0 turns the collector off
            gc.set_threshold(max(before[0], _YOUNG_OBJECTS))
        yield
    finally:
        gc.set_threshold(*before)


def compiled_once(compile: Callable[P, R]) -> Callable[P, R]:
    """Cache the latest results of `compile`. Threads that ask at once wait for one result."""
    cache = functools.lru_cache(maxsize=_RESULTS_KEPT)
    cached = cache(compile)

    def locked(*args: Any) -> R:
        with compiling():
            return cached(*args)

    return cast(Callable[P, R], cache(locked))  # a hit takes no lock

"""Ignores warnings on one thread.

`warnings.catch_warnings` swaps the filters of the whole process. So it hides other threads'
warnings, drops the filters that they add meanwhile, and can leave its own in place for good if two
threads overlap. It also makes Python forget which warnings it has shown once already.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _OnThread:
    """Takes the place of a filter's pattern for messages, and matches any on one thread."""

    pattern = ""  # for code that prints or copies the filters

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, _message: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore the warnings of `category` that this thread issues inside the block."""
    if getattr(sys.flags, "context_aware_warnings", False):  # an option from Python 3.14 on
        with warnings.catch_warnings(action="ignore", category=category):
            yield
        return
    filters: Any = warnings.filters
    entry = "ignore", (on_thread := _OnThread()), category, None, 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        on_thread.thread = None  # another thread's `catch_warnings` may have copied the list
        with contextlib.suppress(ValueError):  # or its `resetwarnings` emptied it
            filters.remove(entry)

"""Private state of the standard library's objects, and CPython's records of an object."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import posix
import sys
from types import FrameType, FunctionType
from typing import Any

_IMMUTABLE_CLASS = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

# The packages that run an `import` statement, by the `__name__` in their frames.
IMPORT_MACHINERY = "importlib", "_frozen_importlib"
# The native functions behind `os.path` that only work on text. Newer versions have more of them.
PATH_TEXT_FUNCTIONS = [
    getattr(posix, name)
    for name in ("_path_normpath", "_path_splitroot_ex")
    if hasattr(posix, name)
]
# The prefix of the caches that `abc` keeps in each abstract class.
ABC_CACHE_PREFIX = "_abc_"

# Compare two counts only if both were taken with the same expression. From Python 3.14 on, passing
# a local variable adds no reference, while passing an attribute still does.
reference_count = sys.getrefcount


def can_change(cls: type) -> bool:
    """Whether attributes can be assigned to `cls`, as they can to any class written in Python."""
    return not cls.__flags__ & _IMMUTABLE_CLASS


def register_source(file: str, source: str) -> None:
    """Make tracebacks and `inspect` find `source` under the name `file`, whatever is on disk."""
    # An entry with no modification time never expires.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file


def suppressed_errors(manager: contextlib.suppress) -> tuple[type[BaseException], ...]:
    errors: tuple[type[BaseException], ...] = vars(manager)["_exceptions"]
    return errors


def entered_managers(stack: contextlib.ExitStack[Any]) -> list[Any]:
    """The context managers that `stack` will leave."""
    exits = (callback for _, callback in vars(stack)["_exit_callbacks"])
    return [x.__self__ for x in exits if inspect.ismethod(x)]


def suspended_frame(manager: Any) -> FrameType | None:
    """The frame of the generator behind `manager`, if `contextlib.contextmanager` made it."""
    return getattr(getattr(manager, "gen", None), "gi_frame", None)


def is_dataclass_init(function: FunctionType) -> bool:
    """Whether `function` is an `__init__` that `dataclass` wrote. It has no source."""
    code = function.__code__
    return code.co_qualname == "__create_fn__.<locals>.__init__" and code.co_filename[:1] == "<"


def is_frozen_dataclass(x: Any) -> bool:
    return bool(x.__dataclass_params__.frozen)


def is_namedtuple_new(cls: type, function: FunctionType) -> bool:
    """Whether `function`, a constructor of `cls`, is the one that `namedtuple` wrote."""
    return hasattr(cls, "_fields") and function.__code__.co_filename == "<string>"

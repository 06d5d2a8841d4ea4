"""Finding and quoting the user's own lines."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.ir import Location

HOOKS = "@hooks"  # the free variable through which rewritten code reports to capture

_LIBRARIES = frozenset({"tritongrad", "torch", "triton", "numpy", "optree", "typing_extensions"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether `module` is machinery: its lines are not the user's, and its state is not guarded."""
    package = (module or "").partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's `code.py` or `types.py` is not the standard library's.
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith(_STANDARD_LIBRARY)


def is_installed(module: str | None) -> bool:
    """Whether `module` was loaded from an installed package. An editable install is not one."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def is_rewritten(code: CodeType) -> bool:
    return HOOKS in code.co_freevars or code.co_name.startswith("@")


def user_frames(until: FrameType | None = None) -> Iterator[FrameType]:
    """The running frames of the user's code, innermost first."""
    frame: FrameType | None = frame_at(1)
    while frame and frame is not until:
        if not is_library(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def acting_frame() -> FrameType:
    """The innermost running frame that is not capture's own. It may be a library's."""
    return _outside_capture(frame_at(1))


def acting_module() -> str:
    """The name of that frame's module."""
    return str(_outside_capture(frame_at(1)).f_globals.get("__name__"))


def _outside_capture(frame: FrameType) -> FrameType:
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("tritongrad.frontend."):
        frame = frame.f_back
    return frame


def location_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno)


def caller() -> Location | None:
    return next(map(location_of, user_frames()), None)


def location_in(error: BaseException) -> Location | None:
    """The user's line that raised `error`."""
    steps = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = ((f, line) for f, line in steps if not is_library(f.f_globals.get("__name__")))
    return next((Location(frame.f_code.co_filename, line) for frame, line in own), None)


def quote(location: Location) -> str:
    """The text of a line, fit for a one-line comment."""
    return printable(linecache.getline(location.file, location.line).strip())


def short_name(file: str) -> str:
    """The name of `file`, with its package's if it would say nothing alone."""
    folder, name = os.path.split(file)
    is_generic = name in ("__init__.py", "__main__.py")
    return printable(os.path.join(os.path.basename(folder), name) if is_generic else name)


def place(location: Location) -> str:
    return f"{short_name(location.file)}:{location.line}"


def citation(location: Location) -> str:
    """The text of a line, after its place."""
    return f"{place(location)}: {quote(location)}".rstrip(": ")


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def describe(location: Location | None, cause: str, remedy: str) -> str:
    if location is None:
        return f"{cause}\n{remedy}"
    line = quote(location)
    return f"{location}: {cause}\n" + (f"    {line}\n" if line else "") + remedy

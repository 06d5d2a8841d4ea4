"""Calls that act on the world, or read it. Compiled code would make them once, while compiling."""

from __future__ import annotations

import io
import logging
import os
import queue
import sys
import time
import warnings
from typing import Any

from tritongrad import source
from tritongrad.errors import CaptureError
from tritongrad.frontend.tracer import active

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_FUNCTIONS = {
    *(print, input, breakpoint, open, time.sleep, os.system, os.remove, os.mkdir, os.makedirs),
    *(getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")),
}
_METHODS = (
    (io.IOBase, {"write", "writelines", "read", "readline", "readlines"}),
    (queue.Queue | queue.SimpleQueue, {"put", "put_nowait", "get", "get_nowait"}),
    (os.PathLike, {"open", "write_text", "write_bytes", "read_text", "read_bytes", "touch"}),
)
_LEVELS = {name.lower(): level for name, level in logging.getLevelNamesMapping().items()}


def refuse_if_effect(function: Any) -> None:
    """An installed package may log and set itself up, but not where a tensor decides if it does."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if getattr(function, "__module__", None) == "logging" and name in _LEVELS:
        is_effect = (owner or logging.root).isEnabledFor(_LEVELS[name])
    else:
        is_effect = function in _FUNCTIONS or any(
            isinstance(owner, cls) and name in names for cls, names in _METHODS
        )
    if not is_effect and function is not warnings.warn:
        return
    tracer = active()
    caller = next(source.user_frames(), sys._getframe()).f_globals.get("__name__")
    if tracer.staging.depth or (is_effect and not source.is_installed(caller)):
        with tracer.at_user_line():
            cause = f"compiled code would call `{name}` only once, while compiling"
            raise CaptureError(cause, "Call it outside the function.")

"""Running frames: how to get one, and the parts of one that differ between versions of CPython."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FrameType
from typing import Any

# `frame_at(0)` is the calling function's own frame, `frame_at(1)` is its caller's, and so on.
frame_at = sys._getframe


def locals_of(frame: FrameType) -> dict[str, Any]:
    """What `locals()` would return in `frame`. This also works after the frame has returned."""
    variables = frame.f_locals
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # From Python 3.13 on, `f_locals` of a function writes through to it, and `locals()` is a copy.
    return dict(variables) if is_function and sys.version_info >= (3, 13) else variables


def call_site(frame: FrameType) -> tuple[CodeType, int]:
    """A key for the instruction that `frame` is running. Two calls on one line have two keys."""
    return frame.f_code, frame.f_lasti

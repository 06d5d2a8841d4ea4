"""Tells whether the user's program or the tracing machinery is inspecting a placeholder.

A symbolic scalar or size must pass for a Python number in all the code that the program runs,
libraries included. `isinstance` falls back on an object's `__class__`, so a placeholder can claim
to be an `int`. But tritongrad and torch's symbolic shapes need the truth, so the answer depends on
the frame that asks:

                          in the user's program     in tritongrad or torch.fx
    isinstance(t, int)    True                      False
    repr(t)               needs the value           "<int known at run time>"
"""

from __future__ import annotations

import sys
from types import FrameType

from tritongrad import blame, source
from tritongrad.compat.torch.torch_symbols import SYMBOLIC_MODULES
from tritongrad.frontend.trace.tracer import current

# Native code looks these up. It has no frame, so the look-up seems to come from its caller.
_FOR_NATIVE_CODE = "__torch_function__", "__array__"


def is_program(frame: FrameType, *, include_proxies: bool) -> bool:
    """Whether `frame` runs on behalf of the user's program.

    A frame of the standard library counts as its caller. A *proxy* is a function of tritongrad that
    calls a builtin or applies an operator for the program. It counts only with `include_proxies`,
    since it also inspects placeholders for its own purposes.
    """
    if current() is None:
        return False
    while frame.f_back and _is_standard(_module(frame)):
        frame, include_proxies = frame.f_back, True
    module = _module(frame)
    if module.startswith("tritongrad."):
        return include_proxies and blame.acts_for_the_program(frame)
    return module != "torch" and not module.startswith(SYMBOLIC_MODULES)


def sees_attribute(frame: FrameType, name: str) -> bool:
    """Whether `frame` may see the placeholder's own attribute `name`, which a number lacks."""
    is_named = name in frame.f_code.co_names
    if name in _FOR_NATIVE_CODE:
        return not is_named and name not in frame.f_code.co_consts
    return name == "__deepcopy__" or not is_program(frame, include_proxies=not is_named)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names and source.is_library(module)

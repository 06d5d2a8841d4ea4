"""Who is looking at a placeholder: the program, or the machinery that traces it.

A run-time number or a symbolic size must pass for a Python number in any code of the program's,
libraries included. `isinstance` falls back on an object's `__class__`, so a placeholder answers
with `int` there. But tritongrad and torch's symbolic shapes tell placeholders from numbers with
`isinstance` too, and name them in messages. So each answer depends on the frame that asks.
"""

from __future__ import annotations

import sys
from types import FrameType

from tritongrad import blame, source
from tritongrad.frontend.tracer import current

_SYMBOLIC_SHAPES = "torch.fx.", "torch._", "torch.utils._", "sympy."
_FOR_NATIVE_CODE = "__torch_function__", "__array__"  # it looks them up, with no frame of its own


def is_program(frame: FrameType, *, or_deputy: bool) -> bool:
    """Whether `frame` runs for the program. The standard library runs for whoever called it.

    A deputy is a function of tritongrad's that calls a builtin or applies an operator for the
    program. It counts only with `or_deputy`, since it also has questions of its own.
    """
    if current() is None:
        return False
    while frame.f_back and _is_standard(_module(frame)):
        frame, or_deputy = frame.f_back, True
    module = _module(frame)
    if module.startswith("tritongrad."):
        return or_deputy and blame.acts_for_the_program(frame)
    return module != "torch" and not module.startswith(_SYMBOLIC_SHAPES)


def sees_attribute(frame: FrameType, name: str) -> bool:
    """Whether `frame` is to find a placeholder's own attribute, which a number does not have."""
    is_spelled = name in frame.f_code.co_names
    if name in _FOR_NATIVE_CODE:
        return not is_spelled and name not in frame.f_code.co_consts
    return name == "__deepcopy__" or not is_program(frame, or_deputy=not is_spelled)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names and source.is_library(module)

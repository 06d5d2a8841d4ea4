"""Whose fault an exception is: the program's, or tritongrad's own.

Capture runs the user's code and calls torch for it, so most exceptions that pass through it are
the program's, or come from a placeholder where torch or Python wanted a real value. Those may be
answered by unrolling a loop or by making a size constant. A bug of ours must never be.
"""

from __future__ import annotations

import dis
import traceback
from types import FrameType

from tritongrad import source
from tritongrad.errors import CaptureError, InternalError
from tritongrad.ir.errors import TritongradError, VerifyError

# These modules call Python's builtins, torch or the user's functions as the program would have.
_ACT_FOR_THE_PROGRAM = (
    *("tritongrad.control_flow", "tritongrad.differentiation", "tritongrad.eager"),
    *("tritongrad.recurrence", "tritongrad.tensor_array", "tritongrad.torch_internals"),
    *(
        f"tritongrad.frontend.{name}"
        for name in ("dispatch", "interception", "preconditions", "recurrent_layers", "stand_ins")
    ),
    *(
        f"tritongrad.frontend.staging.{name}"
        for name in ("arguments", "calls", "expressions", "lists", "statements", "steps")
    ),
    *(
        f"tritongrad.frontend.staging.{name}"
        for name in ("assertions", "builtins", "comprehensions", "natives")
    ),
    *(
        f"tritongrad.frontend.staging.{name}"
        for name in ("attributes", "known_calls", "operators", "unseen")
    ),
    "tritongrad.frontend.size_numbers",
)
# So do these functions of other modules.
_CALL_THE_PROGRAM = "call_body", "call_program", "Places.trace", "PhiTensor.__getattr__"
# These modules act only by calling torch or rewritten code, and these functions of theirs never.
_ONLY_PASS_CALLS_ON = tuple(
    f"tritongrad.frontend.{name}"
    for name in ("dispatch", "extern_gradient", "interception", "staging.calls")
)
_LOWER = "DispatchCapture.lower", "DispatchCapture.apply_rule"
# Staging looks names up for the program by calls, such as `getattr`, and never by instructions.
_STAGING = "tritongrad.frontend.staging.", "tritongrad.frontend.size_numbers"
_LOOK_UPS = "LOAD_", "STORE_ATTR", "UNPACK_"


def is_ours(error: BaseException) -> bool:
    """Whether `error` is a bug of tritongrad's, going by the innermost of its frames."""
    if isinstance(error, TritongradError):
        return isinstance(error, InternalError | VerifyError)
    own, step = None, error.__traceback__
    while step:
        own = step if _module(step.tb_frame).startswith("tritongrad.") else own
        step = step.tb_next
    if not own or isinstance(error, MemoryError | OSError | Warning):
        return False
    frame, callee = own.tb_frame, own.tb_next and own.tb_next.tb_frame
    instruction = dis.opname[frame.f_code.co_code[own.tb_lasti]]
    if callee and source.is_rewritten(callee.f_code):
        return False
    if not callee and isinstance(error, AssertionError):
        return True
    if not callee and instruction == "RAISE_VARARGS" and _imitates_eager(frame, error):
        return False
    if not callee and instruction.startswith(_LOOK_UPS) and _module(frame).startswith(_STAGING):
        return True
    if _module(frame) in _ONLY_PASS_CALLS_ON:
        is_passed_on = source.is_library(_module(callee)) if callee else "CALL" in instruction
        return not is_passed_on or frame.f_code.co_qualname in _LOWER
    return not acts_for_the_program(frame) and frame.f_code.co_qualname not in _CALL_THE_PROGRAM


def _imitates_eager(frame: FrameType, error: BaseException) -> bool:
    """Capture raises Python's and torch's classes on purpose only where eager code would."""
    is_private = type(error).__module__.startswith("tritongrad.frontend.")
    return _module(frame).startswith("tritongrad.frontend.") and not is_private


def acts_for_the_program(frame: FrameType) -> bool:
    """Whether this frame of tritongrad's makes calls that the program would have made itself."""
    return _module(frame) in _ACT_FOR_THE_PROGRAM


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def cause_of(error: Exception) -> str:
    return error.cause if isinstance(error, CaptureError) else _first_line(error)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def as_internal(error: Exception) -> InternalError:
    if isinstance(error, InternalError):
        return error
    frame, line = [*traceback.walk_tb(error.__traceback__)][-1]
    cause = f"tritongrad has a bug: {_first_line(error)} (in {_module(frame)}, line {line})"
    remedy = "Your program is not at fault. Please report it, with this message."
    return InternalError(cause, remedy, source.location_in(error))

"""Tells whose fault an exception is: the program's, or tritongrad's own.

Capture runs the user's code and calls torch for it. So most exceptions that pass through it are the
program's, or arise where torch or Python met a placeholder and wanted a real value. Capture may
answer those by unrolling a loop or making a size constant. It must never do that for a bug of ours,
which would then be a silent slow path.

The verdict goes by the innermost frame of tritongrad's in the traceback, and by what that frame was
doing.
"""

from __future__ import annotations

import traceback
from types import FrameType

from tritongrad import source
from tritongrad.compat.cpython import python_bytecode
from tritongrad.errors import CaptureError, InternalError
from tritongrad.ir.errors import TritongradError, VerifyError

# The modules that carry out the calls and attribute reads of rewritten code.
CALL_AND_ATTRIBUTE_HOOKS = (
    "tritongrad.frontend.python.objects.attributes",
    "tritongrad.frontend.python.objects.opaque_calls",
    "tritongrad.frontend.python.calls.builtins",
    "tritongrad.frontend.python.calls.callees",
    "tritongrad.frontend.python.calls.known_calls",
    "tritongrad.frontend.python.calls.default_rules",
    "tritongrad.frontend.python.calls.repeated_calls",
    "tritongrad.frontend.python.calls.collection_rules",
    "tritongrad.frontend.python.calls.reflection_rules",
    "tritongrad.frontend.python.calls.natives",
    "tritongrad.frontend.python.calls.operators",
)
# These modules call Python's builtins, torch or the user's functions as the program would have.
_ACT_FOR_THE_PROGRAM = (
    "tritongrad.control_flow",
    "tritongrad.differentiation",
    "tritongrad.eager",
    "tritongrad.recurrence",
    "tritongrad.tensor_array",
    "tritongrad.compat.torch.torch_autograd",
    "tritongrad.compat.torch.torch_cudnn",
    "tritongrad.compat.torch.torch_dynamo",
    "tritongrad.compat.torch.torch_modes",
    "tritongrad.compat.torch.torch_operators",
    "tritongrad.compat.torch.torch_patches",
    "tritongrad.compat.torch.torch_symbols",
    "tritongrad.compat.torch.torch_tensors",
    "tritongrad.compat.torch.torch_transforms",
    "tritongrad.frontend.aten.dispatch",
    "tritongrad.frontend.aten.preconditions",
    "tritongrad.frontend.aten.rules.masks",
    "tritongrad.frontend.aten.stand_in_sizes",
    "tritongrad.frontend.scalars.sizes_as_ints",
    "tritongrad.frontend.intercept.interception",
    "tritongrad.frontend.intercept.packed_sequences",
    "tritongrad.frontend.intercept.recurrent_layers",
    "tritongrad.frontend.intercept.selection_formulas",
    "tritongrad.frontend.intercept.overrides",
    "tritongrad.frontend.intercept.number_formulas",
    "tritongrad.frontend.intercept.scalar_arguments",
    "tritongrad.frontend.python.histories.growing_tensors",
    "tritongrad.frontend.python.histories.list_functions",
    "tritongrad.frontend.python.histories.positions",
    "tritongrad.frontend.python.histories.subscripts",
    "tritongrad.frontend.python.values.lists",
    "tritongrad.frontend.python.values.iterables",
    "tritongrad.frontend.python.values.tables",
    "tritongrad.frontend.python.control.expressions",
    "tritongrad.frontend.python.control.statements",
    "tritongrad.frontend.python.calls.assertions",
    "tritongrad.frontend.python.calls.generators",
    "tritongrad.frontend.python.calls.draws",
    "tritongrad.frontend.python.calls.formatting",
    "tritongrad.frontend.python.calls.lines",
    "tritongrad.frontend.events.stacks",
    *CALL_AND_ATTRIBUTE_HOOKS,
    "tritongrad.frontend.python.comprehensions",
)
# So do these functions of other modules.
_CALL_THE_PROGRAM = (
    "call_arm",
    "_StagedBranch.run",
    "call_body",
    "call_program",
    "LvalueTracker.trace",
    "PhiTensor.__getattr__",
)
# These modules act only by calling torch or rewritten code, and these functions of theirs never.
_ONLY_PASS_CALLS_ON = (
    "tritongrad.frontend.aten.dispatch",
    "tritongrad.frontend.aten.extern_gradient",
    "tritongrad.frontend.intercept.interception",
    "tritongrad.frontend.python.calls.callees",
)
_TRANSLATE = "DispatchCapture.translate", "DispatchCapture.apply_rule"
# Staging looks names up for the program by calls, such as `getattr`, and never by instructions.
_STAGING = (
    "tritongrad.frontend.python.",
    "tritongrad.frontend.syntax.",
    "tritongrad.frontend.scalars.",
    "tritongrad.frontend.intercept.scalar_arguments",
)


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
    operation = python_bytecode.failed_operation(own)
    if callee and source.is_rewritten(callee.f_code):
        return False
    if not callee and isinstance(error, AssertionError):
        return True
    if not callee and operation == "raise" and _imitates_eager(frame, error):
        return False
    if not callee and operation == "lookup" and _module(frame).startswith(_STAGING):
        return True
    if _module(frame) in _ONLY_PASS_CALLS_ON:
        is_passed_on = source.is_library(_module(callee)) if callee else operation == "call"
        return not is_passed_on or frame.f_code.co_qualname in _TRANSLATE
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

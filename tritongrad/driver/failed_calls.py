"""Whether to make a call again eagerly, after its compiled program has raised an error.

The program is pure, and the call's writes come after it. So a call that fails has had no effect,
and eager code can take over where it would not have failed: where an `except` inside the function
catches the error, where a Python int outgrows 64 bits, or where a branch was left out.
"""

from __future__ import annotations

import copy

from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.events import stacks
from tritongrad.ir import Location
from tritongrad.ir.errors import NumberLimitError, TapeLimitError, UnsetItemError
from tritongrad.options import Options


class NeedsEagerCall(Exception):
    """The compiled program has run, and has found that it cannot finish this call."""

    def __init__(self, reason: CaptureError, will_raise: bool = False) -> None:
        """`will_raise` says that the eager call is needed only to raise the user's own error."""
        self.reason, self.will_raise = reason, will_raise


def handler_may_catch(error: BaseException, handler: Location) -> CaptureError:
    cause = f"this handler may catch an error that the compiled program has raised: {error}"
    remedy = "Test for it with an `if`, or put the handler around the compiled call."
    return CaptureError(cause, remedy, handler)


def reason_to_rerun(captured: Captured, error: Exception, options: Options) -> CaptureError | None:
    """Why the call must run eagerly, or None if `error` should propagate.

    Under `fullgraph=True`, an error that one of the function's handlers may catch becomes a
    `CaptureError`.
    """
    if isinstance(error, NeedsEagerCall):
        if options.fullgraph and not error.will_raise:
            raise copy.copy(error.reason) from error.__cause__
        return error.reason
    if stacks.has_raised(error):  # the host knows that it is the first, and that nothing catches it
        return None
    if isinstance(error, UnsetItemError) and not options.fullgraph:
        return CaptureError(str(error), "Fill the list with tensors before the loop.")
    if isinstance(error, NumberLimitError) and not options.fullgraph:
        return CaptureError(str(error), "Compute it outside the function.")
    if not captured.handlers or isinstance(error, TapeLimitError):
        return None
    catching = [
        handler
        for handler in captured.handlers
        if isinstance(error, handler.error) and f"{handler.check or ''}" in str(error)
    ]
    # Kernels do not keep the order of checks. So even if no handler catches this error, eager code
    # might first have met another error that one does catch.
    reason = handler_may_catch(error, (catching or captured.handlers)[0].location)
    if options.fullgraph and catching:
        raise reason from error
    return None if options.fullgraph else reason

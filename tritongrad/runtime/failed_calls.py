"""Whether a call whose compiled program has raised should be made again, eagerly.

The program is pure, and its writes come after it. So a call that fails has had no effect, and eager
code can take over where it would have gone on: in a handler, or with an integer of any size.
"""

from __future__ import annotations

from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.ir.errors import NumberLimitError, TapeLimitError
from tritongrad.options import Options


def refusal(captured: Captured, error: Exception, options: Options) -> CaptureError | None:
    """Why the call must run eagerly, or None if `error` stands. It raises under `fullgraph`."""
    if isinstance(error, NumberLimitError) and not options.fullgraph:
        return CaptureError(str(error), "Compute it outside the function.")
    if not captured.handlers or isinstance(error, TapeLimitError):
        return None
    catching = [
        handler
        for handler in captured.handlers
        if isinstance(error, handler.error) and f"{handler.check or ''}" in str(error)
    ]
    # Kernels do not keep the order of checks, so eager code may meet a handled one before this.
    location = (catching or captured.handlers)[0].location
    cause = f"this handler may catch an error that the compiled program has raised: {error}"
    remedy = "Test for it with an `if`, or put the handler around the compiled call."
    if options.fullgraph and catching:
        raise CaptureError(cause, remedy, location) from error
    return None if options.fullgraph else CaptureError(cause, remedy, location)

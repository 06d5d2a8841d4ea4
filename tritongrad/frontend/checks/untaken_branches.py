"""Compiles a branch without the arm that holds a refused line, so that only taking it costs.

    before                          after
    if x.isnan().any():             check(not x.isnan().any())      a RefusedLineError
        x = x.unique()              x = x + 1
    else:
        x = x + 1

It is capture's last resort, since unrolling a loop or a constant size would serve every call.
frontend/retries.py then *defers* the refusal to run time, and starts over. The driver answers a
failed check by raising the refusal, or by making the call again in Python (failed_calls.py).
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

from tritongrad.errors import CaptureError, InputError, InternalError
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Value, build
from tritongrad.ir.errors import RefusedLineError


def is_deferred(error: CaptureError) -> bool:
    """Whether to leave out the arm that raised `error`. If not, a later attempt may."""
    tracer = active()
    if isinstance(error, InputError | InternalError) or tracer.checks.is_in_backward:
        return False
    tracer.checks.refused_in_arms.add(error)
    return error.location in tracer.decisions.deferred


def require_untaken(is_untaken: Value, error: CaptureError) -> None:
    """Emit the check that stands for an arm which was refused with `error`."""
    tracer = active()
    tracer.checks.deferred.setdefault(error.location, copy.copy(error))  # without its frames
    what = f"a call that comes to this line does not run compiled, as {error.cause}"
    tracer.downgrades.others[error.location, what] = None
    with build.at(error.location):
        build.check(is_untaken, RefusedLineError, "a line that is not compiled was reached")


@contextlib.contextmanager
def in_backward() -> Iterator[None]:
    """Defer no refusal in the block: once backward runs, the call cannot be made again."""
    checks = active().checks
    was, checks.is_in_backward = checks.is_in_backward, True
    try:
        yield
    finally:
        checks.is_in_backward = was

"""What is known of each loop that Python runs itself, for `explain` and the `UnrollWarning`.

for layer in self.layers: ...       over layers: this is how such a loop should compile
for t in range(100): f(str(t))      lost: it costs 100 times the code, and the user is warned
"""

from __future__ import annotations

from typing import NamedTuple

from tritongrad import blame, source
from tritongrad.errors import CaptureError
from tritongrad.ir import Location

LONG = 16  # the fewest iterations that are worth a warning
FOR_LAYERS = "A loop over layers is always unrolled."  # a remedy that marks such a loop


class Reason(NamedTuple):
    """Why a loop is unrolled."""

    cause: str
    remedy: str
    use: Location | None = None  # the line that could not be compiled in a loop

    @staticmethod
    def of(error: Exception) -> Reason:
        if isinstance(error, CaptureError):
            return Reason(error.cause, error.remedy, error.location)
        remedy = "Move this line out of the loop, or have it work on tensors."
        return Reason(blame.cause_of(error), remedy, source.location_in(error))


class UnrolledLoop(NamedTuple):
    reason: Reason
    iterations: int  # the most that it has run
    is_over_layers: bool = False  # or over parameters, or other items that could not be stacked

    @property
    def is_lost(self) -> bool:
        return self.iterations >= LONG and not self.is_over_layers

    @property
    def cause(self) -> str:
        is_said = self.reason.cause.startswith(("it runs over Python's", "it is a literal range"))
        if self.is_over_layers and not is_said:
            return "it runs over Python's layers, parameters or other objects"
        return self.reason.cause

    def __str__(self) -> str:
        return f"{self.cause} ({self.iterations:,} iterations)"

    def warning(self, location: Location) -> str:
        use = self.reason.use or location
        loop = "this loop" if use == location else f"the loop at {source.place(location)}"
        cause = (
            f"{loop} is unrolled, so each of its {self.iterations:,} iterations is compiled "
            f"separately, as {self.cause}"
        )
        return source.describe(use, cause, self.reason.remedy)

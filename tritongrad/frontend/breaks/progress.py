"""Ends the capture of an outlined loop as soon as it is clear that Python may as well run it.

Whole capture unrolls a loop that it cannot stage. But a loop on its own gains little by that, and
if Python runs it, the loops inside it are still compiled.
"""

from __future__ import annotations

from typing import Any

from tritongrad.frontend.python.values.abstract_values import ANY
from tritongrad.frontend.trace.decisions import MOST_PEELED
from tritongrad.frontend.trace.tracer import current
from tritongrad.ir import Location

_FEWEST_ITERATIONS = 4  # a shorter loop does not repay the cost of a compiled call


class StaysInPython(BaseException):
    """It has the reason, or "" if the loop is not worth a mention, as one that calls no torch."""


class Progress:
    """An outlined loop calls these methods while it is captured."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.is_in_header = False

    def start(self) -> None:
        if current():
            self.is_in_header, self._is_staged, self._unstaged = True, False, 0

    def iteration(self) -> bool:
        """It returns True, so that a comprehension can call it as a filter."""
        if not (tracer := current()):
            return True
        self._is_staged = tracer.staging.depth > 0
        self._unstaged += not self._is_staged
        trips = tracer.staging.trip_counts.get(tracer.scope.index) if self.is_in_header else None
        self.is_in_header = False
        if type(trips) is int and trips < _FEWEST_ITERATIONS:
            raise StaysInPython("")
        if self._unstaged > MOST_PEELED + 1 or self.location in tracer.downgrades.unrolled:
            self._is_staged = False
            self.finish()
        return True

    def no_result(self) -> Any:
        """What a loop's `return` has returned so far. It merges with a value of any type."""
        return ANY

    def result(self, returned: Any) -> Any:
        return None if returned is ANY else returned

    def finish(self) -> None:
        self.is_in_header = False
        if (tracer := current()) and not self._is_staged:
            loop = tracer.downgrades.unrolled.get(self.location)
            raise StaysInPython(loop.cause if loop else "")

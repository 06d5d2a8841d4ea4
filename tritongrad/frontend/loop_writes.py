"""Which in-place writes in a loop's body the IR can express.

Eagerly, two names may be one tensor, and which two can change from trip to trip. The IR gives each
carry a value of its own, so a write that another name might see is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tritongrad.errors import CaptureError
from tritongrad.frontend.branches import sharers
from tritongrad.frontend.memory import Scope, Storage


@dataclass(frozen=True)
class CarriedMemory:
    """The memory of each carry, by its position, from one trace of the body."""

    scope: Scope
    starts: Mapping[int, Storage]  # before the loop
    own: Mapping[int, Storage]  # as a trip begins
    returned: Mapping[int, Storage]  # as it ends

    def check(self, xs: Sequence[Storage], wrote_xs: bool) -> None:
        scope, ends = self.scope, (self.starts, self.returned)
        outer = scope.after.keys()  # what the body writes outside itself
        read = [end[i] for end in ends for i in end if self.own[i] in scope.touched]
        clash = wrote_xs or any(x.scope.is_open for x in scope.touched & scope.obscured.keys())
        clash |= any(x in outer for end in ends for x in end.values())
        clash |= any(not sharers(x).isdisjoint(outer) for x in (*read, *xs))
        for i in self._reaching_a_write():
            for end in ends:
                others = (x for j in end if j != i for x in sharers(end[j]))
                clash |= not sharers(end[i]).isdisjoint(others)
            clash |= not sharers(self.starts[i]).isdisjoint([*xs, *scope.touched])
            clash |= any(x.scope.is_open for x in sharers(self.returned[i]))
        if clash:
            raise CaptureError(
                "the loop's body writes in place to its xs, or to a tensor with two names",
                "Write out of place, or give each carry its own clone.",
            )

    def written_later(self) -> list[Storage]:
        """The initial tensors that a trip after the first may write, as in double buffering."""
        later = self._passed_to(self._reaching_a_write())
        return [x for i in later for x in sharers(self.starts[i])]

    def origins(self, carry: int, always_runs: bool) -> list[Storage]:
        """What a carry may be after the loop."""
        found = self._upstream(self._passed_to([carry])) | (set() if always_runs else {carry})
        handed_on = (end[i] for i in found for end in (self.starts, self.returned))
        return [self.returned[carry], *handed_on]

    def _passed_to(self, carries: Collection[int]) -> set[int]:
        """The carries whose very tensor a trip may hand on to one of `carries`."""
        ends = {x for i in carries for x in sharers(self.returned[i])}
        return {i for i, storage in self.own.items() if storage in ends}

    def _upstream(self, carries: set[int]) -> set[int]:
        while more := self._passed_to(carries) - carries:
            carries = carries | more
        return carries

    def _reaching_a_write(self) -> set[int]:
        """The carries whose tensor this trip, or a later one, may write."""
        own = self.own.items()
        return self._upstream({i for i, x in own if any(y.is_written for y in sharers(x))})

"""Refuses the in-place writes in a loop's body that the IR cannot express.

In eager mode two names may refer to one tensor, and which two can change with each iteration:

    a = b = torch.zeros(3)
    for x in xs:
        a += x          # on the first iteration only, this changes `b` too
        b = b * 2

In the IR each carry is a separate value, so a write that another name could see is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tritongrad.errors import CaptureError
from tritongrad.frontend.regions.branches import may_alias_set
from tritongrad.frontend.trace.aliasing import Scope, Storage


@dataclass(frozen=True)
class CarriedMemory:
    """The storage behind each carry, by the carry's position, in one trace of the body."""

    scope: Scope
    names: Sequence[str]  # how a message refers to each carry
    starts: Mapping[int, Storage]  # before the loop
    own: Mapping[int, Storage]  # at the start of an iteration
    returned: Mapping[int, Storage]  # at the end of an iteration

    def check(self, xs: Sequence[Storage], wrote_xs: bool) -> None:
        """Refuse the loop if a write could be seen through another name."""
        if wrote_xs:
            raise CaptureError(
                "the loop's body writes in place to its slice of xs",
                "Clone the slice first, or write out of place.",
            )
        if cause := self._shared_outer_write(xs) or self._shared_carry_write(xs):
            raise CaptureError(cause, "Write out of place, or give each name its own clone.")

    def _shared_outer_write(self, xs: Sequence[Storage]) -> str | None:
        """Describe a write to a tensor from outside the loop that another name could see."""
        scope, written = self.scope, self.scope.after.keys()
        writes = "the loop's body writes in place to a tensor that"
        for i, storage in [*self.starts.items(), *self.returned.items()]:
            is_read = self.own[i] in scope.touched
            if storage in written or (is_read and not may_alias_set(storage).isdisjoint(written)):
                return f"{writes} may also be {self.names[i]}"
        if any(not may_alias_set(x).isdisjoint(written) for x in xs):
            return f"{writes} the loop also runs over"
        if any(x.scope.is_open for x in scope.touched & scope.invalidated.keys()):
            return f"{writes} it may also use by another name"
        return None

    def _shared_carry_write(self, xs: Sequence[Storage]) -> str | None:
        """Describe a write to a carry that another name could see."""
        for i in sorted(self._reaching_a_write()):
            writes = f"the loop's body writes in place to {self.names[i]}, which may be"
            for storages in (self.starts, self.returned):
                shared = may_alias_set(storages[i])
                for j, other in storages.items():
                    if j != i and not shared.isdisjoint(may_alias_set(other)):
                        return f"{writes} the same tensor as {self.names[j]}"
            if not may_alias_set(self.starts[i]).isdisjoint(xs):
                return f"{writes} a part of what the loop runs over"
            if not may_alias_set(self.starts[i]).isdisjoint(self.scope.touched):
                return f"{writes} a tensor that the body also uses by another name"
            if any(x.scope.is_open for x in may_alias_set(self.returned[i])):
                return f"{writes} a tensor from outside the loop, after the first iteration"
        return None

    def written_later(self) -> list[Storage]:
        """The initial tensors that a later iteration may write, as in double buffering."""
        later = self._passed_to(self._reaching_a_write())
        return [x for i in later for x in may_alias_set(self.starts[i])]

    def origins(self, carry: int, always_runs: bool) -> list[Storage]:
        """The storages that a carry could be after the loop, in eager mode."""
        found = self._upstream(self._passed_to([carry])) | (set() if always_runs else {carry})
        handed_on = (end[i] for i in found for end in (self.starts, self.returned))
        return [self.returned[carry], *handed_on]

    def _passed_to(self, carries: Collection[int]) -> set[int]:
        """The carries whose tensor an iteration may pass on, unchanged, as one of `carries`."""
        ends = {x for i in carries for x in may_alias_set(self.returned[i])}
        return {i for i, storage in self.own.items() if storage in ends}

    def _upstream(self, carries: set[int]) -> set[int]:
        """`carries`, and all those whose tensor may reach one of them after some iterations."""
        while more := self._passed_to(carries) - carries:
            carries = carries | more
        return carries

    def _reaching_a_write(self) -> set[int]:
        """The carries whose tensor this iteration, or a later one, may write in place."""
        own = self.own.items()
        return self._upstream({i for i, x in own if any(y.is_written for y in may_alias_set(x))})

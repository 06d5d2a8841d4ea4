"""What `explain` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongrad.ir import Location


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]  # a size that is known only at run time counts as 64
    in_host_loop: bool
    source: str
    direction: str  # "forward" or "backward"


class Schedule(NamedTuple):
    kind: str  # "scan", "while" or "cond"
    location: Location | None
    schedule: str  # "resident", "single" or "stepped"
    reason: str
    direction: str


@dataclass(frozen=True, repr=False)
class Report:
    """What one call, forward plus backward, would run. `str(report)` is a summary."""

    name: str
    target: str
    stages: Mapping[str, str]  # the IR after each pass, in order
    host: Mapping[str, str]  # the Python that launches the kernels, by direction
    launches: Sequence[Launch]
    schedules: Sequence[Schedule]
    library_calls: Sequence[str]
    externs: Sequence[str]
    host_reads: int
    saved_bytes: int  # not counting the arguments, and with one trip for each `while`

    @property
    def kernels(self) -> dict[str, str]:
        """Each kernel's Triton source, by name."""
        return {launch.name: launch.source for launch in self.launches}

    def __repr__(self) -> str:
        lines = [f"{self.name}, for {self.target}"]
        for s in self.schedules:
            lines.append(f"  {s.direction} {s.kind} at {s.location}: {s.schedule}, as {s.reason}")
        lines.append(f"  launches: {len(self.launches)}")
        for launch in self.launches:
            lines.append(
                f"    {launch.name}, grid {launch.grid}" + ", on every trip" * launch.in_host_loop
            )
        lines += [
            f"  library calls: {_tally(self.library_calls)}",
            f"  externs: {_tally(self.externs)}",
            f"  host reads: {self.host_reads}",
            f"  saved for backward: {self.saved_bytes:,} bytes",
        ]
        return "\n".join(lines)


def _tally(names: Sequence[str]) -> str:
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)) or "none"

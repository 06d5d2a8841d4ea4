"""A plan says how one loop or branch is to run. It is an immutable value that holds no IR."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tritongrad.ir import Loop, Value
from tritongrad.passes.lower.machine.model import Machine

# "resident"     a persistent kernel: a program for each block of the axes that stay independent
# "single"       a single-program kernel, for a state that is coupled but small
# "cooperative"  one kernel whose programs divide a wide cell's weights, and wait for each other
# "stepped"      a host loop or branch, whose body launches straight-line kernels
Kind: TypeAlias = Literal["resident", "single", "cooperative", "stepped"]


class Rewrite(NamedTuple):
    """A change to a loop that keeps its results."""

    description: str  # of the outcome, for `explain`
    # Emits the new ops and returns the loop's new results. If the rewrite does not apply to this
    # loop, it emits nothing and returns None.
    emit: Callable[[Loop, Machine], Sequence[Value] | None]


class Tiles(NamedTuple):
    """How a kernel divides its loop's work."""

    blocks: tuple[tuple[int, int], ...]  # a program's block along each axis of the grid, by axis
    # If set, the matmuls' weights are read again on every iteration, this many rows at a time.
    streamed: int | None = None
    by_thread: bool = False  # whether the kernel says which thread holds each element
    # If set, an iteration takes a whole chunk of steps, and a program has this many warps.
    chunk_warps: int | None = None


@dataclass(frozen=True)
class Plan:
    kind: Kind
    rewrites: tuple[Rewrite, ...]  # in the order in which they are applied
    tiles: Tiles | None  # None for a host loop
    reason: str  # why it suits the loop, as a clause that `explain` prints after "as"
    is_a_part: bool = False  # of another loop's plan, which `explain` lists in its place

    def __str__(self) -> str:
        """For example "resident (blocks of 16; sums after the loop)"."""
        return f"{self.kind} ({self.details})" if self.details else self.kind

    @property
    def details(self) -> str:
        details = []
        if self.tiles and self.tiles.blocks:
            blocks = (str(block) for _, block in sorted(self.tiles.blocks))
            details.append(f"blocks of {' x '.join(blocks)}")
        if self.tiles and self.tiles.streamed:
            details.append(f"weights streamed {self.tiles.streamed} rows at a time")
        if self.tiles and self.tiles.by_thread:
            details.append("reductions within threads")
        if self.tiles and self.tiles.chunk_warps:
            details.append("a chunk of steps at a time")
        details += dict.fromkeys(rewrite.description for rewrite in self.rewrites)
        return "; ".join(details)


class Defect(enum.Enum):
    """What is wrong with a kernel."""

    UNUSABLE = enum.auto()  # it does not compile, or needs more than the machine has
    TOO_LONG = enum.auto()  # likewise, and other tiles would not help
    TIMEOUT = enum.auto()  # the compiler did not finish
    SLOW = enum.auto()  # it would run, and is kept if nothing else can


class Rejection(NamedTuple):
    """The verdict of a target on a kernel that it does not accept."""

    kernel: str  # its name
    defect: Defect
    reason: str  # a clause about the kernel, such as "it needs 73,728 bytes of shared memory"

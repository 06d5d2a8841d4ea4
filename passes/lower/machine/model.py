"""The questions that lowering asks of a machine, and the grids that it gets as answers.

A kernel's *grid* divides some axes into blocks, and has one *program* for each combination of
blocks. A *point* is one element of those axes, and a *lane* one element of a tile.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch

from tritongrad.ir import Dim, Op, dims, kernel
from tritongrad.ir.types import TensorType
from tritongrad.mode import Mode
from tritongrad.tuning import Tuning

Grid = dict[int, tuple[Dim, int]]  # for each axis that programs divide, its extent and block

_MIN_GROWING_BLOCK = 16  # of a symbolic axis: as many rows as a tensor core takes at once


class DoesNotFit(Exception):
    """A loop cannot be one kernel. The message says why, for the user."""


class LoopTiles(NamedTuple):
    """One way to run a loop as a kernel."""

    grid: Grid
    # If set, the matmuls' weights are read again on every iteration, this many rows at a time.
    streamed: int | None = None


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def count_programs(grid: Iterable[tuple[Dim, int]]) -> int:
    """The size of a grid: exact if its extents are static, and else an estimate."""
    return math.prod(dims.cdiv(dims.estimate(extent), block) for extent, block in grid)


def power_of_two_grid(extents: Mapping[int, Dim], points: int) -> Grid:
    """A grid whose programs have about `points` points each, a power of two along every axis.

    The last, contiguous axis gets its block first. An axis that fits one block is left out:

        power_of_two_grid({0: 100, 1: 48}, 256) == {0: (100, 4)}
    """
    grid = {}
    for axis in sorted(extents, reverse=True):
        extent = extents[axis]
        block = min(power_of_two(dims.estimate(extent)), points)
        if not isinstance(extent, int):  # a later call may have a larger size
            block = points if axis == min(extents) else max(block, min(_MIN_GROWING_BLOCK, points))
        points //= block
        if not isinstance(extent, int) or block < extent:
            grid[axis] = extent, block
    return grid


@dataclass(frozen=True)
class Machine(abc.ABC):
    """A GPU or a CPU. Each answers from its facts about hardware, and from `tuning`."""

    tuning: Tuning = field(default=Tuning(), kw_only=True)
    mode: Mode = field(default=Mode.DEFAULT, kw_only=True)
    is_deterministic: bool = field(default=False, kw_only=True)  # if so, atomic adds are ruled out

    can_index_tiles: ClassVar[bool]  # whether a kernel may `take` from a tile
    # Whether a load at a computed position in each lane is cheaper than two masked loads of a row
    wraps_rotations: ClassVar[bool] = False
    avoids_triton_faults: ClassVar[bool]
    is_asynchronous: ClassVar[bool]  # whether the host goes on while a kernel runs

    # Tiles

    @property
    @abc.abstractmethod
    def loop_tile_limit(self) -> int:
        """The most lanes in a tile of a loop's kernel. A longer axis is looped over in blocks."""

    @property
    @abc.abstractmethod
    def least_span_block(self) -> int:
        """The smallest such block, for a symbolic axis that is typically shorter."""

    @abc.abstractmethod
    def padded(self, extent: int) -> int:
        """The lanes of a tile that covers `extent`."""

    # Straight-line kernels

    @abc.abstractmethod
    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        """The grid of a straight-line kernel, with `per_point` elements of work at each point."""

    def stencil_grid(self, extents: Mapping[int, Dim]) -> Grid:
        """The grid of an elementwise kernel that reads the neighbours of each element."""
        return self.fused_grid(extents, 1, sums_columns=False)

    def transposing_grid(self, extents: Mapping[int, Dim], across: int) -> Grid:
        """The grid of a kernel that writes along its last axis, and reads along axis `across`."""
        side = self.tuning.transpose_block
        read = {across: extents[across]}
        written = {axis: extent for axis, extent in extents.items() if axis != across}
        return power_of_two_grid(read, side) | power_of_two_grid(written, 2 * side)

    @property
    @abc.abstractmethod
    def few_results(self) -> int:
        """A reduction with fewer results than this leaves the machine idle, unless it is split."""

    @abc.abstractmethod
    def blocks_per_partial_sum(self, grid: Grid, axis: int, width: int) -> int:
        """How many blocks of `axis` one program should sum, to a partial result of `width`."""

    @abc.abstractmethod
    def kernel_cost(self, moved: int, programs: int) -> float:
        """The time of a straight-line kernel that moves so many bytes, in bytes at full speed."""

    # Loops

    @abc.abstractmethod
    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, weights: Sequence[TensorType]
    ) -> Sequence[LoopTiles]:
        """The tilings to try, best first, for a loop with `per_point` lanes at each point.

        A program multiplies by `weights` on each iteration. If those are too large, there are none.
        """

    @abc.abstractmethod
    def tiles_for_uniform_work(
        self, extents: Mapping[int, Dim], ratio: int, usual: LoopTiles
    ) -> Sequence[LoopTiles]:
        """Tilings to try before `usual`, for a loop with work that is the same at all points.

        Every program repeats that work, which is `ratio` times the work of one point. So a program
        with that many points takes little longer than a program with one.
        """

    @abc.abstractmethod
    def is_crowded(self, grid: Grid, per_point: int) -> bool:
        """Whether a loop's kernel gives too much work to too few programs."""

    @abc.abstractmethod
    def time_chunks(self, trips: int, programs: int, lanes: int, order: int) -> int:
        """How many chunks of an affine recurrence to run at once, or 1 if that would not pay.

        Its kernel has so many `programs`, which hold `lanes` of state between them. Each lane
        depends on up to `order` others.
        """

    @abc.abstractmethod
    def chunks_grid(self, extents: Mapping[int, Dim], usual: Grid) -> Grid:
        """The grid of a loop over such chunks. It is so long that even thin programs pay."""

    @abc.abstractmethod
    def should_batch(self, op: Op) -> bool:
        """Whether `op`, which is no part of its loop's recurrence, should leave the loop's kernel,
        and be computed for all iterations at once."""

    def can_stack(self, op: Op, trips: Dim) -> bool:
        """Whether there is room for the results of `op` from all iterations."""
        return dims.estimate(op.result.type.nbytes * trips) <= self.tuning.max_stacked_bytes

    # Matmuls

    def is_library_dot(self, op: Op) -> bool:
        """Whether a `dot` outside any loop kernel is left to the vendor's library."""
        return op.result.dtype.is_floating_point

    @abc.abstractmethod
    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which the kernel IR's `dot` takes operands of `dtype`."""

    @abc.abstractmethod
    def dot_precision(
        self, dtype: torch.dtype, rows: int, depth: int, has_narrow_load: bool
    ) -> str | None:
        """The precision of the kernel IR's `dot` over `depth` lanes. None: multiply and sum."""

    # Finished kernels

    @abc.abstractmethod
    def finish(self, body: list[kernel.Statement]) -> int:
        """Adapt a kernel's body to this machine, in place. Returns its number of warps."""

    @abc.abstractmethod
    def exceeded_limit(self, body: Sequence[kernel.Statement]) -> str | None:
        """Why a kernel is estimated not to fit this machine, or None if it fits."""

"""Every size, limit and cost that lowering decides by. This class describes a GPU; another kind of
machine subclasses it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from tritongrad import triton_faults
from tritongrad.ir import Dim, Op, dims, kernel
from tritongrad.ir.types import TensorType
from tritongrad.passes.lower import resources
from tritongrad.passes.lower.ordering import delay_arithmetic

# Bytes of shared memory that one block may have, for a GPU that is named but is not there to ask.
# Any other is given the least.
_SHARED_BYTES = {
    **dict.fromkeys(["sm_80", "sm_87"], 166_912),
    **dict.fromkeys(["sm_90", "sm_100", "sm_103"], 232_448),
    **dict.fromkeys(["sm_86", "sm_89", "sm_120", "sm_121"], 101_376),
}
_MIN_DOT_DEPTH = 16
_DOT_ROWS = 16  # what a tensor core takes at once
_COALESCED = 32
_MAX_PREFETCHED = 2**16  # bytes
_MAX_HELD = 2**19  # bytes of weights. A multiprocessor has less, in registers and shared memory.
# Bytes of weights that one program, and all together, read from cache in the time of two launches.
_MAX_STREAMED, _MAX_STREAMED_BY_ALL = 2**20, 2**25

Grid = dict[int, tuple[Dim, int]]  # for each axis that is shared out, its extent and block


class LoopTiles(NamedTuple):
    """One way to run a loop as a kernel."""

    grid: Grid
    # If set, the matmuls' weights are read again on every trip, this many rows at a time.
    streamed: int | None = None


class Limits(NamedTuple):
    """What a GPU reports of itself."""

    shared_bytes: int  # that one block may have
    warp_size: int


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def count_programs(grid: Iterable[tuple[Dim, int]]) -> int:
    """Exact if the extents are static, and else an estimate."""
    return math.prod(dims.cdiv(dims.estimate(extent), block) for extent, block in grid)


def share_out(extents: Mapping[int, Dim], lanes: int) -> Grid:
    """Share out `lanes` from the last, contiguous axis. An axis that fits leaves the grid."""
    grid = {}
    for axis in sorted(extents, reverse=True):
        extent = extents[axis]
        block = min(power_of_two(dims.estimate(extent)), lanes)
        if not isinstance(extent, int):  # it may grow
            block = lanes if axis == min(extents) else max(block, min(_DOT_ROWS, lanes))
        lanes //= block
        if not isinstance(extent, int) or block < extent:
            grid[axis] = extent, block
    return grid


@dataclass(frozen=True)
class Architecture:
    name: str = "sm_90"
    allows_tf32: bool = False
    is_deterministic: bool = False
    reported: Limits | None = None

    # The most lanes in a tile. A longer axis is looped over, in blocks of at most `span_block`.
    fused_tile_limit: ClassVar[int] = 8192
    loop_tile_limit: ClassVar[int] = 16384
    span_block: ClassVar[int] = 1024
    least_span_block: ClassVar[int] = 1024  # for a symbolic axis that is typically shorter
    # The most elements of one value that one program of a loop may compute per trip.
    max_row_work: ClassVar[int] = 65536
    # Elements that one program goes through in less time than a launch takes.
    slack: ClassVar[int] = 8192
    launch_bytes: ClassVar[int] = 2**23  # a launch's time, in bytes moved
    max_stack_bytes: ClassVar[int] = 2**31  # of one op that is done for all trips
    can_index_tiles: ClassVar[bool] = False  # whether a kernel may `take` from a tile
    avoids_triton_faults: ClassVar[bool] = True
    is_asynchronous: ClassVar[bool] = True  # whether the host goes on while a kernel runs

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def shared_bytes(self) -> int:
        return self.reported.shared_bytes if self.reported else _SHARED_BYTES.get(self.name, 65_536)

    @property
    def parallelism(self) -> int:
        """The programs that it takes to keep the machine busy."""
        return 128

    @property
    def warp_size(self) -> int:
        if self.reported:
            return self.reported.warp_size
        return 64 if self.name.startswith("gfx9") else 32  # AMD's RDNA, from gfx10 on, has 32

    @property
    def uses_tf32(self) -> bool:
        return self.allows_tf32 and not self.is_amd

    def padded(self, extent: int) -> int:
        """The lanes of a tile that covers `extent`."""
        return power_of_two(extent)

    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        """The grid of a straight-line kernel, with `per_point` elements of work at each point."""
        work = power_of_two(dims.estimate(dims.product(extents.values())) * per_point)
        lanes = max(min(max(work // self.parallelism, 512), 2048) // power_of_two(per_point), 1)
        # A sum down columns still reads along rows.
        return share_out(extents, max(lanes, _COALESCED) if sums_columns else lanes)

    def transposing_grid(self, extents: Mapping[int, Dim], across: int) -> Grid:
        """For a kernel that writes along its last axis, and reads along `across`."""
        rest = {axis: extent for axis, extent in extents.items() if axis != across}
        return share_out({across: extents[across]}, _COALESCED) | share_out(rest, 2 * _COALESCED)

    def turns(self, grid: Grid, axis: int, width: int) -> int:
        """How many blocks of `axis` one program should sum, to a partial result of `width`."""
        extent, block = grid[axis]
        few_parts = count_programs(grid.values()) // (8 * self.parallelism)
        # Writing a wide partial result for every few rows would double the traffic.
        rows = min(max(count_programs(grid.values()) * block // self.parallelism, 4), 16)
        wanted = max(few_parts, rows // block if width > 1 else 1)
        return min(wanted, dims.cdiv(extent, block)) if isinstance(extent, int) else wanted

    def kernel_cost(self, moved: int, programs: int) -> float:
        """A straight-line kernel's time, in bytes moved at full speed."""
        return self.launch_bytes + moved * max(self.parallelism / 2 / max(programs, 1), 1)

    def is_crowded(self, grid: Grid, per_point: int) -> bool:
        """Whether a loop's kernel gives too much work to too few programs."""
        return per_point > 2048 and count_programs(grid.values()) < self.parallelism

    def can_stack(self, op: Op, trips: Dim) -> bool:
        return dims.estimate(op.result.type.nbytes * trips) <= self.max_stack_bytes

    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, weights: Sequence[TensorType]
    ) -> Sequence[LoopTiles]:
        """The ways to try, best first, for a loop with `per_point` lanes at each point, where a
        program multiplies by `weights` on each trip. None at all if those are too large."""
        # A trip waits for its loads, so many small programs beat a few large ones.
        lanes = min(max(512 // per_point, 1), 128)
        if not weights:
            return [LoopTiles(share_out(extents, lanes))]
        blocks, rows = share_out(extents, max(lanes, _DOT_ROWS)), share_out(extents, 1)
        size = sum(dims.estimate(x.nbytes) for x in weights)
        # With no tensor cores a dot's time is in its rows. While there are multiprocessors to
        # spare, each takes one row, and keeps the weights in registers.
        is_plain = weights[0].dtype == torch.float32 and not self.uses_tf32
        by_rows = is_plain and size >= 2**14 and count_programs(blocks.values()) < self.parallelism
        grid = rows if by_rows else blocks
        ways = [LoopTiles(grid)]
        if size <= _MAX_STREAMED and size * count_programs(grid.values()) <= _MAX_STREAMED_BY_ALL:
            ways += [LoopTiles(grid, depth) for depth in (32, _MIN_DOT_DEPTH)]
        elif size > _MAX_HELD:
            return []
        return [*ways, LoopTiles(blocks)] if by_rows else ways

    def sharing_tiles(
        self, extents: Mapping[int, Dim], ratio: int, usual: LoopTiles
    ) -> Sequence[LoopTiles]:
        """Better ways than the `usual`, where every program would repeat work that is the same at
        all points, and `ratio` times the work of one. So that many points cost little more."""
        grid = share_out(extents, power_of_two(ratio + 1) // 2)
        is_repeated = count_programs(usual.grid.values()) > self.parallelism
        is_fewer = count_programs(grid.values()) < count_programs(usual.grid.values())
        return [LoopTiles(grid)] if is_repeated and is_fewer else []

    def is_library_dot(self, op: Op) -> bool:
        """Whether a `dot` outside any loop kernel is left to the vendor's library."""
        return op.result.dtype.is_floating_point

    def batches(self, op: Op) -> bool:
        """Whether an op that is no part of a resident loop's recurrence should leave the loop, to
        be done for all trips at once. A thin matmul is cheaper than its trip through memory, and a
        check of indices keeps the loop from loading ahead."""
        if op.name == "dot":
            return min(map(dims.estimate, op.operands[1].shape[-2:])) >= _MIN_DOT_DEPTH
        return op.name == "check_index"

    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        """What the kernel IR's `dot` takes operands of `dtype` as."""
        return dtype

    def dot_precision(
        self, dtype: torch.dtype, rows: int, depth: int, has_narrow_load: bool
    ) -> str | None:
        """That of the kernel IR's `dot` over `depth` lanes, or None to multiply and sum."""
        lacks_float64 = dtype == torch.float64 and (
            self.is_amd
            or triton_faults.rejects_float64_dot_of(has_narrow_load)
            or triton_faults.rejects_float64_dot_on(self.name, rows)
        )
        if not dtype.is_floating_point or lacks_float64 or depth < _MIN_DOT_DEPTH:
            return None
        return "tf32" if self.uses_tf32 else "ieee"

    def warps(self, body: Sequence[kernel.Statement]) -> int:
        """Two lanes a thread up to four warps, and then about 16, or what fits in registers."""
        lanes = resources.largest_tile(body)
        usual = min(max(lanes // 512, min(lanes // 64, 4), 1), 16)
        choices = [n for n in (1, 2, 4, 8, 16) if n >= usual] + [8] * (usual > 8)
        excess = functools.cache(functools.partial(self.register_excess, body))
        return next((n for n in choices if excess(n) <= 0), None) or min(choices, key=excess)

    def register_excess(self, body: Sequence[kernel.Statement], warps: int) -> int:
        """How many more registers one thread would need than it can have."""
        threads = warps * self.warp_size
        available = min((131_072 if self.is_amd else 65_536) // threads, 255)
        return resources.registers(body, threads) - available

    def reorder(self, body: list[kernel.Statement]) -> None:
        delay_arithmetic(body)

    def prefetch(self, body: Sequence[kernel.Statement]) -> None:
        """Have each innermost counted loop load a few trips ahead, as far as there is room."""
        for loop in () if self.is_amd else kernel.walk(body):
            if not isinstance(loop, kernel.Repeat) or not _can_prefetch(loop):
                continue
            is_short = not any(resources.lets(loop.body, "reduce", "dot"))
            ahead = min(3 if is_short else 2, _MAX_PREFETCHED // resources.loaded_per_trip(loop))
            loop.stages = 1 + ahead
            while loop.stages > 1 and resources.shared_bytes(body) > self.shared_bytes:
                loop.stages -= 1

    def shortfall(self, body: Sequence[kernel.Statement]) -> str | None:
        """Why a kernel does not fit, if it does not."""
        if resources.shared_bytes(body) > (room := self.shared_bytes):
            return f"its matmuls need more than the {room:,} bytes that {self.name} has on chip"
        is_huge = resources.largest_tile(body) > 2 * self.loop_tile_limit
        if is_huge or self.register_excess(body, self.warps(body)) > 0:
            return "its state and constants do not fit in one program's registers"
        return None


def _can_prefetch(loop: kernel.Repeat) -> bool:
    """A loop that reads what it writes has a barrier, and so cannot."""
    is_plain = all(isinstance(s, kernel.Let | kernel.Load | kernel.Store) for s in loop.body)
    return is_plain and loop.length is not None and resources.loaded_per_trip(loop) > 0

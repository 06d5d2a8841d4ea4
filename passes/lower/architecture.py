"""Every size, limit and cost that lowering decides by. This class describes a GPU; another kind of
machine subclasses it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from tritongrad.ir import Dim, Op, dims, kernel

# Bytes of shared memory that one block may have. Any other GPU is given the least.
_SHARED_BYTES = {
    "sm_80": 166_912,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_86": 101_376,
    "sm_89": 101_376,
    "sm_120": 101_376,
}
_MIN_DOT_DEPTH = 16
_DOT_ROWS = 16  # what a tensor core takes at once
_COALESCED = 32
_MAX_STATE_BYTES = 128 * 1024  # half of a multiprocessor's registers

Grid = dict[int, tuple[Dim, int]]  # for each axis that is shared out, its extent and block


class LoopTiles(NamedTuple):
    """One way to run a loop as a kernel."""

    grid: Grid
    # If set, the matmuls' weights are read again on every trip, in pieces with sides this long.
    streamed: int | None = None


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def share_out(extents: Mapping[int, Dim], lanes: int) -> Grid:
    """Share out `lanes` from the last, contiguous axis. An axis that fits leaves the grid."""
    grid = {}
    for axis in sorted(extents, reverse=True):
        extent = extents[axis]
        block = min(power_of_two(extent), lanes) if isinstance(extent, int) else lanes
        lanes //= block
        if not isinstance(extent, int) or block < extent:
            grid[axis] = extent, block
    return grid


@dataclass(frozen=True)
class Architecture:
    name: str = "sm_90"
    allows_tf32: bool = False
    is_deterministic: bool = False

    # The most lanes in a tile. A longer axis is looped over, in blocks of at most `span_block`.
    fused_tile_limit: ClassVar[int] = 8192
    loop_tile_limit: ClassVar[int] = 16384
    span_block: ClassVar[int] = 1024
    # The most elements of one value that one program of a loop may compute per trip.
    max_row_work: ClassVar[int] = 65536
    avoids_triton_faults: ClassVar[bool] = True

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.name, 65_536)

    def padded(self, extent: int) -> int:
        """The lanes of a tile that covers `extent`."""
        return power_of_two(extent)

    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        """The grid of a straight-line kernel, with `per_point` elements of work at each point."""
        lanes = max(2048 // power_of_two(per_point), 1)
        # A sum down columns still reads along rows.
        return share_out(extents, max(lanes, _COALESCED) if sums_columns else lanes)

    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, dots: Sequence[Op]
    ) -> Sequence[LoopTiles]:
        """The ways to try, best first, for a loop with `per_point` lanes at each point."""
        # A trip waits for its loads, so many small programs beat a few large ones.
        return [LoopTiles(share_out(extents, max(512 // per_point, _DOT_ROWS if dots else 1)))]

    def is_library_dot(self, op: Op) -> bool:
        """Whether a `dot` outside any loop kernel is left to the vendor's library."""
        return op.result.dtype.is_floating_point

    def batches(self, dot: Op) -> bool:
        """Whether a matmul that is no part of a resident loop's recurrence should leave the loop,
        to be done for all trips at once. A thin one is cheaper than its trip through memory."""
        return min(map(dims.estimate, dot.operands[1].shape[-2:])) >= _MIN_DOT_DEPTH

    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        """What the kernel IR's `dot` takes operands of `dtype` as."""
        return dtype

    def dot_precision(self, dtype: torch.dtype, depth: int, has_narrow_load: bool) -> str | None:
        """That of the kernel IR's `dot` over `depth` lanes, or None to multiply and sum."""
        # Triton lays a dot's operand out for the narrowest load behind it, which float64 rejects.
        lacks_float64 = dtype == torch.float64 and (self.is_amd or has_narrow_load)
        if not dtype.is_floating_point or lacks_float64 or depth < _MIN_DOT_DEPTH:
            return None
        return "tf32" if self.allows_tf32 and not self.is_amd else "ieee"

    def warps(self, body: Sequence[kernel.Statement]) -> int:
        """Two lanes a thread up to four warps, and then about 32, or 16 beside a dot: that one
        needs registers for its operands too."""
        lanes = largest_tile(body)
        has_dot = any(isinstance(s, kernel.Let) and s.op == "dot" for s in kernel.walk(body))
        return min(max(lanes // (512 if has_dot else 1024), min(lanes // 64, 4), 1), 16)

    def shortfall(self, body: Sequence[kernel.Statement]) -> str | None:
        """Why a loop's kernel does not fit, if it does not."""
        statements = list(kernel.walk(body))
        dots = [s for s in statements if isinstance(s, kernel.Let) and s.op == "dot"]
        # Each dot's larger operand stays in shared memory. The smaller ones take turns.
        pairs = [sorted(dot.operands, key=lambda tile: tile.nbytes) for dot in dots]
        staying = {large.variable: large.nbytes for _, large in pairs}
        needed = sum(staying.values()) + 4 * max((small.nbytes for small, _ in pairs), default=0)
        room = self.shared_bytes * 7 // 8
        if needed > room:
            return f"its matmuls need {needed:,} bytes on chip, and {self.name} spares {room:,}"
        loops = [s for s in statements if isinstance(s, kernel.Repeat)]
        state = sum(s.current.nbytes for loop in loops for s in loop.state)
        if largest_tile(body) > 2 * self.loop_tile_limit or state > _MAX_STATE_BYTES:
            return "its state does not fit in one program's registers"
        return None


def largest_tile(body: Sequence[kernel.Statement]) -> int:
    results = (s.result for s in kernel.walk(body) if isinstance(s, kernel.Let | kernel.Load))
    return max((tile.size for tile in results), default=1)

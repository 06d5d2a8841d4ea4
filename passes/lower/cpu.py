"""What lowering needs to know of a CPU. Tiles live in its caches, and threads run its programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from tritongrad.ir import Dim, Op, Shape, dims, kernel
from tritongrad.ir.types import TensorType, compute_dtype
from tritongrad.passes.lower.architecture import (
    Architecture,
    Grid,
    LoopTiles,
    count_programs,
    power_of_two,
)
from tritongrad.passes.lower.registers import DoesNotFit

_TILE_LANES = 2048  # a few such tiles fit the first-level cache
_MIN_LANES = 256  # a smaller share of a trip is not worth a thread
_DOT_ROWS = 4, 16  # the fewest that share a load of the weights well, and the most that gain
_COLUMNS = 64  # a sum down columns still reads several cache lines of each row
_MATMUL_SIDE = 64
_SMALL_MATRIX = 256 * 256
_WEIGHT_BYTES = 32 << 20  # each thread packs a copy of its own
_CORE_CACHE = 512 << 10
_STENCIL_LANES = 4096
_LAUNCH_BYTES = 32 << 10  # as many can be moved in the time of a launch


def _blocks(n: int, block: int) -> int:
    """At least one, even of nothing."""
    return max(dims.cdiv(n, max(block, 1)), 1)


@dataclass(frozen=True)
class Cpu(Architecture):
    name: str = "cpu"
    lanes: int = 4  # of 32 bits, in a vector register
    vector_registers: int = 16
    threads: int = 1

    fused_tile_limit = 8192
    loop_tile_limit = 1 << 22  # so that weights are packed once, in front of their loop
    least_span_block = 32  # padded lanes cost as much as any
    can_index_tiles = True
    avoids_triton_faults = False
    is_asynchronous = False

    def padded(self, extent: int) -> int:
        """Whole vectors, or one short one."""
        return min(power_of_two(extent), dims.cdiv(extent, self.lanes) * self.lanes) or 1

    def _share_out(self, extents: Mapping[int, Dim], lanes: int) -> Grid:
        """Share out `lanes` from the last, contiguous axis, in blocks that pad it little."""
        grid: Grid = {}
        for axis in sorted(extents, reverse=True):
            extent, most = extents[axis], power_of_two(lanes + 1) // 2
            # The size that an axis first had says little, so it gets at least a vector.
            size = extent if isinstance(extent, int) else max(dims.estimate(extent), self.lanes)
            block = self.padded(_blocks(size, _blocks(size, most)))
            if not isinstance(extent, int) or block < extent:
                grid[axis] = extent, block
            lanes = max(lanes // block, 1)
        return grid

    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        lanes = _TILE_LANES // self.padded(per_point)
        return self._share_out(extents, max(lanes, _COLUMNS if sums_columns else 1))

    def sharing_tiles(
        self, extents: Mapping[int, Dim], ratio: int, usual: LoopTiles
    ) -> Sequence[LoopTiles]:
        return []  # a few threads take all the blocks between them, and those are large already

    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, weights: Sequence[TensorType]
    ) -> Sequence[LoopTiles]:
        """A program for each thread, or as few more as have their tiles fit the cache."""
        if not extents and not weights and self.threads > 1 and per_point > 8192:
            raise DoesNotFit("each trip is large enough to share among threads")
        least, most = _DOT_ROWS if weights else (_MIN_LANES // per_point, _TILE_LANES // per_point)
        if not all(isinstance(n, int) for n in extents.values()):
            most //= 2  # they may be smaller than their estimates
        points = dims.estimate(dims.product(extents.values()))
        rounds = _blocks(points, max(most, 1) * self.threads)
        share = max(_blocks(points, rounds * self.threads), least)
        if weights and len(extents) == 1 and share < points:  # rows need not fill vectors
            return [LoopTiles({axis: (n, share + share % 2) for axis, n in extents.items()})]
        return [LoopTiles(self._share_out(extents, power_of_two(share)))]

    def turns(self, grid: Grid, axis: int, width: int) -> int:
        """A few partial results for each thread."""
        extent, block = grid[axis]
        wanted = _blocks(count_programs(grid.values()), 4 * self.threads)
        return min(wanted, _blocks(extent, block)) if isinstance(extent, int) else wanted

    def kernel_cost(self, moved: int, programs: int) -> float:
        return _LAUNCH_BYTES + moved * max(self.threads / max(programs, 1), 1)

    def is_crowded(self, grid: Grid, per_point: int) -> bool:
        return per_point > _TILE_LANES and count_programs(grid.values()) < self.threads

    def is_small_matmul(self, dot: Op) -> bool:
        """Whether one of its three matrices fits a core's cache."""
        sizes = [*dot.operands[0].shape[-2:], dot.result.shape[-1]]
        least, middle, _ = sorted(map(dims.estimate, sizes))
        return least > 0 and least * middle <= _SMALL_MATRIX

    def matmul_grid(self, shape: Shape) -> Grid:
        """Square blocks, or flatter ones if that gives each thread one."""
        *batch, rows, columns = shape
        grid: Grid = {axis: (extent, 1) for axis, extent in enumerate(batch)}
        grid |= self._share_out({len(batch) + 1: columns}, _MATMUL_SIDE)
        others = count_programs(grid.values())
        height = dims.estimate(rows) * others // self.threads
        return grid | self._share_out({len(batch): rows}, min(max(height, 8), _MATMUL_SIDE))

    def batches(self, op: Op) -> bool:
        """A matmul leaves its loop if a trip has too few rows to pay for reading the weights."""
        if op.name != "dot":
            return False
        rows, nbytes = map(dims.estimate, (op.result.shape[-2], op.operands[1].type.nbytes))
        return nbytes >= 4096 if rows <= 2 else nbytes >= _CORE_CACHE and rows < 8 * self.threads

    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        return compute_dtype(dtype)

    def dot_precision(
        self, dtype: torch.dtype, rows: int, depth: int, has_narrow_load: bool
    ) -> str | None:
        return "ieee" if dtype.is_floating_point else None

    def warps(self, body: Sequence[kernel.Statement]) -> int:
        return 1

    def reorder(self, body: list[kernel.Statement]) -> None:
        """The C printer orders statements itself."""

    def prefetch(self, body: Sequence[kernel.Statement]) -> None:
        """The C printer does that."""

    def shortfall(self, body: Sequence[kernel.Statement]) -> str | None:
        lets = [s for s in kernel.walk(body) if isinstance(s, kernel.Let)]
        weights = {x.variable: x.nbytes for s in lets if s.op == "dot" for x in s.operands}
        if (needed := sum(weights.values())) > _WEIGHT_BYTES:
            return f"its matmuls need {needed:,} bytes, more than the caches hold"
        shifted = (s for s in lets if s.op == "take" and s.result.size > _STENCIL_LANES)
        if not weights and any(shifted):
            return "its stencil is large enough to share among threads"
        return None

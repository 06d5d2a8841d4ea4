"""What a CPU holds, and how lowering divides work on it.

Tiles live in its caches, and its threads take a kernel's programs between them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from tritongrad.ir import Dim, Op, Shape, dims, kernel
from tritongrad.ir.types import TensorType, compute_dtype
from tritongrad.passes.lower.machine.model import (
    DoesNotFit,
    Grid,
    LoopTiles,
    Machine,
    count_programs,
    power_of_two,
)


@dataclass(frozen=True)
class CpuFacts:
    """The hardware of one CPU. The defaults are those of one core with SSE."""

    vector_width: int = 4  # elements of 32 bits in a vector register
    vector_registers: int = 16
    threads: int = 1


def _count_blocks(n: int, block: int) -> int:
    """`n / block`, rounded up, and at least 1 even if either is 0."""
    return max(dims.cdiv(n, max(block, 1)), 1)


@dataclass(frozen=True)
class Cpu(Machine):
    facts: CpuFacts = CpuFacts()

    can_index_tiles = True
    avoids_triton_faults = False
    is_asynchronous = False

    @property
    def loop_tile_limit(self) -> int:
        return self.tuning.cpu_loop_tile_lanes

    @property
    def least_span_block(self) -> int:
        return self.tuning.cpu_min_span_block

    @property
    def few_results(self) -> int:
        return self.tuning.cpu_few_results

    def padded(self, extent: int) -> int:
        """Whole vectors, or one short vector."""
        width = self.facts.vector_width
        return min(power_of_two(extent), dims.cdiv(extent, width) * width) or 1

    def _grid(self, extents: Mapping[int, Dim], points: int) -> Grid:
        """As `power_of_two_grid`, but with blocks of whole vectors that pad each axis little."""
        grid: Grid = {}
        for axis in sorted(extents, reverse=True):
            extent, most = extents[axis], power_of_two(points + 1) // 2
            size = dims.estimate(extent)
            if not isinstance(extent, int):  # its first size says little, so allow a whole vector
                size = max(size, self.facts.vector_width)
            block = self.padded(_count_blocks(size, _count_blocks(size, most)))
            if not isinstance(extent, int) or block < extent:
                grid[axis] = extent, block
            points = max(points // block, 1)
        return grid

    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        points = self.tuning.cpu_tile_lanes // self.padded(per_point)
        return self._grid(extents, max(points, self.tuning.cpu_column_lanes if sums_columns else 1))

    def blocks_per_partial_sum(self, grid: Grid, axis: int, width: int) -> int:
        extent, block = grid[axis]
        partials = self.tuning.cpu_partials_per_thread * self.facts.threads
        wanted = _count_blocks(count_programs(grid.values()), partials)
        return min(wanted, _count_blocks(extent, block)) if isinstance(extent, int) else wanted

    def kernel_cost(self, moved: int, programs: int) -> float:
        return self.tuning.cpu_launch_bytes + moved * max(self.facts.threads / max(programs, 1), 1)

    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, weights: Sequence[TensorType]
    ) -> Sequence[LoopTiles]:
        """One program for each thread, or the fewest programs whose tiles fit the cache."""
        tuning, threads = self.tuning, self.facts.threads
        if not extents and not weights and threads > 1 and per_point > tuning.cpu_max_serial_lanes:
            raise DoesNotFit("each iteration is large enough to share among threads")
        if weights:
            least, most = tuning.cpu_min_dot_rows, tuning.cpu_max_dot_rows
        else:
            least = tuning.cpu_min_thread_lanes // per_point
            most = tuning.cpu_tile_lanes // per_point
        if not all(isinstance(n, int) for n in extents.values()):
            most //= 2  # symbolic extents may be smaller than their estimates
        points = dims.estimate(dims.product(extents.values()))
        rounds = _count_blocks(points, max(most, 1) * threads)
        share = max(_count_blocks(points, rounds * threads), least)
        if weights and len(extents) == 1 and share < points:  # rows need not fill vectors
            return [LoopTiles({axis: (n, share + share % 2) for axis, n in extents.items()})]
        return [LoopTiles(self._grid(extents, power_of_two(share)))]

    def tiles_for_uniform_work(
        self, extents: Mapping[int, Dim], ratio: int, usual: LoopTiles
    ) -> Sequence[LoopTiles]:
        return []  # a few threads take all the blocks between them, and those are large already

    def is_crowded(self, grid: Grid, per_point: int) -> bool:
        has_idle_threads = count_programs(grid.values()) < self.facts.threads
        return per_point > self.tuning.cpu_tile_lanes and has_idle_threads

    def time_chunks(self, trips: int, programs: int, lanes: int, order: int) -> int:
        """Chunks take two or three times the work. Idle threads pay for that, and so do the idle
        lanes of a vector."""
        tuning, threads = self.tuning, self.facts.threads // programs
        if trips < tuning.cpu_min_chunked_trips:
            return 1
        if lanes == 1 and order <= 1:
            # An odd number, or else all chunks may have their rows in the same sets of the cache.
            return threads * self.facts.vector_width - 1
        return threads if threads >= max(tuning.cpu_min_chunked_threads, order + 1) else 1

    def chunks_grid(self, extents: Mapping[int, Dim], usual: Grid) -> Grid:
        """The chunks are axis 0, and each thread takes its share."""
        if not extents:
            return usual
        share = _count_blocks(dims.estimate(extents[0]), self.facts.threads)
        return {**usual, 0: (extents[0], self.padded(share))}

    def should_batch(self, op: Op) -> bool:
        """A matmul leaves if an iteration has too few rows to pay for reading the weights."""
        if op.name != "dot":
            return False
        tuning = self.tuning
        rows, nbytes = map(dims.estimate, (op.result.shape[-2], op.operands[1].type.nbytes))
        if rows <= tuning.cpu_thin_rows:
            return nbytes >= tuning.cpu_thin_weight_bytes
        has_few_rows = rows < tuning.cpu_uncached_rows * self.facts.threads
        return nbytes >= tuning.cpu_cached_weight_bytes and has_few_rows

    def is_small_matmul(self, dot: Op) -> bool:
        """Whether one of the three matrices of `dot` fits a core's cache."""
        sizes = [*dot.operands[0].shape[-2:], dot.result.shape[-1]]
        least, middle, _ = sorted(map(dims.estimate, sizes))
        return least > 0 and least * middle <= self.tuning.cpu_small_matrix

    def matmul_grid(self, shape: Shape) -> Grid:
        """The grid of a matmul's result: square blocks, or flatter ones to give each thread one."""
        *batch, rows, columns = shape
        side = self.tuning.cpu_matmul_block
        grid: Grid = {axis: (extent, 1) for axis, extent in enumerate(batch)}
        grid |= self._grid({len(batch) + 1: columns}, side)
        height = dims.estimate(rows) * count_programs(grid.values()) // self.facts.threads
        height = min(max(height, self.tuning.cpu_min_matmul_rows), side)
        return grid | self._grid({len(batch): rows}, height)

    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        return compute_dtype(dtype)

    def dot_precision(
        self, dtype: torch.dtype, rows: int, depth: int, has_narrow_load: bool
    ) -> str | None:
        return "ieee" if dtype.is_floating_point else None

    def finish(self, body: list[kernel.Statement]) -> int:
        return 1  # the C code generator orders statements and prefetches by itself

    def exceeded_limit(self, body: Sequence[kernel.Statement]) -> str | None:
        lets = [s for s in kernel.walk(body) if isinstance(s, kernel.Let)]
        weights = {x.variable: x.nbytes for s in lets if s.op == "dot" for x in s.operands}
        if (needed := sum(weights.values())) > self.tuning.cpu_max_weight_bytes:
            return f"its matmuls need {needed:,} bytes, more than the caches hold"
        shifted = (s.result.size for s in lets if s.op == "take")
        if not weights and max(shifted, default=0) > self.tuning.cpu_max_stencil_lanes:
            return "its stencil is large enough to share among threads"
        return None

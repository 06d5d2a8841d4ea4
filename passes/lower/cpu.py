"""What lowering needs to know of a CPU. Tiles live in its caches, and threads run its programs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from tritongrad.ir import Dim, Op, Shape, dims, kernel
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.architecture import Architecture, Grid, LoopTiles, power_of_two

_TILE_LANES = 2048  # a few such tiles fit the first-level cache
_MIN_LANES = 256  # a smaller share of a trip is not worth a thread
_DOT_ROWS = 4, 16  # the fewest that share a load of the weights well, and the most that gain
_MATMUL_SIDE = 64
_SMALL_MATRIX = 256 * 256
_WEIGHT_BYTES = 4 << 20


@dataclass(frozen=True)
class Cpu(Architecture):
    name: str = "cpu"
    lanes: int = 4  # of 32 bits, in a vector register
    vector_registers: int = 16
    threads: int = 1

    fused_tile_limit = 8192
    loop_tile_limit = 65536
    avoids_triton_faults = False

    def padded(self, extent: int) -> int:
        """Whole vectors, or one short one."""
        return min(power_of_two(extent), -(-extent // self.lanes) * self.lanes) or 1

    def _share_out(self, extents: Mapping[int, Dim], lanes: int) -> Grid:
        """Share out `lanes` from the last, contiguous axis, in blocks that pad it little."""
        grid: Grid = {}
        for axis in sorted(extents, reverse=True):
            extent, block = extents[axis], power_of_two(lanes + 1) // 2
            if isinstance(extent, int):
                block = self.padded(-(-extent // max(-(-extent // block), 1)))
            if not isinstance(extent, int) or block < extent:
                grid[axis] = extent, block
            lanes = max(lanes // block, 1)
        return grid

    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        lanes = max(_TILE_LANES // self.padded(per_point), 1)
        return self._share_out(extents, max(lanes, 64) if sums_columns else lanes)

    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, dots: Sequence[Op]
    ) -> Sequence[LoopTiles]:
        """A program for each thread, if its tiles then fit the cache."""
        share = power_of_two(-(-dims.estimate(dims.product(extents.values())) // self.threads))
        least, most = _DOT_ROWS if dots else (_MIN_LANES // per_point, _TILE_LANES // per_point)
        return [LoopTiles(self._share_out(extents, max(min(share, most), least, 1)))]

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
        others = math.prod(-(-dims.estimate(extent) // block) for extent, block in grid.values())
        height = dims.estimate(rows) * others // self.threads
        return grid | self._share_out({len(batch): rows}, min(max(height, 8), _MATMUL_SIDE))

    def batches(self, dot: Op) -> bool:
        return False

    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        return compute_dtype(dtype)

    def dot_precision(self, dtype: torch.dtype, depth: int, has_narrow_load: bool) -> str | None:
        return "ieee" if dtype.is_floating_point else None

    def shortfall(self, body: Sequence[kernel.Statement]) -> str | None:
        dots = [s for s in kernel.walk(body) if isinstance(s, kernel.Let) and s.op == "dot"]
        weights = {x.variable: x.nbytes for dot in dots for x in dot.operands}
        if (needed := sum(weights.values())) > _WEIGHT_BYTES:
            return f"its matmuls need {needed:,} bytes, more than a core's cache holds"
        return None

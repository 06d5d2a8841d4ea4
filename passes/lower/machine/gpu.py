"""What a GPU holds, and how lowering divides work on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritongrad.compat.triton import triton_faults
from tritongrad.ir import Dim, Op, dims, kernel
from tritongrad.ir.types import TensorType
from tritongrad.passes.lower.machine import resources
from tritongrad.passes.lower.machine.model import (
    Grid,
    LoopTiles,
    Machine,
    count_programs,
    power_of_two,
    power_of_two_grid,
)
from tritongrad.passes.lower.machine.ordering import delay_arithmetic

# These hold on every supported GPU.
_MIN_DOT_DEPTH = 16  # of `tl.dot`
_DOT_ROWS = 16  # what a tensor core takes at once
_MAX_THREAD_REGISTERS = 255
_WARP_COUNTS = 1, 2, 4, 8, 16

# For a GPU that is named, but is not there to ask. Any other name gets the default.
_SHARED_BYTES = {
    **dict.fromkeys(["sm_80", "sm_87"], 166_912),
    **dict.fromkeys(["sm_90", "sm_100", "sm_103"], 232_448),
    **dict.fromkeys(["sm_86", "sm_89", "sm_120", "sm_121"], 101_376),
}
_LEAST_SHARED_BYTES = 65_536
# One architecture has GPUs of many sizes. These are the T4, A100, A10, RTX 4090, H100 SXM, B200,
# RTX 5090 and MI300X.
_MULTIPROCESSORS = {
    **{"sm_75": 40, "sm_80": 108, "sm_86": 72, "sm_89": 128, "sm_90": 132, "sm_100": 148},
    **{"sm_120": 170, "gfx942": 304},
}
_USUAL_MULTIPROCESSORS = 128


@dataclass(frozen=True)
class GpuFacts:
    """The hardware of one GPU."""

    name: str  # of its architecture, such as "sm_90" or "gfx942"
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have
    registers: int  # of 32 bits, in one multiprocessor
    warp_size: int

    @classmethod
    def named(cls, name: str) -> GpuFacts:
        """The facts of a typical GPU of this architecture."""
        return cls(
            name,
            multiprocessors=_MULTIPROCESSORS.get(name, _USUAL_MULTIPROCESSORS),
            shared_bytes=_SHARED_BYTES.get(name, _LEAST_SHARED_BYTES),
            registers=131_072 if name.startswith("gfx") else 65_536,
            warp_size=64 if name.startswith("gfx9") else 32,  # AMD's RDNA, from gfx10 on, has 32
        )

    @classmethod
    def of_device(cls, device: torch.device) -> GpuFacts:
        """The facts that a CUDA or ROCm device reports.

        CPU tensors get the very kernels that an H100 would, as do fake CUDA ones with no GPU.
        """
        if device.type != "cuda" or not torch.cuda.is_available():
            return cls.named("sm_90")
        found: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            listed = cls.named(str(found.gcnArchName).partition(":")[0])
            shared = "shared_memory_per_block"
        else:
            listed = cls.named(f"sm_{found.major}{found.minor}")
            shared = "shared_memory_per_block_optin"
        # Not every build of torch reports shared memory and registers.
        return cls(
            listed.name,
            multiprocessors=found.multi_processor_count,
            shared_bytes=getattr(found, shared, listed.shared_bytes),
            registers=getattr(found, "regs_per_multiprocessor", listed.registers),
            warp_size=found.warp_size,
        )

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


@dataclass(frozen=True)
class Gpu(Machine):
    facts: GpuFacts
    allows_tf32: bool = False

    can_index_tiles = False
    wraps_rotations = True
    avoids_triton_faults = True
    is_asynchronous = True

    @classmethod
    def named(cls, name: str = "sm_90") -> Gpu:
        return cls(GpuFacts.named(name))

    @property
    def parallelism(self) -> int:
        """How many programs keep the GPU busy: the power of two nearest to its multiprocessors.

        Grids are mostly powers of two, and one of 128 programs all but fills 132 multiprocessors.
        """
        return 1 << round(math.log2(self.facts.multiprocessors))

    @property
    def uses_tf32(self) -> bool:
        return self.allows_tf32 and not self.facts.is_amd

    @property
    def loop_tile_limit(self) -> int:
        return self.tuning.gpu_loop_tile_lanes

    @property
    def least_span_block(self) -> int:
        return self.tuning.gpu_min_span_block

    @property
    def few_results(self) -> int:
        return self.parallelism

    def padded(self, extent: int) -> int:
        return power_of_two(extent)

    def fused_grid(self, extents: Mapping[int, Dim], per_point: int, sums_columns: bool) -> Grid:
        tuning = self.tuning
        work = power_of_two(dims.estimate(dims.product(extents.values())) * per_point)
        lanes = max(work // self.parallelism, tuning.gpu_min_fused_lanes)
        points = max(min(lanes, tuning.gpu_max_fused_lanes) // power_of_two(per_point), 1)
        if sums_columns:  # it still reads along rows
            points = max(points, tuning.gpu_coalesced_lanes)
        return power_of_two_grid(extents, points)

    def stencil_grid(self, extents: Mapping[int, Dim]) -> Grid:
        """A thread makes several loads for each of its elements, and waits for them in turn. So a
        field that is too small to keep memory busy is spread over more threads."""
        tuning = self.tuning
        programs = self.parallelism * tuning.gpu_stencil_programs_per_multiprocessor
        lanes = dims.estimate(dims.product(extents.values())) // programs
        points = min(max(lanes, tuning.gpu_min_fused_lanes), tuning.gpu_max_fused_lanes)
        return power_of_two_grid(extents, power_of_two(points))

    def blocks_per_partial_sum(self, grid: Grid, axis: int, width: int) -> int:
        tuning, (extent, block) = self.tuning, grid[axis]
        programs = count_programs(grid.values())
        wanted = max(programs // (tuning.gpu_partials_per_multiprocessor * self.parallelism), 1)
        if width > 1:  # writing a wide partial result for every few rows would double the traffic
            rows = max(programs * block // self.parallelism, tuning.gpu_min_partial_rows)
            wanted = max(wanted, min(rows, tuning.gpu_max_partial_rows) // block)
        return min(wanted, dims.cdiv(extent, block)) if isinstance(extent, int) else wanted

    def kernel_cost(self, moved: int, programs: int) -> float:
        saturating = self.parallelism * self.tuning.gpu_saturating_share
        return self.tuning.gpu_launch_bytes + moved * max(saturating / max(programs, 1), 1)

    def _has_idle_multiprocessors(self, grid: Grid) -> bool:
        return count_programs(grid.values()) < self.parallelism

    def is_crowded(self, grid: Grid, per_point: int) -> bool:
        return per_point > self.tuning.gpu_crowded_lanes and self._has_idle_multiprocessors(grid)

    def loop_tiles(
        self, extents: Mapping[int, Dim], per_point: int, weights: Sequence[TensorType]
    ) -> Sequence[LoopTiles]:
        tuning = self.tuning
        # An iteration waits for its loads, so many small programs beat a few large ones.
        points = min(max(tuning.gpu_loop_program_lanes // per_point, 1), tuning.gpu_max_loop_points)
        if not weights:
            return [LoopTiles(power_of_two_grid(extents, points))]
        blocks = power_of_two_grid(extents, max(points, _DOT_ROWS))
        nbytes = sum(dims.estimate(x.nbytes) for x in weights)
        # With no tensor cores, a matmul's time grows with its rows. While there are multiprocessors
        # to spare, each takes one row, and keeps the weights in registers.
        by_rows = (
            weights[0].dtype == torch.float32
            and not self.uses_tf32
            and nbytes >= tuning.gpu_min_row_weight_bytes
            and self._has_idle_multiprocessors(blocks)
        )
        grid = power_of_two_grid(extents, 1) if by_rows else blocks
        tilings = [LoopTiles(grid)]
        total = nbytes * count_programs(grid.values())
        if nbytes <= tuning.gpu_max_streamed_bytes and total <= tuning.gpu_max_streamed_total:
            tilings += [LoopTiles(grid, rows) for rows in tuning.gpu_streamed_rows]
        elif nbytes > tuning.gpu_max_held_bytes:
            return []
        return [*tilings, LoopTiles(blocks)] if by_rows else tilings

    def tiles_for_uniform_work(
        self, extents: Mapping[int, Dim], ratio: int, usual: LoopTiles
    ) -> Sequence[LoopTiles]:
        grid = power_of_two_grid(extents, power_of_two(ratio + 1) // 2)
        usual_programs = count_programs(usual.grid.values())
        is_repeated = usual_programs > self.parallelism
        is_fewer = count_programs(grid.values()) < usual_programs
        return [LoopTiles(grid)] if is_repeated and is_fewer else []

    def time_chunks(self, trips: int, programs: int, lanes: int, order: int) -> int:
        """Two loops run through a chunk and one through the chunks, so the best has about twice
        the square root of the trips."""
        tuning = self.tuning
        is_idle = programs <= self.parallelism * min(tuning.gpu_max_chunked_share, 1 / (order + 1))
        if trips < tuning.gpu_min_chunked_trips or not is_idle:
            return 1
        return power_of_two(math.isqrt(2 * trips))

    def chunks_grid(self, extents: Mapping[int, Dim], usual: Grid) -> Grid:
        if not self._has_idle_multiprocessors(usual):
            return usual
        share = dims.estimate(dims.product(extents.values())) // self.parallelism
        points = max(power_of_two(share + 1) // 2, self.facts.warp_size)
        grid = power_of_two_grid(extents, points)
        return max(usual, grid, key=lambda x: count_programs(x.values()))

    def should_batch(self, op: Op) -> bool:
        """A thin matmul costs less than storing and loading its result, so it stays. A check of
        indices keeps the loop from loading ahead, so it leaves."""
        if op.name == "dot":
            shortest = min(map(dims.estimate, op.operands[1].shape[-2:]))
            return shortest >= self.tuning.gpu_min_batched_side
        return op.name == "check_index"

    def dot_operand(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def dot_precision(
        self, dtype: torch.dtype, rows: int, depth: int, has_narrow_load: bool
    ) -> str | None:
        lacks_float64 = dtype == torch.float64 and (
            self.facts.is_amd
            or triton_faults.rejects_float64_dot_of(has_narrow_load)
            or triton_faults.rejects_float64_dot_on(self.facts.name, rows)
        )
        if not dtype.is_floating_point or lacks_float64 or depth < _MIN_DOT_DEPTH:
            return None
        return "tf32" if self.uses_tf32 else "ieee"

    def finish(self, body: list[kernel.Statement]) -> int:
        delay_arithmetic(body)
        return self._warps(body)

    def _warps(self, body: Sequence[kernel.Statement]) -> int:
        """The usual number for the largest tile, or more if that is what fits in registers."""
        tuning, lanes = self.tuning, resources.largest_tile(body)
        few = min(lanes // tuning.gpu_min_warp_lanes, tuning.gpu_few_warps)
        usual = min(max(lanes // tuning.gpu_warp_lanes, few, 1), _WARP_COUNTS[-1])
        choices = [n for n in _WARP_COUNTS if n >= usual]
        if usual > 8:  # the threads of 16 warps get only half as many registers each
            choices.append(8)
        excess = functools.cache(functools.partial(self._register_excess, body))
        return next((n for n in choices if excess(n) <= 0), None) or min(choices, key=excess)

    def _register_excess(self, body: Sequence[kernel.Statement], warps: int) -> int:
        """How many more registers one thread would need than it can have."""
        threads = warps * self.facts.warp_size
        return resources.registers(body, threads) - self.thread_registers(threads)

    def thread_registers(self, threads: int) -> int:
        """The most registers that each thread of a program can have."""
        return min(self.facts.registers // threads, _MAX_THREAD_REGISTERS)

    @property
    def most_threads(self) -> int:
        return _WARP_COUNTS[-1] * self.facts.warp_size

    def spare_registers(self, source: kernel.Kernel) -> int:
        """How many more registers each thread of the kernel could use."""
        return max(-self._register_excess(source.body, source.warps), 0)

    def exceeded_limit(self, body: Sequence[kernel.Statement]) -> str | None:
        name, room = self.facts.name, self.facts.shared_bytes
        if resources.shared_bytes(body) > room:
            return f"its matmuls need more than the {room:,} bytes that {name} has on chip"
        is_huge = resources.largest_tile(body) > 2 * self.loop_tile_limit
        if is_huge or self._register_excess(body, self._warps(body)) > 0:
            return "its state and constants do not fit in one program's registers"
        return None

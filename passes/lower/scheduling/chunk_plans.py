"""The plan in which an iteration of a GPU's kernel takes a whole chunk of a loop's steps.

It is for a loop with a large state. Autodiff has nested such a loop in chunks already, to tape
less. One that needs no gradient is nested here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tritongrad.ir import Loop, Op, Value, dims
from tritongrad.passes.loops.large_states import (
    has_fixed_shapes,
    has_large_state,
    has_simple_recurrences,
    stays_in_place,
)
from tritongrad.passes.loops.segments import count_segments, in_segments
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import Machine, power_of_two, power_of_two_grid
from tritongrad.passes.lower.scheduling import rewrites
from tritongrad.passes.lower.scheduling.parallelism import Parallelism
from tritongrad.passes.lower.scheduling.plan import Kind, Plan, Rewrite, Tiles
from tritongrad.passes.lower.scheduling.variants import Variant

_MOST_WARPS = 8  # the threads of more would not have all their registers


def _in_chunks(loop: Loop, machine: Machine) -> Sequence[Value] | None:
    tuning = machine.tuning
    # A reversed loop would take its left-over steps first, and a plan is for the first loop.
    is_whole = isinstance(loop.trips, int) and loop.trips % tuning.chunk_steps == 0
    if not (has_large_state(loop, tuning, tuning.gpu_chunked_bytes) and _is_simple(loop, machine)):
        return None
    if loop.reverse and not is_whole:
        return None
    return in_segments(loop, count_segments(loop.trips, tuning.chunk_steps), tuning.chunk_steps)


IN_CHUNKS = Rewrite("nested", _in_chunks)


def chunk_plans(original: Variant) -> Iterator[Plan]:
    machine, loop = original.machine, original.op
    if not isinstance(machine, Gpu) or not isinstance(loop, Loop):
        return
    if machine.padded(machine.tuning.chunk_steps) != machine.tuning.chunk_steps:
        return
    variant = original
    if has_large_state(loop, machine.tuning, machine.tuning.gpu_chunked_bytes):
        variant = original.then(*rewrites.BATCH_WHERE_FASTER, IN_CHUNKS)
    if not _goes_over_chunks(variant.op, machine):
        return
    least = _lanes(machine, machine.tuning.gpu_min_chunk_thread_lanes)
    parallelism = variant.as_kernel.parallelism
    if not parallelism or parallelism.row_lanes > least:
        variant = variant.then(rewrites.split_crossing_sums)
    if (parallelism := variant.as_kernel.parallelism) and (tiles := _tiles(parallelism, machine)):
        kind: Kind = "resident" if parallelism.axes else "single"
        yield Plan(kind, variant.rewrites, tiles, "its state is much larger than its inputs")


def _is_simple(loop: Loop, machine: Machine) -> bool:
    is_plain = all(stays_in_place(op) or op.name == "partial" for op in loop.body.ops)
    return is_plain and has_simple_recurrences(loop, machine.tuning)


def _goes_over_chunks(op: Op | None, machine: Machine) -> bool:
    """Whether `op` is a scan with a large state, whose inner loops each take a chunk's steps."""
    if not isinstance(op, Loop) or op.count or not has_fixed_shapes(op):
        return False
    tuning, inner = machine.tuning, [x for x in op.body.ops if isinstance(x, Loop)]
    sizes = (dims.estimate(carry.current.type.numel) for x in inner for carry in x.carries)
    return (
        max(sizes, default=-1) >= tuning.large_state_elements
        and all(x.trips == tuning.chunk_steps and _is_simple(x, machine) for x in inner)
        and all(x in inner or stays_in_place(x) for x in op.body.ops)
    )


def _lanes(gpu: Gpu, per_thread: int) -> int:
    return power_of_two(gpu.tuning.gpu_chunk_warps * gpu.facts.warp_size * per_thread)


def _tiles(parallelism: Parallelism, gpu: Gpu) -> Tiles | None:
    """Larger blocks leave fewer partial sums, so they grow once the GPU is full.

    None if the smallest block is too much for a program to hold a chunk's worth of.
    """
    tuning, row = gpu.tuning, parallelism.row_lanes
    least = _lanes(gpu, tuning.gpu_min_chunk_thread_lanes)
    most = _lanes(gpu, tuning.gpu_max_chunk_thread_lanes)
    total = row * math.prod(gpu.padded(dims.estimate(n)) for n in parallelism.extents.values())
    share = power_of_two(total // (tuning.gpu_chunk_waves * gpu.parallelism))
    lanes = min(max(min(share, most), least, row), total)
    usual = power_of_two(tuning.gpu_chunk_warps)
    warps = max(min(usual * lanes // least, usual), usual * lanes // most, 1)
    if warps > _MOST_WARPS or lanes < warps * gpu.facts.warp_size:
        return None
    grid = power_of_two_grid(parallelism.extents, lanes // row)
    return Tiles(tuple((axis, block) for axis, (_, block) in grid.items()), chunk_warps=warps)

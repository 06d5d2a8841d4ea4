"""The plan that runs a long affine recurrence parallel in time, if its rows leave the machine idle.

passes/loops/parallel_in_time/ makes four loops of it. The plan is for the first. The others come
back here for plans of their own, which must have no rewrites: the stacks of the last two share a
buffer, and only the device knows the trip count of the last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tritongrad.ir import Loop, Value, dims
from tritongrad.passes.loops.batch_axis import NotBatchable
from tritongrad.passes.loops.parallel_in_time.affine import affine_recurrence
from tritongrad.passes.loops.parallel_in_time.checked_chunks import Tag, in_chunks
from tritongrad.passes.lower.machine.model import Machine, count_programs
from tritongrad.passes.lower.scheduling import rewrites
from tritongrad.passes.lower.scheduling.kernel_plans import kernel_plans, plans_for
from tritongrad.passes.lower.scheduling.plan import Plan, Rewrite
from tritongrad.passes.lower.scheduling.variants import Variant

REASON = "it is linear in its state, and runs parallel in time"


def time_plans(original: Variant) -> Iterator[Plan]:
    loop, machine = original.op, original.machine
    if not isinstance(loop, Loop) or not machine.tuning.runs_parallel_in_time:
        return
    if isinstance(loop.tag, Tag):
        plans = _chunk_plans(original) if loop.tag is Tag.ALL_CHUNKS else plans_for(original)
        yield from (replace(plan, is_a_part=True) for plan in plans)
        return
    if loop.count or machine.time_chunks(dims.estimate(loop.trips), 1, 1, 0) == 1:
        return  # it is too short, whatever its body
    usual = original.then(*rewrites.BATCH_WHERE_FASTER, rewrites.move_shifted_copies)
    if (variant := usual.then(IN_CHUNKS)) is usual:
        return
    parts = (Variant.of(op, machine) for op in variant.ops if op.regions)
    if all(part.as_kernel.parallelism for part in parts):
        yield from (replace(plan, reason=REASON) for plan in _chunk_plans(variant))


def _chunk_plans(variant: Variant) -> Iterator[Plan]:
    """The usual plans of a loop over all chunks, but with the chunks spread over the machine."""
    parallelism = variant.as_kernel.parallelism
    for plan in plans_for(variant):
        assert parallelism and plan.tiles
        usual = parallelism.tiling(plan.tiles).grid
        grid = variant.machine.chunks_grid(parallelism.extents, dict(usual))
        blocks = tuple((axis, block) for axis, (_, block) in grid.items())
        yield replace(plan, tiles=plan.tiles._replace(blocks=blocks))


def _in_chunks(loop: Loop, machine: Machine) -> Sequence[Value] | None:
    recurrence = affine_recurrence(loop)
    if recurrence is None or recurrence.order > machine.tuning.max_chunked_order:
        return None
    if not (programs := _serial_programs(Variant.of(loop, machine))):
        return None
    held = (*(x.current for x in loop.carries), *(y.item for y in loop.ys))
    lanes = max((dims.estimate(x.type.numel) for x in held), default=0)
    trips = dims.estimate(loop.trips)
    chunks = lanes and min(machine.time_chunks(trips, programs, lanes, recurrence.order), trips)
    if chunks < 2:
        return None
    if isinstance(loop.trips, int):  # so that less than one chunk is left over
        chunks = trips // (trips // chunks)
    try:
        return in_chunks(recurrence, chunks, machine.tuning)
    except NotBatchable:
        return None


IN_CHUNKS = Rewrite("parallel in time", _in_chunks)


def _serial_programs(original: Variant) -> int:
    """How many programs the loop's best ordinary kernel has, or 0 if it has no kernel."""
    if (plan := next(kernel_plans(original), None)) is None:
        return 0
    parallelism = original.then(*plan.rewrites).as_kernel.parallelism
    assert parallelism and plan.tiles
    return count_programs(parallelism.tiling(plan.tiles).grid.values())

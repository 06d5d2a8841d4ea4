"""The plan for a cell whose weights fit in no one program: a cooperative kernel.

Its programs wait for each other, which could hang a device. So only a `mode=` offers it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tritongrad.ir import Loop, Value
from tritongrad.passes.loops import fission
from tritongrad.passes.loops.split_dots import split_dots
from tritongrad.passes.lower.analysis.wide_cells import ROWS, UNITS, CellBlocks, WideCell
from tritongrad.passes.lower.kernels.cooperative.exchanges import (
    TENSOR_CORE_ROWS,
    uses_tensor_cores,
)
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import DoesNotFit, Machine, power_of_two
from tritongrad.passes.lower.scheduling import rewrites
from tritongrad.passes.lower.scheduling.plan import Plan, Rewrite, Tiles
from tritongrad.passes.lower.scheduling.variants import Variant


def _move_concats(loop: Loop, _: Machine) -> Sequence[Value] | None:
    """The weights' gradient of a joined matmul needs its operand, which is not made of gates."""
    stacked = {y.item.made_by("concat") for y in loop.ys}
    concats = [op for op in fission.movable_before(loop) if op in stacked]
    return fission.move_before(loop, concats) if concats else None


_MOVE_CONCATS = Rewrite("inputs prepared before the loop", _move_concats)
_SPLIT_DOTS = Rewrite("joined matmuls split", lambda loop, _: split_dots(loop))


def cooperative_plans(original: Variant) -> Iterator[Plan]:
    gpu = original.machine
    if not isinstance(gpu, Gpu) or gpu.facts.is_amd or not gpu.mode.allows_grid_barriers:
        return
    variant = original.then(
        _SPLIT_DOTS,
        *rewrites.BATCH_WHERE_FASTER,
        *rewrites.BATCH_ALL_MATMULS,
        rewrites.move_reductions,
        rewrites.move_stacked_sums,
        _MOVE_CONCATS,
    )
    if variant.op is None:
        return
    try:
        cell = WideCell(variant.op, gpu.tuning)
    except DoesNotFit:
        return
    nbytes = sum(x.depth * x.width * x.weights.dtype.itemsize for x in cell.matmuls)
    if nbytes >= gpu.tuning.gpu_min_cooperative_bytes and (blocks := _best_blocks(cell, gpu)):
        tiles = Tiles(((ROWS, blocks.rows), (UNITS, blocks.units)))
        reason = f"its {nbytes:,} bytes of weights are divided among its programs"
        yield Plan("cooperative", variant.rewrites, tiles, reason)


def _best_blocks(cell: WideCell, gpu: Gpu) -> CellBlocks | None:
    """The smallest blocks with which all programs are on the GPU at once, with their weights."""
    tuning, dtype = gpu.tuning, cell.matmuls[0].weights.dtype
    is_on_tensor_cores = uses_tensor_cores(gpu, dtype)
    # With few rows, a library's matmul waits for its weights. With more, it is harder to beat.
    share = min(tuning.gpu_cooperative_few_rows / cell.most_rows, 1)
    gain = tuning.gpu_tensor_core_gain if is_on_tensor_cores else share
    least = TENSOR_CORE_ROWS if is_on_tensor_cores else 1
    weights_per_unit = sum(x.depth * x.width for x in cell.matmuls) // cell.units

    def fits(blocks: CellBlocks) -> bool:
        weights = weights_per_unit * blocks.units
        room = gpu.facts.shared_bytes * tuning.gpu_cooperative_weight_share
        return (
            cell.programs(blocks) <= gpu.facts.multiprocessors
            and weights * dtype.itemsize <= room
            and weights * blocks.rows <= tuning.gpu_max_cooperative_products * gain
        )

    def cost(blocks: CellBlocks) -> tuple[int, int]:
        """Fewer rows exchange less. But with no tensor cores, rows share the loads of weights."""
        return blocks.rows * blocks.units, blocks.rows if is_on_tensor_cores else blocks.units

    rows = [min(max(n, least), power_of_two(cell.most_rows)) for n in tuning.gpu_cooperative_rows]
    choices = itertools.starmap(CellBlocks, itertools.product(rows, tuning.gpu_cooperative_units))
    return min(filter(fits, choices), key=cost, default=None)

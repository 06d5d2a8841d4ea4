"""Decides which loops are offered a kernel that is laid out by thread (passes/lower/threads/)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tritongrad.ir import Dim, Loop, Op, dims
from tritongrad.ir.nodes import walk
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import count_programs, power_of_two_grid
from tritongrad.passes.lower.scheduling.parallelism import Parallelism
from tritongrad.passes.lower.scheduling.plan import Tiles


def thread_tiles(parallelism: Parallelism, usual: Tiles) -> Tiles | None:
    """One row a program, if each iteration then reduces matrices that stay in its registers.

    `usual` is the best of the loop's other tiles.
    """
    gpu, op = parallelism.machine, parallelism.op
    if not isinstance(gpu, Gpu) or gpu.facts.is_amd or not isinstance(op, Loop):
        return None
    ops = [*walk(op.body.ops)]
    shapes = [_reduced_shape(inner, parallelism) for inner in ops]
    if max(map(len, shapes), default=0) != 2 or _has_other_matrices(parallelism, [op, *ops]):
        return None
    lanes = max(math.prod(map(dims.estimate, shape)) for shape in shapes if len(shape) == 2)
    if not gpu.tuning.gpu_min_thread_matrix_lanes <= lanes < gpu.facts.registers:
        return None
    # With more rows than that, programs wait for each other, and several rows share weights better.
    spare = gpu.tuning.gpu_rows_per_multiprocessor * gpu.facts.multiprocessors
    grid = power_of_two_grid(parallelism.extents, 1)
    usual_programs = count_programs(parallelism.tiling(usual).grid.values())
    if count_programs(grid.values()) > max(spare, usual_programs):
        return None
    return Tiles(tuple((axis, 1) for axis in grid), by_thread=True)


def _has_other_matrices(parallelism: Parallelism, ops: Sequence[Op]) -> bool:
    """Whether a row loads or stores a matrix on each iteration, or multiplies two."""
    loops = [op for op in ops if isinstance(op, Loop)]
    made = [*(y.item for loop in loops for y in loop.ys), *(x.result for x in parallelism.dots)]
    # The axes of what is loaded are linked to nothing, so take it to have all those of the grid.
    ranks = [sum(n != 1 for n in x.item.shape) for loop in loops for x in loop.xs]
    is_loaded = max(ranks, default=0) > len(parallelism.extents) + 1
    return is_loaded or any(len(parallelism.row_shape(x)) > 1 for x in made)


def _reduced_shape(op: Op, parallelism: Parallelism) -> list[Dim]:
    """The shape of one row's part of what `op` reduces."""
    if op.name == "dot":
        return [n for n in (op.operands[0].shape[-1], *parallelism.row_shape(op.result)) if n != 1]
    return parallelism.row_shape(op.operands[0]) if op.name == "reduce" else []

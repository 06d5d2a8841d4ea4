"""Builds the kernel of a loop's plan, and checks it against the model of the machine.

This is the kernel that will run: it has the real strides, and the ops that are fused into it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tritongrad.ir import Op, Value
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.analysis.wide_cells import CellBlocks, WideCell
from tritongrad.passes.lower.kernels.chunks.chunk_kernel import chunk_kernel
from tritongrad.passes.lower.kernels.context import KernelContext, TooLong
from tritongrad.passes.lower.kernels.cooperative.cooperative_kernel import cooperative_kernel
from tritongrad.passes.lower.kernels.loop_kernel import loop_kernel
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import DoesNotFit
from tritongrad.passes.lower.scheduling.parallelism import TOO_LONG, Parallelism
from tritongrad.passes.lower.scheduling.plan import Defect
from tritongrad.passes.lower.scheduling.search import choice_of
from tritongrad.passes.lower.threads.fitting import fitted


class Built(NamedTuple):
    kernel: Kernel
    limits: Mapping[Value, int]  # it is right only up to these values of symbolic sizes


def build_first_fit(
    name: str,
    op: Op,
    context: KernelContext,
    stored: Collection[Value],
    producers: Sequence[Op],
    capacity: Value | None,
) -> Built | None:
    """The kernel of `op`'s plan. A plan that does not fit is rejected, and the next one is built.

    Returns None on reaching a plan that is not a kernel for this very `op`, since it is a host loop
    or has other rewrites. The arguments are those of `loop_kernel`.
    """
    choice, machine = choice_of(op), context.machine
    context = dataclasses.replace(context, budget=machine.tuning.max_kernel_ops)
    rewrites = choice.plan.rewrites
    while (tiles := choice.plan.tiles) and choice.plan.rewrites == rewrites:
        try:
            if choice.plan.kind == "cooperative":
                cell = WideCell(op, machine.tuning)
                blocks = CellBlocks(*(block for _, block in tiles.blocks))
                kernel = cooperative_kernel(name, cell, blocks, context, stored, producers)
                return Built(kernel, cell.limits)
            tiling = Parallelism(op, machine).tiling(tiles)
            if warps := tiles.chunk_warps:  # the model of registers does not know such a kernel
                kernel = chunk_kernel(name, op, tiling, warps, context, stored, producers)
                return Built(kernel, tiling.limits)
            kernel = loop_kernel(name, op, tiling, context, stored, producers, capacity)
            if tiles.by_thread:
                assert isinstance(machine, Gpu)
                kernel = fitted(kernel, machine)
            elif reason := machine.exceeded_limit(kernel.body):
                raise DoesNotFit(reason)
        except DoesNotFit as error:
            choice.reject(Defect.UNUSABLE, str(error))
        except TooLong:
            choice.reject(Defect.TOO_LONG, TOO_LONG)
        else:
            return Built(kernel, tiling.limits)
    return None

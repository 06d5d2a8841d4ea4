"""The plans that run a whole loop or branch as one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from tritongrad.ir import Value
from tritongrad.passes.lower.scheduling import rewrites
from tritongrad.passes.lower.scheduling.plan import Kind, Plan
from tritongrad.passes.lower.scheduling.variants import Variant


def kernel_plans(original: Variant) -> Iterator[Plan]:
    """Best first: the later ones move more work out of the loop, and so use more memory."""
    usual = original.then(rewrites.bound_inner_tapes, rewrites.move_scatters).then(
        *rewrites.BATCH_WHERE_FASTER, rewrites.move_shifted_copies, rewrites.carry_rows
    )
    # A limit on a size costs a compilation for each power of two that the size reaches. So plans
    # with fewer limits come first.
    limits = _limits(usual)
    if not limits:
        yield from itertools.takewhile(lambda x: not _is_crowded(usual, x), plans_for(usual))
    if (split := usual.then(rewrites.split_crossing_sums)) is not usual:
        yield from plans_for(split)
    for variant in _lighter_variants(usual) if limits else ():
        if len(_limits(variant)) < len(limits):
            yield from plans_for(variant)
    yield from plans_for(usual)
    for variant in _lighter_variants(usual):
        yield from plans_for(variant)


def plans_for(variant: Variant) -> Iterator[Plan]:
    """A plan for each choice of tiles. None at all if no kernel can run this variant."""
    parallelism, tile_choices, _ = variant.as_kernel
    if parallelism is None:
        return
    kind: Kind = "resident" if parallelism.axes else "single"
    reason = "its rows are independent" if parallelism.axes else "its state is coupled, and small"
    for tiles in tile_choices:
        yield Plan(kind, variant.rewrites, tiles, reason)


def _lighter_variants(usual: Variant) -> Iterator[Variant]:
    """Variants whose loops hold ever less in registers."""
    yield (batched := usual.then(*rewrites.BATCH_ALL_MATMULS))
    yield batched.then(rewrites.move_cheap_sums)
    yield batched.then(rewrites.split_crossing_sums, rewrites.move_cheap_sums)
    yield batched.then(rewrites.move_reductions)


def _limits(variant: Variant) -> Mapping[Value, int]:
    parallelism = variant.as_kernel.parallelism
    return parallelism.limits if parallelism else {}


def _is_crowded(variant: Variant, plan: Plan) -> bool:
    assert plan.tiles and variant.as_kernel.parallelism
    tiling = variant.as_kernel.parallelism.tiling(plan.tiles)
    return variant.machine.is_crowded(tiling.grid, tiling.per_point)

"""The plan that always works: the host runs the loop or branch, and launches its body's kernels."""

from __future__ import annotations

from collections.abc import Iterator

from tritongrad.passes.lower.scheduling import rewrites
from tritongrad.passes.lower.scheduling.plan import Plan
from tritongrad.passes.lower.scheduling.variants import Variant


def host_plan(original: Variant) -> Iterator[Plan]:
    """Every launch in the body is paid for on each iteration, so all that can leave it does."""
    batched = original.then(*rewrites.BATCH_WHERE_FASTER, *rewrites.BATCH_ALL_MATMULS)
    variant = batched.then(
        rewrites.move_stacked_sums, rewrites.split_row_sums, rewrites.rotate_body
    )
    reason = batched.as_kernel.obstacle or "no kernel for it was accepted"
    yield Plan("stepped", variant.rewrites, None, reason)

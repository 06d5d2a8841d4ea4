"""The list of a loop's candidate plans. docs/extending.md says how to add to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tritongrad.passes.lower.scheduling.chunk_plans import chunk_plans
from tritongrad.passes.lower.scheduling.cooperative_plans import cooperative_plans
from tritongrad.passes.lower.scheduling.host_plan import host_plan
from tritongrad.passes.lower.scheduling.kernel_plans import kernel_plans
from tritongrad.passes.lower.scheduling.plan import Plan
from tritongrad.passes.lower.scheduling.time_plans import time_plans
from tritongrad.passes.lower.scheduling.variants import Variant

# Best first. Each is given every loop and branch, and yields the plans that suit it, if any.
SOURCES: Sequence[Callable[[Variant], Iterable[Plan]]] = (
    cooperative_plans,
    time_plans,  # before any that would rewrite the loops that it makes
    chunk_plans,
    kernel_plans,
    host_plan,  # it always works, so it stays last
)


def candidates(original: Variant) -> Iterator[Plan]:
    """Each plan once, best first. A later plan costs nothing until it is asked for."""
    seen = set()
    for source in SOURCES:
        for plan in source(original):
            if plan not in seen:
                seen.add(plan)
                yield plan

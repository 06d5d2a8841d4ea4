"""Finds the trip count of a `while` on Python's integers, so that it can be staged as a scan.

    while len(ys) < n:              for _ in range(n - len(ys)):
        ys.append(f(ys[-1]))            ys.append(f(ys[-1]))

Staged as a `while`, it would give its lists a length that is known only at run time.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tritongrad.frontend.checks.index_bounds import polynomial
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Size, Value, dims
from tritongrad.ir.types import INDEX


class Counter(NamedTuple):
    """A carry, or the loop's index."""

    first: Value
    current: Value
    next: Value


def trip_count(again: Any, counters: Iterable[Counter]) -> Any:
    """How often a loop runs, given the test at the end of its body. None if that is not plain.

    The test must compare integers whose difference shrinks by as much on every iteration.
    """
    test = again.value.made_by("lt", "le") if isinstance(again, SymbolicScalar) else None
    if test is None or test.operands[0].type != INDEX:
        return None
    # The loop goes on while this is positive.
    gap = polynomial(test.operands[1]) - polynomial(test.operands[0]) + int(test.name == "le")
    known = {x.current: x for x in counters if x.current.type == INDEX}

    def at(field: str) -> Dim:
        return dims.substitute(
            gap, lambda x: polynomial(getattr(known[x], field)) if x in known else Size.of(x)
        )

    sizes, first, step = active().sizes, at("first"), gap - at("next")
    is_known = {*dims.symbols(first)} <= {*sizes.params.values()}
    if not is_known or not isinstance(step, int) or step < 1:
        return None
    left = sizes.size(first)
    return 1 + (left if step == 1 else (left + step - 1) // step) if left > 0 else 1

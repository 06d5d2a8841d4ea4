"""Which results of a function other results are computed from.

    h = tanh(x); return h, h.sum()     h feeds the sum

Eagerly the gradient of the sum passes through h, where a hook can see it. A compiled call sends it
straight to x.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tritongrad.ir import Function, Loop, Op, Value, flow
from tritongrad.ir.derivatives import gradient_edges
from tritongrad.ir.nodes import walk


def feeding(function: Function, tracked: Sequence[bool]) -> dict[int, set[int]]:
    """For each of the `tracked` results that feeds any others, the positions of those."""
    results = {j: x for j, x in enumerate(function.results) if tracked[j]}
    if len(results) < 2:
        return {}
    edges = [edge for op in walk(function.ops) for edge in _without_next_trip(op)]
    found = {j: flow.reachable(edges, _names_of(x)) for j, x in results.items()}
    fed = {j: {i for i, y in results.items() if i != j and y in found[j]} for j in results}
    return {j: others for j, others in fed.items() if others}


def _names_of(x: Value) -> list[Value]:
    """A loop's result is the very tensor that its last trip made."""
    carries = x.op.carries if isinstance(x.op, Loop) else ()
    return [x, *(name for c in carries if c.final is x for name in _names_of(c.next))]


def _without_next_trip(op: Op) -> Iterator[tuple[Value, Value]]:
    if not isinstance(op, Loop):
        yield from gradient_edges(op)
        return
    back = {(carry.next, carry.current): carry.final for carry in op.carries}
    yield from ((x, back.get((x, y), y)) for x, y in gradient_edges(op))

"""Find the results of a function that other results are computed from.

    h = tanh(x); return h, h.sum()        The sum depends on h.

Eagerly the gradient of the sum passes through h, where a hook or `retain_grad` can see it. A
compiled call sends it straight to x. So the driver must know of such results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tritongrad.ir import Function, Loop, Op, Value
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.nodes import walk


def result_dependences(function: Function, tracked: Sequence[bool]) -> dict[int, set[int]]:
    """Maps the position of a result to those of the results that depend on it, if there are any.

    tracked: for each result, whether it requires grad. The others are left out.
    """
    results = {j: x for j, x in enumerate(function.results) if tracked[j]}
    if len(results) < 2:
        return {}
    edges = [edge for op in walk(function.ops) for edge in _edges_in_last_iteration(op)]
    found = {j: dataflow.reachable(edges, _same_tensors(x)) for j, x in results.items()}
    dependent = {j: {i for i, y in results.items() if i != j and y in found[j]} for j in results}
    return {j: others for j, others in dependent.items() if others}


def _same_tensors(x: Value) -> list[Value]:
    """`x`, and the values in loops that are eagerly the same tensor: a carry's last update."""
    carries = x.op.carries if isinstance(x.op, Loop) else ()
    return [x, *(same for c in carries if c.final is x for same in _same_tensors(c.next))]


def _edges_in_last_iteration(op: Op) -> Iterator[tuple[Value, Value]]:
    """The `gradient_edges`, but a carry's update leads out of its loop, and not round it again."""
    if not isinstance(op, Loop):
        yield from gradient_edges(op)
        return
    exits = {(carry.next, carry.current): carry.final for carry in op.carries}
    yield from ((x, exits.get((x, y), y)) for x, y in gradient_edges(op))

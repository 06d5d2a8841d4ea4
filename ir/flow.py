"""Dataflow as plain graph reachability.

Regions are wired into one graph, with an edge from each `next` back to its carry. Every fixpoint
over loops (activity, linearity, liveness) is then one search, however deep the nesting.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from tritongrad.ir.nodes import Loop, Op, Value, walk
from tritongrad.ir.ops import CONTROL_FLOW

Node = TypeVar("Node", bound=Hashable)
Edges = Callable[[Op], Iterable[tuple[Value, Value]]]


def reachable(edges: Iterable[tuple[Node, Node]], seeds: Iterable[Node]) -> set[Node]:
    successors = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    found = set(seeds)
    pending = list(found)
    while pending:
        for node in successors.get(pending.pop(), ()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def data_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """Where the contents of values go in `op`. Predicates and trip counts only steer."""
    if isinstance(op, Loop):
        for carry in op.carries:
            yield from ((source, carry.current) for source in (carry.init, carry.next))
            yield carry.current, carry.final
        yield from ((x.whole, x.item) for x in op.xs)
        yield from ((y.item, y.whole) for y in op.ys)
    elif op.name in ("cond", "recompute"):
        for region in op.regions:
            yield from zip(region.results, op.results, strict=True)
    else:
        yield from itertools.product(op.operands, op.results)


def dependents(ops: Sequence[Op], seeds: Iterable[Value], edges: Edges = data_edges) -> set[Value]:
    """The values, at any depth in `ops`, that `seeds` flow into."""
    return reachable(itertools.chain.from_iterable(map(edges, walk(ops))), seeds)


def sources(ops: Sequence[Op], seeds: Iterable[Value], edges: Edges) -> set[Value]:
    """The values, at any depth in `ops`, that flow into `seeds`."""
    return reachable(((target, source) for op in walk(ops) for source, target in edges(op)), seeds)


def _steering(op: Op) -> list[Value]:
    """What `op` needs, besides its data, to give any result at all."""
    if isinstance(op, Loop):
        return [op.count, op.carries[0].current] if op.count else op.sizes
    if op.name in ("cond", "recompute", "extern", "check"):
        return [*op.operands, *op.sizes]
    return [*op.sizes, *(result for region in op.regions for result in region.results)]


def live(ops: Sequence[Op], results: Iterable[Value]) -> set[Value | Op]:
    """The values and ops, at any depth in `ops`, that `results` need.

    An op with no results is a check (that a factorisation succeeded, say), and always stays.
    """
    needs: list[tuple[Value | Op, Value | Op]] = []
    seeds: list[Value | Op] = [*results]
    for op in walk(ops):
        needs += [(target, source) for source, target in data_edges(op)]
        needs += itertools.product(op.results, [op])
        needs += itertools.product([op], _steering(op))
        if op.name in CONTROL_FLOW or op.name == "recompute":
            needs += [(inner, op) for region in op.regions for inner in region.ops]
        elif op.name in ("extern", "check") and not op.results:
            seeds.append(op)
    return reachable(needs, seeds)


def producers(ops: Sequence[Op], wanted: Iterable[Value], given: Iterable[Value] = ()) -> list[Op]:
    """The ops of one block that compute `wanted` from `given` and from outer values."""
    known = set(given)
    needed, kept = set(wanted) - known, []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            kept.append(op)
            needed.update(value for value in op.reads if value not in known)
    return kept[::-1]

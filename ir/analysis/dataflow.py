"""Dataflow as plain graph reachability.

The values of all regions are the nodes of one graph, in which a loop has an edge from each carry's
`next` back to its `current`. An analysis that would otherwise iterate to a fixpoint over loops
(activity, linearity, liveness) is then one search, however deep the nesting.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from tritongrad.ir.nodes import Loop, Op, Value, walk
from tritongrad.ir.ops import Trait, has_trait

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
    """The (source, target) pairs along which data, and not control, flows in `op`."""
    if isinstance(op, Loop):
        for carry in op.carries:
            yield from ((source, carry.current) for source in (carry.init, carry.next))
            yield carry.current, carry.final
        yield from ((x.whole, x.item) for x in op.xs)
        yield from ((y.item, y.whole) for y in op.ys)
    elif has_trait(op, Trait.YIELDS):
        for region in op.regions:
            yield from zip(region.results, op.results, strict=True)
    else:
        yield from itertools.product(op.operands, op.results)


def condition_of(op: Op) -> Value | None:
    """What decides whether a branch or the next iteration of a `while` runs."""
    if isinstance(op, Loop):
        return op.carries[0].current if op.count else None
    return op.operands[0] if op.name == "cond" else None


def data_and_control_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """`data_edges`, and those from a condition or a size to the values that it decides."""
    yield from data_edges(op)
    condition = condition_of(op)
    carried = [carry.current for carry in op.carries] if isinstance(op, Loop) else []
    deciding = [condition, *op.sizes] if condition else op.sizes
    yield from itertools.product(deciding, [*carried, *op.results])


def dependents(ops: Sequence[Op], seeds: Iterable[Value], edges: Edges = data_edges) -> set[Value]:
    """The values, at any depth in `ops`, that `seeds` flow into."""
    return reachable(itertools.chain.from_iterable(map(edges, walk(ops))), seeds)


def sources(ops: Sequence[Op], seeds: Iterable[Value], edges: Edges) -> set[Value]:
    """The values, at any depth in `ops`, that flow into `seeds`."""
    return reachable(((target, source) for op in walk(ops) for source, target in edges(op)), seeds)


def _always_needed(op: Op) -> list[Value]:
    """The values that `op` needs whichever of its results are live, such as its predicate."""
    if isinstance(op, Loop):
        return [op.count, op.carries[0].current] if op.count else op.sizes
    if has_trait(op, Trait.YIELDS, Trait.EFFECT):
        return [*op.operands, *op.sizes]
    return [*op.sizes, *(result for region in op.regions for result in region.results)]


def live(ops: Sequence[Op], results: Iterable[Value]) -> set[Value | Op]:
    """The values and ops, at any depth in `ops`, that `results` need.

    An op with an effect, such as a check, is always live.
    """
    needs: list[tuple[Value | Op, Value | Op]] = []
    seeds: list[Value | Op] = [*results]
    for op in walk(ops):
        needs += [(target, source) for source, target in data_edges(op)]
        needs += itertools.product(op.results, [op])
        needs += itertools.product([op], _always_needed(op))
        if has_trait(op, Trait.CONTROL_FLOW, Trait.YIELDS):
            needs += [(inner, op) for region in op.regions for inner in region.ops]
        elif has_trait(op, Trait.EFFECT):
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


def ancestors(values: Iterable[Value], follows: Callable[[Value], bool]) -> list[Op]:
    """The ops that compute `values`, each after the ops whose results it reads.

    The search goes on to a value's op only if `follows(value)`, and may leave the values' region. A
    loop over this list can take the place of a recursion that a long program would overflow.
    """

    def ops_of(reads: Iterable[Value]) -> Iterator[Op]:
        return (x.op for x in reads if x.op and follows(x))

    ordered: list[Op] = []
    seen: set[Op] = set()
    stack: list[tuple[Op | None, Iterator[Op]]] = [(None, ops_of(values))]
    while stack:
        if op := next((op for op in stack[-1][1] if op not in seen), None):
            seen.add(op)
            stack.append((op, ops_of(op.reads)))
        elif done := stack.pop()[0]:
            ordered.append(done)
    return ordered

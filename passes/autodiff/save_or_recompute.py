"""Decide which primal values to save for the linear ops, and recompute the others from those.

    a = h @ w;  b = broadcast(a);  y = sin(b)        The linear ops read cos(b).

Here `a` is saved: it is smaller than `b`, and a matmul is too costly to repeat.

The values are the nodes of a flow network, and each has its size in bytes as its capacity. The
source leads to every value that is too costly to recompute, and every value that a linear op reads
leads to the sink. A minimum cut is then the cheapest set to save (as in Enzyme, and in Inductor's
partitioner).
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import networkx

from tritongrad.ir import Loop, Op, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX

_SOURCE, _SINK = -1, -2


def choose(
    ops: Sequence[Op],
    needed: Iterable[Value],
    *,
    state: Sequence[Value] = (),
    stored: Collection[Value] = (),
    avoided: Collection[Value] = (),
    scanned: Sequence[Value] | None = None,
    invariant: Collection[Op] = (),
    local: Collection[Value] = (),
    in_place: Collection[Value] = (),
) -> list[Value]:
    """The values of `ops` to save, so that `needed` can be computed again. Outer values are free.

    state: parameters of the region that are lost unless they are saved, such as a loop's carries.
    stored: values that cost nothing to save, because they are kept anyway.
    avoided: values to save only if there is no other way.
    scanned: a loop's xs. If given, then of the cuts that save the fewest bytes, the one is taken
        that reads the fewest. Those of the xs and of `stored` count too.
    invariant: ops that are always recomputed, as they give the same result in every iteration.
    local: values that the region defines. A tensor with one of them as a size cannot be saved.
    in_place: tensors that a loop updates in place. A row that is gathered from one is never
        recomputed, since that would need a copy of the whole tensor.
    """
    state = [*state, *(scanned or ())]
    values = [*state, *(result for op in ops for result in op.results)]
    # Each value is two nodes, and to cut the edge between them is to save it.
    entry = {value: 2 * position for position, value in enumerate(values)}
    exit = {value: node + 1 for value, node in entry.items()}

    def is_ragged(value: Value) -> bool:
        return any(size in local for size in value.type.symbols)

    def can_recompute(op: Op) -> bool:
        reads_buffer = op.name == "gather" and op.operands[0] in in_place
        is_cheap = has_trait(op, Trait.CHEAP) and not reads_buffer
        return is_cheap or op in invariant or any(map(is_ragged, op.results))

    graph = networkx.DiGraph()
    graph.add_nodes_from([_SOURCE, _SINK])
    graph.add_edges_from((exit[x], _SINK) for x in needed if x in exit)
    graph.add_edges_from((_SOURCE, entry[x]) for x in state)
    for op in ops:
        inputs = [exit[x] for x in op.reads if x in exit] if can_recompute(op) else [_SOURCE]
        # A `while` is recomputed for its saved trip count, so that it takes the same path again.
        # Its other integers are saved too, as one may be the longest run of a loop inside it.
        count = op.count if isinstance(op, Loop) and op not in invariant else None
        if count:
            inputs.append(exit[count])
        for result in op.results:
            predecessors = [_SOURCE] if count and result.type == INDEX else inputs
            graph.add_edges_from((node, entry[result]) for node in predecessors)
    nbytes = {x: dims.estimate(x.type.nbytes) for x in entry}
    costs = {x: 0 if x in stored or x in (scanned or ()) else n for x, n in nbytes.items()}
    if scanned is not None:
        weight = sum(nbytes.values()) + 1
        costs = {x: cost * weight + nbytes[x] for x, cost in costs.items()}
    costs |= dict.fromkeys(avoided, sum(costs.values()) + 1)
    for x, cost in costs.items():
        if is_ragged(x):
            graph.add_edge(entry[x], exit[x])  # with no capacity, it is never cut
        else:
            graph.add_edge(entry[x], exit[x], capacity=cost)
    _, (_, sink_side) = networkx.minimum_cut(graph, _SOURCE, _SINK)
    return [x for x in entry if entry[x] not in sink_side and exit[x] in sink_side]


class Replay(Rewriter):
    """Recomputes primal values from the saved ones, and then copies the linear ops."""

    def __init__(self, saved: Mapping[Value, Value]) -> None:
        """saved: maps each saved value to the value through which the new code gets it."""
        super().__init__(saved)
        self.saved = saved

    def recompute(self, primal: Sequence[Op], needed: Iterable[Value]) -> None:
        self.run(dataflow.producers(primal, needed, self.saved))

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) or op.count is None or op.count not in self.saved:
            return self.copy(op)
        loop = self.open_loop(op, build.as_dim(self.saved[op.count]))  # the `while` becomes a scan
        with build.block(loop.ops):
            self.run(op.body.ops)
        results = zip(op.results, self.close_loop(op, loop), strict=True)
        return [self.saved.get(old, new) if old.type == INDEX else new for old, new in results]

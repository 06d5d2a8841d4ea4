"""Decide which forward values to save for the linear part, and recompute the rest.

Values are the nodes of a flow network, with their size in bytes as capacity. Whatever is too dear
to recompute hangs from the source, and whatever the linear part reads leads to the sink. A minimum
cut is then the cheapest set to save (as in Enzyme, and in Inductor's partitioner).
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import networkx

from tritongrad.ir import Loop, Op, Value, build, dims, flow
from tritongrad.ir.ops import ELEMENTWISE, GENERATORS, VIEWS
from tritongrad.ir.rewrite import Rewriter

_CHEAP = ELEMENTWISE | VIEWS | GENERATORS | {"concat", "gather", "stop_gradient", "fence"}


def choose(
    ops: Sequence[Op],
    needed: Iterable[Value],
    *,
    state: Sequence[Value] = (),
    stored: Collection[Value] = (),
    invariant: Collection[Op] = (),
    local: Collection[Value] = (),
    arrays: Collection[Value] = (),
) -> list[Value]:
    """What to save, so that `needed` can be had again. Values from outside are free.

    `state` are parameters that exist only if saved, `stored` values cost nothing to save, and
    `invariant` ops are never saved. A value with a `local` size cannot leave its region.
    A row of one of the `arrays` is saved, since reading it again would need that whole version.
    """
    values = [*state, *(result for op in ops for result in op.results)]
    number = {value: 2 * position for position, value in enumerate(values)}
    source, sink = -1, -2

    def is_ragged(value: Value) -> bool:
        return any(size in local for size in value.type.symbols)

    graph = networkx.DiGraph()
    graph.add_nodes_from([source, sink])
    graph.add_edges_from((number[x] + 1, sink) for x in needed if x in number)
    graph.add_edges_from((source, number[x]) for x in state)
    for op in ops:
        is_cheap = op.name in _CHEAP and not (op.name == "gather" and op.operands[0] in arrays)
        redone = is_cheap or op in invariant or any(map(is_ragged, op.results))
        inputs = [number[x] + 1 for x in op.reads if x in number] if redone else [source]
        count = op.count if isinstance(op, Loop) and op not in invariant else None
        for result in op.results:
            # A replay takes the saved trip count: it must retrace the forward path.
            before = (
                [source] if result is count else inputs + ([number[count] + 1] if count else [])
            )
            graph.add_edges_from((node, number[result]) for node in before)
    for value, node in number.items():
        cost = 0 if value in stored else dims.estimate(value.type.nbytes)
        graph.add_edge(node, node + 1, **({} if is_ragged(value) else {"capacity": cost}))
    _, (_, sink_side) = networkx.minimum_cut(graph, source, sink)
    return [x for x, node in number.items() if node not in sink_side and node + 1 in sink_side]


class Replay(Rewriter):
    """Copies linear ops, after recomputing the forward values they need from the saved ones."""

    def __init__(self, saved: Mapping[Value, Value]) -> None:
        super().__init__(saved)
        self.saved = saved

    def recompute(self, primal: Sequence[Op], needed: Iterable[Value]) -> None:
        self.run(flow.producers(primal, needed, self.saved))

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) or op.count is None or op.count not in self.saved:
            return self.copy(op)
        loop = self.open_loop(op, build.as_dim(self.saved[op.count]))
        with build.block(loop.ops):
            self.run(op.body.ops)
        return [self.saved[op.count], *self.close_loop(op, loop)[1:]]

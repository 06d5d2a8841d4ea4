"""Refuses a `torch.autograd.grad` whose answer eager would find along a path that the IR hides.

Eager differentiates by a tensor, and the `gradients` op by a value. One tensor can be several
values, if a loop or a branch passes it on:

    for _ in range(n):
        (g,) = grad(energy(q, p), q)    Eagerly, this also goes back through `p`, to the `q` that
        q = q + p                       the iteration before made. In the IR, that is the value
        p = p - g * q                   that the body yields, and not the carry that it reads.

So from the value that is asked by, the search steps back to each value that may be the same tensor,
and looks whether the outputs reach that by another way. If only the first iteration has such a
path, it is peeled. Otherwise the loop is unrolled, or the line refused. Where the search arrives at
an input, the rest of it is left to each call: see `effects.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.inner_gradients import effects
from tritongrad.frontend.phis import questions
from tritongrad.frontend.trace.aliasing import before_unrecorded_writes
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Location, Loop, Op, Value, build
from tritongrad.ir.analysis.derivatives import Request, gradient_edges
from tritongrad.ir.nodes import defined_in
from tritongrad.ir.ops import Trait, has_trait


def note(tracer: Tracer, request: Request) -> None:
    """Leave a mark in the IR, so that `request` is checked if its trace is the one that is kept."""
    mark = build.identity(request.ys[0]).op
    assert mark
    tracer.autograd.requests[mark] = request


def check(tracer: Tracer) -> list[effects.HistoryQuestion]:
    """Check each request of the finished trace. Returns what only a call's inputs can tell."""
    if not tracer.autograd.requests:
        return []
    graph = _Graph(tracer)
    asked = [(op, request) for op, request in tracer.autograd.requests.items() if op in graph.loops]
    return [
        question
        for op, request in asked
        for x in request.wrt
        for question in _Search(graph, op.location).start(op, request.ys, x)
    ]


def behind_but_not(tracer: Tracer, ys: Sequence[Value], ends: Sequence[Value]) -> set[Value]:
    """What a gradient reaches from `ys`, but for `ends` and what may be the same tensors."""
    graph, same, pending = _Graph(tracer), set(ends), list(ends)
    while pending:
        x = pending.pop()
        sources = {before_unrecorded_writes(x), *(s.sources[x] for s in graph.steps(x)[1])}
        pending += sources - same
        same |= sources
    return graph.behind(ys, same) - same


class _Step(NamedTuple):
    """One way in which a group of phis gets its values."""

    sources: dict[Value, Value]
    is_first_iteration: bool = False


class _Graph:
    """The gradient edges of the whole function, backwards."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.loops: dict[Op, tuple[Loop, ...]] = {}  # those around each op
        self.owners: dict[Value, Loop] = {}  # of the parameters of loops' bodies
        self._add(tracer.root.ops, ())

    def _add(self, ops: Sequence[Op], loops: tuple[Loop, ...]) -> None:
        for op in ops:
            self.loops[op] = loops
            for source, target in effects.recorded_edges(self.tracer, op):
                self.sources[target].append(source)
            if isinstance(op, Loop):
                self.owners |= dict.fromkeys(op.body.params, op)
            for region in op.regions:
                self._add(region.ops, (*loops, op) if isinstance(op, Loop) else loops)

    def parameters_around(self, x: Value | Op) -> set[Value]:
        """The parameters of the loops that `x` is in."""
        if isinstance(x, Value) and x in self.owners:
            return {*self.owners[x].body.params, *self.parameters_around(self.owners[x])}
        op = x.op if isinstance(x, Value) else x
        return {p for loop in (self.loops.get(op, ()) if op else ()) for p in loop.body.params}

    def behind(self, starts: Iterable[Value], stops: Collection[Value]) -> set[Value]:
        """The values that a gradient reaches from `starts`, if it ends at `stops`."""
        pending = [*(found := set(starts))]
        while pending:
            if (value := pending.pop()) not in stops:
                pending += (new := set(self.sources.get(value, ())) - found)
                found |= new
        return found

    def steps(self, x: Value) -> tuple[Op | None, list[_Step]]:
        """If `x` is a phi, its op and the ways in which it gets its value."""
        op = self.owners.get(x, x.op)
        if isinstance(op, Loop) and x in self.owners:
            rows = {row.item: row.whole for row in op.xs}
            later = _Step({c.current: c.next for c in op.carries} | rows)
            first = _Step({c.current: c.init for c in op.carries} | rows, True)
            return (None, []) if x in rows else (op, [later, first])
        if isinstance(op, Loop) and any(x is c.final for c in op.carries):
            last = _Step({c.final: c.next for c in op.carries} | {y.whole: y.item for y in op.ys})
            none = _Step({c.final: c.init for c in op.carries})
            return op, [last] if effects.always_runs(self.tracer, x) else [last, none]
        if op and has_trait(op, Trait.YIELDS):
            return op, [_Step(dict(zip(op.results, r.results, strict=True))) for r in op.regions]
        return None, []


class _Search:
    """The search for one value that one request asks by."""

    def __init__(self, graph: _Graph, location: Location | None) -> None:
        self.graph, self.location = graph, location
        self.seen: set[tuple[Value, frozenset[Value], frozenset[Value]]] = set()

    def start(self, mark: Op, ys: Sequence[Value], x: Value) -> Iterator[effects.HistoryQuestion]:
        around, own = self.graph.parameters_around(mark), self.graph.parameters_around(x)
        carried = (self.graph.behind(ys, {x, *around}) & around) - own
        if x in self.graph.behind(carried, {x, *own}):
            self.fail(carried, False)
        return self.visit(x, set(ys), set(), (), False)

    def visit(
        self,
        x: Value,
        starts: set[Value],
        known: set[Value],
        passed: Sequence[Value],
        may_peel: bool,
    ) -> Iterator[effects.HistoryQuestion]:
        """`x` may be the tensor that is asked by, by way of the phis `passed`.

        The outputs reach `known`, and all that is behind `starts`, without going through those.
        """
        graph = self.graph
        op, steps = graph.steps(x)
        siblings = {phi for step in steps for phi in step.sources}
        stops = {x, *siblings, *graph.parameters_around(x)}
        reached = graph.behind(starts, stops) | known
        if passed and x in reached:
            self.fail(passed, may_peel)
        if (key := (x, frozenset(starts), frozenset(known))) in self.seen:
            return
        self.seen.add(key)
        pending, known = (reached & stops) - {x}, reached - stops
        if (older := before_unrecorded_writes(x)) is not x:
            yield from self.visit(older, pending, known, [*passed, x], may_peel)
        elif question := effects.history_question(graph.tracer, x, reached, self.location):
            yield question
        known -= defined_in(op) if op else set()
        for sources, is_first in steps:
            earlier = {sources.get(v, v) for v in pending if v in sources or v not in siblings}
            yield from self.visit(sources[x], earlier, known, [*passed, x], may_peel or is_first)

    def fail(self, passed: Iterable[Value], may_peel: bool) -> NoReturn:
        tracer = self.graph.tracer
        phis = [tracer.phis.by_value[x] for x in passed if x in tracer.phis.by_value]
        cause = "this gradient also flows through what an earlier iteration or a branch passes on"
        if may_peel:
            questions.peel(tracer, phis[-1:], "a gradient is taken by a tensor that has two names")
        remedy = (
            "For the partial derivative, take it by a clone of the tensor, or with torch.func.grad."
        )
        refuse(cause, remedy, questions.to_unroll(phis), self.location)


def require_known_use(tracer: Tracer, request: Request) -> None:
    """Refuse if it is not known until run time whether one of the gradients is None."""
    reached = request.reached()
    for x in (x for x in request.wrt if x in reached):
        used = {x}
        _add_sure_uses(tracer, request._replace(wrt=[x]).path(), used)
        if used.isdisjoint(request.ys):
            cause = "a tensor decides whether this gradient is None"
            refuse(cause, "Pass materialize_grads=True, which gives zeros instead.", ())


def _add_sure_uses(tracer: Tracer, ops: Sequence[Op], used: set[Value]) -> None:
    """Add to `used` the values that depend on one of them whichever way the branches go."""
    for op in ops:
        if isinstance(op, Loop):
            used.update(row.item for row in op.xs if row.whole in used)
            kept = {carry for carry in op.carries if carry.init in used}
            while True:  # until `kept` are the carries that depend on it on every iteration
                _add_sure_uses(tracer, op.body.ops, inner := used | {c.current for c in kept})
                if not (lost := {carry for carry in kept if carry.next not in inner}):
                    break
                kept -= lost
            used.update(y.whole for y in op.ys if y.item in inner)
            used.update(
                c.final
                for c in op.carries
                if c in kept or (c.next in inner and effects.always_runs(tracer, c.final))
            )
        elif has_trait(op, Trait.YIELDS):
            for region in op.regions:
                _add_sure_uses(tracer, region.ops, used)
            rows = zip(op.results, *(region.results for region in op.regions), strict=True)
            used.update(result for result, *sources in rows if used.issuperset(sources))
        else:
            used.update([target for source, target in gradient_edges(op) if source in used])

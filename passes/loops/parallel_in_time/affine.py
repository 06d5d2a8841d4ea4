"""Recognises a scan whose next state is `A @ state + b`, where `A` and `b` follow from its inputs.

    h = (1 - z) * h + z * x         `h` is *state*, and A is diagonal
    y1, y2 = x - a*y1 - b*y2, y1    so are `y1` and `y2`, and A is 2 by 2 for each row
    total = total + tanh(h)         a *total*, such as a sum or a maximum, may take any terms
    k, last = k + 1, x              a counter and a delayed input are *known* at any iteration
    y = tanh(h)                     a carry that the body never reads needs no start at all

The loop's outputs may be any function of all these. One bool or integer is state too if it is
affine with `|` for a sum and `&` for a product, as are the masks that say what gets a gradient.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from networkx.utils import UnionFind

from tritongrad.ir import Carry, Loop, Op, Region, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, axis_links, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import dtype_kind
from tritongrad.passes.loops.sink_sums import added_terms

# The axes of a carry along which no element of the state depends on another, such as its rows.
# The key names an axis, and is the same in every carry that has that axis.
FreeAxes: TypeAlias = Mapping[object, int]

_REDUCTIONS = {"add": "sum", "max": "max", "or": "max", "min": "min", "and": "min"}


class Recurrence(NamedTuple):
    loop: Loop
    state: Mapping[Carry, FreeAxes]
    totals: Mapping[Carry, str]  # with the kind of their reduction
    known: Sequence[Carry]

    def coupled_shape(self, carry: Carry) -> dims.Shape:
        """The sizes of the axes along which `A` mixes the elements of a carry."""
        return dims.without(carry.current.shape, *self.state[carry].values())

    @property
    def floats(self) -> list[Carry]:
        """The state without its bit masks, which are not rounded."""
        return [x for x in self.state if x.current.dtype.is_floating_point]

    @property
    def order(self) -> int:
        """The side of the matrix `A`."""
        return sum(dims.estimate(dims.product(self.coupled_shape(x))) for x in self.floats)


def affine_recurrence(loop: Loop) -> Recurrence | None:
    """None unless `loop` is one, and its iterations are safe to run from a state that is wrong."""
    body = loop.body
    if loop.count or find_in_place_buffers([loop]):
        return None
    if any(isinstance(op, Loop) and (op.count or op.ys) for op in walk(body.ops)):
        return None  # it may not end, or every chunk would need a tape of its own
    read = {*body.results, *(x for op in body.ops for x in op.reads)}
    totals = _totals(loop)
    known = [x for x in _known_carries(loop) if x.current in read and x not in totals]
    state = [x for x in loop.carries if x.current in read and x not in (*totals, *known)]
    dependent = _dependents(loop, state)
    readers = (op for op in walk(body.ops) if not dependent.isdisjoint(op.operands))
    if any(map(_needs_the_exact_state, readers)):
        return None
    needed = dataflow.sources(body.ops, (x.next for x in state), dataflow.data_and_control_edges)
    linear = dependent & needed | {x.current for x in state}
    if any(x.rank and not x.dtype.is_floating_point for x in linear):
        return None
    ops = [op for op in walk(body.ops) if not linear.isdisjoint(op.results)]
    if not all(_is_affine(op, linear) for op in ops):
        return None
    return Recurrence(loop, _free_axes(state, ops, linear), totals, known)


def may_run_in_chunks(carry: Carry, ops: Sequence[Op]) -> bool:
    """Whether a loop's `ops` may be affine in this carry, once autodiff's markers are gone."""
    edges = dataflow.data_and_control_edges
    linear = dataflow.dependents(ops, [carry.current], edges)
    linear &= dataflow.sources(ops, [carry.next], edges)
    plain = (op for op in walk(ops) if not op.regions and not has_trait(op, Trait.IDENTITY))
    return all(_is_affine(op, linear) for op in plain if not linear.isdisjoint(op.results))


def _needs_the_exact_state(op: Op) -> bool:
    """An op that may raise does, and so does a branch that guards one."""
    return can_fault(op) and not isinstance(op, Loop)


def _totals(loop: Loop) -> dict[Carry, str]:
    """The carries that only gather terms, each with the kind of reduction that this is."""
    body, found = loop.body, {}
    uses = Counter([*body.results, *(x for op in body.ops for x in op.reads)])
    for carry in loop.carries:
        op = carry.next.made_by(*_REDUCTIONS)
        is_private = uses[carry.current] == uses[carry.next] == 1
        if added_terms(body, carry):
            found[carry] = "sum"
        elif op and is_private and op.operands.count(carry.current) == 1:
            found[carry] = _REDUCTIONS[op.name]
    return found


def counter_step(loop: Loop, carry: Carry) -> Value | None:
    """What an integer carry gains in every iteration, if that is always the same."""
    add = carry.next.made_by("add")
    if add is None or dtype_kind(carry.next.dtype) != "i" or carry.current not in add.operands:
        return None
    step = add.operands[add.operands[0] is carry.current]
    return step if step.constant is not None or step not in loop.body.defined else None


def _known_carries(loop: Loop) -> list[Carry]:
    """The counters, and the carries that hold a function of the last few iterations' inputs."""
    known = [carry for carry in loop.carries if counter_step(loop, carry)]
    needs = {}
    for carry in (carry for carry in loop.carries if carry not in known):
        ops = dataflow.producers(loop.body.ops, [carry.next])
        if not any(op.regions or can_fault(op) for op in ops):
            reads = {carry.next, *(x for op in ops for x in op.reads)}
            needs[carry] = {other for other in loop.carries if other.current in reads}
    while ready := [x for x in needs if x not in known and needs[x].issubset(known)]:
        known += ready
    return known


def _dependents(loop: Loop, carries: Iterable[Carry]) -> set[Value]:
    seeds = (carry.current for carry in carries)
    return dataflow.dependents(loop.body.ops, seeds, dataflow.data_and_control_edges)


def _is_affine(op: Op, linear: Collection[Value]) -> bool:
    positions = [i for i, x in enumerate(op.operands) if x in linear]
    conditions = op.operands[:1] if op.name in ("cond", "select") else []
    if any(x in linear for x in (*conditions, *op.sizes)):
        return False
    if has_trait(op, Trait.CONTROL_FLOW):
        return True
    if not op.results[0].dtype.is_floating_point:
        return op.name in ("or", "select") or (op.name == "and" and len(positions) == 1)
    if not all(op.operands[i].dtype.is_floating_point for i in positions):
        return False
    if has_trait(op, Trait.BILINEAR):
        return len(positions) == 1
    return positions == [0] if op.name == "div" else has_trait(op, Trait.LINEAR)


def _links(op: Op) -> Iterator[tuple[Value, Value, Mapping[int, int]]]:
    """Each (source, target) of `op`, with the axes that pass from the one to the other."""
    if not op.regions:
        yield from ((x, op.result, axis_links(op, i)) for i, x in enumerate(op.operands))
        return
    for source, target in dataflow.data_edges(op):
        lost = source.rank - target.rank  # the axis along which an inner loop scans
        yield source, target, {axis: axis - lost for axis in range(lost, source.rank)}


def _free_axes(
    state: Sequence[Carry], ops: Iterable[Op], linear: Collection[Value]
) -> dict[Carry, FreeAxes]:
    """Only the ops on the state count: a gate may be a softmax over an axis that stays free."""
    classes, read_across = UnionFind(), []
    back = [(x.next, x.current, {a: a for a in range(x.next.rank)}) for x in state]
    for source, target, links in (*back, *(link for op in ops for link in _links(op))):
        for axis in range(source.rank) if source in linear and target in linear else ():
            if axis in links:
                classes.union((source, axis), (target, links[axis]))
            else:
                read_across.append((source, axis))
    coupled = {classes[axis] for axis in read_across}
    for x in linear:
        own = [classes[x, axis] for axis in range(x.rank)]
        coupled.update(c for c in own if own.count(c) > 1)
    return {
        carry: {
            classes[carry.current, axis]: axis
            for axis in range(carry.current.rank)
            if classes[carry.current, axis] not in coupled
        }
        for carry in state
    }


def reached_from(recurrence: Recurrence, source: Carry) -> list[Carry]:
    """`source`, and the carries of the state that it affects in any number of iterations."""
    reached = [source]
    while True:
        dependent = _dependents(recurrence.loop, reached)
        more = [x for x in recurrence.state if x.next in dependent and x not in reached]
        if not more:
            return reached
        reached += more


def linear_step(loop: Loop, carries: Sequence[Carry], params: Iterable[Value]) -> list[Value]:
    """Emit `A @ state` for a state that is zero outside `carries`, and return their next values.

    `params` are the arguments of the loop's body. A bit mask keeps its `b`, since `b | b` is `b`.
    """
    part = _LinearPart(_dependents(loop, carries))
    part.inline(loop.body, params)
    return [part.term(carry.next) for carry in carries]


class _LinearPart(Rewriter):
    """Copies ops, but has zeros wherever a term that is no multiple of the state would join it."""

    def __init__(self, linear: Collection[Value]) -> None:
        super().__init__()
        self.linear = linear

    def term(self, old: Value) -> Value:
        is_dropped = old not in self.linear and old.dtype.is_floating_point
        return build.zeros(self.type(old.type)) if is_dropped else self[old]

    def source_of(self, target: Value, old: Value) -> Value:
        return self.term(old) if target in self.linear else self[old]

    def visit(self, op: Op) -> Sequence[Value]:
        if not any(x in self.linear for x in op.results):
            return self.copy(op)
        if isinstance(op, Loop):
            return self.inner_loop(op)
        if op.name == "cond":
            return build.cond(self[op.operands[0]], *(self.branch(op, x) for x in op.regions))
        if not has_trait(op, Trait.LINEAR):
            return self.copy(op)
        operands = map(self.term, op.operands)
        return build.emit(op.name, operands, [self.type(op.result.type)], self.attrs(op))

    def branch(self, cond: Op, old: Region) -> Region:
        with build.block() as ops:
            self.run(old.ops)
            return Region((), ops, [*map(self.source_of, cond.results, old.results)])

    def inner_loop(self, old: Loop) -> Sequence[Value]:
        loop = build.LoopBuilder(self.dim(old.trips), old.reverse)
        carries = [loop.carry(self.source_of(x.current, x.init)) for x in old.carries]
        with build.block(loop.ops):
            self.inline(old.body, [loop.index, *carries, *(loop.scan(self[x]) for x, _ in old.xs)])
            nexts = [self.source_of(x.current, x.next) for x in old.carries]
        finals = [*map(loop.advance, carries, nexts)]
        loop.finish()
        return finals

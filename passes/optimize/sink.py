"""Move sums over the trips out of a loop. They are what ties its rows together.

    acc = acc + dot(h_t, g_t)        stack h and g; one dot after the loop
    acc = acc + reduce(x_t)          accumulate x; reduce once after the loop
    acc = acc + scatter(i_t, rows_t) stack i and rows; one scatter after the loop

So the backward pass of a loop over independent rows has independent rows too, and a lookup's
gradient never costs its whole table per trip.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch

from tritongrad.ir import Carry, Function, Loop, Op, Region, Value, build, flow
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import VIEWS
from tritongrad.ir.recursion import deep
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.optimize.all_trips import AllTrips

# Ops f for which f(a) + f(b) = f(a + b), over all their operands together.
_ADDITIVE = VIEWS | {"add", "sub", "neg", "concat", "cast"}


def sink_sums(function: Function, sparse: Collection[int] = ()) -> Function:
    """The results at `sparse` have their scatters lifted out of branches too."""
    return _Sinker(function, sparse).function(function)


def added_terms(body: Region, carry: Carry) -> list[Value]:
    """What the body adds to `carry`, if that is all it does with it."""
    uses = Counter(
        [*(x for op in body.ops for x in (op.reads if op.regions else op.operands)), *body.results]
    )
    if not carry.current.dtype.is_floating_point:
        return []
    terms, total = [], carry.current
    adds = {x: op for op in body.ops if op.name == "add" for x in op.operands}
    while uses[total] == 1 and total is not carry.next:
        if (user := adds.get(total)) is None:
            return []
        terms += [x for x in user.operands if x is not total]
        total = user.result
    return terms if uses[total] == 1 else []


def _is_contraction(op: Op) -> bool:
    return op.name == "dot" or op.attrs.get("kind") == "sum" or op.attrs.get("mode") == "add"


def _summands(op: Op, region: Region) -> Sequence[Value]:
    """The operands that a sum of `op`'s results can be pushed onto."""
    if op.name in _ADDITIVE or op.attrs.get("kind") == "sum" or op.name == "fence":
        return op.operands if op.operands[0].dtype.is_floating_point else ()
    if op.name in ("mul", "div"):
        varying = [x for x in op.operands if x in region.defined and x.constant is None]
        is_scaling = len(varying) == 1 and (op.name == "mul" or varying[0] is op.operands[0])
        return varying if is_scaling else ()
    return op.operands[:1] if op.attrs.get("mode") == "add" else ()


def _sinkable(region: Region) -> set[Value]:
    """The values of `region` that are contractions, or additive in one."""
    found: set[Value] = set()
    stacking: set[Value] = set()  # those whose sum would need a stack of every trip's operands
    for op in region.ops:
        if op.regions or op.name in ("extern", "check"):
            continue
        if op.name in ("dot", "scatter") or not stacking.isdisjoint(_summands(op, region)):
            stacking.add(op.result)
        if op.attrs.get("against") == "sinking" and op.result in stacking:
            stacking.remove(op.result)
            continue
        sizes = [*op.sizes, *sizes_of(op.operands)]
        leads_to_one = _is_contraction(op) or not found.isdisjoint(_summands(op, region))
        if leads_to_one and region.defined.isdisjoint(sizes):
            found.add(op.result)
    return found


def _accumulated(function: Function, sparse: Collection[int]) -> set[Value]:
    """The values, also inside branches, that some loop adds up."""

    def edges(region: Region) -> Iterator[tuple[Value, Value]]:
        for op in region.ops:
            if op.name == "cond":
                yield from ((result, source) for source, result in flow.data_edges(op))
            elif op.name not in ("extern", "check") and not op.regions:
                yield from ((op.result, x) for x in _summands(op, region))

    ops = list(walk(function.ops))
    terms = [
        t for op in ops if isinstance(op, Loop) for c in op.carries for t in added_terms(op.body, c)
    ]
    regions = [function, *(region for op in ops for region in op.regions)]
    seeds = [*terms, *(function.results[position] for position in sparse)]
    return flow.reachable((edge for region in regions for edge in edges(region)), seeds)


class _Sinker(Rewriter):
    def __init__(self, function: Function, sparse: Collection[int]) -> None:
        super().__init__()
        self.accumulated = _accumulated(function, sparse)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) and op.name != "cond":
            return self.copy(op)
        new, results = self.draft(op)
        if isinstance(new, Loop):
            sunk = _LoopSums(new).sink()
            return [sunk.get(result, result) for result in results]
        return _lift_from_branches(new, [result in self.accumulated for result in op.results])


class _LoopSums:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.sinkable = loop, _sinkable(loop.body)
        # Views move out too: the operand is often a tape that is stacked already.
        existing = {y.item for y in loop.ys}
        self.stack = AllTrips(loop, lambda op: op.name in VIEWS and op.result not in existing)
        self.ops, self.carries = list(loop.body.ops), list(loop.carries)
        self.before: list[Op] = []

    def sink(self) -> dict[Value, Value]:
        """Emit the new loop and its epilogue. Returns what replaces the sunk carries' finals."""
        loop, finals = self.loop, {}
        with build.block() as after:
            for carry in loop.carries:
                terms = added_terms(loop.body, carry)
                if self.sinkable.isdisjoint(terms):
                    continue
                self.carries.remove(carry)
                total = build.total(self.total(term, term.dtype) for term in terms)
                finals[carry.final] = total if carry.init.constant == 0 else carry.init + total
                gone = flow.dependents(self.ops, [carry.current])
                self.ops = [op for op in self.ops if gone.isdisjoint(op.results)]
        new = loop.replace(carries=self.carries, ys=self.stack.ys, ops=self.ops)
        build.insert(*self.before, new, *after)
        return finals

    @deep
    def total(self, value: Value, dtype: torch.dtype) -> Value:
        """The sum of `value` over all trips, as a `dtype`."""
        if value.constant == 0:
            return build.zeros(value.type.with_dtype(dtype))
        if value not in self.sinkable:
            return build.cast(self.accumulate(value), dtype)
        op = value.op
        assert op
        with build.at(op.location):
            first, *others = op.operands
            if op.name == "dot":
                return build.cast(self.dot(*op.operands), dtype)
            if op.name == "scatter":
                table, (rows, *indices) = self.total(first, first.dtype), map(self.stack, others)
                return build.cast(build.scatter("add", table, rows, indices), dtype)
            if op.name == "cast":  # the sum of what fits in float16 need not
                inner = torch.float32 if first.dtype == torch.float16 else first.dtype
                return build.cast(self.total(first, inner), dtype)
            summands = _summands(op, self.loop.body)
            operands = [
                self.total(x, dtype) if x in summands else build.cast(_outside(x), dtype)
                for x in op.operands
            ]
            total = build.one(op.name, operands, value.type.with_dtype(dtype), **op.attrs)
            if op.name in ("mul", "div") and not self.loop.always_runs:  # no 0 * inf from no trips
                ran = build.size(self.loop.trips) > 0
                total = build.select(build.broadcast(ran, total.shape, ()), total, 0)
            return total

    def accumulate(self, value: Value) -> Value:
        wide = value.type.with_dtype(compute_dtype(value.dtype))
        name = value.name and f"{value.name}_sum"
        current, final = Value(wide, name), Value(wide, name)
        with build.block(self.before):
            init = build.zeros(wide)
        with build.block(self.ops):
            self.carries.append(
                Carry(init, current, current + build.cast(value, wide.dtype), final)
            )
        return final

    def dot(self, a: Value, b: Value) -> Value:
        """Time joins the contracted axis: [T, M, K] by [T, K, N] becomes [M, T*K] by [T*K, N]."""
        batch = a.rank - 2
        swap = [*range(batch), batch + 1, batch]
        with_time_last = [*range(1, batch + 1), 0, batch + 2, batch + 1]
        left = build.transpose(self.stack(a), with_time_last)
        right = build.move_axis(self.stack(b), 0, batch)
        inner = self.loop.trips * a.shape[-1]
        left, right = (
            build.reshape(x, (*x.shape[:batch], inner, x.shape[-1])) for x in (left, right)
        )
        return build.dot(build.transpose(left, swap), right)


def _outside(x: Value) -> Value:
    """A loop-invariant value, usable outside its region."""
    return x if x.constant is None else build.constant(x.constant, x.type)


def _lift_from_branches(cond: Op, accumulated: Sequence[bool]) -> list[Value]:
    """Do the contractions that a loop will sink after the `cond`, where the loop can see them.

    Each branch yields their operands, and zeros for those of the other branch.
    """
    tails = [_Tail(branch, accumulated) for branch in cond.regions]
    branches = [tail.branch_without(tails) for tail in tails]
    outputs = iter(build.cond(cond.operands[0], *branches))
    results = [next(outputs) for _ in accumulated]
    redone = [tail.redo([next(outputs) for _ in tail.operands]) for tail in tails]
    for i, result in enumerate(results):
        if parts := [found[i] for found in redone if i in found]:
            parts += [result] * any(branch.results[i].constant != 0 for branch in branches)
            results[i] = build.total(parts)
    return results


class _Tail:
    """The ops of a branch from its contractions to its accumulated results. Zeros in, zeros out."""

    def __init__(self, branch: Region, accumulated: Sequence[bool]) -> None:
        sinkable = _sinkable(branch)
        pending = {x for x, a in zip(branch.results, accumulated, strict=True) if a} & sinkable
        self.ops: list[Op] = []
        for op in reversed(branch.ops):
            if not pending.isdisjoint(op.results) and op.name != "div":
                self.ops.insert(0, op)
                pending.update(x for x in _summands(op, branch) if x in sinkable)
        values = {op.result for op in self.ops}
        inputs = dict.fromkeys(x for op in self.ops for x in op.operands if x not in values)
        self.zeros = [x for x in inputs if x.constant == 0]
        self.operands = [x for x in inputs if x.constant != 0]
        self.branch = branch
        self.lifted = {i: x for i, x in enumerate(branch.results) if accumulated[i] and x in values}

    def branch_without(self, tails: Sequence[_Tail]) -> Region:
        """The branch, yielding zeros for its lifted results, and then every tail's operands."""
        with build.block(list(self.branch.ops)) as ops:
            results = [
                build.zeros(x.type) if i in self.lifted else x
                for i, x in enumerate(self.branch.results)
            ]
            results += [
                x if tail is self else build.zeros(x.type) for tail in tails for x in tail.operands
            ]
        return Region((), ops, results)

    def redo(self, operands: Sequence[Value]) -> dict[int, Value]:
        """Emit the tail on `operands`. Returns the lifted results, by position."""
        copy = Rewriter({x: _outside(x) for x in self.zeros})
        copy.bind(self.operands, operands)
        copy.run(self.ops)
        return {i: copy[x] for i, x in self.lifted.items()}

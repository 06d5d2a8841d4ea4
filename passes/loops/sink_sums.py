"""Move a matmul, reduction or scatter that a loop only adds up to after the loop.

Before:

    func @f(%start: f32[8], %gs: f32[9, 32, 8]) {
      %total = scan %t in 9 carries(%sum = %start) xs(%g = %gs) {
        %term = reduce %g <kind = "sum", axes = [0]> : f32[8]     // across the 32 rows
        %sum1 = add %sum, %term : f32[8]
        yield carries(%sum1)
      } : f32[8]
      return %total
    }

After `simplify(sink_sums(before))`:

    func @f(%start: f32[8], %gs: f32[9, 32, 8]) {
      %zeros = constant <value = 0.0> : f32[32, 8]
      %rows = scan %t in 9 carries(%sum = %zeros) xs(%g = %gs) {
        %sum1 = add %sum, %g : f32[32, 8]                         // each row by itself
        yield carries(%sum1)
      } : f32[32, 8]
      %term = reduce %rows <kind = "sum", axes = [0]> : f32[8]
      %total = add %start, %term : f32[8]
      return %total
    }

These three ops are called *contractions* here. Backward loops are full of them:

    sum += reduce(x)            a bias's gradient      add up x, and reduce once afterwards
    sum += dot(h, g)            a weight's gradient    stack h and g, for one dot afterwards
    sum += scatter(i, rows)     a lookup's gradient    stack i and rows, for one scatter afterwards

They are all that ties the rows of a batch together. So once they have left, the backward loop of a
loop with independent rows has independent rows too, and a lookup's gradient does not cost a whole
table in each iteration. A contraction in a branch is first moved to just after that branch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch

from tritongrad.ir import Carry, Function, Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.recursion import deep
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.loops.batching import Batcher


def sink_sums(function: Function, sparse: Collection[int] = ()) -> Function:
    """sparse: the positions of results whose scatters must leave branches, even outside loops."""
    return _Sinker(function, sparse).function(function)


def added_terms(body: Region, carry: Carry) -> list[Value]:
    """The terms that `body` adds to `carry`, or none unless adding is all that it does with it."""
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


def _is_scatter_add(op: Op) -> bool:
    return op.name == "scatter" and op.attrs["mode"] == "add"


def _is_contraction(op: Op) -> bool:
    is_sum = op.name == "reduce" and op.attrs["kind"] == "sum"
    return is_sum or op.name == "dot" or _is_scatter_add(op)


def _additive_operands(op: Op, region: Region) -> Sequence[Value]:
    """The operands x for which the sum of `op(x)` over the iterations is `op(the sum of x)`."""
    if _is_scatter_add(op):
        return op.operands[:1]
    if has_trait(op, Trait.LINEAR):  # a mask or an index may differ between iterations
        return op.operands if all(x.dtype.is_floating_point for x in op.operands) else ()
    if op.name in ("mul", "div"):
        varying = [x for x in op.operands if x in region.defined and x.constant is None]
        is_scaling = len(varying) == 1 and (op.name == "mul" or varying[0] is op.operands[0])
        return varying if is_scaling else ()
    return ()


def _sinkable(region: Region) -> set[Value]:
    """The values of `region` that are contractions, or are additive in a sinkable value."""
    found: set[Value] = set()
    needs_stacks: set[Value] = set()  # the values that are sunk by stacking operands
    for op in region.ops:
        operands = _additive_operands(op, region)
        if op.name in ("dot", "scatter") or not needs_stacks.isdisjoint(operands):
            if op.name == "fence" and op.attrs["against"] == "sinking":
                continue  # the fence is there to bound memory
            needs_stacks.add(op.result)
        if _is_contraction(op) or not found.isdisjoint(operands):
            sizes_vary = not region.defined.isdisjoint([*op.sizes, *sizes_of(op.operands)])
            if not sizes_vary:
                found.add(op.result)
    return found


def _accumulated(function: Function, sparse: Collection[int]) -> set[Value]:
    """The values, at any depth, that some loop adds up or that a `sparse` result is a sum of."""

    def edges(region: Region) -> Iterator[tuple[Value, Value]]:
        for op in region.ops:
            if op.name == "cond":
                yield from ((result, source) for source, result in dataflow.data_edges(op))
            else:
                yield from ((op.result, x) for x in _additive_operands(op, region))

    ops = list(walk(function.ops))
    loops = [op for op in ops if isinstance(op, Loop)]
    terms = [x for loop in loops for carry in loop.carries for x in added_terms(loop.body, carry)]
    regions = [function, *(region for op in ops for region in op.regions)]
    seeds = [*terms, *(function.results[position] for position in sparse)]
    return dataflow.reachable((edge for region in regions for edge in edges(region)), seeds)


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
        return _sink_from_branches(new, [result in self.accumulated for result in op.results])


class _LoopSums:
    """Sinks the sums of one loop."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.sinkable = loop, _sinkable(loop.body)
        # A view is taken after the loop too, as its operand is often a tape, and stacked already.
        stacked = {y.item for y in loop.ys}
        self.batcher = Batcher(
            loop, lambda op: has_trait(op, Trait.VIEW) and op.result not in stacked
        )
        self.ops, self.carries = list(loop.body.ops), list(loop.carries)
        self.prologue: list[Op] = []

    def sink(self) -> dict[Value, Value]:
        """Emit the new loop and its epilogue. Returns what replaces each sunk carry's result."""
        loop, finals = self.loop, {}
        with build.block() as epilogue:
            for carry in loop.carries:
                terms = added_terms(loop.body, carry)
                if self.sinkable.isdisjoint(terms):
                    continue
                self.carries.remove(carry)
                total = build.total(self.total(term, term.dtype) for term in terms)
                finals[carry.final] = total if carry.init.constant == 0 else carry.init + total
                running_sums = dataflow.dependents(self.ops, [carry.current])
                self.ops = [op for op in self.ops if running_sums.isdisjoint(op.results)]
        new = loop.replace(carries=self.carries, ys=self.batcher.ys, ops=self.ops)
        build.insert(*self.prologue, new, *epilogue)
        return finals

    @deep
    def total(self, value: Value, dtype: torch.dtype) -> Value:
        """Emit the sum of `value` over all iterations, as a `dtype`."""
        if value.constant == 0:
            return build.zeros(value.type.with_dtype(dtype))
        if value not in self.sinkable:
            return build.cast(self.accumulate(value), dtype)
        op = value.op
        assert op
        with build.at(op.location):
            first, *others = op.operands
            if op.name == "dot":
                return build.cast(self.total_of_dot(*op.operands), dtype)
            if op.name == "scatter":
                table = self.total(first, first.dtype)
                rows, *indices = map(self.batcher.stack, others)
                return build.cast(build.scatter("add", table, rows, indices), dtype)
            if op.name == "cast":  # terms that each fit in float16 may have a sum that does not
                inner = torch.float32 if first.dtype == torch.float16 else first.dtype
                return build.cast(self.total(first, inner), dtype)
            additive = _additive_operands(op, self.loop.body)
            operands = [
                self.total(x, dtype) if x in additive else build.cast(_usable_outside(x), dtype)
                for x in op.operands
            ]
            total = build.one(op.name, operands, value.type.with_dtype(dtype), **op.attrs)
            if op.name in ("mul", "div") and not self.loop.always_runs:
                # With no iterations the sum must be 0, even if the factor is infinite.
                has_run = build.size(self.loop.trips) > 0
                total = build.select(build.broadcast(has_run, total.shape, ()), total, 0)
            return total

    def accumulate(self, value: Value) -> Value:
        """Give the loop a carry that adds up `value`, and return its final value."""
        wide = value.type.with_dtype(compute_dtype(value.dtype))
        name = value.name and f"{value.name}_sum"
        current, final = Value(wide, name), Value(wide, name)
        with build.block(self.prologue):
            init = build.zeros(wide)
        with build.block(self.ops):
            updated = current + build.cast(value, wide.dtype)
        self.carries.append(Carry(init, current, updated, final))
        return final

    def total_of_dot(self, a: Value, b: Value) -> Value:
        """Time joins the contracted axis: [T, M, K] by [T, K, N] becomes [M, T*K] by [T*K, N]."""
        batch_rank = a.rank - 2
        left_order = [*range(1, batch_rank + 1), 0, batch_rank + 2, batch_rank + 1]
        left = build.transpose(self.batcher.stack(a), left_order)  # [..., T, K, M]
        right = build.move_axis(self.batcher.stack(b), 0, batch_rank)  # [..., T, K, N]
        depth = self.loop.trips * a.shape[-1]
        left, right = (
            build.reshape(x, (*x.shape[:batch_rank], depth, x.shape[-1])) for x in (left, right)
        )
        return build.dot(build.move_axis(left, batch_rank, batch_rank + 1), right)


def _usable_outside(x: Value) -> Value:
    """`x` is defined outside the region, or else it is a constant, which is emitted again."""
    return x if x.constant is None else build.constant(x.constant, x.type)


def _sink_from_branches(cond: Op, is_accumulated: Sequence[bool]) -> list[Value]:
    """Move the contractions that a loop adds up to just after `cond`, where the loop sees them.

        y = cond p { dot(a, b) } { 0 }     becomes     a1, b1 = cond p { a, b } { 0, 0 }
                                                       y = dot(a1, b1)

    Each branch yields the operands of its own contractions, and zeros for those of the other.
    """
    tails = [_BranchTail(branch, is_accumulated) for branch in cond.regions]
    branches = [tail.rest_of_branch(tails) for tail in tails]
    outputs = iter(build.cond(cond.operands[0], *branches))
    results = [next(outputs) for _ in is_accumulated]
    moved = [tail.emit([next(outputs) for _ in tail.operands]) for tail in tails]
    for i, result in enumerate(results):
        if terms := [found[i] for found in moved if i in found]:
            if any(branch.results[i].constant != 0 for branch in branches):
                terms.append(result)
            results[i] = build.total(terms)
    return results


class _BranchTail:
    """The ops of a branch that lead from its contractions to its accumulated results.

    On operands of zero they give zeros, so they can also run when the branch is not taken. That is
    why a division is never one of them.
    """

    def __init__(self, branch: Region, is_accumulated: Sequence[bool]) -> None:
        sinkable = _sinkable(branch)
        pending = {x for i, x in enumerate(branch.results) if is_accumulated[i] and x in sinkable}
        self.ops: list[Op] = []
        for op in reversed(branch.ops):
            if not pending.isdisjoint(op.results) and op.name != "div":
                self.ops.insert(0, op)
                pending.update(x for x in _additive_operands(op, branch) if x in sinkable)
        values = {op.result for op in self.ops}
        inputs = dict.fromkeys(x for op in self.ops for x in op.operands if x not in values)
        self.zeros = [x for x in inputs if x.constant == 0]
        self.operands = [x for x in inputs if x.constant != 0]
        self.branch = branch
        self.moved = {
            i: x for i, x in enumerate(branch.results) if is_accumulated[i] and x in values
        }

    def rest_of_branch(self, tails: Sequence[_BranchTail]) -> Region:
        """The branch, yielding zeros for its moved results, and then every tail's operands."""
        with build.block(list(self.branch.ops)) as ops:
            results = [
                build.zeros(x.type) if i in self.moved else x
                for i, x in enumerate(self.branch.results)
            ]
            results += [
                x if tail is self else build.zeros(x.type) for tail in tails for x in tail.operands
            ]
        return Region((), ops, results)

    def emit(self, operands: Sequence[Value]) -> dict[int, Value]:
        """Emit the tail on `operands`. Returns the moved results, by position."""
        copy = Rewriter({x: _usable_outside(x) for x in self.zeros})
        copy.bind(self.operands, operands)
        copy.run(self.ops)
        return {i: copy[x] for i, x in self.moved.items()}

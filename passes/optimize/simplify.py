"""Peephole rewrites, common subexpressions, trivial control flow, then dead code."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence

import torch

from tritongrad.ir import Function, Loop, Op, Region, Size, Value, build
from tritongrad.ir.ops import ELEMENTWISE, can_fault
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize import peephole
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def simplify(function: Function) -> Function:
    return eliminate_dead_code(_Simplifier().function(function))


def _only_decides(cond: Op) -> bool:
    """Whether it is a test on scalars, as Python's `and` and `or` give, that is safe to do anyway.

    As a `select`, backward can work it out again, and so can the host.
    """

    def is_safe(op: Op) -> bool:
        is_scalar = op.name in (*ELEMENTWISE, "constant", "size") and not op.result.rank
        by_constant = op.name in ("quot", "rem") and op.operands[1].constant not in (None, 0, -1)
        return is_scalar and (by_constant or not can_fault(op))

    types = [(x.dtype, x.rank) for x in cond.results]
    ops = (op for branch in cond.regions for op in branch.ops)
    return types == [(torch.bool, 0)] and all(map(is_safe, ops))


class _Simplifier(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.computed: ChainMap[Hashable, Sequence[Value]] = ChainMap()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "cond" and (pred := self[op.operands[0]].constant) is not None:
            return self.inline(op.regions[0 if pred else 1])
        if op.name == "cond" and _only_decides(op):
            outcomes = [self.inline(branch)[0] for branch in op.regions]
            return [build.select(self[op.operands[0]], *outcomes)]
        if op.name == "check":
            return self.check(self.draft(op)[0])
        if not op.regions:
            return self.settle(self.draft(op)[0])
        outer = self.computed
        # What is marked for recomputation must not find its twin from the forward pass.
        self.computed = ChainMap() if op.name == "recompute" else outer.new_child()
        results = self.loop(op) if isinstance(op, Loop) else self.copy(op)
        self.computed = outer
        return results

    def region(self, old: Region) -> Region:
        self.computed = self.computed.new_child()
        new = super().region(old)
        self.computed = self.computed.parents
        return new

    def check(self, op: Op) -> Sequence[Value]:
        (condition,) = op.operands
        key = op.name, condition
        if not (condition.constant or 0 in condition.shape or key in self.computed):
            build.insert(op)
            self.computed[key] = ()
        return ()

    def settle(self, op: Op) -> Sequence[Value]:
        """Place an op whose operands are already simplified."""
        with build.block() as replacement:
            result = peephole.rewrite(op)
        if result is not None:
            self.run(replacement)
            return [self[result]]
        attrs = tuple(a if isinstance(a, Size) else repr(a) for a in op.attrs.values())
        key = op.name, *op.operands, attrs, *(result.type for result in op.results)
        if key not in self.computed or op.name == "parts":
            build.insert(op)
            self.computed[key] = op.results
        return self.computed[key]

    def loop(self, old: Loop) -> Sequence[Value]:
        if not old.count and self.dim(old.trips) == 0:
            stacks = [build.zeros(self.type(y.whole.type)) for y in old.ys]
            return [*self.values(carry.init for carry in old.carries), *stacks]
        # A carry that is passed on unchanged is a constant of the loop. A while keeps its first.
        fixed = [c for c in old.carries[bool(old.count) :] if c.next in (c.current, c.init)]
        for carry in fixed:
            self.bind([carry.current, carry.final], [self[carry.init]] * 2)
        old_results = old.results
        old = old.replace(carries=[carry for carry in old.carries if carry not in fixed])
        self.bind(old.results, self.copy(old))
        for y in old.ys:
            if scanned := [x.whole for x in old.xs if self[x.item] is self[y.item]]:
                self.mapping[y.whole] = self[scanned[0]]
        return self.values(old_results)

"""Peephole rewrites, common subexpression elimination, trivial control flow, then dead code.

Before:

    func @f(%x: f32[3]) {
      %one = constant <value = 1.0> : f32[3]
      %same = mul %x, %one : f32[3]
      %a = tanh %x : f32[3]
      %b = tanh %same : f32[3]
      %true = constant <value = true> : bool
      %y = cond %true {
        %sum = add %a, %b : f32[3]
        yield %sum
      } {
        yield %x
      } : f32[3]
      return %y
    }

After `simplify`:

    func @f(%x: f32[3]) {
      %a = tanh %x : f32[3]
      %y = add %a, %a : f32[3]
      return %y
    }

It also removes scans of length 0, carries that never change, and checks that cannot fail or that
repeat an earlier one. The rewrites of single ops are in `peephole`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence

import torch

from tritongrad.ir import Function, Loop, Op, Region, Size, Value, build
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize import peephole
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def simplify(function: Function) -> Function:
    return eliminate_dead_code(_Simplifier().function(function))


def _is_short_circuit(cond: Op) -> bool:
    """Whether `cond` computes one bool from scalars, and both of its branches are safe to run.

    Python's `and` and `or` are captured in that form. It is better as a `select`, which backward
    can recompute and the host can evaluate.
    """

    def is_safe(op: Op) -> bool:
        is_scalar = has_trait(op, Trait.ELEMENTWISE, Trait.GENERATOR) and not op.result.rank
        divides_safely = op.name in ("quot", "rem") and op.operands[1].constant not in (None, 0, -1)
        return is_scalar and (divides_safely or not can_fault(op))

    types = [(x.dtype, x.rank) for x in cond.results]
    ops = (op for branch in cond.regions for op in branch.ops)
    return types == [(torch.bool, 0)] and all(map(is_safe, ops))


class _Simplifier(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        # The results of each expression emitted so far, with one map for each open region.
        self.computed: ChainMap[Hashable, Sequence[Value]] = ChainMap()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "cond" and (pred := self[op.operands[0]].constant) is not None:
            return self.inline(op.regions[0 if pred else 1])
        if op.name == "cond" and _is_short_circuit(op):
            outcomes = [self.inline(branch)[0] for branch in op.regions]
            return [build.select(self[op.operands[0]], *outcomes)]
        if op.name == "check":
            return self.check(self.draft(op)[0])
        if not op.regions:
            return self.emit_simplest(self.draft(op)[0])
        outer = self.computed
        # A `recompute` region must not reuse a value from outside: that value would then be saved.
        is_recomputed = op.name in ("recompute", "checkpoint")
        self.computed = ChainMap() if is_recomputed else outer.new_child()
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
        always_passes = condition.constant or 0 in condition.shape
        if not always_passes and key not in self.computed:
            build.insert(op)
            self.computed[key] = ()
        return ()

    def emit_simplest(self, op: Op) -> Sequence[Value]:
        """Emit `op` unless a peephole rule or an earlier op gives its results.

        Its operands are already simplified.
        """
        with build.block() as replacement:
            result = peephole.rewrite(op)
        if result is not None:
            self.run(replacement)
            return [self[result]]
        # `repr` tells 0.0 from -0.0, and makes NaN equal to itself.
        attrs = tuple(a if isinstance(a, Size) else repr(a) for a in op.attrs.values())
        key = op.name, *op.operands, attrs, *(result.type for result in op.results)
        # Two `parts` ops look alike, but each counts the programs of its own kernel.
        if key not in self.computed or op.name == "parts":
            build.insert(op)
            self.computed[key] = op.results
        return self.computed[key]

    def loop(self, old: Loop) -> Sequence[Value]:
        if not old.count and self.dim(old.trips) == 0:
            stacks = [build.zeros(self.type(y.whole.type)) for y in old.ys]
            return [*self.values(carry.init for carry in old.carries), *stacks]
        # A carry that never changes is replaced by its initial value, unless it is the condition.
        removable = old.carries[1:] if old.count else old.carries
        invariant = [carry for carry in removable if carry.next in (carry.current, carry.init)]
        for carry in invariant:
            self.bind([carry.current, carry.final], [self[carry.init]] * 2)
        varying = [carry for carry in old.carries if carry not in invariant]
        self.copy_loop_parts(old, varying, old.xs, old.ys)
        for y in old.ys:  # stacking the items of one of the `xs` only copies it
            if scanned := [x.whole for x in old.xs if self[x.item] is self[y.item]]:
                self.mapping[y.whole] = self[scanned[0]]
        return self.values(old.results)

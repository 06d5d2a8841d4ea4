"""Branch melding: in a loop, do once the matmuls that both arms of a branch do.

Before:

    func @f(%flip: bool, %h0: f32[2, 4], %w: f32[4, 4]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %h1 = cond %flip {
          %back = neg %h : f32[2, 4]
          %a = dot %back, %w : f32[2, 4]
          %e = exp %a : f32[2, 4]
          yield %e
        } {
          %b = dot %h, %w : f32[2, 4]
          yield %b
        } : f32[2, 4]
        yield carries(%h1)
      } : f32[2, 4]
      return %last
    }

After `meld`:

    func @f(%flip: bool, %h0: f32[2, 4], %w: f32[4, 4]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %back = neg %h : f32[2, 4]
        %flips = broadcast %flip <axes = []> : bool[2, 4]
        %x = select %flips, %back, %h : f32[2, 4]
        %y = dot %x, %w : f32[2, 4]
        %e = cond %flip {
          %e1 = exp %y : f32[2, 4]
          yield %e1
        } {
          %zeros = constant <value = 0.0> : f32[2, 4]
          yield %zeros
        } : f32[2, 4]
        %flips1 = broadcast %flip <axes = []> : bool[2, 4]
        %h1 = select %flips1, %e, %y : f32[2, 4]
        yield carries(%h1)
      } : f32[2, 4]
      return %last
    }

Such arms come from a function that is called either directly or through a wrapper. Outside the
branch, the gradient of `%w` can leave the loop, and there is half as much code.

The two arms' ops are aligned as the lines of two files are. An aligned pair becomes one op, whose
operands are selected. The ops between two pairs stay in a branch, unless they can neither raise nor
turn a zero gradient into NaN.
"""

from __future__ import annotations

import difflib
import functools
import math
from collections.abc import Hashable, Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter

Pairs = list[tuple[int, int]]  # the positions, in each arm, of the ops that become one


def meld_branches(function: Function) -> Function:
    return _Melder().function(function)


def has_branches_to_meld(function: Function) -> bool:
    bodies = (op.body.ops for op in walk(function.ops) if isinstance(op, Loop))
    return any(op.name == "cond" and _aligned(op) for body in bodies for op in walk(body))


def _likeness(op: Op) -> Hashable:
    """Equal for two ops that differ only in their operands. Cheap ops are not worth aligning."""
    if op.regions or op.name == "extern" or len(op.results) != 1 or _is_free(op):
        return op
    return op.name, repr(op.attrs), op.result.type, *(x.type for x in op.operands)


def _is_free(op: Op) -> bool:
    return has_trait(op, Trait.VIEW, Trait.GENERATOR)


def _matmuls(arm: Region) -> int:
    return sum(op.name == "dot" for op in walk(arm.ops))


def _aligned(cond: Op) -> Pairs:
    """The ops to meld. There are none unless that takes every matmul out of the branch."""
    first, second = arms = cond.regions
    if not _matmuls(first) or _matmuls(first) != _matmuls(second):
        return []
    if any(not arm.defined.isdisjoint(sizes_of(arm.defined)) for arm in arms):
        return []

    def selects_a_table(a: Op, b: Op) -> bool:
        """Selecting between two weights would cost more than the op, on every iteration."""
        differing = ((x, y) for x, y in zip(a.operands, b.operands, strict=True) if x is not y)
        is_outer = any(x not in first.defined and y not in second.defined for x, y in differing)
        return is_outer and not has_trait(a, Trait.ELEMENTWISE)

    ones, others = ([*map(_likeness, arm.ops)] for arm in arms)
    blocks = difflib.SequenceMatcher(None, ones, others, autojunk=False).get_matching_blocks()
    pairs = [(i + k, j + k) for i, j, length in blocks for k in range(length)]
    pairs = [(i, j) for i, j in pairs if not selects_a_table(first.ops[i], second.ops[j])]
    return pairs if sum(first.ops[i].name == "dot" for i, _ in pairs) == _matmuls(first) else []


def _can_speculate(op: Op) -> bool:
    """Whether `op` cannot raise, and has a finite slope whatever its operands are."""
    if op.name == "mul":
        return any(x.constant is not None and math.isfinite(x.constant) for x in op.operands)
    is_linear = has_trait(op, Trait.LINEAR) and has_trait(op, Trait.ELEMENTWISE)
    return _is_free(op) or is_linear or op.name == "concat"


class _Melder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.depth = 0  # how many loops are around the op being visited

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "cond" and self.depth and (pairs := _aligned(op)):
            return self.meld(op, pairs)
        self.depth += isinstance(op, Loop)
        results = self.copy(op)
        self.depth -= isinstance(op, Loop)
        return results

    def meld(self, cond: Op, pairs: Pairs) -> list[Value]:
        (first, second), test = cond.regions, self[cond.operands[0]]

        def picked(if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
            return [
                x if x is y else build.select(build.broadcast(test, x.shape, ()), x, y)
                for x, y in zip(self.values(if_true), self.values(if_false), strict=True)
            ]

        start = other_start = 0
        for i, j in pairs:
            self.branch(cond, range(start, i), range(other_start, j))
            a, b = first.ops[i], second.ops[j]
            with build.at(a.location):
                operands, type = picked(a.operands, b.operands), self.type(a.result.type)
                result = build.one(a.name, operands, type, **self.attrs(a))
            self.bind([a.result, b.result], [result] * 2)
            start, other_start = i + 1, j + 1
        self.branch(cond, range(start, len(first.ops)), range(other_start, len(second.ops)))
        return picked(first.results, second.results)

    def branch(self, cond: Op, *spans: range) -> None:
        """Emit the ops of each arm that lie in its span. The other arm gives zeros for them."""
        gaps = [arm.ops[x.start : x.stop] for arm, x in zip(cond.regions, spans, strict=True)]
        if all(_can_speculate(op) for gap in gaps for op in gap):
            self.run([*gaps[0], *gaps[1]])
            return
        live = []
        for arm, gap, span in zip(cond.regions, gaps, spans, strict=True):
            later = {*arm.results, *(x for op in arm.ops[span.stop :] for x in op.reads)}
            live += [x for op in gap for x in op.results if x in later]

        def body(gap: Sequence[Op]) -> list[Value]:
            self.run(gap)
            own = {x for op in gap for x in op.results}
            return [self[x] if x in own else build.zeros(self.type(x.type)) for x in live]

        regions = [build.region(functools.partial(body, gap)) for gap in gaps]
        self.bind(live, build.cond(self[cond.operands[0]], *regions))

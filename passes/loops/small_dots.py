"""Write the smallest matmuls in a loop as an elementwise product and a sum.

Before:

    func @f(%h0: f32[64, 4], %w: f32[4, 4]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %h1 = dot %h, %w : f32[64, 4]
        yield carries(%h1)
      } : f32[64, 4]
      return %last
    }

After `small_dots`:

    func @f(%h0: f32[64, 4], %w: f32[4, 4]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %left = broadcast %h <axes = [0, 1]> : f32[64, 4, 4]
        %right = broadcast %w <axes = [1, 2]> : f32[64, 4, 4]
        %products = mul %left, %right : f32[64, 4, 4]
        %h1 = reduce %products <kind = "sum", axes = [1]> : f32[64, 4]
        yield carries(%h1)
      } : f32[64, 4]
      return %last
    }

A tensor core gains nothing on a 4 x 4 matrix, or on a matrix that changes in every iteration and is
multiplied by one vector. As elementwise work these fuse with their neighbours and keep their batch
axes. Their gradients are then summed in the loop, where a matmul's needs tapes of both operands.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tritongrad.ir import Function, Loop, Op, Value, build
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.loops.merge_batch_axes import merged_axes
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.tuning import Tuning


def expand_small_dots(function: Function, tuning: Tuning) -> Function:
    """`function` must be hoisted: every value that a loop defines is taken to vary."""
    varying = {x for op in walk(function.ops) if isinstance(op, Loop) for x in defined_in(op)}
    dots = (op for op in walk(function.ops) if op.name == "dot")
    small = {dot for dot in dots if _is_small(dot, varying, tuning.small_dot_side)}
    return simplify(_DotExpander(small).function(function)) if small else function


def _is_small(dot: Op, varying: Collection[Value], max_side: int) -> bool:
    a, b = dot.operands
    if dot.result not in varying or not a.dtype.is_floating_point:
        return False
    is_tiny = all(isinstance(side, int) and side <= max_side for side in b.shape[-2:])
    has_vector = 1 in (*a.shape[-2:], b.shape[-1])
    return is_tiny or (has_vector and a in varying and b in varying)


class _DotExpander(Rewriter):
    def __init__(self, small: Collection[Op]) -> None:
        super().__init__()
        self.small = small

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.small:
            return self.copy(op)
        a, b = self.values(op.operands)
        is_batched, type = a.rank > 2, self.type(op.result.type)
        # Split the batch axes that torch has merged for the matmul's sake.
        batch = merged_axes(a) or (is_batched and merged_axes(b)) or a.shape[:1]
        a = build.reshape(a, (*batch, *a.shape[1:]))
        b = build.reshape(b, (*batch, *b.shape[1:])) if is_batched else b
        a, b = (build.cast(x, compute_dtype(type.dtype)) for x in (a, b))
        shape, contracted = (*a.shape, b.shape[-1]), a.rank - 1
        left = build.spread(a, shape, [contracted + 1])
        right = build.broadcast(b, shape, [*range(b.rank - 2), contracted, contracted + 1])
        total = build.cast(build.reduce("sum", left * right, [contracted]), type.dtype)
        return [build.reshape(total, type.shape)]

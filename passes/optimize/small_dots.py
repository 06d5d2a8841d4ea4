"""Write a loop's smallest matmuls as products and sums.

A tensor core does nothing for a 4 x 4 matrix, or for a matrix that changes on every trip and meets
one vector. As elementwise work they fuse, keep their batch axes, and need no tapes for a gradient
that the library would compute.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tritongrad.ir import Function, Loop, Op, Value, build
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.optimize.rows import merged_axes
from tritongrad.passes.optimize.simplify import simplify

_SMALL_SIDE = 8


def expand_small_dots(function: Function) -> Function:
    """`function` is hoisted, so what its loops define varies from trip to trip."""
    varying = {x for op in walk(function.ops) if isinstance(op, Loop) for x in defined_in(op)}
    small = {op for op in walk(function.ops) if op.name == "dot" and _is_small(op, varying)}
    return simplify(_Expander(small).function(function)) if small else function


def _is_small(dot: Op, varying: Collection[Value]) -> bool:
    a, b = dot.operands
    if dot.result not in varying or not a.dtype.is_floating_point:
        return False
    is_tiny = all(isinstance(side, int) and side <= _SMALL_SIDE for side in b.shape[-2:])
    return is_tiny or (a in varying and b in varying and 1 in (*a.shape[-2:], b.shape[-1]))


class _Expander(Rewriter):
    def __init__(self, small: Collection[Op]) -> None:
        super().__init__()
        self.small = small

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.small:
            return self.copy(op)
        a, b = self.values(op.operands)
        is_batched, type = a.rank > 2, self.type(op.result.type)
        rows = merged_axes(a) or (is_batched and merged_axes(b)) or a.shape[:1]
        a = build.reshape(a, (*rows, *a.shape[1:]))
        b = build.reshape(b, (*rows, *b.shape[1:])) if is_batched else b
        a, b = (build.cast(x, compute_dtype(type.dtype)) for x in (a, b))
        shape, inner = (*a.shape, b.shape[-1]), a.rank - 1
        left = build.spread(a, shape, [inner + 1])
        right = build.broadcast(b, shape, [*range(b.rank - 2), inner, inner + 1])
        total = build.cast(build.reduce("sum", left * right, [inner]), type.dtype)
        return [build.reshape(total, type.shape)]

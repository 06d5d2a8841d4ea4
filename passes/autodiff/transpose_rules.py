"""The transpose of each linear primitive, and the order in which to take them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from tritongrad.ir import Op, Value, build
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype


def pull_back(op: Op, position: int, g: Value, copied: Rewriter) -> Value:
    """The gradient of the operand at `position`. `copied` maps the values that are not linear."""
    xs, attrs = copied.values(op.operands), op.attrs
    type = copied.type(op.operands[position].type)
    match op.name:
        case "add" | "copy" | "fence":
            return g
        case "neg":
            return -g
        case "mul":
            return g * xs[1 - position]
        case "div":
            return g / xs[1]
        case "select":
            return build.select(xs[0], g, 0) if position == 1 else build.select(xs[0], 0, g)
        case "cast":
            return build.cast(g, type.dtype)
        case "broadcast":
            repeated = set(range(g.rank)) - set(attrs["axes"])
            total = build.reduce("sum", build.cast(g, compute_dtype(g.dtype)), repeated)
            return build.cast(total, g.dtype)
        case "reduce":
            return build.spread(g, type.shape, attrs["axes"])
        case "transpose":
            return build.untranspose(g, attrs["order"])
        case "reshape":
            return build.reshape(g, type.shape)
        case "flip":
            return build.flip(g, attrs["axis"])
        case "dot":
            other = build.move_axis(xs[1 - position], g.rank - 2, g.rank - 1)
            return build.dot(other, g) if position else build.dot(g, other)
        case "scatter" if position == 1:
            return build.gather(g, xs[2:])
        case "scatter" if attrs["mode"] == "set":  # what was overwritten has no effect
            return build.scatter("set", g, build.zeros(copied.type(op.operands[1].type)), xs[2:])
        case "scatter":
            return g
    raise AssertionError(f"{op.name} is not linear")


def backwards(
    ops: Sequence[Op],
    linear: Collection[Value],
    is_weight: Callable[[Value], bool],
    weights_first: bool,
) -> list[Op]:
    """`ops` in reverse, with each matmul's two gradients in the order that was asked for."""
    ordered = list(reversed(ops))
    for i, (right, left) in enumerate(itertools.pairwise(ordered[:])):
        # Linearizing a @ b leaves da @ b, and then a @ db.
        pattern = [x in linear for x in (*left.operands, *right.operands)]
        if (
            left.name == right.name == "dot"
            and pattern == [True, False, False, True]
            and left.result not in right.operands
            and ordered[i] is right
        ):
            is_left = is_weight(left.operands[0]) and not is_weight(right.operands[1])
            ordered[i : i + 2] = (left, right) if is_left == weights_first else (right, left)
    return ordered

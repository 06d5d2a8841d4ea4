"""The order in which backward computes the two gradients of a matmul.

Linearizing `y = x @ w` gives `d_x @ w` and then `x @ d_w`. In plain reverse order, the gradient of
the right operand would always come first. `tritongrad.gradients` lets the caller choose whether the
weight's gradient does, on whichever side the weight is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from tritongrad.ir import Op, Value


def backward_order(
    ops: Sequence[Op],
    linear: Collection[Value],
    is_weight: Callable[[Value], bool],
    weights_first: bool,
) -> list[Op]:
    """`ops` in reverse, except that the two halves of a matmul's derivative may be swapped."""
    ordered = list(reversed(ops))
    for i, (right, left) in enumerate(itertools.pairwise(ordered[:])):
        if ordered[i] is right and _are_halves(left, right, linear):
            weight_is_left = is_weight(left.operands[0]) and not is_weight(right.operands[1])
            ordered[i : i + 2] = (left, right) if weight_is_left == weights_first else (right, left)
    return ordered


def _are_halves(left: Op, right: Op, linear: Collection[Value]) -> bool:
    """Whether the two ops are `d_a @ b` and `a @ d_b`, and can run in either order."""
    return (
        left.name == right.name == "dot"
        and [x in linear for x in (*left.operands, *right.operands)] == [True, False, False, True]
        and left.result not in right.operands
    )

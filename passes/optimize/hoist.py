"""Loop-invariant code motion: compute once, before a loop, what is the same in every iteration.

Before:

    func @f(%h0: f32, %w: f32) {
      %last = scan %t in 9 carries(%h = %h0) {
        %rate = exp %w : f32
        %h1 = mul %h, %rate : f32
        yield carries(%h1)
      } : f32
      return %last
    }

After `hoist`:

    func @f(%h0: f32, %w: f32) {
      %rate = exp %w : f32
      %last = scan %t in 9 carries(%h = %h0) {
        %h1 = mul %h, %rate : f32
        yield carries(%h1)
      } : f32
      return %last
    }

A branch, or a loop that may have no iterations, needs more care. An op that leaves it runs even
where the program did not run it. That op could raise an error. And its gradient, which is zero,
could meet an infinite slope and become NaN. So before autodiff only views, casts and constants
leave such a loop, and only views and casts leave a branch. After autodiff, every op that cannot
raise leaves the loop:

Before:

    func @f(%n: i64, %w: f32) {
      %ys = scan %t in %n {
        %y = log %w : f32
        yield ys(%y)
      } : f32[%n]
      return %ys
    }

After `hoist_speculatively`:

    func @f(%n: i64, %w: f32) {
      %y = log %w : f32
      %ys = scan %t in %n {
        yield ys(%y)
      } : f32[%n]
      return %ys
    }
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter


def hoist_invariants(function: Function, *, differentiated: bool = False) -> Function:
    """differentiated: no gradient will be taken of the result, so more can be hoisted."""
    return _Hoister(differentiated).function(function)


def split_invariant(
    ops: Sequence[Op], varying: Iterable[Value], movable: Callable[[Op], bool]
) -> tuple[list[Op], list[Op]]:
    """Split `ops` into the movable ones that do not depend on `varying`, and the rest."""
    pinned = set(varying)
    moved, kept = [], []
    for op in ops:
        if pinned.isdisjoint(op.reads) and movable(op):
            moved.append(op)
        else:
            kept.append(op)
            pinned.update(op.results)
    return moved, kept


def _only_moves_data(op: Op) -> bool:
    """Whether `op` cannot raise and has no slope that could be infinite."""
    return has_trait(op, Trait.VIEW) or op.name in ("cast", "stop_gradient")


def _has_users_backward(op: Op) -> bool:
    """Whether `op` is, or contains, a `torch.autograd.Function`.

    Its backward need not be linear (it may clip, say). So it must be called on each iteration's
    gradient, and not once on their sum, as it would be outside the loop.
    """
    return any(x.name == "custom_gradient" and "function" in x.attrs for x in walk([op]))


class _Hoister(Rewriter):
    def __init__(self, differentiated: bool) -> None:
        super().__init__()
        self.differentiated = differentiated

    def can_leave(self, op: Op, loop: Loop) -> bool:
        if loop.always_runs:
            return not _has_users_backward(op)
        if self.differentiated:
            return not can_fault(op)
        return _only_moves_data(op) or has_trait(op, Trait.GENERATOR)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) and op.name != "cond":
            return self.copy(op)
        new, results = self.draft(op)
        if isinstance(new, Loop):
            body = new.body
            moved, kept = split_invariant(body.ops, body.params, lambda x: self.can_leave(x, new))
            build.insert(*moved, new.replace(ops=kept))
            return results
        branches = []
        for branch in new.regions:
            moved, kept = split_invariant(branch.ops, (), _only_moves_data)
            build.insert(*moved)
            branches.append(Region((), kept, branch.results))
        return build.cond(new.operands[0], *branches)

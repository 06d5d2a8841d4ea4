"""Move what is the same on every trip out of its loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import GENERATORS, VIEWS, can_fault
from tritongrad.ir.rewrite import Rewriter


def hoist_invariants(function: Function, *, differentiated: bool = False) -> Function:
    """Once a program is `differentiated`, more may leave a loop that might not run."""
    return _Hoister(differentiated).function(function)


def split_invariant(
    ops: Sequence[Op], varying: Iterable[Value], movable: Callable[[Op], bool]
) -> tuple[list[Op], list[Op]]:
    """The movable ops that do not depend on `varying`, and the rest."""
    pinned = set(varying)
    moved, kept = [], []
    for op in ops:
        if pinned.isdisjoint(op.reads) and movable(op):
            moved.append(op)
        else:
            kept.append(op)
            pinned.update(op.results)
    return moved, kept


def _is_view(op: Op) -> bool:
    """Safe to lift out of code that may not run.

    Anything else could fault, or turn the zero gradient of code that never ran into 0 * inf.
    """
    return op.name in VIEWS or op.name in ("cast", "stop_gradient")


def _may_run_once(op: Op) -> bool:
    """A user's backward need not be linear, so it must get each trip's gradient, not their sum."""
    return not any("function" in inner.attrs for inner in walk([op]))


class _Hoister(Rewriter):
    def __init__(self, differentiated: bool) -> None:
        super().__init__()
        self.differentiated = differentiated

    def is_speculable(self, op: Op) -> bool:
        return not can_fault(op) if self.differentiated else _is_view(op) or op.name in GENERATORS

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) and op.name != "cond":
            return self.copy(op)
        new, results = self.draft(op)
        if isinstance(new, Loop):
            moved, kept = split_invariant(
                new.body.ops,
                new.body.params,
                lambda inner: (
                    _may_run_once(inner) if new.always_runs else self.is_speculable(inner)
                ),
            )
            build.insert(*moved, new.replace(ops=kept))
            return results
        branches = []
        for branch in new.regions:
            moved, kept = split_invariant(branch.ops, (), _is_view)
            build.insert(*moved)
            branches.append(Region((), kept, branch.results))
        return build.cond(new.operands[0], *branches)

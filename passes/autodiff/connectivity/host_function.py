"""Split off the results of a function that follow from its sizes alone, for the host to compute.

    n, y, word = while (...) { ...; word = word | 1 }

becomes, for the host, which has read the trip count n anyway,

    word = scan n times { word = word | 1 }
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Value, build
from tritongrad.ir.interpreter import scalars
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def split_off_for_host(function: Function, first: int) -> tuple[Function, list[Value]] | None:
    """A function of scalars for the results from position `first` on. None if they need tensors.

    Also returns its arguments: sizes that are parameters of `function`, or that it computes.
    """
    sizes = {x for op in walk(function.ops) for x in op.sizes}
    sizes.update(op.count for op in function.ops if isinstance(op, Loop) and op.count)
    given = [x for x in function.params if x in sizes]
    known = set(given)
    for op in function.ops:
        if scalars.is_scalar(op) and known.issuperset(op.reads):
            known.update(op.results)
        else:
            from_device = [x for x in op.results if x in sizes]
            given += from_device
            known.update(from_device)
    copy = _WithGivenSizes({x: Value(x.type) for x in given})
    with build.block() as ops:
        copy.run(function.ops)
    host = eliminate_dead_code(Function((), ops, copy.values(function.results[first:])))
    needs = [x for x in given if copy.given[x] in host.captures]
    if len(needs) < len(host.captures) or not all(map(scalars.is_scalar, host.ops)):
        return None
    return Function(copy.values(needs), host.ops, host.results), needs


class _WithGivenSizes(Rewriter):
    """Copies ops with some sizes replaced. A `while` whose trip count is given becomes a scan."""

    def __init__(self, given: dict[Value, Value]) -> None:
        super().__init__(given)
        self.given = given

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.results:  # a check, which the original function still makes
            return ()
        if has_trait(op, Trait.YIELDS) and not has_trait(op, Trait.CONTROL_FLOW):
            results = self.inline(op.regions[0])
        elif isinstance(op, Loop) and op.count in self.given:
            loop = self.open_loop(op, self.dim(op.trips))
            with build.block(loop.ops):
                self.run(op.body.ops)
            results = self.close_loop(op, loop)
        else:
            results = [*self.copy(op)]
        return [self.given.get(old, new) for old, new in zip(op.results, results, strict=True)]

"""The passes between linearizing and transposing, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritongrad.ir import Function, Size, Value, build, dims, flow
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.ops import VIEWS
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX
from tritongrad.passes.autodiff.accumulators import insert_accumulators
from tritongrad.passes.autodiff.disconnect import disconnect_recompute
from tritongrad.passes.autodiff.partition import partition


@dataclass(frozen=True)
class Linearized:
    forward: Function  # (params) -> (results, residuals)
    linear: Function  # (residuals, tangents of the chosen params) -> (tangents of `active`)
    active: Sequence[int]  # positions among the results
    result_count: int

    @property
    def residuals(self) -> Sequence[Value]:
        return self.forward.results[self.result_count :]

    def spared(self, given: Sequence[bool]) -> list[int] | None:
        """The residuals of the results whose gradients share no op with those of the `given`.

        It is None if there are no such results. Views and casts do not count, as they save nothing.
        """
        linear, count = self.linear, len(self.residuals)
        tangents = dict(zip(self.active, linear.results, strict=True))
        if all(given[i] for i in tangents):
            return None
        live = flow.live(linear.ops, [x for i, x in tangents.items() if given[i]])
        passed = flow.dependents(linear.ops, linear.params[count:]) & live
        work = [x for x in passed if x.op and x.op.name not in (*VIEWS, "cast")]
        shared = flow.dependents(linear.ops, work)
        others = [x for i, x in tangents.items() if not given[i] and x not in shared]
        needed = flow.live(linear.ops, others) | {*sizes_of(linear.params)}
        return [k for k, x in enumerate(linear.params[:count]) if x in needed] if others else None

    def open_axes(self, backward: Function) -> list[tuple[int, int]]:
        """Each (cotangent, axis) whose size the data decides."""
        count = len(self.residuals)
        pairs = zip(backward.params, self.residuals, strict=False)
        given = {param for param, residual in pairs if residual in self.forward.params}
        return [
            (i, axis)
            for i, seed in enumerate(backward.params[count:])
            for axis, size in enumerate(seed.shape)
            if not given.issuperset(dims.symbols(size))
        ]

    def from_inputs(self, backward: Function) -> Function:
        """(params, sizes of the `open_axes`, cotangents) -> gradients.

        Unlike `backward`, it hides nothing in a tape.
        """
        forward, count = Rewriter(), len(self.residuals)
        params = forward.parameters(self.forward.params)
        sizes = {place: Value(INDEX, "n") for place in self.open_axes(backward)}
        with build.block() as ops:
            forward.run(self.forward.ops)
            rest = Rewriter(
                dict(zip(backward.params, forward.values(self.residuals), strict=False))
            )
            seeds = []
            for i, old in enumerate(backward.params[count:]):
                shape = rest.type(old.type).shape
                given = (
                    Size.of(sizes[i, a]) if (i, a) in sizes else n for a, n in enumerate(shape)
                )
                seeds.append(seed := Value(old.type.with_shape(given), old.name))
                for axis, size in enumerate(shape):  # the two sizes are equal, but not known to be
                    seed = build.narrow(seed, axis, 0, size)
                rest.bind([old], [seed])
            rest.run(backward.ops)
        params += [*sizes.values(), *seeds]
        return Function(params, ops, rest.values(backward.results), "gradient")


def separate(
    function: Function,
    param_count: int,
    result_count: int,
    active: Sequence[int],
    after: Callable[[str, Function], Function] = lambda name, function: function,
) -> Linearized:
    """`function` is linearized, and the counts are those of its primal part."""
    function = after("disconnect_recompute", disconnect_recompute(function, param_count))
    function = after("insert_accumulators", insert_accumulators(function, param_count))
    forward, linear = partition(function, param_count, result_count)
    return Linearized(after("forward", forward), after("linear", linear), active, result_count)

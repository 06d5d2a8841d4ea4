"""The passes between linearizing and transposing, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritongrad.ir import Function, Value, build
from tritongrad.ir.rewrite import Rewriter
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

    def from_inputs(self, backward: Function) -> Function:
        """(params, cotangents) -> gradients. Unlike `backward`, it hides nothing in a tape."""
        forward = Rewriter()
        params = forward.parameters(self.forward.params)
        seeds = [Value(x.type, x.name) for x in backward.params[len(self.residuals) :]]
        with build.block() as ops:
            forward.run(self.forward.ops)
            gradients = Rewriter().inline(backward, [*forward.values(self.residuals), *seeds])
        return Function([*params, *seeds], ops, gradients, "gradient")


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

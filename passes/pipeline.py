"""The order of the passes, and the manager that verifies and records each one's output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritongrad.ir import Function, Value, VerifyError, build, verify
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff.accumulators import insert_accumulators
from tritongrad.passes.autodiff.disconnect import disconnect_recompute
from tritongrad.passes.autodiff.linearize import ExternRule, linearize
from tritongrad.passes.autodiff.partition import partition
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.markers import strip_markers
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sink import sink_sums


@dataclass(frozen=True)
class Linearized:
    forward: Function  # (params) -> (results, residuals)
    linear: Function  # (residuals, tangents of the chosen params) -> (tangents of `active`)
    active: Sequence[int]  # positions among the results
    result_count: int

    @property
    def residuals(self) -> Sequence[Value]:
        return self.forward.results[self.result_count :]


@dataclass(frozen=True)
class PassManager:
    observe: Callable[[str, Function], None] = lambda name, function: None

    def after(self, name: str, function: Function) -> Function:
        try:
            verify(function)
        except VerifyError as error:
            error.add_note(f"The {name} pass made this IR. That is a bug in tritongrad.")
            raise
        self.observe(name, function)
        return function

    def prepare(self, function: Function) -> Function:
        function = self.after("simplify", simplify(self.after("capture", function)))
        return self.after("hoist", hoist_invariants(function))

    def differentiate(self, function: Function, wrt: Sequence[int], rule: ExternRule) -> Linearized:
        params, results = len(function.params), len(function.results)
        function, active = linearize(function, wrt, rule)
        function = self.after("linearize", simplify(function))
        function = self.after("disconnect_recompute", disconnect_recompute(function, params))
        function = self.after("insert_accumulators", insert_accumulators(function, params))
        forward, linear = partition(function, params, results)
        return Linearized(
            self.after("forward", forward), self.after("linear", linear), active, results
        )

    def backward(self, linearized: Linearized, given: Sequence[bool]) -> tuple[Function, list[int]]:
        """See `transpose`. `given` has an entry for each active result."""
        function, reached = transpose(linearized.linear, len(linearized.residuals), given)
        return self.after("transpose", function), reached

    def optimize(self, function: Function) -> Function:
        """What is left to do for a function that will not be differentiated."""
        function = self.after(f"{function.name}.strip_markers", simplify(strip_markers(function)))
        function = self.after(f"{function.name}.sink_sums", simplify(sink_sums(function)))
        function = simplify(hoist_invariants(function, differentiated=True))
        return self.after(f"{function.name}.hoist", function)


def from_inputs(linearized: Linearized, backward: Function) -> Function:
    """(params, cotangents) -> gradients. Unlike `backward`, it can be differentiated in full."""
    forward = Rewriter()
    params = forward.parameters(linearized.forward.params)
    seeds = [Value(x.type, x.name) for x in backward.params[len(linearized.residuals) :]]
    with build.block() as ops:
        forward.run(linearized.forward.ops)
        gradients = Rewriter().inline(backward, [*forward.values(linearized.residuals), *seeds])
    return Function([*params, *seeds], ops, gradients, "gradient")

"""Cut a linearized program in two, at the values that are cheapest to keep.

forward: (params) -> (results, residuals)
linear:  (residuals, tangents) -> (tangents of the results)
"""

from __future__ import annotations

from tritongrad.ir import Function, Region, Value, build, flow
from tritongrad.ir.nodes import sizes_of
from tritongrad.passes.autodiff import residuals
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def partition(
    function: Function, primal_count: int, result_count: int
) -> tuple[Function, Function]:
    """`function` has had its accumulators inserted; the counts are those of its primal part."""
    params, tangents = function.params[:primal_count], function.params[primal_count:]
    is_linear = flow.dependents(function.ops, tangents)
    primal = [op for op in function.ops if is_linear.isdisjoint(op.results)]
    linear = [op for op in function.ops if not is_linear.isdisjoint(op.results)]
    body = Region(tangents, linear, function.results[result_count:])

    saved = residuals.choose(primal, body.captures, state=params, stored=params)
    saved = list(dict.fromkeys([*sizes_of([*saved, *tangents]), *saved]))

    copies: dict[Value, Value] = {}
    replay = residuals.Replay(copies)
    copies.update(zip(saved, replay.parameters(saved), strict=True))
    linear_params = [*copies.values(), *replay.parameters(tangents)]
    with build.block() as ops:
        replay.recompute(primal, body.captures)
        replay.run(linear)
    forward = Function(params, primal, [*function.results[:result_count], *saved], "forward")
    backward = Function(linear_params, ops, replay.values(body.results), "linear")
    return eliminate_dead_code(forward), eliminate_dead_code(backward)

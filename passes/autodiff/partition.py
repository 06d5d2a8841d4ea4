"""Cut an unzipped function in two: the forward pass, and the linear function of the tangents.

Before:

    func @f(%x: f32[4], %w: f32[4], %d_x: f32[4]) {
      %a = mul %x, %w : f32[4]
      %y = sin %a : f32[4]
      %slope = cos %a : f32[4]
      %d_a = mul %d_x, %w : f32[4]
      %d_y = mul %d_a, %slope : f32[4]
      return %y, %d_y
    }

After `partition(before, primal_count=2, result_count=1)`:

    func @forward(%x: f32[4], %w: f32[4]) {
      %a = mul %x, %w : f32[4]
      %y = sin %a : f32[4]
      return %y, %x, %w        // the result, then the residuals
    }
    func @linear(%x: f32[4], %w: f32[4], %d_x: f32[4]) {
      %a = mul %x, %w : f32[4]
      %slope = cos %a : f32[4]
      %d_a = mul %d_x, %w : f32[4]
      %d_y = mul %d_a, %slope : f32[4]
      return %d_y
    }

The residuals are the values that forward saves for the linear function. `save_or_recompute`
chooses them. Here the parameters exist anyway, so nothing new is saved and %slope is recomputed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tritongrad.ir import Function, Op, Region, Size, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX
from tritongrad.passes.autodiff import save_or_recompute
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def partition(
    function: Function, primal_count: int, result_count: int
) -> tuple[Function, Function]:
    """The forward and the linear function.

    The first `primal_count` parameters and `result_count` results of `function` are values, and
    the others are tangents.
    """
    params, tangents = function.params[:primal_count], function.params[primal_count:]
    linear_values = dataflow.dependents(function.ops, tangents)
    primal = [op for op in function.ops if linear_values.isdisjoint(op.results)]
    linear = [op for op in function.ops if not linear_values.isdisjoint(op.results)]
    body = Region(tangents, linear, function.results[result_count:])

    saved = save_or_recompute.choose(primal, body.captures, state=params, stored=params)
    sizes = sizes_of([*saved, *tangents, *body.results])
    saved = list(dict.fromkeys([*sizes, *saved]))  # sizes come first

    copies: dict[Value, Value] = {}
    replay = save_or_recompute.Replay(copies)
    copies.update(zip(saved, replay.parameters(saved), strict=True))
    linear_params = [*copies.values(), *replay.parameters(tangents)]
    with build.block() as ops:
        replay.recompute(primal, body.captures)
        replay.run(linear)
    forward = Function(params, primal, [*function.results[:result_count], *saved], "forward")
    derivative = Function(linear_params, ops, replay.values(body.results), "linear")
    return eliminate_dead_code(forward), eliminate_dead_code(derivative)


def _saves_nothing(op: Op) -> bool:
    return has_trait(op, Trait.VIEW) or op.name == "cast"


@dataclass(frozen=True)
class Linearized:
    """The two halves of a partitioned function. Transposing `linear` gives its backward pass."""

    forward: Function  # (params) -> (results, residuals)
    linear: Function  # (residuals, tangents of the chosen params) -> (tangents of `active`)
    active: Sequence[int]  # the positions of the results that have a tangent
    result_count: int
    # If this one has `shifted_tapes`: the same without them, which may be differentiated again.
    unshifted: Linearized | None = None

    @property
    def residuals(self) -> Sequence[Value]:
        return self.forward.results[self.result_count :]

    def residuals_to_keep(self, given: Sequence[bool]) -> list[int] | None:
        """The residuals that a backward from only the `given` results must not free.

        Eager autograd frees the saved tensors of the ops that it has run, and no others. So a
        result whose gradient shares no op with theirs can still be differentiated afterwards.
        Views and casts do not count as shared, as they save nothing. Returns the positions of the
        residuals that such results need, or None if there is no such result.
        """
        linear, count = self.linear, len(self.residuals)
        tangents = dict(zip(self.active, linear.results, strict=True))
        if all(given[i] for i in tangents):
            return None
        live = dataflow.live(linear.ops, [x for i, x in tangents.items() if given[i]])
        visited = dataflow.dependents(linear.ops, linear.params[count:]) & live
        freed = [x for x in visited if x.op and not _saves_nothing(x.op)]
        needs_freed = dataflow.dependents(linear.ops, freed)
        others = [x for i, x in tangents.items() if not given[i] and x not in needs_freed]
        if not others:
            return None
        needed = dataflow.live(linear.ops, others) | {*sizes_of(linear.params)}
        return [k for k, x in enumerate(linear.params[:count]) if x in needed]

    def data_dependent_axes(self, backward: Function) -> list[tuple[int, int]]:
        """Each (cotangent, axis) of `backward` whose size is not known from the parameters alone.

        An example is the first axis of what a `while` has stacked.
        """
        count = len(self.residuals)
        pairs = zip(backward.params, self.residuals, strict=False)
        known = {param for param, residual in pairs if residual in self.forward.params}
        return [
            (i, axis)
            for i, cotangent in enumerate(backward.params[count:])
            for axis, size in enumerate(cotangent.shape)
            if not known.issuperset(dims.symbols(size))
        ]

    def backward_from_inputs(self, backward: Function) -> Function:
        """Forward and `backward` as one function, for taking a higher derivative.

            (params, sizes of the `data_dependent_axes`, cotangents) -> gradients

        Differentiating `backward` alone would miss how its residuals depend on the parameters.
        """
        forward, count = Rewriter(), len(self.residuals)
        params = forward.parameters(self.forward.params)
        sizes = {place: Value(INDEX, "n") for place in self.data_dependent_axes(backward)}
        with build.block() as ops:
            forward.run(self.forward.ops)
            residuals = forward.values(self.residuals)
            rest = Rewriter(dict(zip(backward.params, residuals, strict=False)))
            cotangents = []
            for i, old in enumerate(backward.params[count:]):
                shape = rest.type(old.type).shape
                declared = (
                    Size.of(sizes[i, a]) if (i, a) in sizes else n for a, n in enumerate(shape)
                )
                cotangent = Value(old.type.with_shape(declared), old.name)
                cotangents.append(cotangent)
                # The declared and the computed size are equal, but their types differ.
                for axis, size in enumerate(shape):
                    cotangent = build.narrow(cotangent, axis, 0, size)
                rest.bind([old], [cotangent])
            rest.run(backward.ops)
        params += [*sizes.values(), *cotangents]
        return Function(params, ops, rest.values(backward.results), "gradient")

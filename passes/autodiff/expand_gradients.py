"""Replace each `gradients` op, a request for gradients in mid-program, with their computation.

Before:

    func @f(%x: f32, %seed: f32) {
      %y = exp %x : f32
      %g = gradients %y, %seed, %x
          <ys = [$0], seeds = [$1], wrt = [$2], stops = [], group = 8, weights_first = true> : f32
      return %g
    }

After `expand_gradients`:

    func @f(%x: f32, %seed: f32) {
      %y = exp %x : f32
      %d_x = mul %seed, %y : f32
      %g = identity %d_x : f32      // so that %g is a value of its own
      return %g
    }

The ops between `wrt` and `ys` go through the usual steps: linearize, unzip, partition, transpose.
Requests are expanded innermost and earliest first. Each gets its own loops and tapes, so two
requests never share an accumulator. The output is ordinary IR, which a later request, or the
function's own backward pass, can differentiate again.

This runs before `simplify`, which would merge equal values that a request tells apart.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import Request
from tritongrad.ir.extern import Pullback
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff.disconnect_recompute import disconnect_recompute
from tritongrad.passes.autodiff.linearize import ExternRule, Linearizer, has_zero_slope
from tritongrad.passes.autodiff.partition import partition
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.passes.autodiff.unzip import unzip
from tritongrad.passes.optimize.simplify import simplify


def has_gradient_requests(function: Function) -> bool:
    return any(op.name == "gradients" for op in walk(function.ops))


def expand_gradients(function: Function, extern_rule: ExternRule) -> Function:
    return _RequestExpander(extern_rule).function(function)


def with_requests_expanded(extern_rule: ExternRule) -> ExternRule:
    """The same rule, for one whose pullbacks may ask for gradients themselves."""

    def expanded(pullback: Pullback) -> Pullback:
        if not has_gradient_requests(pullback.function):
            return pullback
        return pullback._replace(function=expand_gradients(pullback.function, extern_rule))

    return lambda op, active: [*map(expanded, extern_rule(op, active))]


class _RequestExpander(Rewriter):
    def __init__(self, extern_rule: ExternRule) -> None:
        super().__init__()
        self.extern_rule = extern_rule

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "gradients":
            return self.copy(op)
        old = Request.of(op)
        request = type(old)(*map(self.values, old))
        jvp = _RequestLinearizer(request, self.extern_rule)
        if request.is_forward:
            return self.tangents(jvp)
        body, seeds = jvp.body()

        # Make it a function of its own, whose first parameters are the outer values that it reads.
        sizes = sizes_of([*body.captures, *body.params])
        primals = [x for x in dict.fromkeys([*sizes, *body.captures]) if x not in body.params]
        function = Rewriter().function(Function([*primals, *body.params], body.ops, body.results))
        count = len(primals)
        function = unzip(disconnect_recompute(simplify(function), count), count)
        forward, linear = partition(function, count, result_count=0)
        backward, reached = transpose(
            linear,
            len(forward.results),
            [True] * len(seeds),
            group=op.attrs["group"],
            weights_first=op.attrs["weights_first"],
            zero_means_unused=op.attrs.get("zero_means_unused", False),
        )

        residuals = Rewriter().inline(forward, primals)
        found = Rewriter().inline(backward, [*residuals, *seeds])
        gradients = {jvp.wrt[i]: gradient for i, gradient in zip(reached, found, strict=True)}
        # Each result must be a distinct value: a later request may differentiate by one of them.
        return [build.identity(gradients.get(x) or build.zeros(x.type)) for x in request.wrt]

    def tangents(self, jvp: _RequestLinearizer) -> list[Value]:
        """Answer a request in forward mode. The derivative of an extern is a further request."""
        request = jvp.request
        jvp.perturbations = dict(zip(request.wrt, request.seeds, strict=True))
        with build.block() as ops:
            jvp.linearize_path()
            region = Region((), ops, [*map(jvp.tangent_or_zeros, request.ys)])
        return [*map(build.identity, _RequestExpander(self.extern_rule).inline(region))]


class _RequestLinearizer(Linearizer):
    """Linearizes the ops between a request's `wrt` and its `ys`, which are already in the program.

    The tangents read the existing values. Only ops with a region are run again.
    """

    def __init__(self, request: Request, extern_rule: ExternRule) -> None:
        self.request, self.path = request, request.path()
        self.wrt = list(dict.fromkeys(request.wrt))
        self.perturbations = {x: Value(x.type, x.name and f"d_{x.name}") for x in self.wrt}
        self.on_path = set(self.path)
        active = dataflow.dependents(
            self.path, self.wrt, lambda op: () if has_zero_slope(op) else request.edges(op)
        )
        super().__init__(active, extern_rule, request.is_forward)

    def linearize_path(self) -> None:
        self.tangents.update(self.perturbations)
        self.run(self.path)

    def body(self) -> tuple[Region, list[Value]]:
        """A region from the tangents of `wrt` to those of `ys`, and the seed of each result."""
        with build.block() as ops:
            self.linearize_path()
        pairs = [
            (y, seed)
            for y, seed in zip(self.request.ys, self.request.seeds, strict=True)
            if y in self.tangents
        ]
        results = [self.tangents[y] for y, _ in pairs]
        return Region(list(self.perturbations.values()), ops, results), [seed for _, seed in pairs]

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.on_path:  # it is inside a region that is being run again
            return super().visit(op)
        for result in op.results:
            self.tangents.pop(result, None)
        if isinstance(op, Loop):
            self.loop(op, op.trips)  # a `while` runs again as a scan of its known trip count
        elif has_trait(op, Trait.YIELDS):
            super().visit(op)
        elif not has_zero_slope(op) and (op.name != "stop_gradient" or self.passes_through(op)):
            self.derive(op, op)
        # One of `wrt` may depend on another. Its tangent is then its own plus the inherited one.
        for result in op.results:
            inherited = self.tangents.pop(result, None)
            terms = [
                None if result in self.request.stops else inherited,
                self.perturbations.get(result),
            ]
            if found := [term for term in terms if term]:
                self.tangents[result] = build.total(found)
        return op.results

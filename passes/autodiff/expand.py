"""Replace each `gradients` op with the code that computes it, innermost and earliest first.

Each gets loops and tapes of its own, so two requests never share an accumulator. The result is
ordinary IR, which a later request, or the function's own backward pass, differentiates again.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build, flow
from tritongrad.ir.derivatives import Request
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff.linearize import ExternRule, Linearizer, is_step
from tritongrad.passes.autodiff.reverse import separate
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.passes.optimize.simplify import simplify


def expand_gradients(function: Function, extern_rule: ExternRule) -> Function:
    return _Expander(extern_rule).function(function)


class _Expander(Rewriter):
    def __init__(self, extern_rule: ExternRule) -> None:
        super().__init__()
        self.extern_rule = extern_rule

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "gradients":
            return self.copy(op)
        request = Request(*map(self.values, Request.of(op)))
        jvp = _InPlaceLinearizer(request, self.extern_rule)
        body, seeds = jvp.body()
        sizes = sizes_of([*body.captures, *body.params])
        known = list(dict.fromkeys([*sizes, *body.captures]))
        known = [x for x in known if x not in body.params]
        function = Rewriter().function(Function([*known, *body.params], body.ops, body.results))
        linearized = separate(simplify(function), len(known), 0, range(len(seeds)))
        backward, reached = transpose(
            linearized.linear,
            len(linearized.residuals),
            [True] * len(seeds),
            group=op.attrs["group"],
            weights_first=op.attrs["weights_first"],
            masks_zeros=op.attrs.get("masks_zeros", False),
        )
        residuals = Rewriter().inline(linearized.forward, known)
        found = Rewriter().inline(backward, [*residuals, *seeds])
        gradients = {jvp.wrt[i]: gradient for i, gradient in zip(reached, found, strict=True)}
        # Each result is a value of its own: a later request may ask for the gradient by it.
        return [build.identity(gradients.get(x) or build.zeros(x.type)) for x in request.wrt]


class _InPlaceLinearizer(Linearizer):
    """Linearizes ops that have run already. Their values are read, and only loops run again."""

    def __init__(self, request: Request, extern_rule: ExternRule) -> None:
        self.request, self.path = request, request.path()
        self.wrt = list(dict.fromkeys(request.wrt))
        self.perturbations = {x: Value(x.type, x.name and f"d_{x.name}") for x in self.wrt}
        self.on_path = set(self.path)
        active = flow.dependents(
            self.path, self.wrt, lambda op: () if is_step(op) else request.edges(op)
        )
        super().__init__(active, extern_rule)

    def body(self) -> tuple[Region, list[Value]]:
        """(a tangent for each of `wrt`) -> the tangents of `ys`, and the seed for each of those."""
        self.tangents.update(self.perturbations)
        with build.block() as ops:
            self.run(self.path)
        pairs = [
            (y, seed)
            for y, seed in zip(self.request.ys, self.request.seeds, strict=True)
            if y in self.tangents
        ]
        results = [self.tangents[y] for y, _ in pairs]
        return Region(list(self.perturbations.values()), ops, results), [seed for _, seed in pairs]

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.on_path:
            return super().visit(op)
        for result in op.results:
            self.tangents.pop(result, None)
        if isinstance(op, Loop):
            self.loop(op, op.trips)  # a while is replayed for the trips that it made
        elif op.name in ("cond", "recompute"):
            super().visit(op)
        elif not is_step(op) and op.name != "stop_gradient":
            self.derive(op, op)
        for result in op.results:
            inherited = self.tangents.pop(result, None)
            terms = [
                None if result in self.request.stops else inherited,
                self.perturbations.get(result),
            ]
            if found := [term for term in terms if term]:
                self.tangents[result] = build.total(found)
        return op.results

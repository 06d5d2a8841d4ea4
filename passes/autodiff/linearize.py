"""Forward mode.

    (params) -> (results)   becomes   (params, tangents) -> (results, tangents of the results)

Loops and branches keep their shape and carry tangents beside their values. A value that no
active parameter reaches has no tangent; zeros are made only where a region must yield one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritongrad.ir import Dim, Function, Loop, Op, Region, Value, build, flow
from tritongrad.ir.derivatives import Request, gradient_edges
from tritongrad.ir.errors import NoDerivativeError
from tritongrad.ir.extern import Pullback
from tritongrad.ir.ops import custom_parts
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff import rules

# Given an `extern` and the positions of its active operands: torch's rule for each result.
ExternRule = Callable[[Op, Sequence[int]], Sequence[Pullback]]


def linearize(
    function: Function, wrt: Sequence[int], extern_rule: ExternRule, *, forward_mode: bool = False
) -> tuple[Function, list[int]]:
    """Differentiate by the parameters at `wrt`. Also returns which results got a tangent.

    In `forward_mode` the result is for running, and otherwise for transposing.
    """
    seeds = [function.params[position] for position in wrt]
    varying = flow.dependents(
        function.ops, seeds, lambda op: () if is_step(op) else gradient_edges(op, forward_mode)
    )
    jvp = Linearizer(varying, extern_rule, forward_mode)
    params = jvp.parameters(function.params)
    tangents = [Value(jvp[seed].type) for seed in seeds]
    jvp.bind_tangents(seeds, tangents)
    with build.block() as ops:
        jvp.run(function.ops)
    active = [i for i, result in enumerate(function.results) if result in jvp.tangents]
    results = [*jvp.values(function.results), *(jvp.tangents[function.results[i]] for i in active)]
    return Function([*params, *tangents], ops, results, function.name), active


def is_step(op: Op) -> bool:
    return op.name in rules.STEP_FUNCTIONS


class Linearizer(Rewriter):
    def __init__(
        self, active: set[Value], extern_rule: ExternRule, forward_mode: bool = False
    ) -> None:
        super().__init__()
        self.active, self.extern_rule, self.forward_mode = active, extern_rule, forward_mode
        self.tangents: dict[Value, Value] = {}

    def bind_tangents(self, olds: Sequence[Value], tangents: Sequence[Value]) -> None:
        for old, tangent in zip(olds, tangents, strict=True):
            self.tangents[old] = tangent
            if tangent.constant is None:
                tangent.name = tangent.name or (old.name and f"d_{old.name}")

    def region(self, old: Region) -> Region:
        """A region that is copied whole, such as a custom backward, is not differentiated."""
        return Rewriter({x: self[x] for x in old.captures}).region(old)

    def dense(self, old: Value) -> Value:
        return self.tangents.get(old) or build.zeros(self[old].type)

    def visit(self, op: Op) -> Sequence[Value]:
        if self.active.isdisjoint(op.results):
            return self.copy(op)
        if isinstance(op, Loop):
            return self.loop(op)
        if op.name in ("cond", "recompute"):
            return self.branches(op)
        results = self.copy(op)
        assert results[0].op
        self.derive(op, results[0].op)
        return results

    def derive(self, old: Op, new: Op) -> None:
        """Find the tangents of an op that has no body. `new` is its copy."""
        tangents = [self.tangents.get(x) for x in old.operands]
        if self.forward_mode and old.attrs.get("reverse_only"):
            self.bind_tangents(old.results, [self.dense(old.operands[0])])
        elif old.name in ("extern", "custom_gradient"):
            self.opaque(old, new)
        elif any(tangents):
            self.bind_tangents(old.results, [rules.tangent(new, tangents)])

    def loop(self, old: Loop, length: Dim | None = None) -> Sequence[Value]:
        carries = [carry for carry in old.carries if carry.current in self.active]
        xs = [x for x in old.xs if x.whole in self.tangents]
        ys = [y for y in old.ys if y.item in self.active]
        loop = self.open_loop(old, length)
        currents = [loop.carry(self.dense(carry.init)) for carry in carries]
        self.bind_tangents([carry.current for carry in carries], currents)
        self.bind_tangents([x.item for x in xs], [loop.scan(self.tangents[x.whole]) for x in xs])
        with build.block(loop.ops):
            self.run(old.body.ops)
            nexts = [self.dense(carry.next) for carry in carries]
            stacks = [loop.stack(self.dense(y.item)) for y in ys]
        self.bind_tangents([c.final for c in carries], list(map(loop.advance, currents, nexts)))
        self.bind_tangents([y.whole for y in ys], stacks)
        return self.close_loop(old, loop)

    def branches(self, op: Op) -> Sequence[Value]:
        active = [i for i, result in enumerate(op.results) if result in self.active]
        regions = []
        for old in op.regions:
            with build.block() as ops:
                results = [*self.inline(old), *(self.dense(old.results[i]) for i in active)]
            regions.append(Region((), ops, results))
        types = [result.type for result in regions[0].results]
        outputs = build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        self.bind_tangents([op.results[i] for i in active], outputs[len(op.results) :])
        return outputs[: len(op.results)]

    def opaque(self, old: Op, new: Op) -> None:
        """Only the transpose of this op's derivative is known: emit it as a `linear_call`."""
        first = len(old.results) if old.name == "custom_gradient" else 0
        inputs: Sequence[int] = [
            i for i, x in enumerate(old.operands) if i >= first and x in self.tangents
        ]
        if not inputs:
            return
        if "refuse" in old.attrs:
            raise NoDerivativeError(f"{old.location}: {old.attrs['refuse']}")
        if self.forward_mode and "function" in old.attrs:
            self.own_jvp(old, new)
            return
        if old.name == "extern":
            for backward, reached, output in self.extern_rule(new, inputs):
                known, picked = [*new.operands, *new.results], range(len(reached))
                self.linear_call(old, backward, known, picked, reached, [output])
        else:
            custom, outputs = [i - first for i in inputs], range(len(new.results))
            self.linear_call(old, new.regions[0], new.results, custom, inputs, outputs)

    def linear_call(
        self,
        old: Op,
        backward: Region,
        known: Sequence[Value],
        picked: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        """`backward(*known, *cotangents)` has the gradients of `inputs` at `picked`."""

        def transposed(*cotangents: Value) -> list[Value]:
            gradients = Rewriter().inline(backward, [*known, *cotangents])
            return [gradients[i] for i in picked]

        types = [self.type(old.results[i].type) for i in outputs]
        operands = [self.tangents[old.operands[i]] for i in inputs]
        region = build.region(transposed, types)
        if self.forward_mode:  # the gradient of a transpose, at any point, is the map itself
            point = [build.identity(build.zeros(type)) for type in types]
            results = Request(Rewriter().inline(region, point), operands, point, point).emit()
        else:
            results = build.emit("linear_call", operands, types, {}, [region])
        self.bind_tangents([old.results[i] for i in outputs], results)

    def own_jvp(self, old: Op, new: Op) -> None:
        if len(new.regions) < 2:
            name = old.attrs["function"]
            raise NoDerivativeError(f"{old.location}: forward mode needs a jvp method on {name}")
        arguments = [*new.results, *map(self.dense, custom_parts(old)[1])]
        self.bind_tangents(old.results, Rewriter().inline(new.regions[1], arguments))

"""Forward mode.

    (params) -> (results)   becomes   (params, tangents) -> (results, tangents of the results)

Loops and branches keep their shape and carry tangents beside their values. A value that no
active parameter reaches has no tangent; zeros are made only where a region must yield one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build, flow
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.extern import Pullback
from tritongrad.ir.ops import custom_parts
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import is_differentiable
from tritongrad.passes.autodiff import rules

# Given an `extern` and the positions of its active operands: torch's rule for it, as IR.
ExternRule = Callable[[Op, Sequence[int]], Pullback]


def linearize(
    function: Function, wrt: Sequence[int], extern_rule: ExternRule
) -> tuple[Function, list[int]]:
    """Differentiate by the parameters at `wrt`. Also returns which results got a tangent."""
    seeds = [function.params[position] for position in wrt]
    jvp = _Linearizer(flow.dependents(function.ops, seeds, _derivative_edges), extern_rule)
    params = jvp.parameters(function.params)
    tangents = [Value(jvp[seed].type) for seed in seeds]
    jvp.bind_tangents(seeds, tangents)
    with build.block() as ops:
        jvp.run(function.ops)
    active = [i for i, result in enumerate(function.results) if result in jvp.tangents]
    results = [*jvp.values(function.results), *(jvp.tangents[function.results[i]] for i in active)]
    return Function([*params, *tangents], ops, results, function.name), active


def gradient_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """The paths that torch's autograd would record, even those along which only zeros flow."""
    if op.name == "stop_gradient":
        return iter(())
    edges = flow.data_edges(op)
    if op.name == "custom_gradient":
        edges = ((x, result) for x in custom_parts(op)[1] for result in op.results)
    return ((source, target) for source, target in edges if is_differentiable(target.dtype))


def _derivative_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    return iter(()) if op.name in rules.STEP_FUNCTIONS else gradient_edges(op)


class _Linearizer(Rewriter):
    def __init__(self, active: set[Value], extern_rule: ExternRule) -> None:
        super().__init__()
        self.active, self.extern_rule = active, extern_rule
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
        if "refuse" in op.attrs:
            raise TritongradError(f"{op.location}: {op.attrs['refuse']}")
        if isinstance(op, Loop):
            return self.loop(op)
        if op.name in ("cond", "recompute"):
            return self.branches(op)
        results = self.copy(op)
        new = results[0].op
        assert new
        if op.name in ("extern", "custom_gradient"):
            self.opaque(op, new)
        elif any(tangents := [self.tangents.get(x) for x in op.operands]):
            self.bind_tangents(op.results, [rules.tangent(new, tangents)])
        return results

    def loop(self, old: Loop) -> Sequence[Value]:
        carries = [carry for carry in old.carries if carry.current in self.active]
        xs = [x for x in old.xs if x.whole in self.tangents]
        ys = [y for y in old.ys if y.item in self.active]
        loop = self.open_loop(old)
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
        outputs = build.emit(op.name, self.values(op.operands), types, regions=regions)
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
        if old.name == "extern":
            backward: Region
            backward, inputs, outputs = self.extern_rule(new, inputs)
            known, picked = [*new.operands, *new.results], list(range(len(inputs)))
        else:
            backward, outputs = new.regions[0], range(len(new.results))
            known, picked = [*new.results], [i - first for i in inputs]
        if not inputs:
            return

        def transposed(*cotangents: Value) -> list[Value]:
            gradients = Rewriter().inline(backward, [*known, *cotangents])
            return [gradients[i] for i in picked]

        types = [new.results[i].type for i in outputs]
        operands = [self.tangents[old.operands[i]] for i in inputs]
        results = build.emit("linear_call", operands, types, {}, [build.region(transposed, types)])
        self.bind_tangents([old.results[i] for i in outputs], results)

"""Forward mode: compute a tangent beside each value.

Before:

    func @f(%h0: f32, %xs: f32[9]) {
      %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
        %a = add %h, %x : f32
        %h1 = sin %a : f32
        yield carries(%h1)
      } : f32
      return %last
    }

After `linearize(before, [0], extern_rule)`:

    func @f(%h0: f32, %xs: f32[9], %d_h0: f32) {
      %last, %d_last = scan %t in 9 carries(%h = %h0, %d_h = %d_h0) xs(%x = %xs) {
        %a = add %h, %x : f32
        %h1 = sin %a : f32
        %slope = cos %a : f32
        %d_h1 = mul %d_h, %slope : f32
        yield carries(%h1, %d_h1)
      } : f32, f32
      return %last, %d_last
    }

Loops and branches keep their structure. A value is *active* if it depends on a parameter that is
differentiated by. Others, such as %x, have no tangent: zeros are made only where a region must
yield one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritongrad.ir import Dim, Function, Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import Request, gradient_edges, is_reverse_only
from tritongrad.ir.errors import NoDerivativeError
from tritongrad.ir.extern import Pullback
from tritongrad.ir.ops import Trait, custom_parts, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff import derivative_rules

# (an `extern`, the positions of its active operands) -> torch's backward for each of its results
ExternRule = Callable[[Op, Sequence[int]], Sequence[Pullback]]

# The ops that `Linearizer` handles itself. Every other op has an entry in `DERIVATIVE_RULES`.
SPECIAL_CASES = frozenset({"scan", "while", "cond", "recompute", "extern", "custom_gradient"})


def linearize(
    function: Function, wrt: Sequence[int], extern_rule: ExternRule, *, forward_mode: bool = False
) -> tuple[Function, list[int]]:
    """Differentiate by the parameters at `wrt`. Also returns the positions of the active results.

    forward_mode: the output is to be run, as for `torch.func.jvp`, and not to be transposed.
    """
    seeds = [function.params[position] for position in wrt]
    active = dataflow.dependents(
        function.ops,
        seeds,
        lambda op: () if has_zero_slope(op) else gradient_edges(op, forward_mode),
    )
    jvp = Linearizer(active, extern_rule, forward_mode)
    params = jvp.parameters(function.params)
    tangents = [Value(jvp[seed].type) for seed in seeds]
    jvp.bind_tangents(seeds, tangents)
    with build.block() as ops:
        jvp.run(function.ops)
    positions = [i for i, result in enumerate(function.results) if result in jvp.tangents]
    results = jvp.values(function.results) + [jvp.tangents[function.results[i]] for i in positions]
    return Function([*params, *tangents], ops, results, function.name), positions


def has_zero_slope(op: Op) -> bool:
    """Eager autograd sends zeros through an op such as `floor`. Here it gets no tangent at all."""
    return has_trait(op, Trait.PIECEWISE_CONSTANT)


class Linearizer(Rewriter):
    """Copies ops, and emits the tangents of their `active` results after each."""

    def __init__(
        self, active: set[Value], extern_rule: ExternRule, forward_mode: bool = False
    ) -> None:
        super().__init__()
        self.active, self.extern_rule, self.forward_mode = active, extern_rule, forward_mode
        self.tangents: dict[Value, Value] = {}  # by the old value

    def bind_tangents(self, olds: Sequence[Value], tangents: Sequence[Value]) -> None:
        for old, tangent in zip(olds, tangents, strict=True):
            self.tangents[old] = tangent
            if tangent.constant is None:
                tangent.name = tangent.name or (old.name and f"d_{old.name}")

    def region(self, old: Region) -> Region:
        """A region that is copied whole, such as a custom backward, is not differentiated."""
        return Rewriter({x: self[x] for x in old.captures}).region(old)

    def tangent_or_zeros(self, old: Value) -> Value:
        return self.tangents.get(old) or build.zeros(self[old].type)

    def visit(self, op: Op) -> Sequence[Value]:
        if self.active.isdisjoint(op.results):
            return self.copy(op)
        if isinstance(op, Loop):
            return self.loop(op)
        if has_trait(op, Trait.YIELDS):
            return self.branches(op)
        results = self.copy(op)
        assert results[0].op
        self.derive(op, results[0].op)
        return results

    def passes_through(self, op: Op) -> bool:
        """Whether `op` is a mark that only reverse mode heeds, and this is forward mode."""
        return self.forward_mode and is_reverse_only(op)

    def derive(self, old: Op, new: Op) -> None:
        """Emit the tangents of an op that runs no region. `new` is its copy."""
        tangents = [self.tangents.get(x) for x in old.operands]
        if self.passes_through(old):
            self.bind_tangents(old.results, [self.tangent_or_zeros(old.operands[0])])
        elif old.name == "extern":
            self.extern(old, new)
        elif old.name == "custom_gradient":
            self.custom_gradient(old, new)
        elif any(tangents):
            self.bind_tangents(old.results, [derivative_rules.tangent(new, tangents)])

    def loop(self, old: Loop, length: Dim | None = None) -> Sequence[Value]:
        """length: makes a `while` a scan of that many iterations."""
        carries = [carry for carry in old.carries if carry.current in self.active]
        xs = [x for x in old.xs if x.whole in self.tangents]
        ys = [y for y in old.ys if y.item in self.active]
        loop = self.open_loop(old, length)
        currents = [loop.carry(self.tangent_or_zeros(carry.init)) for carry in carries]
        self.bind_tangents([carry.current for carry in carries], currents)
        self.bind_tangents([x.item for x in xs], [loop.scan(self.tangents[x.whole]) for x in xs])
        with build.block(loop.ops):
            self.run(old.body.ops)
            nexts = [self.tangent_or_zeros(carry.next) for carry in carries]
            stacks = [loop.stack(self.tangent_or_zeros(y.item)) for y in ys]
        self.bind_tangents([c.final for c in carries], list(map(loop.advance, currents, nexts)))
        self.bind_tangents([y.whole for y in ys], stacks)
        return self.close_loop(old, loop)

    def branches(self, op: Op) -> Sequence[Value]:
        """Each region of a `cond` or `recompute` also yields the tangents of the active results."""
        active = [i for i, result in enumerate(op.results) if result in self.active]
        regions = []
        for old in op.regions:
            with build.block() as ops:
                results = self.inline(old)
                results += [self.tangent_or_zeros(old.results[i]) for i in active]
            regions.append(Region((), ops, results))
        types = [result.type for result in regions[0].results]
        outputs = build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        self.bind_tangents([op.results[i] for i in active], outputs[len(op.results) :])
        return outputs[: len(op.results)]

    def extern(self, old: Op, new: Op) -> None:
        inputs = [i for i, x in enumerate(old.operands) if x in self.tangents]
        if not inputs:
            return
        for backward, reached, output in self.extern_rule(new, inputs):
            primals, used = [*new.operands, *new.results], range(len(reached))
            self.linear_call(old, backward, primals, used, reached, [output])

    def custom_gradient(self, old: Op, new: Op) -> None:
        outputs, inputs = custom_parts(old)
        active = [i for i, x in enumerate(inputs) if x in self.tangents]
        if not active:
            return
        if "refuse" in old.attrs:
            raise NoDerivativeError(f"{old.location}: {old.attrs['refuse']}")
        if self.forward_mode and "function" in old.attrs:
            self.users_jvp(old, new)
            return
        operands = [len(outputs) + i for i in active]
        self.linear_call(old, new.regions[0], new.results, active, operands, range(len(outputs)))

    def users_jvp(self, old: Op, new: Op) -> None:
        if len(new.regions) < 2:
            name = old.attrs["function"]
            raise NoDerivativeError(f"{old.location}: forward mode needs a jvp method on {name}")
        arguments = [*new.results, *map(self.tangent_or_zeros, custom_parts(old)[1])]
        self.bind_tangents(old.results, Rewriter().inline(new.regions[1], arguments))

    def linear_call(
        self,
        old: Op,
        backward: Region,
        primals: Sequence[Value],
        used: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        """Emit the tangents of an op of which only the backward pass is known.

        backward: maps (primals, the cotangents of `outputs`) to gradients.
        used: the positions, among those gradients, of the ones for `inputs`.
        inputs, outputs: positions among the operands and the results of `old`.
        """

        def transposed(*cotangents: Value) -> list[Value]:
            gradients = Rewriter().inline(backward, [*primals, *cotangents])
            return [gradients[i] for i in used]

        types = [self.type(old.results[i].type) for i in outputs]
        tangents = [self.tangents[old.operands[i]] for i in inputs]
        region = build.region(transposed, types)
        if self.forward_mode:
            # `backward` is linear, so its own gradient, taken at any point, is the derivative.
            point = [build.identity(build.zeros(type)) for type in types]
            results = Request(Rewriter().inline(region, point), tangents, point, point).emit()
        else:
            results = build.emit("linear_call", tangents, types, {}, [region])
        self.bind_tangents([old.results[i] for i in outputs], results)

"""Accumulator insertion: separate the values of a linearized program from its tangents.

    while (h, dh) {...}   becomes   n, h, tape = while (h) {...}
                                    dh = scan n times over tape (dh) {...}

A tape is an ordinary stacked output, so the result can be differentiated again. Of what the linear
loop reads, constants of the loop are captured, values of constants alone are hoisted, scanned
inputs are scanned again, and `residuals` decides the rest. A `cond` splits in the same way.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tritongrad.ir import Carry, Function, Loop, Op, Region, Sequenced, Value, build, flow
from tritongrad.ir.arrays import find_arrays
from tritongrad.ir.ops import can_fault
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff import residuals
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.hoist import split_invariant


def insert_accumulators(function: Function, primal_count: int) -> Function:
    """Afterwards each op is wholly linear or not at all, and the linear ones come last."""
    function = Rewriter().function(function)  # the split loops reuse their values
    linear = flow.dependents(function.ops, function.params[primal_count:])
    primal, tangent = _Unzipper(linear, find_arrays(function.ops)).block(function.ops)
    result = Function(function.params, primal + tangent, function.results, function.name)
    return eliminate_dead_code(result)


class _Unzipper:
    def __init__(self, linear: set[Value], arrays: Collection[Value]) -> None:
        self.linear, self.arrays = linear, arrays

    def block(self, ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
        primal: list[Op] = []
        linear: list[Op] = []
        for op in ops:
            if self.linear.isdisjoint(op.results):
                primal.append(op)
                continue
            with build.block(primal), build.at(op.location):
                linear.append(self.split(op))
        return primal, linear

    def split(self, op: Op) -> Op:
        """Emit the primal half of `op`, and return its linear half."""
        if isinstance(op, Loop):
            return self.loop(op)
        if op.name == "cond":
            return self.cond(op)
        if op.name == "recompute":  # disconnected: its values stay with its tangents
            primal, linear = self.block(op.regions[0].ops)
            body = Region((), primal + linear, op.regions[0].results)
            return Op(op.name, [], op.results, op.attrs, [body], op.location)
        return op

    def loop(self, loop: Loop) -> Loop:
        carries = [carry for carry in loop.carries if carry.current in self.linear]
        ys = [y for y in loop.ys if y.item in self.linear]
        state = [carry for carry in loop.carries if carry not in carries]
        outputs = [y for y in loop.ys if y not in ys]

        primal, linear = self.block(loop.body.ops)
        hoisted, primal = split_invariant(
            primal, loop.body.params, lambda op: loop.always_runs or not can_fault(op)
        )
        needed = Region((), linear, [*(c.next for c in carries), *(y.item for y in ys)]).captures
        stacks = {y.item: y.whole for y in outputs}
        saved = residuals.choose(
            primal,
            needed,
            state=[carry.current for carry in state],
            stored=stacks,
            arrays=self.arrays,
            local=Region(loop.body.params, primal, ()).defined,
            invariant=split_invariant(primal, loop.body.params, lambda op: True)[0],
        )
        for item in saved:
            if item not in stacks:
                stacks[item] = Value(item.type.stacked(loop.trips), f"{item.label}_tape")
                outputs.append(Sequenced(stacks[item], item))
        inputs = [x for x in loop.xs if x.item not in self.linear]
        build.insert(*hoisted, loop.replace(carries=state, xs=inputs, ys=outputs, ops=primal))

        xs = [*loop.xs, *(Sequenced(stacks[item], item) for item in saved)]
        olds = [loop.index, *(carry.current for carry in carries), *(x.item for x in xs)]
        replay = residuals.Replay({old: Value(old.type, old.name) for old in olds})
        with build.block() as ops:
            replay.recompute(primal, needed)
            replay.run(linear)
        return Loop(
            loop.trips,
            replay[loop.index],
            [Carry(c.init, replay.saved[c.current], replay[c.next], c.final) for c in carries],
            [Sequenced(x.whole, replay.saved[x.item]) for x in xs],
            [Sequenced(y.whole, replay[y.item]) for y in ys],
            ops,
            reverse=loop.reverse,
            location=loop.location,
        )

    def cond(self, op: Op) -> Op:
        def part(values: Sequence[Value], linear: bool) -> list[Value]:
            pairs = zip(values, op.results, strict=True)
            return [value for value, result in pairs if (result in self.linear) == linear]

        primals, exports, linear_branches = [], [], []
        for branch in op.regions:
            primal, linear = self.block(branch.ops)
            tangents = part(branch.results, linear=True)
            needed = Region((), linear, tangents).captures
            results = dict(zip(part(branch.results, False), part(op.results, False), strict=True))
            saved = residuals.choose(
                primal,
                needed,
                stored=results,
                arrays=self.arrays,
                local=Region((), primal, ()).defined,
            )
            extra = {x: Value(x.type, x.name) for x in saved if x not in results}
            replay = residuals.Replay({x: (results | extra)[x] for x in saved})
            with build.block() as ops:
                replay.recompute(primal, needed)
                replay.run(linear)
            primals.append(primal)
            exports.append(extra)
            linear_branches.append(Region((), ops, replay.values(tangents)))

        # Each branch also yields what it saves, and zeros in the place of what the other saves.
        branches = []
        for branch, primal, own in zip(op.regions, primals, exports, strict=True):
            with build.block(primal):
                slots = [x if e is own else build.zeros(x.type) for e in exports for x in e]
            branches.append(Region((), primal, part(branch.results, False) + slots))
        outputs = part(op.results, False) + [x for extra in exports for x in extra.values()]
        build.insert(Op("cond", op.operands, outputs, {}, branches, op.location))
        return Op("cond", op.operands, part(op.results, True), {}, linear_branches, op.location)

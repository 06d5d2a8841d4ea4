"""Run a linear program backwards.

    (residuals, tangents) -> (output tangents)   becomes   (residuals, cotangents) -> (gradients)

Only counted loops are left by now. A scan turns into a scan in the other direction, with one more
carry for each tangent it captured, in which that gradient is summed over the trips.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, build, flow
from tritongrad.ir.derivatives import DEFAULT_GROUP
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import VIEWS
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.autodiff.cotangents import Cotangents
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def transpose(
    function: Function,
    residual_count: int,
    given: Sequence[bool],
    *,
    group: int = DEFAULT_GROUP,
    weights_first: bool = True,
) -> tuple[Function, list[int]]:
    """`given` says which results have a cotangent. Also returns which tangents get a gradient."""
    results = [result for result, has in zip(function.results, given, strict=True) if has]
    function = eliminate_dead_code(Function(function.params, function.ops, results))
    tangents = function.params[residual_count:]
    transposer = _Transposer(flow.dependents(function.ops, tangents), group, weights_first)
    params = transposer.parameters(function.params[:residual_count])
    seeds = [Value(transposer.type(result.type), result.name or "d_out") for result in results]
    with build.block() as ops:
        sums = transposer.block(function.ops, list(zip(results, seeds, strict=True)))
        gradients = {i: g for i, tangent in enumerate(tangents) if (g := sums.pop(tangent))}
    return Function([*params, *seeds], ops, [*gradients.values()], "backward"), [*gradients]


class _Transposer(Rewriter):
    """Copies the ops that are not linear, and transposes those that are."""

    def __init__(self, linear: set[Value], group: int, weights_first: bool) -> None:
        super().__init__()
        self.linear, self.group, self.weights_first = linear, group, weights_first
        self.per_trip: set[Value] = set()  # the values of the loop bodies entered so far

    def block(self, ops: Sequence[Op], seeds: Sequence[tuple[Value, Value | None]]) -> Cotangents:
        self.run(op for op in ops if self.linear.isdisjoint(op.results))
        sums = Cotangents(self.group)
        self.contribute(sums, seeds)
        for op in self.ordered([op for op in ops if not self.linear.isdisjoint(op.results)]):
            with build.at(op.location):
                cotangents = [sums.pop(result) for result in op.results]
                if op.regions and any(cotangents):
                    self.contribute(sums, self.structured(op, cotangents, sums))
                elif cotangents[0]:
                    self.primitive(op, cotangents[0], sums)
        return sums

    def contribute(self, sums: Cotangents, pairs: Sequence[tuple[Value, Value | None]]) -> None:
        for value, gradient in pairs:
            if gradient and value in self.linear:  # any other operand in a linear place is zeros
                sums.add(value, gradient)

    def dense(self, value: Value, gradient: Value | None) -> Value:
        return gradient or build.zeros(self.type(value.type))

    def captured(self, op: Op) -> list[Value]:
        captures = dict.fromkeys(x for region in op.regions for x in region.captures)
        return [x for x in captures if x in self.linear]

    def structured(
        self, op: Op, cotangents: Sequence[Value | None], outer: Cotangents
    ) -> list[tuple[Value, Value]]:
        if isinstance(op, Loop):
            return self.scan(op, dict(zip(op.results, cotangents, strict=True)))
        if op.name == "linear_call":
            arguments = list(map(self.dense, op.results, cotangents))
            return list(zip(op.operands, self.inline(op.regions[0], arguments), strict=True))
        inputs, branches = self.captured(op), []
        # An array that a branch reads has its sum so far passed in: adding two would cost it whole.
        tables = {inner.operands[0] for inner in walk([op]) if inner.name == "gather"}
        running = [(x, outer.pop(x)) for x in inputs if x in tables and x in self.per_trip]
        for branch in op.regions:  # of a `cond`, or the one of a `recompute`
            with build.block() as ops:
                sums = self.block(
                    branch.ops, [*running, *zip(branch.results, cotangents, strict=True)]
                )
                branches.append(Region((), ops, [self.dense(x, sums.pop(x)) for x in inputs]))
        types = [self.type(x.type) for x in inputs]
        gradients = build.emit(op.name, self.values(op.operands), types, op.attrs, branches)
        return list(zip(inputs, gradients, strict=True))

    def scan(self, old: Loop, cotangents: dict[Value, Value | None]) -> list[tuple[Value, Value]]:
        loop = build.LoopBuilder(self.dim(old.trips), not old.reverse)
        self.per_trip |= old.body.defined
        tapes = [x for x in old.xs if x.item not in self.linear]
        self.bind([old.index], [loop.index])
        self.bind([x.item for x in tapes], [loop.scan(self[x.whole]) for x in tapes])
        state = [
            loop.carry(self.dense(c.final, cotangents[c.final]), c.current.name)
            for c in old.carries
        ]
        seeds = [(carry.next, current) for carry, current in zip(old.carries, state, strict=True)]
        seeds += [(y.item, loop.scan(g, y.item.name)) for y in old.ys if (g := cotangents[y.whole])]
        gradients = []
        with build.block(loop.ops):
            sums = self.block(old.body.ops, seeds)
            for carry, current in zip(old.carries, state, strict=True):
                previous = self.dense(carry.current, sums.pop(carry.current))
                gradients.append((carry.init, loop.advance(current, previous)))
            for x in old.xs:
                if gradient := sums.pop(x.item):
                    gradients.append((x.whole, loop.stack(gradient, x.whole.name)))
            terms = {x: g for x in self.captured(old) if (g := sums.pop(x))}
        for value, term in terms.items():
            wide = compute_dtype(term.dtype)
            total = loop.carry(build.zeros(term.type.with_dtype(wide)), value.name)
            with build.block(loop.ops):
                gradients.append((value, loop.advance(total, total + build.cast(term, wide))))
        loop.finish()
        return [(value, build.cast(gradient, value.dtype)) for value, gradient in gradients]

    def primitive(self, op: Op, g: Value, sums: Cotangents) -> None:
        x, attrs = op.operands[0], self.attrs(op)
        if op.name == "slice":
            axis = attrs["axis"]
            sums.add_slice(x, g, axis, attrs["start"], attrs["step"], self.dim(x.shape[axis]))
        elif op.name == "gather":
            sums.add_rows(x, self.dense(x, None), g, self.values(op.operands[1:]))
        else:
            positions = [i for i, operand in enumerate(op.operands) if operand in self.linear]
            # A scatter's rows are read before its table is changed, which can then be in place.
            for position in positions[:: -1 if op.name == "scatter" else 1]:
                sums.add(op.operands[position], self.pull_back(op, position, g))

    def ordered(self, ops: Sequence[Op]) -> list[Op]:
        """`ops` backwards, with each matmul's two gradients in the order that was asked for."""
        ordered = list(reversed(ops))
        for i, (second, first) in enumerate(itertools.pairwise(ordered[:])):
            if first.name == second.name == "dot" and self.is_pair(first, second):
                weight, other = (
                    (first, second)
                    if self.is_weight(first.operands[0]) and not self.is_weight(second.operands[1])
                    else (second, first)
                )
                ordered[i : i + 2] = (weight, other) if self.weights_first else (other, weight)
        return ordered

    def is_pair(self, first: Op, second: Op) -> bool:
        """Whether these are da @ b and a @ db, as linearizing one matmul leaves them."""
        is_linear = [x in self.linear for x in (*first.operands, *second.operands)]
        return (
            is_linear == [True, False, False, True]
            and first.result not in second.operands
            and first.result.type == second.result.type
        )

    def is_weight(self, tangent: Value) -> bool:
        while view := tangent.made_by(*VIEWS, "cast"):
            tangent = view.operands[0]
        return tangent.op is None and tangent not in self.per_trip

    def pull_back(self, op: Op, position: int, g: Value) -> Value:
        """The gradient of the operand at `position`."""
        xs, attrs = self.values(op.operands), op.attrs
        type = self.type(op.operands[position].type)
        match op.name:
            case "add" | "copy" | "fence":
                return g
            case "neg":
                return -g
            case "mul":
                return g * xs[1 - position]
            case "div":
                return g / xs[1]
            case "select":
                return build.select(xs[0], g, 0) if position == 1 else build.select(xs[0], 0, g)
            case "cast":
                return build.cast(g, type.dtype)
            case "broadcast":
                repeated = set(range(g.rank)) - set(attrs["axes"])
                total = build.reduce("sum", build.cast(g, compute_dtype(g.dtype)), repeated)
                return build.cast(total, g.dtype)
            case "reduce":
                return build.spread(g, type.shape, attrs["axes"])
            case "transpose":
                return build.untranspose(g, attrs["order"])
            case "reshape":
                return build.reshape(g, type.shape)
            case "flip":
                return build.flip(g, attrs["axis"])
            case "concat":
                axis = attrs["axis"]
                start = sum(self.dim(x.shape[axis]) for x in op.operands[:position])
                return build.narrow(g, axis, start, type.shape[axis])
            case "dot":
                other = build.move_axis(xs[1 - position], g.rank - 2, g.rank - 1)
                return build.dot(other, g) if position else build.dot(g, other)
            case "scatter" if position == 1:
                return build.gather(g, xs[2:])
            case "scatter" if attrs["mode"] == "set":  # what was overwritten has no effect
                return build.scatter("set", g, self.dense(op.operands[1], None), xs[2:])
            case "scatter":
                return g
        raise AssertionError(f"{op.name} is not linear")

"""Run a linear program backwards.

    (residuals, tangents) -> (output tangents)   becomes   (residuals, cotangents) -> (gradients)

Only counted loops are left by now. A scan turns into a scan in the other direction, with one more
carry for each tangent it captured, in which that gradient is summed over the trips.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tritongrad.ir import Carry, Dim, Function, Loop, Op, Region, Value, build, flow
from tritongrad.ir.derivatives import DEFAULT_GROUP
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import VIEWS
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import PREDICATE, compute_dtype
from tritongrad.passes.autodiff import masking
from tritongrad.passes.autodiff.cotangents import Cotangent, Cotangents, either
from tritongrad.passes.autodiff.transpose_rules import backwards, pull_back
from tritongrad.passes.optimize.dead_code import eliminate_dead_code

_KEEP_ROWS = ("slice", "gather", "concat", "flip", "reshape", "cast")


def transpose(
    function: Function,
    residual_count: int,
    given: Sequence[bool],
    *,
    group: int = DEFAULT_GROUP,
    weights_first: bool = True,
    masks_zeros: bool = False,
) -> tuple[Function, list[int]]:
    """`given` says which results have a cotangent. Also returns which tangents get a gradient.

    With `masks_zeros`, a zero in any cotangent may stand for no gradient.
    """
    results = [result for result, has in zip(function.results, given, strict=True) if has]
    function = eliminate_dead_code(Function(function.params, function.ops, results))
    tangents = function.params[residual_count:]
    transposer = _Transposer(flow.dependents(function.ops, tangents), group, weights_first)
    transposer.masks_zeros = masks_zeros
    params = transposer.parameters(function.params[:residual_count])
    seeds = [Value(transposer.type(result.type), result.name or "d_out") for result in results]
    with build.block() as ops:
        sums = transposer.block(function.ops, zip(results, map(Cotangent, seeds), strict=True))
        gradients = {i: g.value for i, tangent in enumerate(tangents) if (g := sums.pop(tangent))}
    return Function([*params, *seeds], ops, [*gradients.values()], "backward"), [*gradients]


Contributions = Iterable[tuple[Value, Cotangent | None]]


class _Transposer(Rewriter):
    """Copies the ops that are not linear, and transposes those that are."""

    def __init__(self, linear: set[Value], group: int, weights_first: bool) -> None:
        super().__init__()
        self.linear, self.group, self.weights_first = linear, group, weights_first
        self.per_trip: set[Value] = set()  # the values of the loop bodies entered so far
        self.masks_zeros = False  # in the ops at hand; see `masking.py`

    def block(self, ops: Sequence[Op], seeds: Contributions) -> Cotangents:
        self.run(op for op in ops if self.linear.isdisjoint(op.results))
        sums = Cotangents(self.group)
        self.contribute(sums, seeds)
        linear = [op for op in ops if not self.linear.isdisjoint(op.results)]
        for op in backwards(linear, self.linear, self.is_weight, self.weights_first):
            with build.at(op.location):
                cotangents = {result: g for result in op.results if (g := sums.pop(result))}
                if cotangents and op.regions:
                    self.contribute(sums, self.structured(op, cotangents, sums))
                elif cotangents:
                    self.primitive(op, cotangents[op.result], sums)
        return sums

    def contribute(self, sums: Cotangents, pairs: Contributions) -> None:
        for value, gradient in pairs:
            if gradient and value in self.linear:  # any other operand in a linear place is zeros
                sums.add(value, gradient)

    def dense(self, value: Value, gradient: Cotangent | None) -> Cotangent:
        return gradient or Cotangent(build.zeros(self.type(value.type)), arrives=False)

    def captured(self, op: Op) -> list[Value]:
        captures = dict.fromkeys(x for region in op.regions for x in region.captures)
        return [x for x in captures if x in self.linear]

    def is_weight(self, tangent: Value) -> bool:
        while view := tangent.made_by(*VIEWS, "cast"):
            tangent = view.operands[0]
        return tangent.op is None and tangent not in self.per_trip

    def primitive(self, op: Op, g: Cotangent, sums: Cotangents) -> None:
        x, attrs = op.operands[0], self.attrs(op)
        picks_rows = op.name == "gather" or (op.name == "slice" and attrs["axis"] == 0)
        if picks_rows or attrs.get("against") == "zeros":
            g = g._replace(has_gaps=True)
        elif op.name not in _KEEP_ROWS:
            g = g._replace(has_gaps=False)
        if op.name == "slice":
            axis = attrs["axis"]
            sums.add_slice(x, g, axis, attrs["start"], attrs["step"], self.dim(x.shape[axis]))
        elif op.name == "concat":
            axis = attrs["axis"]
            start: Dim = 0
            for part in op.operands:
                size = self.dim(part.shape[axis])
                if part in self.linear:
                    sums.add(part, g._replace(value=build.narrow(g.value, axis, start, size)))
                start += size
        elif op.name == "gather":
            sums.add_rows(x, self.dense(x, None).value, g, self.values(op.operands[1:]))
        else:
            positions = [i for i, operand in enumerate(op.operands) if operand in self.linear]
            # A scatter's rows are read before its table is changed, which can then be in place.
            for position in positions[:: -1 if op.name == "scatter" else 1]:
                sums.add(op.operands[position], self.pulled_back(op, position, g))

    def pulled_back(self, op: Op, position: int, g: Cotangent) -> Cotangent:
        """Where no gradient arrives, its zeros stay zeros even if the op's factor is infinite."""
        factor = op.operands[1 - position] if op.name in ("mul", "div", "dot") else None
        if op.name == "dot" and factor in self.per_trip:  # a masked result could not be sunk
            masked = g._replace(value=self[factor]).masked().value
            if self.masks_zeros:
                masked = masking.of_factor(masked, g.value, position == 1)
            return g._replace(value=pull_back(op, position, g.value, Rewriter({factor: masked})))
        gradient = g._replace(value=pull_back(op, position, g.value, self))
        is_safe = not factor or (factor.constant and math.isfinite(factor.constant))
        if is_safe:
            return gradient
        if self.masks_zeros and op.name != "dot":
            return g._replace(value=masking.of_product(gradient.value, g.value))
        if self.masks_zeros and not self.per_trip:  # in a loop, this factor would be a weight
            return g._replace(value=masking.of_matmul(gradient.value, g.value, position == 1))
        return gradient.masked()

    def structured(
        self, op: Op, cotangents: dict[Value, Cotangent], outer: Cotangents
    ) -> Contributions:
        if isinstance(op, Loop):
            finals = {c: cotangents.get(c.final) for c in op.carries}
            doubtful = {c for c, g in finals.items() if not g or g.arrives is not True}
            stacks = filter(None, (cotangents.get(y.whole) for y in op.ys))
            before = self.masks_zeros
            self.masks_zeros |= any(g.has_gaps for g in stacks)
            while (gradients := self.scan(op, cotangents, doubtful)) is None:
                pass
            self.masks_zeros = before
            return gradients
        if op.name != "linear_call":
            return self.branches(op, cotangents, outer)
        arguments = [self.dense(x, cotangents.get(x)).value for x in op.results]
        arrives = functools.reduce(either, (g.arrives for g in cotangents.values()))
        found = zip(op.operands, self.inline(op.regions[0], arguments), strict=True)
        sent = [(x, g) for x, g in found if g.constant != 0]
        if self.masks_zeros:
            sent = [(x, masking.of_call(g, arguments)) for x, g in sent]
        return [(x, Cotangent(g, arrives).masked()) for x, g in sent]

    def branches(
        self, op: Op, cotangents: dict[Value, Cotangent], outer: Cotangents
    ) -> Contributions:
        """Those of a `cond`, or the one of a `recompute`."""
        inputs = self.captured(op)
        # An array that a branch reads has its sum so far passed in: adding two would cost it whole.
        tables = {inner.operands[0] for inner in walk([op]) if inner.name == "gather"}
        running = [(x, outer.pop(x)) for x in inputs if x in tables and x in self.per_trip]
        bodies, found = [], []
        for branch in op.regions:
            with build.block() as ops:
                seeds = zip(branch.results, map(cotangents.get, op.results), strict=True)
                sums = self.block(branch.ops, [*running, *seeds])
                found.append([self.dense(x, sums.pop(x)) for x in inputs])
            bodies.append(ops)
        doubtful = [i for i in range(len(inputs)) if any(gs[i].arrives is not True for gs in found)]
        regions = []
        for ops, gs in zip(bodies, found, strict=True):
            with build.block(ops):
                regions.append(
                    Region((), ops, [*(g.value for g in gs), *(gs[i].flag() for i in doubtful)])
                )
        types = [x.type for x in regions[0].results]
        results = build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        flags = dict(zip(doubtful, results[len(inputs) :], strict=True))
        return [
            (x, Cotangent(results[i], flags.get(i, True), any(gs[i].has_gaps for gs in found)))
            for i, x in enumerate(inputs)
        ]

    def scan(
        self, old: Loop, cotangents: dict[Value, Cotangent], doubtful: set[Carry]
    ) -> Contributions | None:
        """The gradient of a `doubtful` carry may not arrive on every trip, so it carries a flag.

        If others turn out to be doubtful, this adds them and returns None, to be called again.
        """
        loop = build.LoopBuilder(self.dim(old.trips), not old.reverse)
        self.per_trip |= old.body.defined
        tapes = [x for x in old.xs if x.item not in self.linear]
        self.bind([old.index], [loop.index])
        self.bind([x.item for x in tapes], [loop.scan(self[x.whole]) for x in tapes])
        state = {}
        for carry in old.carries:
            start = self.dense(carry.final, cotangents.get(carry.final))
            flag = loop.carry(start.flag(), "arrives") if carry in doubtful else True
            state[carry] = Cotangent(loop.carry(start.value, carry.current.name), flag)
        seeds = [(carry.next, g) for carry, g in state.items()]
        for y in old.ys:
            if g := cotangents.get(y.whole):
                seeds.append((y.item, g._replace(value=loop.scan(g.value, y.item.name))))

        gradients, items = [], {}
        with build.block(loop.ops):
            sums = self.block(old.body.ops, seeds)
            previous = {c: self.dense(c.current, sums.pop(c.current)) for c in old.carries}
            if more := {c for c, g in previous.items() if g.arrives is not True} - doubtful:
                doubtful |= more
                return None
            for carry, g in previous.items():
                current, flag, _ = state[carry]
                flag = loop.advance(flag, g.flag()) if isinstance(flag, Value) else flag
                gradients.append((carry.init, Cotangent(loop.advance(current, g.value), flag)))
            for x in old.xs:
                if g := sums.pop(x.item):
                    items[x.whole, loop.stack(g.value, x.whole.name)] = g
            terms = {x: g for x in self.captured(old) if (g := sums.pop(x))}
        for (whole, rows), g in items.items():
            has_gaps = self.masks_zeros or g.has_gaps or g.arrives is not True
            gradients.append((whole, Cotangent(rows, _ever(loop, g), has_gaps)))
        gradients += [(x, _summed(loop, x.name, g, old.always_runs)) for x, g in terms.items()]
        loop.finish()
        return [(x, g._replace(value=build.cast(g.value, x.dtype))) for x, g in gradients]


def _summed(loop: build.LoopBuilder, name: str, term: Cotangent, always_runs: bool) -> Cotangent:
    """The sum of `term` over the trips, in float32 if it is half."""
    wide = compute_dtype(term.value.dtype)
    total = loop.carry(build.zeros(term.value.type.with_dtype(wide)), name)
    with build.block(loop.ops):
        final = loop.advance(total, total + build.cast(term.value, wide))
    return Cotangent(final, _ever(loop, term, always_runs), term.has_gaps)


def _ever(loop: build.LoopBuilder, term: Cotangent, always_runs: bool = True) -> Value | bool:
    """Whether `term` arrives on any trip."""
    if term.arrives is True and always_runs:
        return True
    arrived = loop.carry(build.constant(False, PREDICATE), "arrived")
    with build.block(loop.ops):
        return loop.advance(arrived, arrived | term.flag())

"""Run a linear function backwards: from the cotangents of its results to those of its tangents.

Before:

    func @linear(%tape: f32[9], %d_h0: f32, %d_b: f32) {
      %d_last = scan %t in 9 carries(%d_h = %d_h0) xs(%slope = %tape) {
        %d_a = add %d_h, %d_b : f32
        %d_h1 = mul %d_a, %slope : f32
        yield carries(%d_h1)
      } : f32
      return %d_last
    }

After `transpose(before, residual_count=1, given=[True])`:

    func @backward(%tape: f32[9], %g_last: f32) {
      %zero = constant <value = 0.0> : f32
      %g_h0, %g_b = scan %t in 9 reverse carries(%g_h1 = %g_last, %sum = %zero) xs(%slope = %tape) {
        %g_a = mul %g_h1, %slope : f32
        %sum1 = add %sum, %g_a : f32
        yield carries(%g_a, %sum1)
      } : f32, f32
      return %g_h0, %g_b
    }

After `unzip` every linear loop is a scan. It turns into a scan in the other direction, with one
more carry for each tangent that it captured, which sums that gradient over the iterations.

A gradient that may be undefined, such as one from an untaken branch, travels with a flag: see
`Cotangent`. The rules for single ops are in `transpose_rules`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tritongrad.ir import Carry, Function, Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import DEFAULT_GROUP
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait, producer_with
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import PREDICATE, compute_dtype
from tritongrad.passes.autodiff import nan_masking
from tritongrad.passes.autodiff.cotangents import Cotangent, Cotangents, Flag, either
from tritongrad.passes.autodiff.matmul_order import backward_order
from tritongrad.passes.autodiff.transpose_rules import TRANSPOSE_RULES, LinearOp
from tritongrad.passes.optimize.dead_code import eliminate_dead_code

# Values of the linear function, each with a term of its gradient.
Terms = Iterable[tuple[Value, Cotangent | None]]


def transpose(
    function: Function,
    residual_count: int,
    given: Sequence[bool],
    *,
    group: int = DEFAULT_GROUP,
    weights_first: bool = True,
    zero_means_unused: bool = False,
) -> tuple[Function, list[int]]:
    """The backward function, and the positions of the tangents whose gradients it returns.

    residual_count: how many of the parameters are residuals. The others are tangents.
    given: for each result, whether it has a cotangent.
    group: how many terms of a gradient are summed at a time. See `Cotangents`.
    weights_first: see `matmul_order`.
    zero_means_unused: a zero in any cotangent may stand for an unused row. See `nan_masking`.
    """
    wanted = [x for x, is_given in zip(function.results, given, strict=True) if is_given]
    function = eliminate_dead_code(Function(function.params, function.ops, wanted))
    tangents, results = function.params[residual_count:], function.results
    linear = dataflow.dependents(function.ops, tangents)
    transposer = _Transposer(linear, group, weights_first, zero_means_unused)
    params = transposer.parameters(function.params[:residual_count])
    seeds = [Value(transposer.type(result.type), result.name or "d_out") for result in results]
    with build.block() as ops:
        sums = transposer.block(function.ops, zip(results, map(Cotangent, seeds), strict=True))
        gradients = {i: g.value for i, tangent in enumerate(tangents) if (g := sums.pop(tangent))}
    return Function([*params, *seeds], ops, [*gradients.values()], "backward"), [*gradients]


class _Transposer(Rewriter):
    """Copies the primal ops, and transposes the linear ones."""

    def __init__(
        self, linear: set[Value], group: int, weights_first: bool, zero_means_unused: bool
    ) -> None:
        super().__init__()
        self.linear, self.group, self.weights_first = linear, group, weights_first
        # This is also set inside a loop whose output has unused rows.
        self.zero_means_unused = zero_means_unused
        self.in_loops: set[Value] = set()  # the values of the loop bodies entered so far

    def block(self, ops: Sequence[Op], seeds: Terms) -> Cotangents:
        """Emit the transpose of `ops`. Returns the gradients of the values that they read."""
        self.run(op for op in ops if self.linear.isdisjoint(op.results))
        sums = Cotangents(self.group)
        self.add_terms(sums, seeds)
        linear = [op for op in ops if not self.linear.isdisjoint(op.results)]
        for op in backward_order(linear, self.linear, self.is_weight, self.weights_first):
            with build.at(op.location):
                cotangents = {result: g for result in op.results if (g := sums.pop(result))}
                if not cotangents:
                    continue
                if isinstance(op, Loop):
                    self.add_terms(sums, self.loop(op, cotangents))
                elif has_trait(op, Trait.YIELDS):
                    self.add_terms(sums, self.branches(op, cotangents, sums))
                elif op.name == "linear_call":
                    self.add_terms(sums, self.linear_call(op, cotangents))
                else:
                    self.primitive(op, cotangents[op.result], sums)
        return sums

    def add_terms(self, sums: Cotangents, terms: Terms) -> None:
        for value, gradient in terms:
            if gradient and value in self.linear:  # otherwise it is a tangent of constant zeros
                sums.add(value, gradient)

    def or_zeros(self, value: Value, gradient: Cotangent | None) -> Cotangent:
        return gradient or Cotangent(build.zeros(self.type(value.type)), is_defined=False)

    def captured_tangents(self, op: Op) -> list[Value]:
        captures = dict.fromkeys(x for region in op.regions for x in region.captures)
        return [x for x in captures if x in self.linear]

    def is_weight(self, tangent: Value) -> bool:
        """Whether `tangent` is a parameter of the function, or a view or a cast of one."""
        while op := producer_with(tangent, Trait.VIEW) or tangent.made_by("cast"):
            tangent = op.operands[0]
        return tangent.op is None and tangent not in self.in_loops

    def primitive(self, op: Op, g: Cotangent, sums: Cotangents) -> None:
        rule, linear_op = TRANSPOSE_RULES[op.name], LinearOp(op, self)
        has_unused_rows = _uses_some_rows(op) or (rule.keeps_rows and g.has_unused_rows)
        g = g._replace(has_unused_rows=has_unused_rows)
        positions = [i for i, operand in enumerate(op.operands) if operand in self.linear]
        if op.name == "scatter":  # read the rows first, so that the table can change in place
            positions.reverse()
        for position in positions:
            operand = op.operands[position]
            if has_trait(op, Trait.BILINEAR) or op.name == "div":
                sums.add(operand, self.product(op, position, g))
            elif isinstance(found := rule.emit(linear_op, position, g.value), Value):
                sums.add(operand, g._replace(value=found))
            else:
                sums.add(operand, g, where=found)

    def product(self, op: Op, position: int, g: Cotangent) -> Cotangent:
        """Transpose a `mul`, `div` or `dot`, whose primal factor may be infinite.

        Where the gradient is undefined or unused, its zeros must still be zeros afterwards.
        """
        factor, g_is_right = op.operands[1 - position], position == 1

        def emit(copied: Rewriter) -> Cotangent:
            value = TRANSPOSE_RULES[op.name].emit(LinearOp(op, copied), position, g.value)
            assert isinstance(value, Value)
            return g._replace(value=value)

        if op.name == "dot" and factor in self.in_loops:
            # Mask the factor, not the product: `sink_sums` can only move a bare `dot`.
            masked = g._replace(value=self[factor]).masked().value
            if self.zero_means_unused:
                masked = nan_masking.mask_matmul_factor(masked, g.value, g_is_right)
            return emit(Rewriter({factor: masked}))
        gradient = emit(self)
        if factor.constant and math.isfinite(factor.constant):
            return gradient
        if self.zero_means_unused and op.name != "dot":
            return g._replace(value=nan_masking.mask_product(gradient.value, g.value))
        if self.zero_means_unused and not self.in_loops:  # in a loop, this factor would be a weight
            return g._replace(value=nan_masking.mask_matmul(gradient.value, g.value, g_is_right))
        return gradient.masked()

    def linear_call(self, op: Op, cotangents: dict[Value, Cotangent]) -> Terms:
        """The op's region is its transpose already."""
        arguments = [self.or_zeros(x, cotangents.get(x)).value for x in op.results]
        is_defined = functools.reduce(either, (g.is_defined for g in cotangents.values()))
        found = zip(op.operands, self.inline(op.regions[0], arguments), strict=True)
        nonzero = [(x, g) for x, g in found if g.constant != 0]
        if self.zero_means_unused:
            nonzero = [(x, nan_masking.mask_call(g, arguments)) for x, g in nonzero]
        return [(x, Cotangent(g, is_defined).masked()) for x, g in nonzero]

    def branches(self, op: Op, cotangents: dict[Value, Cotangent], outer: Cotangents) -> Terms:
        """Transpose each region of a `cond` or `recompute`. It yields its captures' gradients."""
        inputs = self.captured_tangents(op)
        # A branch that gathers from a loop's table adds to that table's running gradient. Yielding
        # a gradient of its own would cost an addition of whole tables in each iteration.
        tables = {inner.operands[0] for inner in walk([op]) if inner.name == "gather"}
        running = [(x, outer.pop(x)) for x in inputs if x in tables and x in self.in_loops]
        bodies, gradients = [], []  # of each branch
        for branch in op.regions:
            with build.block() as ops:
                seeds = zip(branch.results, map(cotangents.get, op.results), strict=True)
                sums = self.block(branch.ops, [*running, *seeds])
                gradients.append([self.or_zeros(x, sums.pop(x)) for x in inputs])
            bodies.append(ops)

        # The branches also yield a flag for each gradient that may be undefined.
        by_input = list(zip(*gradients, strict=True))
        flagged = [i for i, gs in enumerate(by_input) if any(g.is_defined is not True for g in gs)]
        regions = []
        for ops, gs in zip(bodies, gradients, strict=True):
            with build.block(ops):
                yielded = [*(g.value for g in gs), *(gs[i].flag() for i in flagged)]
            regions.append(Region((), ops, yielded))
        types = [x.type for x in regions[0].results]
        results = build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        flags = dict(zip(flagged, results[len(inputs) :], strict=True))
        has_unused_rows = [any(g.has_unused_rows for g in gs) for gs in by_input]
        return [
            (x, Cotangent(results[i], flags.get(i, True), has_unused_rows[i]))
            for i, x in enumerate(inputs)
        ]

    def loop(self, old: Loop, cotangents: dict[Value, Cotangent]) -> Terms:
        finals = {carry: cotangents.get(carry.final) for carry in old.carries}
        flagged = {carry for carry, g in finals.items() if not g or g.is_defined is not True}
        stacks = filter(None, (cotangents.get(y.whole) for y in old.ys))
        masked_outside = self.zero_means_unused
        self.zero_means_unused |= any(g.has_unused_rows for g in stacks)
        terms = None
        while terms is None:  # each failed attempt flags at least one more carry
            terms = self.try_loop(old, cotangents, flagged)
        self.zero_means_unused = masked_outside
        return terms

    def try_loop(
        self, old: Loop, cotangents: dict[Value, Cotangent], flagged: set[Carry]
    ) -> Terms | None:
        """Emit the reversed scan, with an `is_defined` flag carried beside each `flagged` carry.

        If other carries turn out to need a flag, add them to `flagged` and return None instead.
        """
        loop = build.LoopBuilder(self.dim(old.trips), not old.reverse)
        self.in_loops |= old.body.defined
        tapes = [x for x in old.xs if x.item not in self.linear]
        self.bind([old.index], [loop.index])
        self.bind([x.item for x in tapes], [loop.scan(self[x.whole]) for x in tapes])
        state = {}
        for carry in old.carries:
            start = self.or_zeros(carry.final, cotangents.get(carry.final))
            flag = loop.carry(start.flag(), "is_defined") if carry in flagged else True
            state[carry] = Cotangent(loop.carry(start.value, carry.current.name), flag)
        seeds = [(carry.next, g) for carry, g in state.items()]
        for y in old.ys:
            if g := cotangents.get(y.whole):
                seeds.append((y.item, g._replace(value=loop.scan(g.value, y.item.name))))

        terms, stacked = [], {}
        with build.block(loop.ops):
            sums = self.block(old.body.ops, seeds)
            previous = {c: self.or_zeros(c.current, sums.pop(c.current)) for c in old.carries}
            if more := {c for c, g in previous.items() if g.is_defined is not True} - flagged:
                flagged |= more
                return None
            for carry, g in previous.items():
                current, flag, _ = state[carry]
                flag = loop.advance(flag, g.flag()) if isinstance(flag, Value) else flag
                terms.append((carry.init, Cotangent(loop.advance(current, g.value), flag)))
            for x in old.xs:
                if g := sums.pop(x.item):
                    stacked[x.whole, loop.stack(g.value, x.whole.name)] = g
            summed = {x: g for x in self.captured_tangents(old) if (g := sums.pop(x))}
        for (whole, rows), g in stacked.items():
            has_unused_rows = (
                self.zero_means_unused or g.has_unused_rows or g.is_defined is not True
            )
            terms.append((whole, Cotangent(rows, _ever_defined(loop, g), has_unused_rows)))
        terms += [(x, _sum_over(loop, x.name, g, old.always_runs)) for x, g in summed.items()]
        loop.finish()
        return [(x, g._replace(value=build.cast(g.value, x.dtype))) for x, g in terms]


def _uses_some_rows(op: Op) -> bool:
    """Whether `op` may leave some rows of its operand unused, as indexing a list does."""
    if op.name == "slice":
        return bool(op.attrs["axis"] == 0)
    return op.name == "gather" or (op.name == "fence" and op.attrs["against"] == "zeros")


def _sum_over(loop: build.LoopBuilder, name: str, term: Cotangent, always_runs: bool) -> Cotangent:
    """The sum of `term` over the iterations, in float32 if its type is half."""
    wide = compute_dtype(term.value.dtype)
    total = loop.carry(build.zeros(term.value.type.with_dtype(wide)), name)
    with build.block(loop.ops):
        final = loop.advance(total, total + build.cast(term.value, wide))
    return Cotangent(final, _ever_defined(loop, term, always_runs), term.has_unused_rows)


def _ever_defined(loop: build.LoopBuilder, term: Cotangent, always_runs: bool = True) -> Flag:
    """Whether `term` is defined in at least one iteration."""
    if term.is_defined is True and always_runs:
        return True
    so_far = loop.carry(build.constant(False, PREDICATE), "ever_defined")
    with build.block(loop.ops):
        return loop.advance(so_far, so_far | term.flag())

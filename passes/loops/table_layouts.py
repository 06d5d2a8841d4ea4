"""Carry a table with its written axes first, so that the write is a plain scatter.

`out[:, t] = y` is captured as `out = transpose(scatter(transpose(out), y, t))`. Only a carry with
no such transposes can be updated in place.

Before:

    func @f(%out0: f32[4, 9], %y: f32[4]) {
      %result = scan %t in 9 carries(%out = %out0) {
        %rows = transpose %out <order = [1, 0]> : f32[9, 4]
        %written = scatter %rows, %y, %t <mode = "set"> : f32[9, 4]
        %out1 = transpose %written <order = [1, 0]> : f32[4, 9]
        yield carries(%out1)
      } : f32[4, 9]
      return %result
    }

After `simplify(put_written_axes_first(before))`:

    func @f(%out0: f32[4, 9], %y: f32[4]) {
      %rows0 = transpose %out0 <order = [1, 0]> : f32[9, 4]
      %last = scan %t in 9 carries(%rows = %rows0) {
        %written = scatter %rows, %y, %t <mode = "set"> : f32[9, 4]
        yield carries(%written)
      } : f32[9, 4]
      %result = transpose %last <order = [1, 0]> : f32[4, 9]
      return %result
    }

The table keeps that order through inner loops and branches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from tritongrad.ir import Carry, Function, Loop, Op, Region, Value, build
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.rewrite import Rewriter

Order: TypeAlias = Sequence[int]  # as for `transpose`


def put_written_axes_first(function: Function) -> Function:
    return _Transposer(written_tables(function)).function(function)


def written_tables(function: Function) -> dict[Value, Order]:
    """Each version of a carry that is scattered to, and the order that puts its written axes first.

    If writes differ, the one with the most indices decides.
    """
    orders: dict[Value, Order] = {}
    for loop in (op for op in walk(function.ops) if isinstance(op, Loop)):
        inside = defined_in(loop)
        for carry in (x for x in loop.carries if x.current not in orders):
            versions = _versions(carry, inside)
            if writes := [op for x in versions if x in inside and (op := x.made_by("scatter"))]:
                stored = versions[max(writes, key=lambda op: len(op.operands)).result]
                orders |= {x: [*map(axes.index, stored)] for x, axes in versions.items()}
    return orders


def _versions(carry: Carry, inside: Collection[Value]) -> dict[Value, Order]:
    """The values that lead to the carry's next one, and which of the carry's axes theirs are."""
    same = [*range(carry.current.rank)]
    found: dict[Value, Order] = {carry.final: same, carry.current: same}
    pending: list[tuple[Value, Order]] = [(carry.next, same)]
    while pending:
        value, axes = pending.pop()
        if value in found or value not in inside:
            continue
        found[value], op, sources = axes, value.op, []
        if isinstance(op, Loop):
            sources = [x for c in op.carries if c.final is value for x in c[:3]]
        elif op and op.name == "cond":
            sources = [branch.results[op.results.index(value)] for branch in op.regions]
        elif op and op.name in ("scatter", "transpose"):
            order = op.attrs.get("order", same)
            sources, axes = [op.operands[0]], [axes[order.index(axis)] for axis in same]
        pending += [(source, axes) for source in sources]
    return found


class _Transposer(Rewriter):
    """Puts a transpose on each side of a carry or a branch's result. `simplify` cancels most."""

    def __init__(self, orders: Mapping[Value, Order]) -> None:
        super().__init__()
        self.orders = orders

    def order(self, value: Value) -> Order:
        return self.orders.get(value, range(value.rank))

    def visit(self, op: Op) -> Sequence[Value]:
        if all([*self.order(x)] == [*range(x.rank)] for x in op.results):
            return self.copy(op)
        if isinstance(op, Loop):
            return self.loop(op)
        return self.cond(op) if op.name == "cond" else self.copy(op)

    def loop(self, old: Loop) -> Sequence[Value]:
        loop, results = self.draft(old)
        carries, finals, before, after = [], {}, list[Op](), list[Op]()
        for original, carry in zip(old.carries, loop.carries, strict=True):
            order = self.order(original.final)
            if (init := build.transpose(carry.init, order)) is carry.init:
                carries.append(carry)
                continue
            current, final = Value(init.type), Value(init.type)
            back = tuple(map(order.index, range(init.rank)))
            before.append(Op("transpose", [current], [carry.current], {"order": back}))
            with build.block(after):
                carries.append(Carry(init, current, build.transpose(carry.next, order), final))
            finals[carry.final] = final, back
        build.insert(loop.replace(carries=carries, ops=[*before, *loop.body.ops, *after]))
        return [build.transpose(*finals[x]) if x in finals else x for x in results]

    def cond(self, old: Op) -> Sequence[Value]:
        orders, branches = [*map(self.order, old.results)], []
        for branch in old.regions:
            with build.block() as ops:
                branches.append(
                    Region((), ops, [*map(build.transpose, self.inline(branch), orders)])
                )
        return [*map(build.untranspose, build.cond(self[old.operands[0]], *branches), orders)]

"""Reads and writes at a scan's own index become its `xs` and `ys`.

    for t in range(1, n): out[t] = f(x[t - 1])     becomes     out[1:] = scan f over x[:n - 1]

That needs no bounds check, and its gradient is a scan too, where a gather's is a scatter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Carry, Dim, Function, Loop, Op, Sequenced, Value, build
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.recursion import deep
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.simplify import simplify


def scan_indexed(function: Function) -> Function:
    """`function` is simplified and hoisted, and so is the result."""
    loops = [op for op in walk(function.ops) if isinstance(op, Loop)]
    if not any(op.name in ("gather", "scatter") and not op.operands[-1].rank for op in walk(loops)):
        return function
    function = simplify(_TimeFirst().function(function))
    return hoist_invariants(simplify(_Scanner().function(function)))


class _TimeFirst(Rewriter):
    """`out[:, t] = y` scatters to a transpose of its carry. Carry that transpose."""

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop):
            return self.copy(op)
        loop, results = self.draft(op)
        carries, ops, finals = list(loop.carries), list(loop.body.ops), {}
        for i, carry in enumerate(carries):
            back = carry.next.made_by("transpose")
            if back and back.operands[0].made_by("scatter") and carry.next in loop.body.defined:
                order, turned = back.attrs["order"], back.operands[0]
                current, final = Value(turned.type), Value(turned.type)
                carries[i] = Carry(build.untranspose(carry.init, order), current, turned, final)
                ops.insert(0, Op("transpose", [current], [carry.current], back.attrs))
                finals[carry.final] = final, order
        build.insert(loop.replace(carries=carries, ops=ops))
        return [build.transpose(*finals[x]) if x in finals else x for x in results]


class _Line(NamedTuple):
    """`start + step * index`."""

    start: Dim
    step: int


def _at_least_zero(dim: Dim) -> bool:
    return dim >= 0 if isinstance(dim, int) else all(factor > 0 for _, factor in dim.terms)


class _Rows:
    """Which rows of a table the trips of one scan visit."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.inside = loop, defined_in(loop)

    @deep
    def line(self, value: Value) -> _Line | None:
        op = value.op
        if value is self.loop.index or op is None:
            return _Line(0, 1) if value is self.loop.index else None
        if op.name in ("constant", "size") and self.inside.isdisjoint(op.sizes):
            return _Line(build.as_dim(value), 0)
        if op.name == "select" and (test := op.operands[0].made_by("lt")):  # a negative index wraps
            line = self.line(test.operands[0]) if test.operands[1].constant == 0 else None
            if line and _at_least_zero(self.ends(line)[0]):
                return self.line(op.operands[2])
            is_negative = line and _at_least_zero(-1 - self.ends(line)[1])
            return self.line(op.operands[1]) if is_negative else None
        lines = [*map(self.line, op.operands)] if op.name in ("add", "sub", "mul", "neg") else []
        match op.name, lines:
            case "neg", [_Line() as a]:
                return _Line(a.start * -1, -a.step)
            case "add" | "sub", [_Line() as a, _Line() as b]:
                sign = 1 if op.name == "add" else -1
                return _Line(a.start + b.start * sign, a.step + b.step * sign)
            case "mul", [_Line() as a, _Line(int(n), 0)] | [_Line(int(n), 0), _Line() as a]:
                return _Line(a.start * n, a.step * n)
        return None

    def ends(self, line: _Line) -> tuple[Dim, Dim]:
        last = line.start + (self.loop.trips - 1) * line.step
        return (line.start, last) if line.step >= 0 else (last, line.start)

    def visited(self, table: Value, indices: Sequence[Value]) -> _Line | None:
        """If each trip has a row of its own, and all are in range."""
        check = indices[0].made_by("check_index") if len(indices) == 1 else None
        line = self.line(check.operands[0]) if check and not indices[0].rank else None
        if line is None or not line.step:
            return None
        low, high = self.ends(line)
        return line if _at_least_zero(low) and _at_least_zero(table.shape[0] - 1 - high) else None

    def read(self, table: Value, line: _Line) -> Value:
        rows = build.narrow(table, 0, self.ends(line)[0], self.loop.trips, abs(line.step))
        return rows if line.step > 0 else build.flip(rows, 0)

    def write(self, table: Value, line: _Line, rows: Value) -> Value:
        low, high = self.ends(line)
        after = build.narrow(table, 0, high + 1, table.shape[0] - high - 1)
        rows = rows if line.step > 0 else build.flip(rows, 0)
        return build.concat([build.narrow(table, 0, 0, low), rows, after], 0)


class _Scanner(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) or op.count or op.trips == 0:
            return self.copy(op)
        loop, results = self.draft(op)
        rows, xs, items = _Rows(loop), list(loop.xs), {}
        for gather in (inner for inner in walk([loop]) if inner.name == "gather"):
            table, *indices = gather.operands
            line = table not in rows.inside and not gather.attrs and rows.visited(table, indices)
            if line:
                items[gather] = Value(gather.result.type, gather.result.name)
                xs.append(Sequenced(rows.read(table, line), items[gather]))

        uses = Counter([*(x for inner in loop.body.ops for x in inner.reads), *loop.body.results])
        carries, ys, written = list(loop.carries), list(loop.ys), {}
        for carry in loop.carries:
            scatter = carry.next.made_by("scatter")
            if not scatter or scatter.operands[0] is not carry.current:
                continue
            line = rows.visited(carry.current, scatter.operands[2:])
            is_private = uses[carry.current] == uses[carry.next] == 1
            if line and abs(line.step) == 1 and is_private and scatter.attrs["mode"] == "set":
                row = scatter.operands[1]
                ys.append(Sequenced(Value(row.type.stacked(loop.trips), carry.final.name), row))
                written[carry.final] = carry.init, line, ys[-1].whole
                carries.remove(carry)
                items[scatter] = row  # nothing reads it now

        scanned = _Replacer(items)
        scanned.run([loop.replace(carries=carries, xs=xs, ys=ys)])
        for final, (init, line, stack) in written.items():
            scanned.mapping[final] = rows.write(init, line, scanned[stack])
        return scanned.values(results)


class _Replacer(Rewriter):
    def __init__(self, replacements: dict[Op, Value]) -> None:
        super().__init__()
        self.replacements = replacements

    def visit(self, op: Op) -> Sequence[Value]:
        return [self[self.replacements[op]]] if op in self.replacements else self.copy(op)

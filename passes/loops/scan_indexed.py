"""Turn a scan's reads and writes at its own index into `xs` and `ys`.

A Python loop such as `for t in range(9): out[t] = sin(x[t])` is captured with gathers and scatters.

Before:

    func @f(%x: f32[9], %out0: f32[9]) {
      %result = scan %t in 9 carries(%out = %out0) {
        %i = check_index %t <size = 9> : i64
        %item = gather %x, %i : f32
        %y = sin %item : f32
        %out1 = scatter %out, %y, %i <mode = "set"> : f32[9]
        yield carries(%out1)
      } : f32[9]
      return %result
    }

After `scan_indexed`:

    func @f(%x: f32[9], %out0: f32[9]) {
      %result = scan %t in 9 xs(%item = %x) {
        %y = sin %item : f32
        yield ys(%y)
      } : f32[9]
      return %result
    }

This needs no bounds check, and the gradient of `xs` is a `ys`, where that of a gather is a scatter.
The position may be any `start + step * t` that provably stays in range. For a write, the step must
be 1 or -1, and the loop must not read the tensor that it writes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Dim, Function, Loop, Op, Sequenced, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.table_cells import index_cells
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.simplify import simplify

_INDEX_ARITHMETIC = "constant", "size", "add", "sub", "mul", "neg", "lt", "select"


def scan_indexed(function: Function) -> Function:
    """`function` must be simplified and hoisted. The result is too."""
    loops = [op for op in walk(function.ops) if isinstance(op, Loop)]
    if not any(op.name in ("gather", "scatter") and not op.operands[-1].rank for op in walk(loops)):
        return function
    function = index_cells(function)
    return hoist_invariants(simplify(_IndexingToScans().function(function)))


class Affine(NamedTuple):
    """The position `start + step * t`, where `t` is the scan's index."""

    start: Dim
    step: int


def is_never_negative(dim: Dim) -> bool:
    return dim >= 0 if isinstance(dim, int) else all(factor > 0 for _, factor in dim.terms)


class Accesses:
    """Works out which rows of a table the iterations of one scan access."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.inside = loop, defined_in(loop)
        self._known: dict[Value, Affine | None] = {loop.index: Affine(0, 1)}

    def affine(self, value: Value) -> Affine | None:
        """`value` as an affine function of the index, if it is one."""
        for op in dataflow.ancestors([value], self._is_unknown_arithmetic):
            self._known[op.result] = self._of_op(op)
        return self._known.get(value)

    def _is_unknown_arithmetic(self, value: Value) -> bool:
        return value not in self._known and value.made_by(*_INDEX_ARITHMETIC) is not None

    def _of_op(self, op: Op) -> Affine | None:
        """The affine form of the result, once those of the operands are known."""
        if op.name in ("constant", "size") and self.inside.isdisjoint(op.sizes):
            return Affine(build.as_dim(op.result), 0)
        if op.name == "select":
            return self.wrapped(op)
        match op.name, [*map(self._known.get, op.operands)]:
            case "neg", [Affine() as a]:
                return Affine(a.start * -1, -a.step)
            case "add" | "sub", [Affine() as a, Affine() as b]:
                sign = 1 if op.name == "add" else -1
                return Affine(a.start + b.start * sign, a.step + b.step * sign)
            case "mul", [Affine() as a, Affine(int(n), 0)] | [Affine(int(n), 0), Affine() as a]:
                return Affine(a.start * n, a.step * n)
        return None

    def wrapped(self, select: Op) -> Affine | None:
        """Python's negative indices give `select(i < 0, i + n, i)`. The sign of i must be known."""
        pred, if_negative, otherwise = select.operands
        test = pred.made_by("lt")
        tested = self.affine(test.operands[0]) if test and test.operands[1].constant == 0 else None
        if tested is None:
            return None
        low, high = self.bounds(tested)
        if is_never_negative(low):
            return self.affine(otherwise)
        return self.affine(if_negative) if is_never_negative(-1 - high) else None

    def bounds(self, position: Affine) -> tuple[Dim, Dim]:
        """The lowest and the highest position over all iterations."""
        last = position.start + (self.loop.trips - 1) * position.step
        return (position.start, last) if position.step >= 0 else (last, position.start)

    def position(self, table: Value, indices: Sequence[Value]) -> Affine | None:
        """The row of `table` that is accessed, if each iteration has its own and all exist."""
        check = indices[0].made_by("check_index") if len(indices) == 1 else None
        position = self.affine(check.operands[0]) if check and not indices[0].rank else None
        if position is None or not position.step:
            return None
        low, high = self.bounds(position)
        is_in_range = is_never_negative(low) and is_never_negative(table.shape[0] - 1 - high)
        return position if is_in_range else None

    def emit_rows(self, table: Value, position: Affine) -> Value:
        """The rows of `table` that the iterations read, in the order of the index."""
        low, _ = self.bounds(position)
        rows = build.narrow(table, 0, low, self.loop.trips, abs(position.step))
        return rows if position.step > 0 else build.flip(rows, 0)

    def emit_written(self, table: Value, position: Affine, rows: Value) -> Value:
        """`table` after each iteration has written its one of `rows`."""
        low, high = self.bounds(position)
        after = build.narrow(table, 0, high + 1, table.shape[0] - high - 1)
        rows = rows if position.step > 0 else build.flip(rows, 0)
        return build.concat([build.narrow(table, 0, 0, low), rows, after], 0)


class _IndexingToScans(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop) or op.count or op.trips == 0:
            return self.copy(op)
        loop, results = self.draft(op)
        accesses, xs, replacements = Accesses(loop), list(loop.xs), {}
        for gather in (inner for inner in walk([loop]) if inner.name == "gather"):
            table, *indices = gather.operands
            if table in accesses.inside or gather.attrs:  # `xs` could not keep `sparse`
                continue
            if position := accesses.position(table, indices):
                replacements[gather] = Value(gather.result.type, gather.result.name)
                xs.append(Sequenced(accesses.emit_rows(table, position), replacements[gather]))

        uses = Counter([*(x for inner in loop.body.ops for x in inner.reads), *loop.body.results])
        carries, ys, written = list(loop.carries), list(loop.ys), {}
        for carry in loop.carries:
            scatter = carry.next.made_by("scatter")
            if not scatter or scatter.operands[0] is not carry.current:
                continue
            position = accesses.position(carry.current, scatter.operands[2:])
            is_write_only = uses[carry.current] == uses[carry.next] == 1
            overwrites = scatter.attrs["mode"] == "set"
            if position and abs(position.step) == 1 and is_write_only and overwrites:
                row = scatter.operands[1]
                ys.append(Sequenced(Value(row.type.stacked(loop.trips), carry.final.name), row))
                written[carry.final] = carry.init, position, ys[-1].whole
                carries.remove(carry)
                replacements[scatter] = row  # any value will do, as nothing reads it now

        scanned = _OpReplacer(replacements)
        scanned.run([loop.replace(carries=carries, xs=xs, ys=ys)])
        for final, (init, position, stack) in written.items():
            scanned.mapping[final] = accesses.emit_written(init, position, scanned[stack])
        return scanned.values(results)


class _OpReplacer(Rewriter):
    def __init__(self, replacements: dict[Op, Value]) -> None:
        super().__init__()
        self.replacements = replacements

    def visit(self, op: Op) -> Sequence[Value]:
        return [self[self.replacements[op]]] if op in self.replacements else self.copy(op)

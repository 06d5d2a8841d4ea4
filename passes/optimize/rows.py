"""Give a loop's state the one axis of rows that its matmuls see.

torch multiplies a [B, N, H] state as [B*N, H], and a reshape on every trip would tie B and N
together. Where all else treats those two axes alike, the whole loop runs on [B*N, H].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tritongrad.ir import Function, Loop, Op, Shape, Value, build, dims, flow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import ELEMENTWISE
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.simplify import simplify


def merged_axes(x: Value) -> Shape:
    """The sizes of the axes that a reshape merged into the first of `x`, if it did."""
    source = op.operands[0].shape if (op := x.made_by("reshape")) else x.shape
    for olds, news in dims.reshape_groups(source, x.shape)[:1]:
        if len(olds) > 1 and news == [0]:
            return source[: olds[-1] + 1]
    return ()


def merge_rows(function: Function) -> Function:
    if not any(isinstance(op, Loop) and _rows_of(op) for op in walk(function.ops)):
        return function
    return hoist_invariants(simplify(_Loops().function(function)))


def _rows_of(loop: Loop) -> Shape:
    """The leading axes to merge, if any."""
    state = flow.dependents(loop.body.ops, [carry.current for carry in loop.carries])
    ops = [op for op in loop.body.ops if not state.isdisjoint(op.reads)]
    merges = (merged_axes(op.result) for op in ops if op.name == "reshape")
    rows = next(filter(None, merges), ())
    if not rows or not any(_leads(rows, carry.current) for carry in loop.carries):
        return ()
    readers = (op for op in ops if any(x in state and _leads(rows, x) for x in op.reads))
    is_alike = all(
        op.name in ("reshape", "check") or _merged_attrs(op, rows) is not None for op in readers
    )
    return rows if is_alike and loop.body.defined.isdisjoint(dims.symbols(*rows)) else ()


def _leads(rows: Shape, x: Value) -> bool:
    return x.shape[: len(rows)] == rows


def _merged_attrs(op: Op, rows: Shape) -> dict[str, Any] | None:
    """Its attributes once `rows` are one axis, or None if it tells them apart."""
    count, attrs = len(rows), dict(op.attrs)
    whole = tuple(range(count))
    if op.name in ELEMENTWISE or op.name in ("stop_gradient", "fence"):
        return attrs if _leads(rows, op.result) else None
    if op.name in ("slice", "flip", "concat"):
        is_within = _leads(rows, op.result) and attrs["axis"] >= count
        return attrs | {"axis": attrs["axis"] - count + 1} if is_within else None
    if op.name not in ("broadcast", "reduce", "transpose"):
        return None
    key = "order" if op.name == "transpose" else "axes"
    axes, larger = attrs[key], op.operands[0] if op.name == "reduce" else op.result
    if not _leads(rows, larger) or (axes[:count] != whole and not set(whole).isdisjoint(axes)):
        return None
    return attrs | {key: tuple(dict.fromkeys(max(axis - count + 1, 0) for axis in axes))}


class _Loops(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop):
            return self.copy(op)
        loop, results = self.draft(op)
        if not (rows := _rows_of(loop)):
            build.insert(loop)
            return results
        merger = _Merger(rows)
        merger.loop(loop)
        return merger.values(results)


class _Merger(Rewriter):
    """Each op goes between two reshapes, which cancel against its neighbours'."""

    def __init__(self, rows: Shape) -> None:
        super().__init__()
        self.rows = rows

    def shape(self, x: Value) -> Shape:
        rest = x.shape[len(self.rows) :]
        shape = (dims.product(self.rows), *rest) if _leads(self.rows, x) else x.shape
        return tuple(map(self.dim, shape))

    def merged(self, x: Value) -> Value:
        return build.reshape(self[x], self.shape(x))

    def restore(self, old: Value, new: Value) -> Value:
        self.bind([old], [build.reshape(new, self.type(old.type).shape)])
        new.name = new.name or old.name
        return self[old]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "check":
            return build.emit(op.name, map(self.merged, op.operands), [], op.attrs)
        attrs = _merged_attrs(op, self.rows)
        if attrs is None or not self.is_plain(op):
            return self.copy(op)
        type = op.result.type.with_shape(self.shape(op.result))
        return [
            self.restore(
                op.result, build.one(op.name, map(self.merged, op.operands), type, **attrs)
            )
        ]

    def is_plain(self, op: Op) -> bool:
        """False if a size is the loop's own, or the smaller side has those sizes only by chance."""
        if any(size in self.mapping for size in op.sizes):
            return False
        if op.name not in ("broadcast", "reduce"):
            return True
        is_broadcast = op.name == "broadcast"
        smaller = op.operands[0] if is_broadcast else op.result
        return _leads(self.rows, smaller) == ((0 in op.attrs["axes"]) == is_broadcast)

    def loop(self, old: Loop) -> None:
        new = build.LoopBuilder(None if old.count else old.trips, old.reverse)
        currents = [new.carry(self.merged(carry.init)) for carry in old.carries]
        items = [new.scan(build.reshape(x, (old.trips, *self.shape(item)))) for x, item in old.xs]
        with build.block(new.ops):
            for param, value in zip(old.body.params, [new.index, *currents, *items], strict=True):
                self.restore(param, value)
            self.run(old.body.ops)
            nexts = [self.merged(carry.next) for carry in old.carries]
            results = [*map(new.advance, currents, nexts)]
            results += [new.stack(self.merged(y.item)) for y in old.ys]
        new.finish()
        for result, value in zip(old.results, [new.count] * bool(old.count) + results, strict=True):
            self.restore(result, value)

"""Rewrite the ops that a kernel cannot run, or would run badly, as they are."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

import torch

from tritongrad.ir import Function, Loop, Op, Value, build, extern
from tritongrad.ir.arrays import find_arrays
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import VIEWS
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.axes import counted_axis
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sparse import scatter_into_sums

_MOST_PARTS = 64  # of one concatenation: a kernel tries each of them for every element
_MOST_VIEWS = 64  # in a row: they count as no ops, so nothing else would bound their kernel


def legalize(function: Function, architecture: Architecture) -> Function:
    function = scatter_into_sums(function)
    return simplify(_Legalizer(function, architecture).function(function))


class _Legalizer(Rewriter):
    def __init__(self, function: Function, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.uses = Counter(
            [*function.results, *(x for op in walk(function.ops) for x in op.reads)]
        )
        self.results = set(function.results)
        self.arrays = find_arrays(function.ops)
        self.views: Counter[Value] = Counter()  # how many in a row lead to each value
        # A fence frees the terms of a long sum. Only a call leaves any in memory.
        self.needless = {
            op
            for loop in walk(function.ops)
            if isinstance(loop, Loop) and not any(x.name in ("dot", "extern") for x in walk([loop]))
            for op in loop.body.ops
            if op.name == "fence"
        }

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("add", "constant") and op.result.dtype.is_complex:
            return self.complex(op)
        if op.name == "fence" and (op.result.dtype.is_complex or op in self.needless):
            return self.values(op.operands)
        if op.name == "scatter" and op.result in self.arrays and not op.operands[2].rank:
            table, rows, *indices = self.values(op.operands)
            if op.attrs["mode"] == "add":  # one row, so it needs no atomics
                rows = build.gather(table, indices) + rows
            return [build.scatter("set", table, rows, indices)]
        if op.name == "scatter":
            return [
                self.scatter(op.attrs["mode"], op.result in self.arrays, *self.values(op.operands))
            ]
        dot = op.operands[0].made_by("dot") if op.name == "transpose" else None
        if (
            dot
            and dot.result.rank == 2
            and self.uses[dot.result] == 1
            and op.result in self.results
        ):
            # A linear layer's weight gradient: have the library write it the right way round.
            a, b = (build.transpose(self[x], (1, 0)) for x in dot.operands)
            return [build.dot(b, a)]
        if op.name == "concat" and not op.result.dtype.is_complex:
            return [_concat_in_stages(self.values(op.operands), op.attrs["axis"])]
        if op.name in VIEWS and not op.result.dtype.is_complex:
            self.views[op.result] = (self.views[op.operands[0]] + 1) % _MOST_VIEWS
            if not self.views[op.result]:
                return [build.fence(self.copy(op)[0], "fusion")]
        return self.copy(op)

    def complex(self, op: Op) -> Sequence[Value]:
        type = op.result.type
        if op.name == "add":
            return extern.emit("aten.add.Tensor", self.values(op.operands), {}, [self.type(type)])
        options = {"dtype": type.dtype, "device": torch.device("cpu")}
        # An extern's arguments cannot hold a symbolic size.
        args = [(), op.attrs["value"]]
        (scalar,) = extern.emit("aten.full.default", args, options, [type.with_shape(())])
        return [build.broadcast(scalar, self.type(type).shape, ())]

    def scatter(
        self, mode: str, in_place: bool, table: Value, rows: Value, *indices: Value
    ) -> Value:
        if (
            not in_place
            and (selected := _scatter_as_select(mode, table, rows, indices)) is not None
        ):
            return selected
        if self.architecture.is_deterministic:
            args = [table, indices, rows, mode == "add"]
            return extern.emit("aten.index_put.default", args, {}, [table.type])[0]
        if mode == "set" or table.dtype.itemsize >= 4:
            return build.scatter(mode, table, rows, indices)
        wide = torch.float32 if table.dtype.is_floating_point else torch.int32  # for the atomics
        total = build.scatter(mode, build.cast(table, wide), build.cast(rows, wide), indices)
        return build.cast(total, table.dtype)


def _concat_in_stages(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) <= _MOST_PARTS:
        return build.concat(parts, axis)
    groups = (parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS))
    return _concat_in_stages([build.fence(build.concat(x, axis), "fusion") for x in groups], axis)


def _scatter_as_select(
    mode: str, table: Value, rows: Value, indices: Sequence[Value]
) -> Value | None:
    """Where each row of the table gets one update, compare positions. That fuses."""
    shape = indices[0].shape
    along: dict[int, int] = {}  # from an axis of the indices to the table's axis that it follows
    for axis, index in enumerate(indices):
        counted = counted_axis(index)
        if counted is not None and shape[counted] == table.shape[axis] != 1:
            along.setdefault(counted, axis)
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    targets = [along.get(axis, -1) for axis in kept]
    if -1 in targets or targets != sorted(targets) or (table.dtype == torch.bool and mode == "add"):
        return None

    def spread(x: Value) -> Value:
        trailing = x.shape[len(shape) :]
        squeezed = build.reshape(x, (*(shape[axis] for axis in kept), *trailing))
        return build.broadcast(
            squeezed, table.shape, [*targets, *range(table.rank - len(trailing), table.rank)]
        )

    hits = [
        build.equal(spread(index), build.iota(table.shape, axis))
        for axis, index in enumerate(indices)
        if axis not in targets
    ]
    updated = spread(rows) if mode == "set" else table + spread(rows)
    return build.select(functools.reduce(Value.__and__, hits), updated, table) if hits else updated

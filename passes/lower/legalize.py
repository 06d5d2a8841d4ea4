"""Rewrites the ops that a kernel cannot run, or would run badly, as they are.

Before:

    func @f(%table: f16[100, 8], %rows: f16[5, 8], %at: i64[5]) {
      %sums = scatter %table, %rows, %at <mode = "add"> : f16[100, 8]
      return %sums
    }

After `legalize`:

    func @f(%table: f16[100, 8], %rows: f16[5, 8], %at: i64[5]) {
      %wide_table = cast %table : f32[100, 8]
      %wide_rows = cast %rows : f32[5, 8]
      %wide_sums = scatter %wide_table, %wide_rows, %at <mode = "add"> : f32[100, 8]
      %sums = cast %wide_sums : f16[100, 8]
      return %sums
    }

Atomic adds need 32 bits. The other rewrites are described at the methods of `_Legalizer`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

import torch

from tritongrad.ir import Function, Loop, Op, Value, build, extern
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, counted_axis, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sparse_gradients import scatter_into_sums


def legalize(function: Function, machine: Machine) -> Function:
    function = scatter_into_sums(function)
    return simplify(_Legalizer(function, machine).function(function))


class _Legalizer(Rewriter):
    def __init__(self, function: Function, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.uses = Counter(
            [*function.results, *(x for op in walk(function.ops) for x in op.reads)]
        )
        self.results = set(function.results)
        self.in_place = find_in_place_buffers(function.ops)
        self.view_depth: Counter[Value] = Counter()  # how many views in a row lead to each value
        # A fence in a long sum lets the terms so far be freed. In a loop with no call to torch no
        # term is ever in memory, so there the fence is only in the way.
        self.needless_fences = {
            op
            for loop in walk(function.ops)
            if isinstance(loop, Loop) and not any(x.name in ("dot", "extern") for x in walk([loop]))
            for op in loop.body.ops
            if op.name == "fence"
        }

    def visit(self, op: Op) -> Sequence[Value]:
        is_complex = any(x.dtype.is_complex for x in op.results)
        if op.name in ("add", "constant") and is_complex:
            return self.complex_by_torch(op)
        if op.name == "fence" and (is_complex or op in self.needless_fences):
            return self.values(op.operands)
        if op.name == "scatter":
            return [self.scatter(op)]
        if op.name == "transpose" and (swapped := self.transposed_matmul(op)):
            return [swapped]
        if op.name == "concat" and not is_complex:
            most = self.machine.tuning.max_concat_parts
            return [_concat_in_stages(self.values(op.operands), op.attrs["axis"], most)]
        if has_trait(op, Trait.VIEW) and not is_complex:
            return [self.view(op)]
        return self.copy(op)

    def view(self, op: Op) -> Value:
        """Views count as no ops, so a very long chain of them is cut, to bound its kernel."""
        depth = (self.view_depth[op.operands[0]] + 1) % self.machine.tuning.max_view_chain
        self.view_depth[op.result] = depth
        (result,) = self.copy(op)
        return result if depth else build.fence(result, "fusion")

    def transposed_matmul(self, op: Op) -> Value | None:
        """`(a @ b).T` as `b.T @ a.T`, if the function returns it, as with a linear layer's weight
        gradient. The library then writes it in the right order, and it needs no copy."""
        dot = op.operands[0].made_by("dot")
        if not dot or dot.result.rank != 2 or self.uses[dot.result] != 1:
            return None
        if op.result not in self.results:
            return None
        a, b = (build.transpose(self[x], (1, 0)) for x in dot.operands)
        return build.dot(b, a)

    def complex_by_torch(self, op: Op) -> Sequence[Value]:
        """Kernels hold no complex numbers, but autodiff emits sums and zeros of them."""
        type = op.result.type
        if op.name == "add":
            return extern.emit("aten.add.Tensor", self.values(op.operands), {}, [self.type(type)])
        options = {"dtype": type.dtype, "device": torch.device("cpu")}
        # An extern's arguments cannot hold a symbolic size, so make a scalar and broadcast it.
        args = [(), op.attrs["value"]]
        (scalar,) = extern.emit("aten.full.default", args, options, [type.with_shape(())])
        return [build.broadcast(scalar, self.type(type).shape, ())]

    def scatter(self, op: Op) -> Value:
        """Without atomic adds where that is possible, or where torch is to be deterministic."""
        mode, (table, rows, *indices) = op.attrs["mode"], self.values(op.operands)
        if op.result not in self.in_place:
            if selected := _scatter_as_select(mode, table, rows, indices):
                return selected
        elif not indices[0].rank:  # one row, which can be read, added to and written
            rows = build.gather(table, indices) + rows if mode == "add" else rows
            return build.scatter("set", table, rows, indices)
        if self.machine.is_deterministic:
            args = [table, tuple(indices), rows, mode == "add"]
            return extern.emit("aten.index_put.default", args, {}, [table.type])[0]
        if mode == "set" or table.dtype.itemsize >= 4:
            return build.scatter(mode, table, rows, indices)
        wide = torch.float32 if table.dtype.is_floating_point else torch.int32  # for the atomics
        total = build.scatter(mode, build.cast(table, wide), build.cast(rows, wide), indices)
        return build.cast(total, table.dtype)


def _concat_in_stages(parts: Sequence[Value], axis: int, most: int) -> Value:
    """A kernel tests every part for each element, so join no more than `most` in one kernel."""
    if len(parts) <= most:
        return build.concat(parts, axis)
    groups = (parts[i : i + most] for i in range(0, len(parts), most))
    joined = [build.fence(build.concat(group, axis), "fusion") for group in groups]
    return _concat_in_stages(joined, axis, most)


def _scatter_as_select(
    mode: str, table: Value, rows: Value, indices: Sequence[Value]
) -> Value | None:
    """The scatter as a `select`, which fuses, if each position can get only one update.

    That is so if the indices count along the table's own axes, as in `t[arange(n), i] = x`. It
    becomes `where(arange(m) == i[:, None], x[:, None], t)`.
    """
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

"""Avoid building the gradient of a lookup table as a dense table of zeros with a few rows set.

The gradient of a `gather` is a `scatter` into zeros. Where that is added to another table,
`scatter_into_sums` scatters straight into that table, which can then be updated in place.

Before:

    func @f(%total: f32[1000, 4], %rows: f32[2, 4], %ids: i64[2]) {
      %zeros = constant <value = 0.0> : f32[1000, 4]
      %gradient = scatter %zeros, %rows, %ids <mode = "add"> : f32[1000, 4]
      %sum = add %total, %gradient : f32[1000, 4]
      return %sum, %gradient
    }

After `scatter_into_sums`:

    func @f(%total: f32[1000, 4], %rows: f32[2, 4], %ids: i64[2]) {
      %zeros = constant <value = 0.0> : f32[1000, 4]
      %gradient = scatter %zeros, %rows, %ids <mode = "add"> : f32[1000, 4]
      %sum = scatter %total, %rows, %ids <mode = "add"> : f32[1000, 4]
      return %sum, %gradient
    }

The gradient of an `nn.Embedding(sparse=True)` needs no table at all. `split_rows` returns its rows
and their indices, from which the caller makes a sparse tensor.

After `split_rows(before, positions=[1])`:

    func @f(%total: f32[1000, 4], %rows: f32[2, 4], %ids: i64[2]) {
      %zeros = constant <value = 0.0> : f32[1000, 4]
      %gradient = scatter %zeros, %rows, %ids <mode = "add"> : f32[1000, 4]
      %sum = add %total, %gradient : f32[1000, 4]
      return %sum, %rows, %ids
    }
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tritongrad.ir import Function, Op, Value, build
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.simplify import simplify


def sparse_tables(function: Function) -> dict[int, set[int]]:
    """The parameters whose gradient is sparse, because all of it comes from `sparse` lookups.

    Maps the position of each to the `padding_idx` values of its lookups.
    """
    users: dict[Value, list[Op]] = {x: [] for x in function.params}
    returned = set(function.results)
    for op in walk(function.ops):
        for source in {source for source, _ in gradient_edges(op)} & users.keys():
            users[source].append(op)
    return {
        position: {op.attrs["sparse"] for op in users[x]}
        for position, x in enumerate(function.params)
        if users[x] and x not in returned and all(map(_is_sparse_lookup, users[x]))
    }


def _is_sparse_lookup(op: Op) -> bool:
    return op.name == "gather" and "sparse" in op.attrs


def _summed_scatters(total: Value) -> list[Op] | None:
    """If `total` is a sum of scatters into zeros, those scatters. Otherwise None."""
    pending, found = [total], []
    while pending:
        value = pending.pop()
        if add := value.made_by("add"):
            pending += add.operands
        elif op := value.made_by("scatter", "fence"):
            pending.append(op.operands[0])
            if op.name == "scatter":
                found.append(op)
        elif value.constant != 0:
            return None
    return found


def split_rows(function: Function, positions: Collection[int]) -> tuple[Function, list[int]]:
    """Return rows and indices in place of each result at `positions` that is a sum of scatters.

    The rows take the result's position, and the indices follow all other results. Also returns
    the positions that were split.
    """
    results, split = list(function.results), []
    with build.block(list(function.ops)) as ops:
        for position in sorted(positions):
            if scatters := _summed_scatters(results[position]):
                rows = [op.operands[1] for op in scatters]
                indices = [op.operands[2] for op in scatters]
                flat = [
                    build.reshape(x, (i.type.numel, x.shape[-1]))
                    for x, i in zip(rows, indices, strict=True)
                ]
                results[position] = build.concat(flat, 0)
                results.append(build.concat([build.reshape(i, [i.type.numel]) for i in indices], 0))
                split.append(position)
    return eliminate_dead_code(Function(function.params, ops, results, function.name)), split


def scatter_into_sums(function: Function) -> Function:
    """Rewrite `x + scatter(zeros, rows)` as `scatter(x, rows)`. It must run after `sink_sums`."""
    return simplify(_ScatterMerger().function(function))


class _ScatterMerger(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        operands = self.values(op.operands)
        if op.name == "fence" and op.attrs["against"] == "sinking":  # it has done its job
            return operands
        if op.name != "add":
            return self.copy(op)
        for term, total in (operands[::-1], operands):
            scatters = _summed_scatters(term) if term.made_by("scatter") else None
            if scatters and all(scatter.attrs["mode"] == "add" for scatter in scatters):
                for scatter in scatters:
                    total = build.scatter("add", total, scatter.operands[1], scatter.operands[2:])
                return [total]
        return self.copy(op)

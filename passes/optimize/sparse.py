"""Keep a table's gradient as (indices, rows)."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tritongrad.ir import Function, Op, Value, build
from tritongrad.ir.derivatives import gradient_edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.simplify import simplify


def sparse_tables(function: Function) -> dict[int, set[int]]:
    """The parameters that only `sparse` lookups differentiate, each with their padding indices."""
    users: dict[Value, list[Op]] = {x: [] for x in function.params}
    returned = set(function.results)
    for op in walk(function.ops):
        for source in {source for source, _ in gradient_edges(op)} & users.keys():
            users[source].append(op)
    return {
        position: {op.attrs["sparse"] for op in users[x]}
        for position, x in enumerate(function.params)
        if users[x] and x not in returned and all("sparse" in op.attrs for op in users[x])
    }


def _scatters(total: Value) -> list[Op] | None:
    """The scatters that `total` is the sum of, if it is nothing else."""
    pending, found = [total], []
    while pending:
        value = pending.pop()
        op = value.made_by("add", "scatter", "fence")
        if op is None and value.constant != 0:
            return None
        if op and op.name == "scatter":
            found.append(op)
        pending += op.operands[: 2 if op.name == "add" else 1] if op else ()
    return found


def split_rows(function: Function, positions: Collection[int]) -> tuple[Function, list[int]]:
    """Where the result at one of `positions` is a sum of scatters, return their rows in its place,
    and their indices at the end. Also returns the positions where that was so."""
    results, split = list(function.results), []
    with build.block(list(function.ops)) as ops:
        for position in sorted(positions):
            if scatters := _scatters(results[position]):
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
    """x + scatter(zeros, rows) -> scatter(x, rows), which can update x in place."""
    return simplify(_Merger().function(function))


class _Merger(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        operands = self.values(op.operands)
        if op.attrs.get("against") == "sinking":  # which is over
            return operands
        for x, other in (operands[::-1], operands) if op.name == "add" else ():
            scatters = _scatters(x) if x.made_by("scatter") else None
            if scatters and all(scatter.attrs["mode"] == "add" for scatter in scatters):
                for scatter in scatters:
                    other = build.scatter("add", other, scatter.operands[1], scatter.operands[2:])
                return [other]
        return self.copy(op)

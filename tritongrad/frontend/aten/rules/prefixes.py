"""Rules for running totals, sorting and searching, along short axes.

Each compares every position `i` with every position `j`:

    cumsum(x)[i] = sum over j of select(j <= i, x[j], 0)

That takes quadratic work, but needs only elementwise ops and reductions. So it fuses, and a loop
around it stays one kernel. An axis that is longer than `SHORT`, or symbolic, is left to torch.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from tritongrad.frontend.aten.rules.indexing import at_least_1d
from tritongrad.frontend.aten.rules.reductions import finish, logsumexp
from tritongrad.frontend.aten.rules.table import arithmetic_dtype, axis_of, rule_for, widened
from tritongrad.ir import Dim, TensorType, Value, build
from tritongrad.ir.build import equal, is_nan, reduce, select
from tritongrad.ir.nodes import Operand

SHORT = 64


def _is_short(x: Value, dim: int) -> bool:
    size = at_least_1d(x).shape[axis_of(x, dim)]
    return isinstance(size, int) and 0 < size <= SHORT


class _Pairs:
    """All pairs (i, j) of positions along an axis of `x`. `i` is that axis, and `j` a
    new last one."""

    def __init__(self, x: Value, dim: int) -> None:
        self.x, self.axis = at_least_1d(x), axis_of(x, dim)
        self.last = [self.x.rank]
        self.shape = (*self.x.shape, self.x.shape[self.axis])
        self.i, self.j = build.iota(self.shape, self.axis), build.iota(self.shape, self.x.rank)

    def at_i(self, x: Value) -> Value:
        """For each pair, the element of `x` at `i`."""
        return build.spread(x, self.shape, self.last)

    def at_j(self, x: Value) -> Value:
        """For each pair, the element of `x` at `j`."""
        return build.spread(build.move_axis(x, self.axis, x.rank - 1), self.shape, [self.axis])

    def prefixes(self, identity: float) -> Value:
        """For each pair, the element at `j` if `j <= i`, and otherwise `identity`."""
        return select(self.j <= self.i, self.at_j(self.x), identity)

    def order(self, descending: bool) -> tuple[Value, Value]:
        """Whether the element at `j` comes before the one at `i`, and whether they tie."""
        keys = build.cast(build.stop_gradient(self.x), arithmetic_dtype(self.x.dtype))
        a, b = self.at_j(keys), self.at_i(keys)
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (is_nan(b) & ~is_nan(a)), equal(a, b) | (is_nan(a) & is_nan(b))

    def picked(self, index: Value, out: TensorType) -> list[Value]:
        """The elements at `index`, and `index` itself, both cut to the shape `out`.

        This is a masked sum and not a gather, because a gather's gradient would not fuse.
        """
        x = self.at_j(widened(self.x, self.x.dtype))
        values = reduce("sum", select(equal(self.j, self.at_i(index)), x, 0), self.last)
        count = out.shape[self.axis] if out.rank else 1
        values, index = (build.narrow(y, self.axis, 0, count) for y in (values, index))
        return [finish(values, out), build.reshape(index, out.shape)]


def _running(kind: str, identity: int, out: TensorType, x: Value, dim: int, **_: Any) -> Any:
    if not _is_short(x, dim):
        return NotImplemented
    pairs = _Pairs(widened(x, out.dtype), dim)
    return finish(reduce(kind, pairs.prefixes(identity), pairs.last), out)


rule_for("cumsum")(functools.partial(_running, "sum", 0))
rule_for("cumprod")(functools.partial(_running, "prod", 1))


@rule_for("logcumsumexp")
def _logcumsumexp(out: TensorType, x: Value, dim: int) -> Any:
    if not _is_short(x, dim):
        return NotImplemented
    pairs = _Pairs(widened(x, out.dtype), dim)
    return finish(logsumexp(pairs.prefixes(-math.inf), pairs.last), out)


def _running_extreme(is_max: bool, out: TensorType, x: Value, dim: int) -> Any:
    """`cummax` or `cummin`. Among equal values the last wins, and a NaN beats every number."""
    if not _is_short(x, dim):
        return NotImplemented
    pairs = _Pairs(x, dim)
    keys = build.cast(build.stop_gradient(pairs.x), arithmetic_dtype(x.dtype))
    mine, other = pairs.at_i(keys), pairs.at_j(keys)
    is_beaten = ((mine < other if is_max else other < mine) | is_nan(other)) & ~is_nan(mine)
    beaten = reduce("max", build.cast(is_beaten & (pairs.j < pairs.i), torch.int32), pairs.last)
    is_record = pairs.at_j(equal(beaten, 0)) & (pairs.j <= pairs.i)
    return pairs.picked(reduce("max", select(is_record, pairs.j, 0), pairs.last), out)


rule_for("cummax")(functools.partial(_running_extreme, True))
rule_for("cummin")(functools.partial(_running_extreme, False))


def _first_sorted(out: TensorType, x: Value, dim: int, descending: bool) -> Any:
    """A stable sort, cut to the shape `out`. An element's rank is the number that precede it."""
    if not _is_short(x, dim):
        return NotImplemented
    pairs = _Pairs(x, dim)
    before, tie = pairs.order(descending)
    rank = reduce("sum", build.cast(before | (tie & (pairs.j < pairs.i)), torch.int64), pairs.last)
    index = reduce("max", select(equal(pairs.at_j(rank), pairs.i), pairs.j, 0), pairs.last)
    return pairs.picked(index, out)


@rule_for("sort")
def _sort(out: TensorType, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _first_sorted(out, x, dim, descending)


@rule_for("topk")
def _topk(
    out: TensorType, x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return _first_sorted(out, x, dim, largest) if sorted and k != 0 else NotImplemented


@rule_for("searchsorted")
def _searchsorted(
    out: TensorType,
    edges: Value,
    x: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    **_: Any,
) -> Any:
    """Counts the edges that lie before each element. The edges need not be sorted for that."""
    if not _is_short(edges, -1) or not isinstance(x, Value) or x.dtype != edges.dtype:
        return NotImplemented
    shape, last = (*x.shape, edges.shape[-1]), [x.rank]
    key = build.spread(widened(x, x.dtype), shape, last)
    edge = build.broadcast(widened(edges, x.dtype), shape, [*range(edges.rank - 1), *last])
    is_after = edge > key if right or side == "right" else edge >= key
    return build.cast(reduce("sum", build.cast(~is_after, torch.int32), last), out.dtype)


@rule_for("bucketize")
def _bucketize(out: TensorType, x: Operand, edges: Value, **options: Any) -> Any:
    return _searchsorted(out, edges, x, **options)

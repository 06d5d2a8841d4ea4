"""Rules for reads and writes at computed positions.

The IR's `gather` and `scatter` index only leading axes, so other axes are transposed to the front:

    x[:, i]       transpose(gather(transpose(x), check_index(i)))
    x[:, i] = v   transpose(scatter(transpose(x), transpose(v), check_index(i)))
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tritongrad.frontend.aten.rules.table import axis_of, conform, rule_for
from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.ir import Dim, Shape, TensorType, Value, build
from tritongrad.ir.dims import without
from tritongrad.ir.errors import OutOfRangeError
from tritongrad.ir.nodes import Operand, Scalar
from tritongrad.ir.types import INDEX

_MASKS = (torch.bool, torch.uint8)


def checked(
    index: Value,
    size: Dim,
    *,
    wrap: bool = False,
    error: type[Exception] = IndexError,
    sites: frozenset[LoopSite] | None = None,
) -> Value:
    """`index` as int64, behind a check that raises `error` if it is out of range.

    With `wrap`, a negative index counts from the end. `sites` are as for `emit.require`.
    """
    index = build.cast(index, torch.int64)
    if wrap:
        index = build.select(index < 0, index + conform(size, index.type), index)
    return emit.index(index, size, error, sites)


def _broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


class Positions:
    """Index tensors for some axes of `table`, and the transposes that `gather` and
    `scatter` need."""

    def __init__(self, table: Value, indices: Mapping[int, Value]) -> None:
        axes = list(indices)
        shape = _broadcast_shapes([index.shape for index in indices.values()])
        self.indices = [build.expand(index, shape) for index in indices.values()]
        self.table_order = axes + [axis for axis in range(table.rank) if axis not in indices]
        self.table = build.transpose(table, self.table_order)
        # As in NumPy, the index axes take the place of adjacent indexed axes, or else lead.
        place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        rest = without(table.shape, *axes)
        self.shape: Shape = (*rest[:place], *shape, *rest[place:])
        others = list(range(len(shape), len(self.shape)))
        self.row_order = [*others[:place], *range(len(shape)), *others[place:]]

    def read(self, **marks: bool) -> Value:
        """The indexed elements. `marks` become attributes of the `gather`."""
        type = self.table.type.with_shape(
            (*self.indices[0].shape, *self.table.shape[len(self.indices) :])
        )
        rows = build.one("gather", [self.table, *self.indices], type, **marks)
        return build.transpose(rows, self.row_order)

    def write(self, mode: str, rows: Operand) -> Value:
        """The table with `rows` written to the indexed elements. `mode` is "set" or "add"."""
        rows = conform(rows, self.table.type.with_shape(self.shape))
        rows = build.untranspose(rows, self.row_order)
        return build.untranspose(
            build.scatter(mode, self.table, rows, self.indices), self.table_order
        )


def take(x: Value, axis: int, index: Value, **options: Any) -> Positions:
    """The positions `index` along one axis of `x`. The `options` are those of `checked`."""
    return Positions(x, {axis: checked(index, x.shape[axis], **options)})


def at_least_1d(x: Value) -> Value:
    return x if x.rank else build.reshape(x, [1])


def _advanced(x: Value, indices: Sequence[Value | None]) -> Positions:
    """The positions for `x[indices]`, where None stands for `:`."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    return Positions(x, {a: checked(i, x.shape[a], wrap=True) for a, i in given.items()})


@rule_for("index", "_unsafe_index")
def _index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    return _advanced(x, indices).read()


@rule_for("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    out: TensorType,
    x: Value,
    indices: Sequence[Value | None],
    rows: Value,
    accumulate: bool = False,
    *_: Any,
) -> Any:
    given = [index for index in indices if index]
    if not any(index.dtype in _MASKS for index in given):
        while rows.rank and rows.shape[0] == 1:
            rows = build.reshape(rows, rows.shape[1:])
        return _advanced(x, indices).write("add" if accumulate else "set", rows)
    if len(given) > 1 or rows.type.numel != 1 or accumulate:
        return NotImplemented
    first = indices.index(given[0])
    mask = build.broadcast(
        build.cast(given[0], torch.bool), x.shape, range(first, first + given[0].rank)
    )
    return build.select(mask, conform(build.reshape(rows, ()), out), x)


def _along(x: Value, dim: int, index: Value) -> Positions:
    return take(at_least_1d(x), axis_of(x, dim), at_least_1d(index), error=OutOfRangeError)


@rule_for("index_select")
def _index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    return build.reshape(_along(x, dim, index).read(), out.shape)


@rule_for("index_add")
def _index_add(
    out: TensorType, x: Value, dim: int, index: Value, rows: Value, alpha: Scalar = 1
) -> Value:
    rows = rows if alpha == 1 else rows * alpha
    return build.reshape(_along(x, dim, index).write("add", rows), out.shape)


@rule_for("index_copy")
def _index_copy(out: TensorType, x: Value, dim: int, index: Value, rows: Value) -> Value:
    return build.reshape(_along(x, dim, index).write("set", rows), out.shape)


@rule_for("index_fill")
def _index_fill(out: TensorType, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    x, axis = at_least_1d(x), axis_of(x, dim)
    marks = build.zeros(INDEX.stacked(x.shape[axis]))
    marks = take(marks, 0, at_least_1d(index), wrap=True).write("set", 1)
    is_filled = build.broadcast(marks > 0, x.shape, [axis])
    return build.reshape(build.select(is_filled, conform(fill, x.type), x), out.shape)


def _flat(x: Value, index: Value) -> Positions:
    return take(build.reshape(x, [x.type.numel]), 0, index, wrap=True)


@rule_for("take")
def _take(out: TensorType, x: Value, index: Value) -> Value:
    return _flat(x, index).read()


@rule_for("put")
def _put(out: TensorType, x: Value, index: Value, rows: Value, accumulate: bool = False) -> Value:
    rows = build.reshape(rows, index.shape)
    return build.reshape(_flat(x, index).write("add" if accumulate else "set", rows), out.shape)


@rule_for("embedding")
def _embedding(
    out: TensorType,
    table: Value,
    index: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if scale_grad_by_freq:
        return NotImplemented
    marks = {"sparse": padding_idx} if sparse else {}
    rows = build.one("gather", [table, checked(index, table.shape[0])], out, **marks)
    if padding_idx < 0:
        return rows
    is_padding = build.broadcast(build.equal(index, padding_idx), rows.shape, range(index.rank))
    return build.select(is_padding, build.stop_gradient(rows), rows)


def _elementwise_positions(x: Value, axis: int, index: Value) -> Positions:
    """`index` along one axis, and each element's own position along the others."""
    return Positions(
        x, {a: index if a == axis else build.iota(index.shape, a) for a in range(x.rank)}
    )


def take_along(x: Value, axis: int, index: Value) -> Value:
    """Like `torch.gather`, for an `index` that is known to be in range."""
    return _elementwise_positions(x, axis, index).read()


@rule_for("gather")
def _gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Any:
    if sparse_grad or 0 in index.shape:
        return NotImplemented
    x, axis = at_least_1d(x), axis_of(x, dim)
    index = checked(at_least_1d(index), x.shape[axis], error=OutOfRangeError)
    return build.reshape(take_along(x, axis, index), out.shape)


def _scatter(
    mode: str,
    out: TensorType,
    x: Value,
    dim: int,
    index: Value,
    rows: Operand,
    reduce: str | None = None,
) -> Any:
    if reduce or 0 in index.shape:
        return NotImplemented
    x, axis, index = at_least_1d(x), axis_of(x, dim), at_least_1d(index)
    if isinstance(rows, Value):
        rows = at_least_1d(rows)
        for other, size in enumerate(index.shape):
            rows = build.narrow(rows, other, 0, size)
    positions = _elementwise_positions(
        x, axis, checked(index, x.shape[axis], error=OutOfRangeError)
    )
    return build.reshape(positions.write(mode, rows), out.shape)


rule_for("scatter")(functools.partial(_scatter, "set"))
rule_for("scatter_add")(functools.partial(_scatter, "add"))


@rule_for("scatter_reduce")
def _scatter_reduce(
    out: TensorType,
    x: Value,
    dim: int,
    index: Value,
    rows: Value,
    reduce: str,
    include_self: bool = True,
) -> Any:
    if reduce not in ("sum", "mean") or not x.dtype.is_floating_point or 0 in index.shape:
        return NotImplemented
    integers = out.with_dtype(torch.int32)
    counts = _scatter("add", integers, build.zeros(integers), dim, index, 1)
    start = x if include_self else build.select(counts > 0, 0, x)
    total = _scatter("add", out, start, dim, index, rows)
    if reduce == "sum":
        return total
    return total / build.cast(build.apply("max", counts + int(include_self), 1), out.dtype)


@rule_for("diagonal_scatter")
def _diagonal_scatter(
    out: TensorType, x: Value, new: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    axes, steps = [axis_of(x, first), axis_of(x, second)], build.iota(new.shape[-1:])
    order = axes + [axis for axis in range(x.rank) if axis not in axes]
    rows = build.move_axis(build.cast(new, x.dtype), new.rank - 1, 0)
    indices = [steps + max(-offset, 0), steps + max(offset, 0)]
    return build.untranspose(build.scatter("set", build.transpose(x, order), rows, indices), order)


@rule_for("diagonal")
def _diagonal(out: TensorType, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    axes, steps = [axis_of(x, first), axis_of(x, second)], build.iota(out.shape[-1:])
    table = build.transpose(x, axes + [axis for axis in range(x.rank) if axis not in axes])
    rows = build.gather(table, [steps + max(-offset, 0), steps + max(offset, 0)])
    return build.move_axis(rows, 0, rows.rank - 1)

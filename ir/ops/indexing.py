"""Reads and writes at positions that are computed at run time.

Both ops index the leading axes of a table, with one `i64` tensor for each axis. The indices have
one shape, and must be in range: capture puts a `check_index` before any that might not be.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tritongrad.ir.nodes import Op, Value
from tritongrad.ir.ops.attributes import BOOL, INTEGER, Attribute, one_of, optional
from tritongrad.ir.ops.axis_maps import AxisMap, Links, counted_axis, same_axes
from tritongrad.ir.ops.schema import Evaluator, OpDef, Trait
from tritongrad.ir.ops.type_checks import require, require_types
from tritongrad.ir.types import INDEX, TensorType


def _rows_type(table: Value, indices: Sequence[Value]) -> TensorType:
    require(indices, "there must be an index")
    require(len(indices) <= table.rank, "too many indices")
    require_types("indices", indices, [INDEX.with_shape(indices[0].shape)] * len(indices))
    return table.type.with_shape((*indices[0].shape, *table.shape[len(indices) :]))


def _gather(run: Evaluator, op: Op, table: Tensor, *indices: Tensor) -> Tensor:
    # With a leading axis, torch does not take a scalar index for a Python integer.
    return table[tuple(index[None] for index in indices)][0]


def _gather_links(op: Op, position: int) -> Links:
    if position > 0:
        return same_axes(op, position)
    table, *indices = op.operands
    links = {axis: axis + op.result.rank - table.rank for axis in range(len(indices), table.rank)}
    return links | _counted_axes(table, indices)


def _counted_axes(table: Value, indices: Sequence[Value]) -> Links:
    """From each axis of `table` whose index counts 0, 1, 2, ... to the axis it counts along."""
    found = ((axis, counted_axis(index)) for axis, index in enumerate(indices))
    shape = indices[0].shape
    return {a: along for a, along in found if along is not None and shape[along] == table.shape[a]}


def _scatter_type(op: Op) -> TensorType:
    table, rows, *indices = op.operands
    require_types("rows", [rows], [_rows_type(table, indices)])
    return table.type


def _scatter(run: Evaluator, op: Op, table: Tensor, rows: Tensor, *indices: Tensor) -> Tensor:
    return run.scatter(op, table, [index[None] for index in indices], rows[None])


def _scatter_links(op: Op, position: int) -> Links:
    """The axes that are not indexed link the table and the rows to the result. So does one whose
    index counts 0, 1, 2, ..."""
    table, rows, *indices = op.operands
    counted = {along: axis for axis, along in _counted_axes(table, indices).items()}
    whole = range(len(indices), table.rank)
    if position == 0:
        return {axis: axis for axis in (*counted.values(), *whole)}
    return counted | {axis + rows.rank - table.rank: axis for axis in whole if position == 1}


OPS = (
    OpDef(
        "gather",
        "`gather table, indices...` reads the table's rows at those positions",
        operands=None,
        attributes={
            "sparse": optional(
                INTEGER,
                "The table's gradient is a sparse tensor, without the row that has this index",
            ),
            "overlaps": optional(
                BOOL, "The rows are overlapping windows, so capture rejects a write to them"
            ),
        },
        type_rule=lambda op: _rows_type(op.operands[0], op.operands[1:]),
        evaluate=_gather,
        traits={Trait.LINEAR, Trait.CHEAP, Trait.SHIFTS},
        axes=AxisMap(_gather_links),
    ),
    OpDef(
        "scatter",
        "`scatter table, rows, indices...` is the table with the rows written at those positions",
        operands=None,
        attributes={
            "mode": Attribute(
                one_of("add", "set"), "Whether a row adds to the old one or replaces it"
            )
        },
        type_rule=_scatter_type,
        evaluate=_scatter,
        traits={Trait.LINEAR},
        axes=AxisMap(_scatter_links),
    ),
)

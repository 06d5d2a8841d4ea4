"""Read and write the cells of a loop's table directly, and not through copies of their rows.

Python indexes one axis at a time. So `d[i, j] = d[i, k]` is captured as a gather of row `i`, a
gather and a scatter in that row, and a scatter of the row. A dynamic program over n by n cells
would then take n³ steps.

Before:

    func @f(%d0: f32[9, 9], %i: i64, %k: i64) {
      %result = scan %j in 9 carries(%d = %d0) {
        %row = gather %d, %i : f32[9]
        %cell = gather %row, %k : f32
        %row1 = scatter %row, %cell, %j <mode = "set"> : f32[9]
        %d1 = scatter %d, %row1, %i <mode = "set"> : f32[9, 9]
        yield carries(%d1)
      } : f32[9, 9]
      return %result
    }

After `index_cells(before)`:

    func @f(%d0: f32[9, 9], %i: i64, %k: i64) {
      %result = scan %j in 9 carries(%d = %d0) {
        %cell = gather %d, %i, %k : f32
        %d1 = scatter %d, %cell, %i, %j <mode = "set"> : f32[9, 9]
        yield carries(%d1)
      } : f32[9, 9]
      return %result
    }

There may be transposes between those ops, as there are in `d[:, i, j]`. The writes are merged
first, since they decide in which order the loop carries the table's axes.

A table that is only read is indexed by the outer loop's counter first, for the same reason. The
inner loop then scans one row of it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Loop, Op, Value, build
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.table_layouts import put_written_axes_first, written_tables
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.simplify import simplify


def index_cells(function: Function) -> Function:
    """`function` must be simplified. The result is too."""
    if written_tables(function):
        function = simplify(put_written_axes_first(_WriteMerger().function(function)))
        function = simplify(_DirectAccess(written_tables(function)).function(function))
    reorderer = _OuterIndexFirst(function)
    return hoist_invariants(simplify(reorderer.function(function))) if reorderer.reads else function


class _Part(NamedTuple):
    """A part of a table, with one position along each of some axes."""

    table: Value
    positions: Mapping[int, Value]  # by the table's axis
    axes: Sequence[int]  # the table's axis for each of the part's

    def at(self, indices: Sequence[Value]) -> _Part:
        positions = {**self.positions, **dict(zip(self.axes, indices, strict=False))}
        return _Part(self.table, positions, self.axes[len(indices) :])

    def transposed(self, order: Sequence[int]) -> _Part:
        return self._replace(axes=[self.axes[axis] for axis in order])


def _is_at_one_position(op: Op) -> bool:
    is_plain = op.name == "scatter" or (op.name == "gather" and not op.attrs)
    return is_plain and not op.operands[-1].rank


def _as_part(value: Value) -> _Part:
    """`value` as a part of the table from which transposes and gathers have taken it."""
    if transpose := value.made_by("transpose"):
        return _as_part(transpose.operands[0]).transposed(transpose.attrs["order"])
    if (gather := value.made_by("gather")) and _is_at_one_position(gather):
        return _as_part(gather.operands[0]).at(gather.operands[1:])
    return _Part(value, {}, [*range(value.rank)])


def _before_transposes(value: Value) -> tuple[Value, Sequence[int]]:
    """The value that `value` is a transpose of, and that transpose's order."""
    order = [*range(value.rank)]
    while op := value.made_by("transpose"):
        value, order = op.operands[0], [op.attrs["order"][axis] for axis in order]
    return value, order


class _WriteMerger(Rewriter):
    """Merges a write to a row with the write that puts the row back where it was taken from."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "scatter" or not _is_at_one_position(op) or op.attrs["mode"] != "set":
            return self.copy(op)
        table, row, *indices = self.values(op.operands)
        written, order = _before_transposes(row)
        if not (inner := written.made_by("scatter")) or not _is_at_one_position(inner):
            return self.copy(op)
        old_row, cell, *more = inner.operands
        whole, source = _as_part(table), _as_part(old_row)
        if source.transposed(order) != whole.at(indices):
            return self.copy(op)
        order = [*range(len(indices)), *map(whole.axes.index, source.axes)]
        cells = build.transpose(table, order)
        updated = build.scatter(inner.attrs["mode"], cells, cell, [*indices, *more])
        return [build.untranspose(updated, order)]


class _DirectAccess(Rewriter):
    """Has each access to the leading axes of one of the `tables` take that table itself."""

    def __init__(self, tables: Collection[Value]) -> None:
        super().__init__()
        self.tables = {x for x in tables if not x.made_by("transpose", "gather")}
        self.rows: dict[Value, set[Value]] = defaultdict(set)  # that were gathered from each table
        # Rows whose table has been written to since. To read its old version would need a copy.
        self.stale: set[Value] = set()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "scatter" or isinstance(op, Loop):
            for x in op.operands:
                self.stale |= self.rows.pop(_before_transposes(x)[0], set())
        if not _is_at_one_position(op):
            return self.copy(op)
        if _before_transposes(op.operands[0])[0] in self.stale:
            self.stale.add(op.result)
            return self.copy(op)
        is_write = op.name == "scatter"
        whole = _as_part(op.operands[0])
        part = whole.at(op.operands[1 + is_write :])
        leading = range(len(part.positions))
        is_direct = part.table in self.tables and part.positions.keys() == {*leading}
        if not is_direct or (is_write and whole.positions):
            return self.copy(op)
        table, indices = self[part.table], [self[part.positions[axis]] for axis in leading]
        order = [axis - len(leading) for axis in part.axes]
        if not is_write:
            self.rows[part.table].add(op.result)
            return [build.transpose(build.gather(table, indices), order)]
        rows = build.untranspose(self[op.operands[1]], order)
        return [build.transpose(build.scatter(op.attrs["mode"], table, rows, indices), whole.axes)]


class _OuterIndexFirst(Rewriter):
    """Reorders the gathers of a cell, so that an index which changes less often comes earlier."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.depths: dict[Value, int] = defaultdict(int)  # of the innermost loop that it varies in
        self._find_depths(function.ops, 0)
        self.reads: dict[Op, _Part] = {}
        tables = written_tables(function)
        for op in (x for x in walk(function.ops) if x.name == "gather" and _is_at_one_position(x)):
            part = _as_part(op.result)
            depths = [self.depths[index] for index in part.positions.values()]
            is_fixed = part.table not in tables and self.depths[part.table] <= min(depths)
            if is_fixed and any(a > b > 0 for a, b in itertools.combinations(depths, 2)):
                self.reads[op] = part

    def _find_depths(self, ops: Sequence[Op], depth: int) -> None:
        for op in ops:
            for region in op.regions:
                self.depths.update(dict.fromkeys(region.params, depth + 1))
                self._find_depths(region.ops, depth + isinstance(op, Loop))
            deepest = max((self.depths[x] for x in op.reads), default=0)
            self.depths.update(dict.fromkeys(op.results, deepest))

    def visit(self, op: Op) -> Sequence[Value]:
        if not (part := self.reads.get(op)):
            return self.copy(op)
        value, axes = self[part.table], [*range(part.table.rank)]
        for axis, index in sorted(part.positions.items(), key=lambda item: self.depths[item[1]]):
            value = build.gather(build.move_axis(value, axes.index(axis), 0), [self[index]])
            axes.remove(axis)
        return [build.transpose(value, map(axes.index, part.axes))]

"""Recognises a loop as a recurrent cell, whose weights the programs of a kernel can divide.

    z = x + h @ w                     h: [16, 768]     16 rows of 768 units
    i, f, g, o = z.chunk(4, -1)       z: [16, 3072]    the same, for each of 4 gates
    h = f(i, f, g, o, c)

Only the matmul mixes units. So a program can own a block of the units, in every gate, and needs the
other programs only for the matmul.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tritongrad.ir import Dim, Loop, Op, Size, Value, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.passes.lower.analysis.axes import GridMap
from tritongrad.passes.lower.machine.model import DoesNotFit, power_of_two
from tritongrad.tuning import Tuning

ROWS, UNITS = 0, 1  # the axes of the grid


class CellBlocks(NamedTuple):
    """How much of a cell one program owns."""

    rows: int
    units: int


class Matmul(NamedTuple):
    """A `dot` of an operand [rows, depth] by weights [depth, width], or the transpose of that."""

    result: Value
    operand: Value
    weights: Value
    is_transposed: bool
    rows: Dim
    depth: int
    width: int


class WideCell:
    """Raises `DoesNotFit` unless `op` is a scan in which only matmuls by weights mix its units.

    The kernel's builder has the last word: it refuses any read of another program's block.
    """

    def __init__(self, op: Op, tuning: Tuning) -> None:
        if not isinstance(op, Loop) or op.count:
            raise DoesNotFit("it is no counted loop")
        self.loop, body = op, op.body
        self._recurrent = dataflow.dependents(body.ops, [carry.current for carry in op.carries])
        self._recurrent |= {carry.current for carry in op.carries}
        if not all(map(self._is_local, body.ops)):
            raise DoesNotFit("more than its matmuls mixes its units")
        # The matmuls of one stage read no result of each other's, so they share a grid barrier.
        self.stages = self._stages()
        self.matmuls = [matmul for stage in self.stages for matmul in stage]
        if not 0 < len(self.stages) <= tuning.gpu_max_grid_barriers:
            raise DoesNotFit("it has no matmul, or too many in a row")
        self.rows, self._is_transposed = self.matmuls[0].rows, self.matmuls[0].is_transposed
        if any(x.rows != self.rows or x.result.dtype != x.weights.dtype for x in self.matmuls):
            raise DoesNotFit("its matmuls are unlike each other")
        self.units = math.gcd(*self._widths())
        self.limits: Mapping[Value, int] = {
            x: power_of_two(x.example) for x in dims.symbols(self.rows) if x.example
        }
        bounds = {Size.of(x): most for x, most in self.limits.items()}
        self.most_rows = self.rows if isinstance(self.rows, int) else bounds.get(self.rows, 0)
        if not self.most_rows:
            raise DoesNotFit("the size of its state is zero, or known only at run time")
        held = [*(x.current for x in op.carries), *(y.item for y in op.ys)]
        for value in (*held, *(x for matmul in self.matmuls for x in matmul[:2])):
            counts = self.tile_counts(value)
            if not 0 < math.prod(counts) <= tuning.max_axis_pieces or value.dtype.is_complex:
                raise DoesNotFit("its state is not made of a few gates of equal width")

    def _is_local(self, op: Op) -> bool:
        """Whether a program can compute its own block of the op, but for a matmul's exchange."""
        if any(x.dtype.is_complex for x in op.results):
            return False
        if op.name in ("reduce", "gather"):
            return self._recurrent.isdisjoint(op.operands)
        is_plain = has_trait(op, Trait.ELEMENTWISE, Trait.VIEW, Trait.GENERATOR)
        return is_plain or op.name in ("dot", "concat")

    def _stages(self) -> list[list[Matmul]]:
        before: dict[Value, int] = {}  # how many stages must come before each value
        stages = defaultdict(list)
        for op in self.loop.body.ops:
            count = max((before.get(x, 0) for x in op.reads), default=0)
            if op.name == "dot":
                stages[count].append(self._matmul(op))
            before |= dict.fromkeys(op.results, count + (op.name == "dot"))
        return [stages[number] for number in sorted(stages)]

    def _matmul(self, dot: Op) -> Matmul:
        is_transposed = dot.operands[1] in self.loop.body.defined
        order = slice(None, None, -1 if is_transposed else 1)
        operand, weights = dot.operands[order]
        if weights in self.loop.body.defined or not weights.dtype.is_floating_point:
            raise DoesNotFit("one of its matmuls has no weights")
        match weights.shape[order]:
            case (int(depth), int(width)) if depth and width:
                rows = operand.shape[order][0]
                return Matmul(dot.result, operand, weights, is_transposed, rows, depth, width)
        raise DoesNotFit("its weights are not one matrix of a constant size")

    def _widths(self) -> Iterator[int]:
        """The sizes that must be a whole number of gates."""
        yield from (size for matmul in self.matmuls for size in (matmul.depth, matmul.width))
        for op in self.loop.body.ops:
            if op.name in ("slice", "concat") and op.result in self._recurrent:
                axis = op.attrs["axis"]
                if axis == (0 if self._is_transposed else op.result.rank - 1):
                    sizes = [x.shape[axis] for x in (*op.operands, op.result)]
                    sizes.append(op.attrs.get("start", 0))
                    yield from (size for size in sizes if isinstance(size, int))

    def axes(self, value: Value) -> GridMap:
        """The value's axis of units and its axis of rows, as far as it has them."""
        sizes = list(enumerate(value.shape))[:: 1 if self._is_transposed else -1]
        wide = (axis for axis, size in sizes if isinstance(size, int) and size % self.units == 0)
        found = dict.fromkeys(list(wide)[:1], UNITS)
        rows = [axis for axis, size in sizes if size == self.rows != 1 and axis not in found]
        return found | dict.fromkeys(rows[:1], ROWS)

    def tile_counts(self, value: Value) -> Sequence[int]:
        """How many tiles a program has of `value` along each axis. 0 if that is not a constant."""
        axes = self.axes(value)
        sizes = [size if isinstance(size, int) else 0 for size in value.shape]
        per_tile = {UNITS: self.units, None: 1}
        return [
            1 if axes.get(axis) == ROWS else size // per_tile[axes.get(axis)]
            for axis, size in enumerate(sizes)
        ]

    def programs(self, blocks: CellBlocks) -> int:
        """The most programs in a launch."""
        return dims.cdiv(self.most_rows, blocks.rows) * dims.cdiv(self.units, blocks.units)

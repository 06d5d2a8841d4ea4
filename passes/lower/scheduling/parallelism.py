"""Finds the axes of a loop or branch along which a kernel's programs can work independently.

In `h = tanh(x + h @ w)` with `h` of shape [batch, width], the matmul couples the width, and rows
never meet. So the kernel's grid can have the batch axis, and each program holds whole rows.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from tritongrad.ir import Dim, Loop, Op, Value, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.ops import axis_links
from tritongrad.ir.types import TensorType
from tritongrad.passes.lower.analysis.axes import INLINED, AxisClass, AxisClasses, loop_state
from tritongrad.passes.lower.analysis.tiling import Tiling
from tritongrad.passes.lower.machine.model import DoesNotFit, Machine, power_of_two
from tritongrad.passes.lower.scheduling.plan import Tiles

TOO_LONG = "its body is too long to compile as one kernel"


class Parallelism:
    """What one kernel for `op` could divide among its programs.

    Raises `DoesNotFit` if no kernel could run the op, whatever its tiles.
    """

    def __init__(self, op: Op, machine: Machine) -> None:
        _check_ops(op, machine)
        self.op, self.machine, self.classes = op, machine, AxisClasses([op], machine.tuning)
        self.dots = [inner for inner in walk([op]) if inner.name == "dot"]
        self.inside = defined_in(op)
        # The grid axis of each independent class, and the extent of each grid axis.
        self.axes, self.extents = self._independent_axes()
        self.row_lanes, self.varying_lanes = self._widest_values()
        if self.row_lanes > machine.tuning.max_row_work:
            raise DoesNotFit(
                f"each iteration mixes {self.row_lanes:,} values, too many for one program"
            )
        self.limits = self._limits()

    def tile_choices(self) -> list[Tiles]:
        """The tiles to try, best first. Raises `DoesNotFit` if there are none."""
        machine, batch_axes = self.machine, self._batch_axes()
        extents = {axis: n for axis, n in self.extents.items() if axis not in batch_axes}
        weights = [*map(self._weights, self.dots)]
        if not (choices := machine.loop_tiles(extents, self.row_lanes, weights)):
            size = sum(dims.estimate(x.nbytes) for x in weights)
            raise DoesNotFit(
                f"its {size:,} bytes of weights are too many to keep on chip, or to stream"
            )
        if not weights:
            ratio = self.row_lanes // self.varying_lanes
            choices = [*machine.tiles_for_uniform_work(extents, ratio, choices[0]), *choices]
        return [
            Tiles(tuple((axis, block) for axis, (_, block) in grid.items()), streamed)
            for grid, streamed in choices
        ]

    def tiling(self, tiles: Tiles) -> Tiling:
        """`tiles` in terms of this op's values, as the kernel builder takes them.

        A plan's tiles are chosen before its loop is simplified, which may take an axis away.
        """
        blocks = dict.fromkeys(self._batch_axes(), 1)
        for axis, block in tiles.blocks:
            if axis in self.extents:
                blocks.setdefault(axis, block)
        grid = {axis: (self.extents[axis], block) for axis, block in blocks.items()}
        return Tiling(self.classes, self.axes, self.row_lanes, grid, tiles.streamed, self.limits)

    def row_shape(self, value: Value) -> list[Dim]:
        """The sizes of `value` at one point of the grid, without those that are 1."""
        return [n for n in _sizes_off_grid(value, self.classes, self.axes) if n != 1]

    def _batch_axes(self) -> list[int]:
        """A program takes one matrix of a batched matmul, such as one head's, so its dots are 2-D.
        These are the grid axes that therefore have blocks of 1."""
        batch = (c for dot in self.dots for c in self.classes.of(dot.result)[:-2])
        return sorted({self.axes[c] for c in batch if c in self.axes})

    def _undivided(self) -> set[AxisClass]:
        """The classes that each program holds whole."""
        classes, dots = self.classes, self.dots
        # If programs divided a matmul's columns, or a concatenation, each would repeat all the
        # work that leads up to it.
        columns = {
            classes.of(dot.result)[-1] for dot in dots if dot.operands[0] in classes.computed
        }
        return classes.coupled | classes.joined | columns

    def _only_in_outputs(self) -> set[AxisClass]:
        """The classes of a cell's outputs that its recurrence lacks. If the grid had an axis just
        for one of them, each program would repeat the recurrence. That is too dear if it has a
        matmul, or a coupled state that is as large as any output."""
        op, classes, dots = self.op, self.classes, self.dots
        if not isinstance(op, Loop):
            return set()
        recurrent = {c for x in (*_carried(op), *(x.result for x in dots)) for c in classes.of(x)}
        coupled = [x.current for x in op.carries if classes.coupled & {*classes.of(x.current)}]
        is_dear = any(x.operands[0] in classes.computed for x in dots) or (
            _most_elements(coupled) >= _most_elements(y.item for y in op.ys)
        )
        return {c for y in op.ys for c in classes.of(y.item)} - recurrent if is_dear else set()

    def _independent_axes(self) -> tuple[dict[AxisClass, int], dict[int, Dim]]:
        """The grid has the axes of the value with the most independent elements."""
        classes, whole, extra = self.classes, self._undivided(), self._only_in_outputs()

        def independent(value: Value) -> list[tuple[AxisClass, Dim]]:
            pairs = zip(classes.of(value), value.shape, strict=True)
            return [(c, size) for c, size in pairs if c not in whole and size != 1]

        state = [independent(value) for value in loop_state(self.op)]
        widest = max(
            ([(c, size) for c, size in found if c not in extra] for found in state),
            key=lambda found: dims.estimate(dims.product(n for _, n in found)),
            default=[],
        )
        extents = dict(enumerate(size for _, size in widest))
        if not self.inside.isdisjoint(dims.symbols(*extents.values())):
            raise DoesNotFit("the size of its state is known only at run time")
        axes = {c: axis for axis, (c, _) in enumerate(widest)}
        # An unrelated axis of the same size can share a grid axis, unless some value has both.
        together = [classes.of(value) for value in classes.computed]
        for c, size in dict(pair for found in state for pair in found).items():
            taken = {axes.get(other) for own in together if c in own for other in own}
            if free := [axis for axis in extents.keys() - taken if extents[axis] == size]:
                axes[c] = min(free)
        return axes, extents

    def _widest_values(self) -> tuple[int, int]:
        """The most lanes that a value in registers has at one point of the grid, and the same
        among the values that differ from point to point."""
        op, classes = self.op, self.classes
        stacks = {y.whole for inner in walk([op]) if isinstance(inner, Loop) for y in inner.ys}
        views = {x for x in dataflow.dependents([op], stacks) if x.made_by(*INLINED)}
        in_place = find_in_place_buffers([op])
        partials = (inner.result for inner in walk([op]) if inner.name == "partial")
        in_memory = {*stacks, *views, *partials, *in_place, *(x.final for x in in_place.values())}

        def lanes(value: Value) -> int:
            sizes = _sizes_off_grid(value, classes, self.axes)
            return math.prod(self.machine.padded(dims.estimate(size)) for size in sizes)

        held = classes.computed.keys() - in_memory
        varying = (x for x in held if any(c in self.axes for c in classes.of(x)))
        return max(map(lanes, held), default=1), max(map(lanes, varying), default=1)

    def _limits(self) -> Mapping[Value, int]:
        """The largest value of each symbolic size that a program holds whole.

        A tile's size is a constant, so it is the power of two that holds the size's example.
        """
        branches = (inner for inner in walk([self.op]) if inner.name == "cond")
        state = [*_carried(self.op), *(x for branch in branches for x in branch.results)]
        in_place = find_in_place_buffers([self.op])
        held = (x for x in state if x not in in_place)
        sizes = (size for x in held for size in _sizes_off_grid(x, self.classes, self.axes))
        return {x: power_of_two(x.example) for x in dims.symbols(*sizes) if x.example}

    def _weights(self, dot: Op) -> TensorType:
        """One program's part of a matmul's weights: the operand that comes from outside the loop,
        or else the second. Of an inner loop's tape it holds one block at a time."""
        position = int(dot.operands[0] in self.inside or dot.operands[1] not in self.inside)
        x, result = dot.operands[position], self.classes.of(dot.result)
        links = axis_links(dot, position)
        divided = {axis for axis, to in links.items() if result[to] in self.axes}
        block = self.machine.tuning.min_tape_block
        held = (n if self.inside.isdisjoint(dims.symbols(n)) else block for n in x.shape)
        return x.type.with_shape(size for axis, size in enumerate(held) if axis not in divided)


def _check_ops(op: Op, machine: Machine) -> None:
    in_place = find_in_place_buffers([op])
    for count, inner in enumerate(walk([op])):
        if count > machine.tuning.max_kernel_ops:  # compilers take more than linear time
            raise DoesNotFit(TOO_LONG)
        where = f" at {inner.location}" if inner.location else ""
        if inner.name == "extern":
            raise DoesNotFit(f"torch runs its {inner.attrs['target']}{where}")
        if inner.name == "scatter" and inner.result not in in_place and not isinstance(op, Loop):
            # A kernel would copy the table, which a host loop around it may update in place.
            raise DoesNotFit(f"it updates a table, or the gradient of one that it reads{where}")
        if any(x.dtype.is_complex for x in inner.results):
            raise DoesNotFit(f"it holds complex numbers{where}")


def _carried(op: Op) -> list[Value]:
    """The carries of `op` and of the loops inside it."""
    return [x.current for loop in walk([op]) if isinstance(loop, Loop) for x in loop.carries]


def _most_elements(values: Iterable[Value]) -> int:
    return max((dims.estimate(dims.product(x.shape)) for x in values), default=0)


def _sizes_off_grid(
    value: Value, classes: AxisClasses, on_grid: Collection[AxisClass]
) -> list[Dim]:
    pairs = zip(classes.of(value), value.shape, strict=True)
    return [size for c, size in pairs if c not in on_grid]

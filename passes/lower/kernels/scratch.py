"""The memory of a loop's kernel: its outputs, and scratch buffers for what registers cannot hold.

Scratch holds the tapes of inner loops, the tables that are scattered to, spilled state, and the
operands of streamed matmuls. Its users put a barrier between each write and the reads.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tritongrad.ir import Dim, Op, Size, Value, dims
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Address, Tile
from tritongrad.ir.nodes import defined_in
from tritongrad.ir.ops import axis_links
from tritongrad.passes.loops.inner_lengths import at_most
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.analysis.axes import GridMap
from tritongrad.passes.lower.analysis.tiling import Tiling
from tritongrad.passes.lower.kernels.builder import KernelScope
from tritongrad.passes.lower.kernels.elements import Reader
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.indexing import Index
from tritongrad.passes.lower.kernels.scatters import write_rows
from tritongrad.passes.lower.machine.model import DoesNotFit


class BufferView(NamedTuple):
    """The memory `layout[*prefix]`.

    The prefix selects this program's copy of a value, or an iteration of an outer loop.
    """

    layout: Layout
    prefix: Index = ()
    is_shared: bool = True  # with the other programs that compute the same block


class Scratch:
    def __init__(self, program: GridProgram, op: Op, tiling: Tiling) -> None:
        """`op` is the loop or branch that the kernel runs."""
        self.buffers: list[Value] = []
        self._program, self._tiling, self._defined_inside = program, tiling, defined_in(op)

    def allocate(self, value: Value) -> BufferView:
        """Memory for `value`. Programs that compute the same block each get their own copy."""
        program = self._program
        lacking = [axis for axis in program.grid if axis not in self._tiling.of(value).values()]
        shape = (*map(self._count_copies, lacking), *map(self._room_for, value.shape))
        self.buffers.append(buffer := Value(value.type.with_shape(shape), value.name or "scratch"))
        prefix = tuple(program.block_numbers[axis] for axis in lacking)
        return BufferView(layouts.dense(buffer), prefix, is_shared=False)

    def _room_for(self, size: Dim) -> Dim:
        if (most := at_most(size, self._defined_inside)) is None:
            raise DoesNotFit("an inner loop's tape has a length that only the device knows")
        return most

    def _count_copies(self, axis: int) -> Dim:
        """The blocks of a grid axis, or more: a symbolic size cannot be divided."""
        extent, block = self._program.grid[axis]
        return extent if isinstance(extent, Size) else dims.cdiv(extent, block)

    def address(self, storage: BufferView, index: Index) -> Address:
        return self._program.elements.address(storage.layout, (*storage.prefix, *index))

    def reader(self, storage: BufferView, value: Value) -> Reader:
        """Reads `value`, which stays in `storage` for as long as the current scope is open."""
        return functools.partial(self._load, storage, value, self._program.elements.tiles.scope)

    def volatile_reader(self, storage: BufferView, value: Value) -> Reader:
        """Reads `value`, which a later one will overwrite. So no load is hoisted."""
        return functools.partial(self._load, storage, value, None)

    def _load(
        self, storage: BufferView, value: Value, scope: KernelScope | None, index: Index
    ) -> Tile:
        tiles = self._program.elements.tiles
        return tiles.load(self.address(storage, index), scope or tiles.scope, version=value)

    def scatter(self, op: Op, storage: BufferView) -> None:
        """Write the rows of a scatter to its table, which is in `storage`."""
        on_grid = self._tiling.of(op.result)
        axes = {axis: on_grid[to] for axis, to in axis_links(op, 1).items() if to in on_grid}
        write_rows(self._program, op, axes, *storage)

    def write(self, value: Value, storage: BufferView, row: Index, axes: GridMap) -> None:
        """Store `value` in `storage[*row]`. `axes` are those of the whole tensor in `storage`."""
        program, prefix = self._program, (*storage.prefix, *row)
        if op := value.made_by("partial"):
            operand_axes = self._tiling.of(op.operands[0])
            program.partial(op, operand_axes, storage.layout, prefix, program.store_partial)
        else:
            own_axes = {axis - len(row): to for axis, to in axes.items()}
            program.store(value, own_axes, storage.layout, prefix, is_shared=storage.is_shared)

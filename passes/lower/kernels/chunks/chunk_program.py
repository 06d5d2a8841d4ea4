"""One program of a kernel whose tiles have an axis for the steps of a chunk.

The *frame* is the axes of the loop's largest state. Each of them has one coordinate throughout the
kernel, so that all tiles of the state have the layout that `chunk_layout` chose:

    %y = reduce %x <axes = [1]>                         x(step, a, b, c), at [b, c * 4 + a]
    for %x: f32[32, 16]                  becomes        y(step, b) = reduce (reduce x, a), c

A recurrence computes even its small values on the whole frame. So a tile may have *surplus* axes,
which its value lacks and along which it is constant. A store drops those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import torch

from tritongrad.ir import Dim, Loop, Op, Value
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Address, Axis, Tile
from tritongrad.ir.kernel.ops import identity
from tritongrad.ir.nodes import walk
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.loops.large_states import largest_carry, recurrences
from tritongrad.passes.lower.analysis.axes import GridMap
from tritongrad.passes.lower.analysis.tiling import Tiling
from tritongrad.passes.lower.kernels import reductions
from tritongrad.passes.lower.kernels.axis_tiler import TilePositions
from tritongrad.passes.lower.kernels.carry_tiles import gather_by_masked_sum
from tritongrad.passes.lower.kernels.chunks.chunk_layout import Split, Sum, choose_layout, shuffles
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.elements import Elements, Reader
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, axes_of, masks_of
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import DoesNotFit

_MOVES_STATE = "it moves the elements of its state between threads"
_STEP = "step"  # the key of the chunk's own axis


class ChunkProgram(GridProgram):
    def __init__(
        self, loop: Loop, tiling: Tiling, warps: int, context: KernelContext, fused: set[Value]
    ) -> None:
        """`loop` goes over the chunks, and each loop in its body over the steps of one."""
        machine = context.machine
        assert isinstance(machine, Gpu)
        super().__init__(context, tiling.classes, fused, machine.loop_tile_limit, tiling.grid)
        elements, steps = self.elements, machine.tuning.chunk_steps
        for size, most in tiling.limits.items():
            elements.tiler.assume_at_most(elements.at(size, ()), most)
        self.tiling, self.gpu = tiling, machine
        inner = [op for op in loop.body.ops if isinstance(op, Loop)]
        self._stacked = {tiling.classes.of(y.whole)[0] for each in inner for y in each.ys}
        self.step_axis = elements.tiles.axis(steps, steps)
        self.step = Coordinate.of(elements.indices.lanes(self.step_axis))
        self.frame: list[Axis] = []  # those in registers come first
        self._coordinates: dict[Hashable, Coordinate] = {_STEP: self.step}
        self._aliases: dict[Hashable, Hashable] = {}

        state = largest_carry(*inner)
        extents = {k: n for k, n in zip(self._keys(state), state.shape, strict=True) if n != 1}
        if len(extents) != sum(n != 1 for n in state.shape) or self.grid.keys() - extents.keys():
            raise DoesNotFit(_MOVES_STATE)
        for carry in (carry for each in inner for carry in each.carries):
            self._alias_axes(carry.current, extents)
        blocks = {key: self._block(key, extent) for key, extent in extents.items()}
        if math.prod(blocks.values()) < warps * machine.facts.warp_size:
            raise DoesNotFit("its state is too small for a program's threads")
        sums = self._sums(loop, inner, blocks)
        layout = choose_layout(blocks, sums, warps, machine)
        self._lay_out(layout, extents)
        self._thread_axes = self.frame[sum(split.registers > 1 for split in layout.values()) :]

    def _keys(self, value: Value) -> list[Hashable]:
        """What tells the axes of `value` apart: the grid's axis if any, and else the class."""
        classes, on_grid = self.tiling.classes.of(value), self.tiling.axes
        keys = (_STEP if c in self._stacked else on_grid.get(c, c) for c in classes)
        return [self._aliases.get(key, key) for key in keys]

    def _alias_axes(self, carry: Value, frame: Mapping[Hashable, Dim]) -> None:
        """An axis that no op links to the frame may use one of the frame's that is as long."""
        for key, size in zip(self._keys(carry), carry.shape, strict=True):
            if key not in frame and size != 1:
                together = map(self._keys, self.tiling.classes.computed)
                taken = {*self.grid, *(x for keys in together if key in keys for x in keys)}
                if free := [x for x, extent in frame.items() if extent == size and x not in taken]:
                    self._aliases[key] = free[0]

    def _block(self, key: Hashable, extent: Dim) -> int:
        if isinstance(key, int) and key in self.grid:
            return self.grid[key][1]
        if not (most := self.elements.tiler.upper_bound(self.elements.size(extent))):
            raise DoesNotFit("the size of its state is zero, or known only at run time")
        return self.elements.context.machine.padded(most)

    def _sums(self, loop: Loop, inner: Sequence[Loop], frame: Collection[Hashable]) -> list[Sum]:
        serial = {op for each in inner for found in recurrences(each) for op in found.ops}
        sums = []
        for op in (op for op in walk([loop]) if op.name in ("reduce", "partial")):
            keys = self._keys(op.operands[0])
            axes = [keys[axis] for axis in op.attrs["axes"] if keys[axis] in frame]
            sums.append(Sum(axes, op in serial))
        return sums

    def _lay_out(self, layout: dict[Hashable, Split], extents: dict[Hashable, Dim]) -> None:
        """Make the frame's axes in the order in which a tile is to have them."""
        elements, indices = self.elements, self.elements.indices
        offsets = dict.fromkeys(layout, Coordinate())
        blocks = {key: math.prod(split) for key, split in layout.items()}
        exact = {k for k, n in extents.items() if isinstance(n, int) and n % blocks[k] == 0}
        parts = [(key, split.registers, 1) for key, split in layout.items()]
        parts += [(key, split.threads, split.registers) for key, split in layout.items()]
        for key, lanes, stride in parts:
            if lanes > 1:
                self.frame.append(elements.tiles.axis(lanes, lanes if key in exact else None))
                offsets[key] += Coordinate.of(indices.lanes(self.frame[-1])) * stride
        for key, offset in offsets.items():
            to = key if isinstance(key, int) and key in self.grid else None
            first = Coordinate() if to is None else self.block_numbers[to] * blocks[key]
            extent, is_exact = elements.size(extents[key]), key in exact or blocks[key] == 1
            self._coordinates[key] = elements.tiler.positions_in(extent, first + offset, is_exact)
            if to is not None:
                self.positions[to] = TilePositions(None, self._coordinates[key])

    # Values at their own positions

    def _framed(self, value: Value) -> dict[int, Coordinate]:
        """The coordinate of each axis of `value` that is the frame's, or the chunk's."""
        found, keys = self._coordinates, self._keys(value)
        axes = [a for a, key in enumerate(keys) if key in found and value.shape[a] != 1]
        if len({keys[axis] for axis in axes}) < len(axes):
            raise DoesNotFit(_MOVES_STATE)
        return {axis: found[keys[axis]] for axis in axes}

    def own_index(self, value: Value) -> Index:
        framed = self._framed(value)
        if any(size != 1 and axis not in framed for axis, size in enumerate(value.shape)):
            raise DoesNotFit("its states have unrelated shapes")
        return tuple(framed.get(axis, Coordinate()) for axis in range(value.rank))

    def holding(self, value: Value, tile: Tile) -> Reader:
        """Reads a value like `value`, which is in registers as `tile`."""
        own = self.own_index(value)

        def read(index: Index) -> Tile:
            require_same(index, own)
            return tile

        return read

    def at_step(self, tile: Tile, step: int) -> Tile:
        """One step of `tile`, on the whole frame. This costs no instruction.

        It is done even to a tile that is the same at all steps: a layout that Triton has chosen for
        a load would spread to the whole recurrence, but does not pass to a tile with more axes.
        """
        axes = [self.step_axis, *self.frame]
        if not set(tile.axes).issubset(axes):
            raise DoesNotFit(_MOVES_STATE)
        whole = self.elements.tiles.expand(tile, axes)
        return gather_by_masked_sum(self.elements, whole, self.step_axis, Coordinate(offset=step))

    def stack(self, steps: Sequence[Tile]) -> Tile:
        """The tile that has one of `steps` at each step. This too costs no instruction."""
        tiles, indices = self.elements.tiles, self.elements.indices
        stack, *others = (tiles.expand(tile, self.frame) for tile in steps)
        for step, tile in enumerate(others, 1):
            is_here = indices.compare("eq", self.step, Coordinate(offset=step))
            stack = tiles.select(is_here, tile, stack)
        return stack

    # Reductions

    def reduce_like(self, original: Op, elements: Elements, op: Op, index: Index) -> Tile:
        """The rule for `op`, a reduction that is `original` or a copy of it."""
        axes, kept = op.attrs["axes"], iter(index)
        (x,), framed = op.operands, self._framed(original.operands[0])
        start = [Coordinate() if axis in axes else next(kept) for axis in range(x.rank)]
        own = {axis: framed[axis] for axis in axes if axis in framed}
        return elements.tiles.cast(self._reduce(op, start, own), op.result.dtype)

    def _reduce(self, op: Op, start: Sequence[Coordinate], own: dict[int, Coordinate]) -> Tile:
        """Reduce the operand of `op` at `start`. Its axes in `own` have those coordinates."""
        tiles, (x,), kind = self.elements.tiles, op.operands, op.attrs["kind"]
        lanes = axes_of([*own.values()])
        if set(lanes).intersection(axes_of([c for a, c in enumerate(start) if a not in own])):
            raise DoesNotFit(_MOVES_STATE)
        index = tuple(own.get(axis, coordinate) for axis, coordinate in enumerate(start))
        others = [axis for axis in op.attrs["axes"] if axis not in own]
        term = reductions.reduce(self.elements, kind, x, others, index)
        term = tiles.masked(masks_of(own.values()), term, identity(kind, compute_dtype(x.dtype)))
        across = [axis for axis in self._thread_axes if axis in lanes]
        for axis in (axis for axis in lanes if axis not in across):
            term = tiles.reduce(kind, term, axis)
        if self.step_axis in term.axes and self._is_worth_transposing(across):
            term = tiles.expand(term, [*across, *(x for x in term.axes if x not in across)])
        for axis in across:
            term = tiles.reduce(kind, term, axis)
        return term

    def _is_worth_transposing(self, across: Sequence[Axis]) -> bool:
        """Whether to put these axes of threads first, so that Triton moves them to registers."""
        tuning, blocks = self.gpu.tuning, [axis.block for axis in self._thread_axes]
        positions = [*map(self._thread_axes.index, across)]
        return shuffles(blocks, positions, self.gpu.facts.warp_size) > tuning.gpu_transpose_shuffles

    # Stores

    def cover_own_block(
        self,
        value: Value,
        axes: GridMap,
        visit: Callable[[Index, list[Tile]], None],
        *,
        writes_shared_memory: bool = True,
        skipped: Collection[int] = (),
    ) -> None:
        framed = self._framed(value)

        def visit_frame(index: Index, masks: list[Tile]) -> None:
            visit(tuple(framed.get(axis, at) for axis, at in enumerate(index)), masks)

        super().cover_own_block(
            value,
            axes,
            visit_frame,
            writes_shared_memory=writes_shared_memory,
            skipped={*skipped, *framed},
        )

    def write(self, value: Value, layout: Layout, prefix: Index = ()) -> None:
        """Store this program's part of `value`, which may be a `partial`, in `layout[*prefix]`."""
        if op := value.made_by("partial"):
            self._write_partial(op, layout, prefix)
            return

        def visit(index: Index, masks: list[Tile]) -> None:
            address = self.elements.address(layout, (*prefix, *index), masks)
            self._store(address, self.elements.at(value, index))

        self.cover_own_block(value, self.tiling.of(value), visit)

    def _write_partial(self, op: Op, layout: Layout, prefix: Index) -> None:
        (x,), reduced = op.operands, op.attrs["axes"]
        axes, framed = self.tiling.of(x), self._framed(x)
        _, part = self.own_part(op, axes)

        def visit(index: Index, masks: list[Tile]) -> None:
            kept = [coordinate for axis, coordinate in enumerate(index) if axis not in reduced]
            address = self.elements.address(layout, (*prefix, part, *kept), masks)
            own = {axis: framed[axis] for axis in reduced if axis in framed}
            self._store(address, self._reduce(op, index, own))

        self.cover_own_block(x, axes, visit, skipped=reduced)

    def _store(self, address: Address, tile: Tile) -> None:
        for axis in [axis for axis in tile.axes if axis not in address.axes]:  # the surplus
            tile = gather_by_masked_sum(self.elements, tile, axis, Coordinate())
        self.elements.tiles.store(address, tile)

    def step_number(self) -> Tile:
        return self.elements.indices.tile(self.step, torch.int64)


def require_same(index: Sequence[Coordinate], own: Sequence[Coordinate]) -> None:
    if [x.unmasked for x in index] != [x.unmasked for x in own]:
        raise DoesNotFit(_MOVES_STATE)

"""The matmuls of a cooperative kernel. Each program holds a slice of the weights.

Programs exchange either the operand or the products, whichever is fewer bytes:

    gathering, as for `h @ w`                    scattering, as for `d_gates @ w.T`

    store own units of the operand               store own units of the operand
    grid barrier                                 barrier
    all of the operand @ own columns of w        own units of the operand @ own rows of w.T
    store the partial products                   store the partial products
    barrier                                      grid barrier
    add up the parts of own units                add up the parts of own units

In gathering, the parts come from a split of the inner axis, which gives each warp work of its own.
In scattering, there is one part from each block of units. Parts are added in a fixed order.

A program may be a whole iteration ahead of another, but no more. So one grid barrier is enough, if
the exchanged buffer has a slot for even iterations and one for odd ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from tritongrad.compat.triton import triton_faults
from tritongrad.ir import Dim, Value, dims, kernel
from tritongrad.ir.kernel import Address, Axis, Tile
from tritongrad.ir.types import TensorType, compute_dtype
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.analysis.wide_cells import ROWS, UNITS, CellBlocks, Matmul
from tritongrad.passes.lower.kernels.axis_tiler import TilePositions
from tritongrad.passes.lower.kernels.cooperative.own_blocks import OwnBlocks
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index
from tritongrad.passes.lower.kernels.scratch import BufferView
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import DoesNotFit, Machine, power_of_two

_MIN_DEPTH = 16  # of `tl.dot`
TENSOR_CORE_ROWS = 16
_THREAD_SIDE = 4  # with no tensor cores, Triton gives a thread at most this square of a product


def uses_tensor_cores(machine: Machine, dtype: torch.dtype) -> bool:
    is_tf32 = dtype == torch.float32 and isinstance(machine, Gpu) and machine.uses_tf32
    return dtype.itemsize == 2 or is_tf32


def _spans(size: int, least: int, most: int) -> Iterator[tuple[int, int]]:
    """The (start, lanes) of tiles that cover an axis. Lanes are powers of two."""
    start = 0
    while start < size:
        lanes = max(power_of_two(min(size - start, most)), least)
        yield start, lanes
        start += lanes


def _oriented(matmul: Matmul, first: Coordinate, second: Coordinate) -> Index:
    return (second, first) if matmul.is_transposed else (first, second)


class Exchanges:
    def __init__(self, own: OwnBlocks, blocks: CellBlocks) -> None:
        self.scratch: list[Value] = []
        self.exchanged: list[Value] = []
        self._own, self._cell, self._blocks = own, own.cell, blocks
        self._elements = elements = own.program.elements
        self._tiles, self._indices = elements.tiles, elements.indices
        self._machine, self._tuning = elements.context.machine, elements.context.machine.tuning
        self._unit_blocks = dims.cdiv(own.cell.units, blocks.units)

    def stage(self, matmuls: Sequence[Matmul], slot: Coordinate, number: Tile) -> None:
        """Compute `matmuls`, with the grid barrier of this `number`."""
        tiles, operands = self._tiles, dict[Value, BufferView]()
        gathers = self._gathering_is_cheaper(matmuls)

        def barrier(*, of_grid: bool) -> None:
            tiles.emit(
                kernel.GridBarrier(number=number) if of_grid else kernel.Barrier(), tiles.scope
            )

        for x in dict.fromkeys(matmul.operand for matmul in matmuls):
            operands[x] = self._buffer(x.name or "operand", x.dtype, x.shape, slot, gathers)
            self._own.store(x, operands[x].layout, operands[x].prefix)
        barrier(of_grid=gathers)
        multiply = self._gather if gathers else self._scatter
        products = [multiply(x, operands[x.operand], slot) for x in matmuls]
        barrier(of_grid=not gathers)
        for matmul, parts in zip(matmuls, products, strict=True):
            totals = [self._add_up(parts, index) for index in self._own.indices(matmul.result)]
            self._own.hold(matmul.result, [tiles.cast(x, matmul.result.dtype) for x in totals])

    def _gathering_is_cheaper(self, matmuls: Sequence[Matmul]) -> bool:
        """A program reads all of an operand once, or else writes and reads as much as a result."""
        read = {x.operand: x.depth * x.operand.dtype.itemsize for x in matmuls}
        products = (x.width * compute_dtype(x.result.dtype).itemsize for x in matmuls)
        return sum(read.values()) < 2 * sum(products)

    def _gather(self, matmul: Matmul, operand: BufferView, slot: Coordinate) -> BufferView:
        rows, units = self._rows(matmul), self._own.program.positions[UNITS]
        assert rows.axis and units.axis
        splits = self._splits(matmul, rows.axis.block * units.axis.block)
        part = self._lanes(splits)
        most = self._tuning.gpu_exchanged_tile_lanes // rows.axis.block
        most = min(most, splits * self._most_depth(matmul))
        totals: dict[int, Tile] = {}  # by the first column of each gate
        for first, lanes in _spans(matmul.depth, splits * _MIN_DEPTH, most):
            within = self._lanes(lanes // splits)
            inner = part.coordinate * (lanes // splits) + within.coordinate + first
            inner = self._indices.guarded(inner, Coordinate(offset=matmul.depth))
            left = self._load(operand, _oriented(matmul, rows.coordinate, inner))
            for start in range(0, matmul.width, self._cell.units):
                right = self._weights(matmul, inner, units.coordinate + start)
                product = self._dot(left, right, inner, (part, rows, within, units))
                totals[start] = self._plus(totals.get(start), product)
        parts = self._parts(matmul, splits, slot, is_exchanged=False)
        for start, total in totals.items():
            index = part.coordinate, *_oriented(matmul, rows.coordinate, units.coordinate + start)
            self._tiles.store(self._address(parts, index), total)
        return parts

    def _splits(self, matmul: Matmul, outputs: int) -> int:
        """How many parts of the inner axis keep all threads busy, with `outputs` in each part."""
        splits = warps = self._tuning.gpu_cooperative_warps
        if not uses_tensor_cores(self._machine, matmul.weights.dtype):
            splits = min(32 * warps * _THREAD_SIDE**2 // outputs, _THREAD_SIDE * warps)
        return power_of_two(min(splits, power_of_two(matmul.depth) // _MIN_DEPTH))

    def _scatter(self, matmul: Matmul, operand: BufferView, slot: Coordinate) -> BufferView:
        rows, block = self._rows(matmul), self._own.program.block_numbers[UNITS]
        assert rows.axis
        pieces = list(self._own_units_of_all_gates(matmul))
        parts = self._parts(matmul, self._unit_blocks, slot, is_exchanged=True)
        most = self._tuning.gpu_partial_product_lanes // max(rows.axis.block, TENSOR_CORE_ROWS)
        for start, lanes in _spans(matmul.width, _MIN_DEPTH, most):
            columns, total = self._lanes(lanes), None
            at = self._indices.guarded(columns.coordinate + start, Coordinate(offset=matmul.width))
            for within, inner in pieces:
                left = self._load(operand, _oriented(matmul, rows.coordinate, inner))
                right = self._weights(matmul, inner, at)
                product = self._dot(left, right, inner, (self._lanes(1), rows, within, columns))
                total = self._plus(total, product)
            assert total
            index = _oriented(matmul, rows.coordinate, at)
            self._tiles.store(self._address(parts, (block, *index)), total)
        return parts

    def _own_units_of_all_gates(self, matmul: Matmul) -> Iterator[tuple[TilePositions, Coordinate]]:
        """Tiles that have them end to end, each with its lanes' positions in the operand."""
        indices, block, units = self._indices, self._blocks.units, self._cell.units
        gates = matmul.depth // units
        for start, count in _spans(gates * block, _MIN_DEPTH, self._most_depth(matmul)):
            lanes = self._lanes(count)
            gate, unit = indices.divide(lanes.coordinate + start, Coordinate(offset=block))
            unit += self._own.program.block_numbers[UNITS] * block
            gate = indices.guarded(gate, Coordinate(offset=gates))
            yield lanes, gate * units + indices.guarded(unit, Coordinate(offset=units))

    def _most_depth(self, matmul: Matmul) -> int:
        """Of one `dot`. With no tensor cores, Triton spills the operands of a deeper one."""
        is_on_tensor_cores = uses_tensor_cores(self._machine, matmul.weights.dtype)
        return matmul.depth if is_on_tensor_cores else self._tuning.gpu_max_cooperative_depth

    def _plus(self, total: Tile | None, product: Tile) -> Tile:
        """Triton moves a `dot` to where it is added, and its operands stay in registers until
        then. So each product is added as soon as it is made."""
        return self._tiles.apply("add", total, product) if total else product

    def _add_up(self, parts: BufferView, index: Index) -> Tile:
        """Each part is loaded apart, so that a thread has all the terms of its own sums."""
        count = dims.estimate(parts.layout.shape[len(parts.prefix)])
        terms = [self._load(parts, (Coordinate(offset=n), *index)) for n in range(count)]
        while len(terms) > 1:
            terms = [*terms[2:], self._tiles.apply("add", *terms[:2])]
        return terms[0]

    # Tiles

    def _lanes(self, count: int) -> TilePositions:
        if count == 1:
            return TilePositions(None, Coordinate())
        axis = self._tiles.axis(count, count)
        return TilePositions(axis, Coordinate.of(self._indices.lanes(axis)))

    def _rows(self, matmul: Matmul) -> TilePositions:
        """This program's rows. A matmul may need more lanes for them than a block has."""
        is_on_tensor_cores = uses_tensor_cores(self._machine, matmul.weights.dtype)
        least = TENSOR_CORE_ROWS if is_on_tensor_cores else _THREAD_SIDE
        if self._blocks.rows >= least:
            return self._own.program.positions[ROWS]
        axis, lanes = self._lanes(least)
        first = self._own.program.block_numbers[ROWS] * self._blocks.rows
        own = first + self._indices.guarded(lanes, Coordinate(offset=self._blocks.rows))
        return TilePositions(axis, self._indices.guarded(own, self._elements.size(matmul.rows)))

    def _weights(self, matmul: Matmul, inner: Coordinate, column: Coordinate) -> Tile:
        return self._elements.at(matmul.weights, _oriented(matmul, inner, column))

    def _dot(
        self, left: Tile, right: Tile, inner: Coordinate, positions: Sequence[TilePositions]
    ) -> Tile:
        """`positions` are those of the batch, the rows, the inner axis and the columns."""
        tiles = self._tiles
        part, rows, within, columns = ([x.axis] if x.axis else list[Axis]() for x in positions)
        is_narrow = tiles.has_narrow_load([left, right])
        precision = self._machine.dot_precision(
            left.dtype, rows[0].block, within[0].block, is_narrow
        )
        if not precision:
            raise DoesNotFit("Triton cannot multiply its matrices")
        operands = []
        for x, axes in ((left, part + rows + within), (right, part + within + columns)):
            operand = tiles.masked(inner.masks, x, 0)
            if triton_faults.truncates_operands(x.dtype, precision):
                operand = tiles.let("round_to_tf32", [operand], x.dtype)
            operands.append(tiles.expand(operand, axes))
        dtype = compute_dtype(left.dtype)
        return tiles.let("dot", operands, dtype, part + rows + columns, precision=precision)

    # Memory

    def _buffer(
        self,
        name: str,
        dtype: torch.dtype,
        shape: Sequence[Dim],
        slot: Coordinate,
        is_exchanged: bool,
    ) -> BufferView:
        buffer = Value(TensorType(dtype, (2, *shape) if is_exchanged else tuple(shape)), name)
        self.scratch.append(buffer)
        if is_exchanged:
            self.exchanged.append(buffer)
        return BufferView(layouts.dense(buffer), (slot,) if is_exchanged else ())

    def _parts(
        self, matmul: Matmul, count: int, slot: Coordinate, *, is_exchanged: bool
    ) -> BufferView:
        dtype, shape = compute_dtype(matmul.result.dtype), (count, *matmul.result.shape)
        return self._buffer("parts", dtype, shape, slot, is_exchanged)

    def _address(self, view: BufferView, index: Index) -> Address:
        return self._elements.address(view.layout, (*view.prefix, *index))

    def _load(self, view: BufferView, index: Index) -> Tile:
        tile = self._tiles.load(self._address(view, index), self._tiles.scope)
        tile.variable.name = view.layout.buffer.name
        return tile

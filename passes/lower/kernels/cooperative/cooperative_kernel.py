"""A wide cell's loop as one kernel, whose programs divide the weights and wait for each other.

    %h = scan %t in 100 carries(%c = %h0) xs(%x = %xs) {
      %z = dot %c, %w : f32[16, 768]
      %n = add %z, %x : f32[16, 768]
      yield carries(%n)
    }

becomes, for each program's block of rows and units:

    w = load %w(all, units)
    h = for t in steps, carrying c:
      store c, exchanged(t % 2, rows, units)
      grid_barrier
      z = dot (load exchanged(t % 2, rows, all)), w
      n = add z, load %xs(t, rows, units)
    store h, %h(rows, units)
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

import torch

from tritongrad.ir import Op, Value, kernel
from tritongrad.ir.kernel import Kernel, State, Tile
from tritongrad.ir.types import TensorType
from tritongrad.passes.lower.analysis.axes import AxisClasses
from tritongrad.passes.lower.analysis.wide_cells import ROWS, UNITS, CellBlocks, WideCell
from tritongrad.passes.lower.kernels.builder import KernelScope
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.cooperative.exchanges import Exchanges
from tritongrad.passes.lower.kernels.cooperative.own_blocks import OwnBlocks
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.indexing import Coordinate, Index, axes_of


def cooperative_kernel(
    name: str,
    cell: WideCell,
    blocks: CellBlocks,
    context: KernelContext,
    stored: Collection[Value],
    producers: Sequence[Op],
) -> Kernel:
    """The arguments are as for `loop_kernel`. Raises DoesNotFit if the units do not stay apart."""
    machine, fused = context.machine, {producer.result for producer in producers}
    grid = {ROWS: (cell.rows, blocks.rows), UNITS: (cell.units, blocks.units)}
    classes = AxisClasses([cell.loop], machine.tuning)
    program = GridProgram(context, classes, fused, machine.loop_tile_limit, grid)
    own = OwnBlocks(program, cell)
    exchanges = Exchanges(own, blocks)
    with program.elements.tiles.emitting(cell.loop.location):
        _CellBuilder(own, exchanges).loop()
        for carry in cell.loop.carries:
            if carry.final in stored:
                own.store(carry.final, context.layouts[carry.final])
    counter = Value(TensorType(torch.int64, ()), "arrivals")
    cooperation = kernel.Cooperation(cell.programs(blocks), counter, exchanges.exchanged)
    return program.finish(name, [*exchanges.scratch, counter], cooperation=cooperation)


class _CellBuilder:
    def __init__(self, own: OwnBlocks, exchanges: Exchanges) -> None:
        self.own, self.exchanges, self.scan = own, exchanges, own.cell.loop
        self.elements, self.tiles = own.program.elements, own.program.elements.tiles

    def loop(self) -> None:
        scan, tiles, elements = self.scan, self.tiles, self.elements
        if isinstance(scan.trips, int):  # so that one kernel serves every length
            length = tiles.argument(scan.trips, "steps")
        else:
            length = elements.indices.tile(elements.size(scan.trips), torch.int64)
        inits = self.compute(carry.init for carry in scan.carries)
        with tiles.nested_scope() as body:
            index = tiles.declare(torch.int64, (), "t", body)
            currents = self.declare((carry.current for carry in scan.carries), body)
            self.iteration(index, length)
            nexts = self.compute(carry.next for carry in scan.carries)
        finals = self.declare((carry.final for carry in scan.carries), tiles.root)
        state = list(map(State, inits, currents, nexts, finals))
        loop = kernel.Repeat(state, body.statements, scan.location, index, length, scan.reverse)
        tiles.emit(loop, tiles.root)

    def iteration(self, index: Tile, length: Tile) -> None:
        scan, tiles, elements = self.scan, self.tiles, self.elements
        t, stages = Coordinate.of(index), self.own.cell.stages

        def read_row(whole: Value, within_row: Index) -> Tile:
            return elements.at(whole, (t, *within_row))

        elements.enter(scan.body)
        elements.define(scan.index, lambda _: index)
        for x in scan.xs:
            elements.define(x.item, functools.partial(read_row, x.whole))
        done = Coordinate.of(length) - 1 - t if scan.reverse else t
        slot = Coordinate.of(tiles.apply("and", index, 1, name="slot"))
        for number, matmuls in enumerate(stages, 1):
            self.exchanges.stage(matmuls, slot, elements.indices.tile(done * len(stages) + number))
        for y in scan.ys:
            self.own.store(y.item, elements.context.layouts[y.whole], (t,))

    def compute(self, values: Iterable[Value]) -> list[Tile]:
        return [tile for value in values for tile in self.own.compute(value)]

    def declare(self, values: Iterable[Value], home: KernelScope) -> list[Tile]:
        """Declare the tiles that `values` will be read from, and return them all in one list."""
        declared = []
        for value in values:
            axes = map(axes_of, self.own.indices(value))
            tiles = [self.tiles.declare(value.dtype, x, value.name or "state", home) for x in axes]
            self.own.hold(value, tiles)
            declared += tiles
        return declared

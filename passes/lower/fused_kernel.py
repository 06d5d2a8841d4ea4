"""The kernel for a group of elementwise ops, reductions and scatters."""

from __future__ import annotations

from collections.abc import Iterable

from tritongrad.ir import Op, kernel
from tritongrad.ir.kernel import Kernel, Tile
from tritongrad.passes.lower.axes import INLINED, AxisClasses, GridMap
from tritongrad.passes.lower.coordinates import Coordinate, Index, axes_of, masks_of
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.fusion import Step
from tritongrad.passes.lower.grids import geometry
from tritongrad.passes.lower.program import PartialTile, Program


def with_views(ops: Iterable[Op]) -> list[Op]:
    """`ops`, each after the views and constants that it reads."""
    found: dict[Op, None] = {}

    def add(op: Op) -> None:
        for x in op.reads:
            if (view := x.made_by(*INLINED)) and view not in found:
                add(view)
        found[op] = None

    for op in ops:
        add(op)
    return list(found)


def fused_kernel(name: str, step: Step, host: Surroundings) -> Kernel:
    ops = [op for op in reversed(step.ops) if op.name != "scatter"]
    shape = geometry(step, host.layouts, host.architecture)
    classes = AxisClasses(with_views(ops))
    limit = host.architecture.fused_tile_limit
    fused = {result for op in ops for result in op.results}
    while True:
        program = _FusedProgram(host, classes, fused, limit, shape.programs)
        if shape.serial:
            program.store_in_turns(step, *shape.serial)
            return program.finish(name)
        program.store_all(step)
        made = program.finish(name)
        # A row that does not fit in registers is gone through in blocks, once for each reduction.
        if limit <= host.architecture.span_block or not host.architecture.shortfall(made.body):
            return made
        limit //= 2


class _FusedProgram(Program):
    def store_all(self, step: Step, running: list[PartialTile] | None = None) -> None:
        """The terms of `partial`s go to `running` instead, if that is given."""
        for op, axes in reversed(step.checks.items()):
            self.check(op, axes)
        for value, axes in reversed(step.stores.items()):
            assert value.op
            self.tiles.location = value.op.location
            if value.op.name == "scatter":
                self.scatter(value.op, axes)
            elif value.op.name == "partial":
                sink = self.store_partial if running is None else running.append
                self.partial(value.op, axes, self.host.layouts[value], (), sink)
            else:
                self.store(value, axes)

    def store_in_turns(self, step: Step, axis: int, turns: int) -> None:
        """Loop over this program's blocks of one axis, with the `partial`s in registers."""
        tiles, (extent, whole) = self.tiles, self.grid[axis]
        block, first = whole // turns, self.blocks[axis] * turns
        count = tiles.count_blocks(self.size(extent), block)
        length = tiles.tile(Coordinate(offset=turns))
        if count.terms or count.offset % turns:
            length = tiles.apply("min", tiles.tile(count + first * -1), turns)
        running: list[PartialTile] = []
        with tiles.block() as body:
            turn = tiles.within(tiles.declare(length.dtype, (), "turn", body), Coordinate() + turns)
            number = first + Coordinate.of(turn)
            self.positions[axis] = tiles.block_of(number, block, self.size(extent), "rows")
            self.store_all(step, running)
            state = [tiles.running_total(part.kind, part.tile, body) for part in running]
        tiles.place_loop(kernel.Repeat(state, body.statements, tiles.location, turn, length), body)
        for part, total in zip(running, state, strict=True):
            self.store_partial(part._replace(tile=total.final))

    def scatter(self, op: Op, axes: GridMap) -> None:
        """The result's buffer holds the table already."""
        table, rows, *indices = op.operands

        def write(index: Index, masks: list[Tile]) -> None:
            target = self.rows(table, indices, index)
            layout = self.host.layouts[op.result]
            address = self.address(layout, target, [*masks, *masks_of(index)])
            tile = self.at(rows, index)
            # Lanes that repeat both the address and the value must still add once each.
            lanes = self.tiles.expand(tile, axes_of([*index, *target]))
            self.tiles.store(address, lanes, adds=op.attrs["mode"] == "add")

        self.own_block(rows, axes, write)

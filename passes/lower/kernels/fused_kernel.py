"""The kernel for a group of straight-line ops: elementwise ones, reductions and scatters.

    %e = exp %x : f32[100, 8]
    %s = reduce %e <kind = "sum", axes = [1]> : f32[100]

becomes, for each program's block of rows:

    e = exp (load %x(rows, columns))
    s = reduce e, along columns
    store s, %s(rows)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tritongrad.ir import Op, kernel
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.ops import Trait, producer_with
from tritongrad.passes.lower.analysis.axes import AxisClasses
from tritongrad.passes.lower.fuse.fusion import Group
from tritongrad.passes.lower.fuse.grids import geometry
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.grid_program import GridProgram, PartialTile
from tritongrad.passes.lower.kernels.indexing import Coordinate
from tritongrad.passes.lower.kernels.rotations import wrap_rotations
from tritongrad.passes.lower.kernels.scatters import write_rows
from tritongrad.passes.lower.machine.model import Grid


def with_views(ops: Iterable[Op]) -> list[Op]:
    """`ops`, each after the views and constants that it reads."""
    found: dict[Op, None] = {}

    def add(op: Op) -> None:
        for x in op.reads:
            if (view := producer_with(x, Trait.VIEW, Trait.GENERATOR)) and view not in found:
                add(view)
        found[op] = None

    for op in ops:
        add(op)
    return list(found)


def fused_kernel(name: str, group: Group, context: KernelContext) -> Kernel:
    machine = context.machine
    ops = [op for op in reversed(group.ops) if op.name != "scatter"]
    shape = geometry(group, context.layouts, machine)
    all_ops = with_views(ops)
    classes = AxisClasses(all_ops, context.machine.tuning)
    fused = {result for op in ops for result in op.results}
    tile_limit = machine.tuning.fused_tile_lanes
    while True:
        program = GridProgram(context, classes, fused, tile_limit, shape.programs)
        if machine.wraps_rotations:
            wrap_rotations(program.elements, all_ops)
        if shape.serial:
            _loop_over_blocks(program, group, *shape.serial)
            return program.finish(name)
        _emit_effects(program, group, program.store_partial)
        built = program.finish(name)
        if tile_limit <= machine.tuning.span_block or not machine.exceeded_limit(built.body):
            return built
        # A row does not fit in registers. With smaller tiles each reduction loops over it.
        tile_limit //= 2


def single_op_kernel(name: str, op: Op, context: KernelContext, grid: Grid) -> Kernel:
    """A kernel for one op, whose operands and result all have layouts in `context`."""
    result, tile_limit = op.result, context.machine.tuning.fused_tile_lanes
    classes = AxisClasses([op], context.machine.tuning)
    program = GridProgram(context, classes, {result}, tile_limit, grid)
    with program.elements.tiles.emitting(op.location):
        program.store(result, {axis: axis for axis in range(result.rank)}, context.layouts[result])
    return program.finish(name)


def _emit_effects(
    program: GridProgram, group: Group, consume_partial: Callable[[PartialTile], None]
) -> None:
    """Emit the group's checks and stores, which compute all that they need."""
    layouts = program.elements.context.layouts
    for check, axes in reversed(group.checks.items()):
        program.check(check, axes)
    for value, axes in reversed(group.stores.items()):
        op = value.op
        assert op
        with program.elements.tiles.emitting(op.location):
            if op.name == "scatter":
                write_rows(program, op, axes, layouts[value])
            elif op.name == "partial":
                program.partial(op, axes, layouts[value], (), consume_partial)
            else:
                program.store(value, axes, layouts[value])


def _loop_over_blocks(program: GridProgram, group: Group, axis: int, per_program: int) -> None:
    """Give each program several blocks of one grid axis. It adds up their `partial`s in registers,
    so that there are fewer to store."""
    elements, tiles, indices = program.elements, program.elements.tiles, program.elements.indices
    extent, share = program.grid[axis]
    block, first = share // per_program, program.block_numbers[axis] * per_program
    count = indices.count_blocks(elements.size(extent), block)
    length = indices.tile(Coordinate(offset=per_program))
    if count.terms or count.offset % per_program:  # the last program may have fewer
        length = tiles.apply("min", indices.tile(count - first), per_program)
    partials: list[PartialTile] = []
    with tiles.nested_scope() as body:
        number = tiles.declare(length.dtype, (), "block", body)
        indices.assume_below(number, Coordinate(offset=per_program))
        program.move_to_block(axis, first + Coordinate.of(number), block, "rows")
        _emit_effects(program, group, partials.append)
        last = next(iter(group.stores)).op
        location = last.location if last else None
        with tiles.emitting(location):
            state = [tiles.running_total(part.kind, part.tile, body) for part in partials]
    with tiles.emitting(location):
        tiles.emit_loop(kernel.Repeat(state, body.statements, location, number, length), body)
        for part, total in zip(partials, state, strict=True):
            program.store_partial(part._replace(tile=total.final))

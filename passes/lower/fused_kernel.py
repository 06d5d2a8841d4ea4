"""The kernel for a group of elementwise ops, reductions and scatters."""

from __future__ import annotations

from collections.abc import Iterable

from tritongrad.ir import Op, Value
from tritongrad.ir.kernel import Kernel, Tile
from tritongrad.passes.lower.axes import INLINED, AxisClasses
from tritongrad.passes.lower.coordinates import Index, axes_of, masks_of
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.fusion import Step
from tritongrad.passes.lower.program import GridMap, Program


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
    assert step.shape is not None
    ops = [op for op in reversed(step.ops) if op.name != "scatter"]
    grid = host.architecture.fused_grid(
        {axis: step.shape[axis] for axis in step.grid},
        step.peak // step.programs(step.grid),
        any(op.name == "reduce" and op.operands[0].rank - 1 not in op.attrs["axes"] for op in ops),
    )
    limit = host.architecture.fused_tile_limit
    program = Program(host, AxisClasses(with_views(ops)), {op.result for op in ops}, limit, grid)
    for value, axes in reversed(step.stores.items()):
        assert value.op
        program.tiles.location = value.op.location
        if value.op.name == "scatter":
            _scatter(program, value.op, value, axes)
        else:
            program.store(value, axes)
    return program.finish(name)


def _scatter(program: Program, op: Op, result: Value, axes: GridMap) -> None:
    """The result's buffer holds the table already."""
    table, rows, *indices = op.operands

    def write(index: Index, masks: list[Tile]) -> None:
        target = program.rows(table, indices, index)
        address = program.address(program.host.layouts[result], target, [*masks, *masks_of(index)])
        tile = program.at(rows, index)
        # Lanes that repeat both the address and the value must still add once each.
        lanes = program.tiles.expand(tile, axes_of([*index, *target]))
        program.tiles.store(address, lanes, adds=op.attrs["mode"] == "add")

    program.own_block(rows, axes, write)

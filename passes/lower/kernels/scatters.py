"""A scatter inside a kernel. Its table is in memory already, so it writes only the given rows.

%sums = scatter %table, %rows, %at <mode = "add">      becomes      at = load %at(i)
                                                                    atomic_add rows, %sums(at, j)
"""

from __future__ import annotations

from tritongrad.ir import Op
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Tile
from tritongrad.passes.lower.analysis.axes import GridMap
from tritongrad.passes.lower.kernels.grid_program import GridProgram
from tritongrad.passes.lower.kernels.indexing import Index, axes_of, masks_of


def write_rows(
    program: GridProgram,
    op: Op,
    axes: GridMap,
    layout: Layout,
    prefix: Index = (),
    is_shared: bool = True,
) -> None:
    """Write this program's part of the rows, whose `axes` are given, to `layout[*prefix]`."""
    elements, tiles = program.elements, program.elements.tiles
    table, rows, *positions = op.operands

    def write(index: Index, masks: list[Tile]) -> None:
        target = elements.table_index(table, positions, index)
        address = elements.address(layout, (*prefix, *target), [*masks, *masks_of(index)])
        # Lanes that repeat both the address and the value must still add once each.
        value = tiles.expand(elements.at(rows, index), axes_of([*index, *target]))
        tiles.store(address, value, is_atomic_add=op.attrs["mode"] == "add")

    program.cover_own_block(rows, axes, write, writes_shared_memory=is_shared)

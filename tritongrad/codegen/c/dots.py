"""Prints the product of two tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tritongrad.codegen.c import steps
from tritongrad.codegen.c.nests import Nest
from tritongrad.ir.kernel import Let

if TYPE_CHECKING:
    from tritongrad.codegen.c.kernel import KernelPrinter


def register_block(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The part of a product to sum in registers: the one that loads least for each multiply."""
    blocks = [
        (m, n)
        for m in range(1, 17)
        for n in range(1, 9)
        if rows % m == vectors % n == 0 and m * n + min(m, n) + 2 <= registers
    ]
    return min(blocks, key=lambda block: (1 / block[0] + 1 / block[1], block[0]))


def print_dot(out: KernelPrinter, nest: Nest) -> None:
    """`b` is read a vector at a time, in panels as wide as a register block. `a` is broadcast."""
    (dot,) = nest.steps
    assert isinstance(dot, Let)
    strides, lanes = out.schedule.layouts.strides, out.schedule.lanes_of(nest)
    (rows, columns), depth = strides(dot.result), steps.depth(dot)
    a, b = sorted(dot.operands, key=lambda x: columns in x.axes)
    height, vectors = register_block(rows.block, columns.block // lanes, out.registers)
    sizes, width = (depth.block, columns.block, vectors), vectors * lanes
    panels, of_b = out.variable(b), strides(b)
    out.cite(dot.location)
    if of_b != {depth: width, columns: 1}:  # it is not one panel already
        packed = out.array("panels", b.dtype, b.size)
        source = panels, of_b[depth], of_b[columns]
        out.hoist(f"{out.words.call('pack', b.dtype, lanes, packed, *source, *sizes)};", b)
        panels = packed
    factors = out.variable(a), strides(a)[rows], strides(a)[depth], panels
    arguments = out.variable(dot.result), *factors, rows.block, height, *sizes
    out.line(f"{out.words.call('dot', a.dtype, lanes, *arguments)};")
    out.work += dot.result.size // lanes * depth.block

"""Prints the product of two tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tritongrad.codegen.c import steps
from tritongrad.codegen.c.nests import Nest
from tritongrad.codegen.c.values import ValuePrinter
from tritongrad.ir.kernel import Axis, Let, Load, Tile

if TYPE_CHECKING:
    from tritongrad.codegen.c.kernel import KernelPrinter

_IN_FLIGHT = 8  # multiplies that a core has under way, each of which needs a sum of its own


def register_block(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The part of a product to sum in registers. Fewer rows may be left over for a last one."""

    def time(m: int, n: int) -> float:
        """Of one step along the depth, in multiplies. Loads are nearly free beside them."""
        return max(m * n, m + n, _IN_FLIGHT) + (m + 2 * n + 2) / 8 if m else 0

    blocks = [
        (m, n)
        for m in range(1, min(rows, 16) + 1)
        for n in range(1, 9)
        if vectors % n == 0 and m * n + n + 2 <= registers
    ]
    return min(blocks, key=lambda b: (rows // b[0] * time(*b) + time(rows % b[0], b[1])) / b[1])


def print_dot(out: KernelPrinter, nest: Nest) -> None:
    """`b` is read a vector at a time, in panels as wide as a register block. `a` is broadcast."""
    (dot,) = nest.steps
    assert isinstance(dot, Let)
    lanes, depth = out.schedule.lanes_of(nest), steps.depth(dot)
    rows, columns = out.schedule.layouts.strides(dot.result)
    a, b = sorted(dot.operands, key=lambda x: columns in x.axes)
    height, vectors = register_block(rows.block, columns.block // lanes, out.registers)
    sizes, width = (depth.block, columns.block, vectors), vectors * lanes
    of_a, of_b = _strides(out, a), _strides(out, b)
    out.cite(dot.location)
    is_read_once = rows.block <= 2 * height and not out.is_invariant(b)
    if of_b[columns] == 1 and (of_b[depth] == width or is_read_once):
        panels = _start(out, b), of_b[depth], width
    else:
        packed = out.array("panels", b.dtype, b.size)
        with out.hoisted(b):
            source = _start(out, b), of_b[depth], of_b[columns]
            out.line(f"{out.words.call('pack', b.dtype, lanes, packed, *source, *sizes)};")
        panels = packed, width, width * depth.block
    factors = _start(out, a), of_a[rows], of_a[depth], *panels
    arguments = out.variable(dot.result), *factors, rows.block, height, *sizes
    out.line(f"{out.words.call('dot', a.dtype, lanes, *arguments)};")
    out.work += dot.result.size // lanes * depth.block


def _strides(out: KernelPrinter, x: Tile) -> Mapping[Axis, int]:
    definitions = out.schedule.definitions
    in_tensor = x.variable in definitions.inlined and definitions.in_tensor(x)
    return in_tensor or out.schedule.layouts.strides(x)


def _start(out: KernelPrinter, x: Tile) -> str:
    """The address of an operand's first element."""
    if x.variable not in out.schedule.definitions.inlined:
        return out.variable(x)
    load, values = out.schedule.definitions.renamed(x), ValuePrinter(out, None, 1)
    assert isinstance(load, Load)
    return values.pointer(values.in_tensor(load.address), "0")

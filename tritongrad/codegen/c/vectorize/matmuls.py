"""Plans the product of two tiles: its register block, and whether its second operand is packed."""

from __future__ import annotations

from collections.abc import Callable

from tritongrad.codegen.c.vectorize.grouping import Grouping
from tritongrad.codegen.c.vectorize.loop_nests import Blocking, Matrix, MatrixProduct, Pack
from tritongrad.ir.kernel import Axis, Let, Tile
from tritongrad.ir.kernel.ops import reduced_axis
from tritongrad.passes.lower.machine.cpu import Cpu


def plan_product(
    dot: Let, grouping: Grouping, lanes: int, cpu: Cpu, is_invariant: Callable[[Tile], bool]
) -> MatrixProduct:
    """`is_invariant` says whether a tile is the same on each iteration of a loop around `dot`."""
    definitions, depth = grouping.definitions, reduced_axis(dot)

    def matrix(x: Tile, row_axis: Axis, column_axis: Axis) -> Matrix:
        in_tensor = definitions.strides_in_tensor(x) if x.variable in definitions.inlined else None
        strides = in_tensor or grouping.vector_axes.strides(x)
        return Matrix(x, strides[row_axis], strides[column_axis])

    rows, columns = grouping.vector_axes.strides(dot.result)
    first, second = sorted(dot.operands, key=lambda x: columns in x.axes)
    a, b = matrix(first, rows, depth), matrix(second, depth, columns)
    block = register_block(rows.block, columns.block // lanes, cpu)
    blocking = Blocking(rows.block, depth.block, columns.block, lanes, *block)
    is_hardly_reused = rows.block <= 2 * blocking.block_rows and not is_invariant(second)
    if b.column_stride == 1 and (b.row_stride == blocking.block_columns or is_hardly_reused):
        return MatrixProduct(dot.result, a, b, blocking, dot.location)
    return MatrixProduct(dot.result, a, Pack(b, blocking, dot.location), blocking, dot.location)


def register_block(rows: int, vectors: int, cpu: Cpu) -> tuple[int, int]:
    """The rows and vectors of a product to sum in registers. The last block may have fewer rows."""
    in_flight = cpu.tuning.c_multiplies_in_flight

    def time(m: int, n: int) -> float:
        """The time of one step along the inner axis, in multiplies. Loads are nearly free."""
        return max(m * n, m + n, in_flight) + (m + 2 * n + 2) / 8 if m else 0

    def time_per_vector(block: tuple[int, int]) -> float:
        m, n = block
        return (rows // m * time(m, n) + time(rows % m, n)) / n

    blocks = [
        (m, n)
        for m in range(1, min(rows, 16) + 1)
        for n in range(1, 9)
        if vectors % n == 0 and m * n + n + 2 <= cpu.facts.vector_registers
    ]
    return min(blocks, key=time_per_vector)

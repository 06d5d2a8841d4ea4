"""Prints a vectorised kernel as a C function that runs one program of its grid."""

from __future__ import annotations

from typing import assert_never

from tritongrad.codegen.c.function import KernelFunction
from tritongrad.codegen.c.nest_printer import print_nest
from tritongrad.codegen.c.ops import VectorLibrary
from tritongrad.codegen.c.values import ValuePrinter
from tritongrad.codegen.c.vectorize.instructions import CBranch, CLoop, Tree
from tritongrad.codegen.c.vectorize.loop_nests import (
    LoopNest,
    MatrixProduct,
    Nest,
    Pack,
    Transpose,
    VectorKernel,
)
from tritongrad.ir.kernel import Load, Tile


def print_kernel(plan: VectorKernel, library: VectorLibrary) -> KernelFunction:
    out = KernelFunction(plan, library)
    _block(out, plan.body)
    return out


def _block(out: KernelFunction, body: Tree[Nest]) -> None:
    for s in body:
        match s:
            case LoopNest():
                print_nest(out, s)
            case Transpose():
                _transpose(out, s)
            case Pack():
                _pack(out, s)
            case MatrixProduct():
                _product(out, s)
            case CLoop():
                _loop(out, s)
            case CBranch():
                out.source_comment(s.source.location)
                headers = f"if ({out.variable(s.source.condition)})", "else"
                for header, branch in zip(headers, s.bodies, strict=True):
                    with out.braces(header):
                        _block(out, branch)
            case _:
                assert_never(s)


def _loop(out: KernelFunction, loop: CLoop[Nest]) -> None:
    source = loop.source
    out.source_comment(source.location)
    if source.index and source.length:
        i, length = out.variable(source.index), out.variable(source.length)
        if source.reverse:
            header = f"for ({i} = {length} - 1; {i} >= 0; {i}--)"
        else:
            header = f"for ({i} = 0; {i} < {length}; {i}++)"
    else:
        header = f"while ({out.variable(source.state[0].current)})"
    with out.braces(header):
        _block(out, loop.body)
        if loop.work_per_poll is not None:
            out.line(f"if (interrupted(thread, {loop.work_per_poll})) return;")


def _transpose(out: KernelFunction, copy: Transpose) -> None:
    """The last two axes are swapped by `pack`, with one panel that is as wide as the matrix."""
    tile, old = copy.source, out.nests.vector_axes.strides(copy.source)
    *outer, rows, columns = copy.strides
    target = out.array_of(copy)
    counters = {axis: out.fresh("i") for axis in outer}
    loops = "".join(f"for (i64 {i} = 0; {i} < {a.block}; {i}++) " for a, i in counters.items())
    to, start = (
        array + "".join(f" + {i} * {strides[axis]}" for axis, i in counters.items())
        for array, strides in ((target, copy.strides), (out.variable(tile), old))
    )
    shape = old[columns], rows.block, columns.block, columns.block // copy.lanes
    out.line(f"{loops}{out.library.call('pack', tile.dtype, copy.lanes, to, start, 1, *shape)};")


def _pack(out: KernelFunction, pack: Pack) -> None:
    (tile, *strides), sizes = pack.source, pack.blocking
    out.source_comment(pack.location)
    arguments = out.array_of(pack), _first_element(out, tile), *strides
    shape = sizes.depth, sizes.columns, sizes.block_vectors
    out.line(f"{out.library.call('pack', tile.dtype, sizes.lanes, *arguments, *shape)};")


def _product(out: KernelFunction, product: MatrixProduct) -> None:
    a, b, sizes = product.a, product.b, product.blocking
    out.source_comment(product.location)
    # The first panel of b, the distance between its rows, and the distance to the next panel.
    if isinstance(b, Pack):
        panels = out.array_of(b), sizes.block_columns, sizes.block_columns * sizes.depth
    else:
        panels = _first_element(out, b.tile), b.row_stride, sizes.block_columns
    factors = _first_element(out, a.tile), a.row_stride, a.column_stride, *panels
    shape = sizes.rows, sizes.block_rows, sizes.depth, sizes.columns, sizes.block_vectors
    arguments = out.variable(product.result), *factors, *shape
    out.line(f"{out.library.call('dot', a.tile.dtype, sizes.lanes, *arguments)};")


def _first_element(out: KernelFunction, tile: Tile) -> str:
    """The address of a matrix: its array or, if its load is inlined, a place in its tensor."""
    if tile.variable not in out.nests.definitions.inlined:
        return out.variable(tile)
    load = out.nests.definitions.renamed(tile)
    assert isinstance(load, Load)
    scalars = ValuePrinter(out, LoopNest([], has_axes=False), {}, {})
    return scalars.pointer(scalars.in_tensor(load.address))

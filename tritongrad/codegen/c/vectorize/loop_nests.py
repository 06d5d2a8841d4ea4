"""A vectorised kernel, as data. Every choice has been made, so that the printers make none."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tritongrad.codegen.c.vectorize.definitions import Definitions
from tritongrad.codegen.c.vectorize.instructions import Instruction, Tree
from tritongrad.codegen.c.vectorize.vector_axes import VectorAxes
from tritongrad.ir import Location
from tritongrad.ir.kernel import Address, Axis, Kernel, Let, Tile, Variable


@dataclass(eq=False)
class Transpose:
    """Copies a tile to an array in which `vector_axis` is last."""

    source: Tile
    vector_axis: Axis
    lanes: int
    strides: Mapping[Axis, int]  # of the copy, outermost first


class Segment(NamedTuple):
    """A stretch of a nest's innermost loop."""

    vectors: int
    known_masks: Mapping[Tile, bool]  # each has this value in every lane of the stretch


@dataclass(eq=False)
class LoopNest:
    instructions: Sequence[Instruction]
    has_axes: bool  # if not, it computes scalars
    vector_axis: Axis | None = None
    lanes: int = 1
    loops: Sequence[Axis] = ()  # outermost first. An axis that takes one step has no loop.
    segments: Sequence[Segment] = ()  # of the loop along the vector axis, if there is one
    # Conditions that usually have these values. The segments count on that, so a test goes before
    # them, and a loop that counts on nothing runs if the test fails.
    expected_masks: Mapping[Tile, bool] = field(default_factory=dict)
    transposed: Mapping[Tile, Transpose] = field(default_factory=dict)  # to read from their copies
    prefetches: Sequence[Address] = ()
    # The reductions along the vector axis. Each keeps one vector for each of its results, whose
    # lanes are combined once the nest has ended.
    lane_totals: Sequence[Let] = ()
    register_totals: Sequence[Let] = ()  # the reductions over the innermost loop


class Matrix(NamedTuple):
    """An operand of a `dot`, in its array, or in its tensor if its load is inlined."""

    tile: Tile
    row_stride: int
    column_stride: int


class Blocking(NamedTuple):
    """The sizes of a matrix product, and of the block of its result that is summed in registers."""

    rows: int
    depth: int
    columns: int
    lanes: int
    block_rows: int
    block_vectors: int

    @property
    def block_columns(self) -> int:
        return self.block_vectors * self.lanes


@dataclass(eq=False)
class Pack:
    """Copies the second operand of a product to contiguous panels, each one block wide."""

    source: Matrix
    blocking: Blocking
    location: Location | None


@dataclass(eq=False)
class MatrixProduct:
    """`b` is read a vector at a time, and each element of `a` is broadcast."""

    result: Tile
    a: Matrix
    b: Matrix | Pack
    blocking: Blocking
    location: Location | None


Nest: TypeAlias = LoopNest | Transpose | Pack | MatrixProduct


@dataclass(frozen=True)
class VectorKernel:
    source: Kernel
    body: Tree[Nest]
    definitions: Definitions  # which tiles are recomputed by their readers, and how
    vector_axes: VectorAxes  # the strides of each array
    stored: Collection[Variable]  # the tiles that need an array
    work: int  # vector operations in one program, roughly. 0 keeps all programs on one thread.

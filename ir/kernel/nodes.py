"""The nodes of the kernel IR.

A kernel is launched as a grid of programs, and each program computes on tiles: small arrays whose
axes have names. Operands line up by axis name, and a tile that lacks an axis is broadcast along it.

An axis has as many lanes as suit the machine, which may be more than the tensor has elements. The
extra lanes are padding. They hold garbage, so every memory access and reduction must mask them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from tritongrad.ir.dims import Dim
from tritongrad.ir.nodes import Location, Value


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis of tiles. It covers an axis of a tensor, `block` elements at a time."""

    block: int  # the number of lanes
    order: int  # a tile sorts its axes by this, unless an operand dictates another order
    extent: int | None  # the size of the tensor's axis, or None if that is symbolic

    @property
    def is_padded(self) -> bool:
        """Whether some lanes may lie past the end of the tensor's axis."""
        return not self.extent or self.extent % self.block != 0


@dataclass(eq=False)
class Variable:
    """An SSA variable of a kernel."""

    dtype: torch.dtype
    name: str = ""  # a hint for printers; need not be unique


class Tile(NamedTuple):
    """A use of a variable, with names for its axes.

    Two uses of one variable may name its axes differently. That moves no data.
    """

    variable: Variable
    axes: tuple[Axis, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.variable.dtype

    @property
    def size(self) -> int:
        return math.prod(axis.block for axis in self.axes)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def joint_axes(tiles: Sequence[Tile]) -> tuple[Axis, ...]:
    """The axes that `tiles` broadcast to. If one tile has them all, they keep that tile's order."""
    axes = {axis for tile in tiles for axis in tile.axes}
    complete = (tile.axes for tile in tiles if len(tile.axes) == len(axes))
    return next(complete, tuple(sorted(axes, key=lambda axis: axis.order)))


class Address(NamedTuple):
    """`buffer[offset + sum(tile * stride)]`, in the lanes where every mask is true."""

    buffer: Value
    terms: tuple[tuple[Tile, int], ...]  # (tile, stride)
    offset: int
    masks: tuple[Tile, ...]

    @property
    def tiles(self) -> list[Tile]:
        return [*(tile for tile, _ in self.terms), *self.masks]

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes of the terms and masks, with the largest stride first."""
        terms = sorted(self.terms, key=lambda term: -abs(term[1]))
        tiles = [*(tile for tile, _ in terms), *self.masks]
        return tuple(dict.fromkeys(axis for tile in tiles for axis in tile.axes))


class State(NamedTuple):
    """A tile that a loop carries. All four parts have the same axes."""

    init: Tile
    current: Tile  # defined in the body
    next: Tile
    final: Tile  # defined after the loop


@dataclass
class Let:
    """Computes a tile, with no side effect. `ops.RULES` lists the ops."""

    result: Tile
    op: str
    operands: Sequence[Tile]
    attrs: Mapping[str, Any]
    location: Location | None


@dataclass
class Load:
    """Reads a tile from memory. Lanes that are masked off are zero.

    A buffer of bools may also be read as uint8.
    """

    result: Tile
    address: Address
    location: Location | None


@dataclass
class Store:
    address: Address
    value: Tile
    is_atomic_add: bool
    location: Location | None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The store is done once for each lane of these."""
        return tuple(dict.fromkeys([*self.address.axes, *self.value.axes]))


@dataclass
class Assert:
    """Fails the launch unless `condition` is true in every lane."""

    condition: Tile
    message: str  # see ir/check_errors.py
    location: Location | None


@dataclass
class Barrier:
    """Every thread of this program finishes the memory accesses before it, and then goes on."""

    location: Location | None = None


@dataclass(kw_only=True)
class GridBarrier(Barrier):
    """The same for all programs of the grid together. Only a cooperative kernel has one."""

    number: Tile  # of this barrier, among all that the launch passes. The first is 1.


@dataclass
class Repeat:
    """A counted loop or, with no `index` and `length`, one that runs while `state[0]` is true."""

    state: Sequence[State]
    body: list[Statement]
    location: Location | None
    index: Tile | None = None
    length: Tile | None = None
    reverse: bool = False
    stages: int = 1  # a hint for pipelining: the loads of this many iterations may be in flight
    unrolled: int = 1  # another hint: so many copies of the body then count as one iteration


@dataclass
class Branch:
    """Runs one of two bodies, and defines `results` as the tiles that this body yields."""

    condition: Tile  # a scalar
    results: Sequence[Tile]
    bodies: Sequence[list[Statement]]  # if true, and if false
    yields: Sequence[Sequence[Tile]]
    location: Location | None


Statement: TypeAlias = Let | Load | Store | Assert | Barrier | Repeat | Branch


class Cooperation(NamedTuple):
    """What the programs of a cooperative kernel share. They must all be on the device at once."""

    programs: int  # the most that a launch may have
    counter: Value  # a scratch buffer that counts arrivals at grid barriers. A launch zeroes it.
    # The scratch buffers that one program writes and another reads. Each has two slots, which are
    # used in turn, so a program may write the next while others still read the last.
    exchanged: Sequence[Value]


@dataclass
class Kernel:
    """A launch passes the `buffers`, and then the `scalars`."""

    name: str
    buffers: Sequence[Value]
    scalars: Mapping[Variable, Dim]  # each integer parameter, and the size that the host passes
    grid: Sequence[tuple[Dim, int]]  # (extent, block): one program for each combination of blocks
    body: list[Statement]
    warps: int
    scratch: Sequence[Value] = ()  # the buffers that no other kernel uses
    stop_flag: Value | None = None  # the buffer through which the host can end the `while` loops
    # A split reduction stores one partial result for each block of some axes of the grid. This maps
    # the symbolic number of those results to the axes, so that the host can compute it.
    parts: Mapping[Value, Sequence[tuple[Dim, int]]] = field(default_factory=dict)
    cooperation: Cooperation | None = None
    is_by_thread: bool = False  # whether the last axis of its tiles has one lane for each thread
    registers: int | None = None  # a hint: a thread may as well use so many


def blocks(statement: Statement) -> Sequence[list[Statement]]:
    """The bodies that are nested directly in a statement."""
    if isinstance(statement, Repeat):
        return [statement.body]
    return statement.bodies if isinstance(statement, Branch) else []


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """The statements of `body` and all those nested in them, in program order."""
    for statement in body:
        yield statement
        for block in blocks(statement):
            yield from walk(block)


def defines(statement: Statement) -> Sequence[Tile]:
    """The tiles that a statement itself defines, apart from a loop's index."""
    match statement:
        case Let() | Load():
            return [statement.result]
        case Repeat():
            return [tile for state in statement.state for tile in (state.current, state.final)]
    return statement.results if isinstance(statement, Branch) else []


def reads(statement: Statement) -> list[Tile]:
    """The tiles that a statement itself reads, not counting the statements nested in it."""
    match statement:
        case Let():
            return list(statement.operands)
        case Load():
            return statement.address.tiles
        case Store():
            return [*statement.address.tiles, statement.value]
        case Assert():
            return [statement.condition]
        case GridBarrier():
            return [statement.number]
        case Repeat():
            bound = [statement.length] if statement.length else []
            return [*bound, *(tile for s in statement.state for tile in (s.init, s.next))]
        case Branch():
            return [statement.condition, *(tile for tiles in statement.yields for tile in tiles)]
    return []

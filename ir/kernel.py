"""The kernel IR: one program of a grid, computing on tiles over named axes.

Operands line up by axis name, and a tile that lacks an axis is the same all along it. Tiles are
padded to suit the machine. Padded lanes hold garbage, so every access and reduction is masked.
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
    block: int
    order: int  # where it goes among a tile's axes


@dataclass(eq=False)
class Variable:
    dtype: torch.dtype
    name: str = ""


class Tile(NamedTuple):
    """A variable with names for its axes. Giving them other names is free."""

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
    """All the axes of `tiles`. If one tile has them all, they keep its order."""
    axes = {axis for tile in tiles for axis in tile.axes}
    complete = (tile.axes for tile in tiles if len(tile.axes) == len(axes))
    return next(complete, tuple(sorted(axes, key=lambda axis: axis.order)))


class Address(NamedTuple):
    """`buffer[offset + sum(tile * stride)]`, in the lanes where every mask holds."""

    buffer: Value
    terms: tuple[tuple[Tile, int], ...]
    offset: int
    masks: tuple[Tile, ...]

    @property
    def tiles(self) -> list[Tile]:
        return [*(tile for tile, _ in self.terms), *self.masks]

    @property
    def axes(self) -> tuple[Axis, ...]:
        """In the order of memory."""
        terms = sorted(self.terms, key=lambda term: -abs(term[1]))
        tiles = [*(tile for tile, _ in terms), *self.masks]
        return tuple(dict.fromkeys(axis for tile in tiles for axis in tile.axes))


class State(NamedTuple):
    """A tile that a loop carries. `init` and `next` have the axes of `current`."""

    init: Tile
    current: Tile
    next: Tile
    final: Tile


@dataclass
class Let:
    """`op` is an elementwise op of the tensor IR, or else constant, program_id, arange,
    expand, take, reduce, dot, round_to_tf32 or may_go_on.

    A `quot` or `rem` with `is_position` has no negative dividend in a lane that counts.
    `may_go_on` takes a trip's number, and is false once it has seen its `flag` set.
    """

    result: Tile
    op: str
    operands: Sequence[Tile]
    attrs: Mapping[str, Any]
    location: Location | None


@dataclass
class Load:
    result: Tile
    address: Address
    location: Location | None


@dataclass
class Store:
    address: Address
    value: Tile
    adds: bool  # atomically
    location: Location | None


@dataclass
class Assert:
    condition: Tile
    message: str
    location: Location | None


@dataclass
class Barrier:
    """Orders this program's memory accesses."""

    location: Location | None = None


@dataclass
class Repeat:
    """Counts `index` through `length` trips or, with neither, runs while `state[0]` is true."""

    state: Sequence[State]
    body: list[Statement]
    location: Location | None
    index: Tile | None = None
    length: Tile | None = None
    reverse: bool = False
    stages: int = 1  # a hint: the loads of this many trips may be in flight


@dataclass
class Branch:
    condition: Tile
    results: Sequence[Tile]
    bodies: Sequence[list[Statement]]  # if true, and if false
    yields: Sequence[Sequence[Tile]]
    location: Location | None


Statement: TypeAlias = Let | Load | Store | Assert | Barrier | Repeat | Branch


@dataclass
class Kernel:
    name: str
    buffers: Sequence[Value]
    scalars: Mapping[Variable, Dim]  # integer arguments, which the host computes
    grid: Sequence[tuple[Dim, int]]  # (extent, block): one program for each combination of blocks
    body: list[Statement]
    warps: int
    scratch: Sequence[Value] = field(default_factory=list)  # the buffers that only it uses
    stop_flag: Value | None = None  # the buffer through which the host can end its `while` loops


def blocks(statement: Statement) -> Sequence[list[Statement]]:
    if isinstance(statement, Repeat):
        return [statement.body]
    return statement.bodies if isinstance(statement, Branch) else []


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for block in blocks(statement):
            yield from walk(block)


def reads(statement: Statement) -> list[Tile]:
    """The tiles that a statement itself reads, not counting those nested in it."""
    match statement:
        case Let():
            return list(statement.operands)
        case Load():
            return statement.address.tiles
        case Store():
            return [*statement.address.tiles, statement.value]
        case Assert():
            return [statement.condition]
        case Repeat():
            bound = [statement.length] if statement.length else []
            return [*bound, *(tile for s in statement.state for tile in (s.init, s.next))]
        case Branch():
            return [statement.condition, *(tile for tiles in statement.yields for tile in tiles)]
    return []

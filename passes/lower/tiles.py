"""Builds kernel IR. Each pure statement is made once, and as far out of the loops as it can go."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tritongrad.ir import Dim, Location, Value, kernel
from tritongrad.ir.kernel import Address, Axis, Statement, Tile, Variable, joint_axes
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.ops import COMPARISONS
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.architecture import Architecture

COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@dataclass(eq=False)
class Block:
    """The kernel's body, or that of a loop or branch in it."""

    depth: int
    statements: list[Statement] = field(default_factory=list)
    needs: set[Block] = field(default_factory=set)  # the blocks that its statements read from
    is_open: bool = True


class TileBuilder:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.root = Block(0)
        self.open = [self.root]
        self.floor = self.root  # nothing is hoisted past this block
        self.location: Location | None = None
        self.rank = 0  # where in the source the value being computed comes
        self.scalars: dict[Variable, Dim] = {}
        self._homes: dict[Variable, Block] = {}
        self._made: dict[Hashable, tuple[Variable, list[int]]] = {}
        self.from_narrow_loads: set[Variable] = set()  # elementwise in a load of under 64 bits
        self._ranks: dict[int, int] = {}  # by the id of a statement
        self._orders = itertools.count()

    def axis(self, block: int) -> Axis:
        return Axis(block, next(self._orders))

    def declare(self, dtype: torch.dtype, axes: Sequence[Axis], name: str, home: Block) -> Tile:
        variable = Variable(dtype, name)
        self._homes[variable] = home
        return Tile(variable, tuple(axes))

    def is_visible(self, tile: Tile) -> bool:
        return self._homes[tile.variable].is_open

    def homes(self, tiles: Iterable[Tile]) -> set[Block]:
        return {self._homes[tile.variable] for tile in tiles}

    def place(self, statement: Statement, *within: Block) -> Block:
        """Append `statement` to the outermost block that has its operands and is `within` these."""
        assert id(statement) not in self._ranks, "a statement has one place"
        needs = self.homes(kernel.reads(statement)) | {self.floor, *within}
        needs = {block for block in needs if block.is_open}
        home = max(needs, key=lambda block: block.depth)
        home.statements.append(statement)
        home.needs |= needs
        self._ranks[id(statement)] = self.rank
        return home

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        self.open.append(block := Block(len(self.open)))
        yield block
        self.open.pop().is_open = False

    def _once(
        self,
        what: Hashable,
        operands: Sequence[Tile],
        statement: kernel.Let | kernel.Load,
        *within: Block,
    ) -> Tile:
        """The result of `statement`, or of an earlier one that differs only in its axes' names."""
        result = statement.result
        axes = list(dict.fromkeys(a for tile in (*operands, result) for a in tile.axes))
        pattern = tuple((tile.variable, *map(axes.index, tile.axes)) for tile in operands)
        kept = frozenset((axes.index(axis), axis.block) for axis in result.axes)
        key = what, result.dtype, pattern, kept
        if key not in self._made or not self._homes[self._made[key][0]].is_open:
            self._homes[result.variable] = self.place(statement, *within)
            self._made[key] = result.variable, [axes.index(axis) for axis in result.axes]
            if isinstance(statement, kernel.Load):
                is_narrow = result.dtype.itemsize < 8
            else:
                is_narrow = statement.op != "dot" and any(
                    x.variable in self.from_narrow_loads for x in operands
                )
            if is_narrow:
                self.from_narrow_loads.add(result.variable)
        variable, positions = self._made[key]
        return Tile(variable, tuple(axes[position] for position in positions))

    def let(
        self,
        op: str,
        operands: Sequence[Tile],
        dtype: torch.dtype,
        axes: Sequence[Axis] | None = None,
        name: str = "",
        **attrs: Any,
    ) -> Tile:
        result = Tile(Variable(dtype, name), joint_axes(operands) if axes is None else tuple(axes))
        statement = kernel.Let(result, op, operands, attrs, self.location)
        floor = self.floor
        self.floor = floor if operands else self.root
        result = self._once((op, repr(attrs)), operands, statement)
        self.floor = floor
        return result

    def load(self, address: Address, *within: Block, version: Hashable = None) -> Tile:
        """Loads of different `version`s are never merged: memory changed between them."""
        result = Tile(Variable(address.buffer.dtype), address.axes)
        what = version, address.buffer, address.offset, tuple(stride for _, stride in address.terms)
        return self._once(what, address.tiles, kernel.Load(result, address, self.location), *within)

    def store(self, address: Address, value: Tile, *, adds: bool = False) -> None:
        self.place(kernel.Store(address, value, adds, self.location), self.open[-1])

    def constant(self, value: Scalar, dtype: torch.dtype) -> Tile:
        return self.cast(self.let("constant", [], compute_dtype(dtype), value=value), dtype)

    def argument(self, dim: Dim, name: str) -> Tile:
        """An integer that the host passes in."""
        variable = next((v for v, known in self.scalars.items() if known == dim), None)
        if variable is None:
            variable = self.declare(torch.int64, (), name, self.root).variable
            self.scalars[variable] = dim
        return Tile(variable)

    def cast(self, x: Tile, dtype: torch.dtype) -> Tile:
        if x.dtype == dtype:
            return x
        if torch.float32 not in (x.dtype, dtype) and (_is_half(x.dtype) or _is_half(dtype)):
            return self.cast(self.cast(x, torch.float32), dtype)
        if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            # Out of range it wraps, as in torch. A GPU's direct conversion would saturate.
            wide = torch.int64 if dtype == torch.uint8 else torch.int32
            return self.cast(self.cast(x, wide), dtype)
        return (
            self.apply("ne", x, 0) if dtype == torch.bool else self.let("cast", [x], dtype, x.axes)
        )

    def apply(self, op: str, *operands: Tile | Scalar, name: str = "") -> Tile:
        """Elementwise arithmetic. Half types compute in float32 and are rounded, as in torch."""
        dtype = next(x.dtype for x in operands if isinstance(x, Tile))
        wide = compute_dtype(dtype)
        tiles = [
            self.cast(x, wide) if isinstance(x, Tile) else self.constant(x, wide) for x in operands
        ]
        if op in COMPARISONS:
            return self.let(op, tiles, torch.bool, name=name)
        return self.cast(self.let(op, tiles, wide, name=name), dtype)

    def select(self, condition: Tile, if_true: Tile, if_false: Tile | Scalar) -> Tile:
        other = if_false if isinstance(if_false, Tile) else self.constant(if_false, if_true.dtype)
        return self.let("select", [condition, if_true, other], if_true.dtype)

    def masked(self, masks: Iterable[Tile], x: Tile, otherwise: Scalar) -> Tile:
        for mask in masks:
            x = self.select(mask, x, otherwise)
        return x

    def expand(self, x: Tile, axes: Sequence[Axis]) -> Tile:
        """`x` with exactly these axes, in this order."""
        if x.axes == tuple(axes):
            return x
        order = tuple(axes.index(axis) for axis in x.axes)
        return self.let("expand", [x], x.dtype, axes, order=order)

    def reduce(self, kind: str, x: Tile, axis: Axis) -> Tile:
        if axis not in x.axes:
            x = self.expand(x, (*x.axes, axis))
        kept = [other for other in x.axes if other is not axis]
        return self.let("reduce", [x], x.dtype, kept, kind=kind, position=x.axes.index(axis))

    def finish(self) -> tuple[list[Statement], list[Value]]:
        """The kernel's body without what nothing reads, and the buffers that it touches."""
        body = self._in_source_order(_sweep(self.root.statements, set()))
        accesses = (s for s in kernel.walk(body) if isinstance(s, kernel.Load | kernel.Store))
        return body, list(dict.fromkeys(access.address.buffer for access in accesses))

    def _in_source_order(self, body: list[Statement]) -> list[Statement]:
        """Statements were made on demand. Sort those between two loops, branches or barriers."""
        keys: dict[int, tuple[int, float]] = {}
        ready: dict[Variable, tuple[int, float]] = {}
        section = 0
        for statement in body:
            is_fixed = not isinstance(
                statement, kernel.Let | kernel.Load | kernel.Assert | kernel.Store
            )
            rank = (
                math.inf
                if is_fixed or isinstance(statement, kernel.Store)
                else self._ranks[id(statement)]
            )
            operands = (ready.get(tile.variable, (0, 0)) for tile in kernel.reads(statement))
            keys[id(statement)] = max([(section, rank), *operands])
            if isinstance(statement, kernel.Let | kernel.Load):
                ready[statement.result.variable] = keys[id(statement)]
            section += is_fixed
            for block in kernel.blocks(statement):
                block[:] = self._in_source_order(block)
        return sorted(body, key=lambda statement: keys[id(statement)])


def _is_half(dtype: torch.dtype) -> bool:
    return compute_dtype(dtype) != dtype


def identity(kind: str, dtype: torch.dtype) -> Scalar:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.is_floating_point:
        return -math.inf if kind == "max" else math.inf
    return torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max


def _sweep(body: list[Statement], needed: set[Variable]) -> list[Statement]:
    kept = []
    for statement in reversed(body):
        if (
            isinstance(statement, kernel.Let | kernel.Load)
            and statement.result.variable not in needed
        ):
            continue
        needed.update(tile.variable for tile in kernel.reads(statement))
        for block in kernel.blocks(statement):
            block[:] = _sweep(block, needed)
        kept.append(statement)
    return kept[::-1]

"""A kernel's statements as C sees them: loop state is assigned, and indices are recomputed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tritongrad.ir import Location, kernel
from tritongrad.ir.kernel import Axis, Let, Load, Tile, Variable


@dataclass
class Assign:
    """Sets the state of a loop, or the result of a branch."""

    result: Tile
    value: Tile
    location: Location | None = None


Step: TypeAlias = Let | Load | kernel.Store | kernel.Assert | Assign
# A term of an address: a tile, the position along an axis, or with None the lane of the vector.
Index: TypeAlias = Tile | Axis | None


def with_assignments(body: Sequence[kernel.Statement]) -> list[Any]:
    """`body`, with what its loops and branches carry spelled as `Assign`s."""
    return _assigning(body, {x.variable for s in kernel.walk(body) for x in kernel.reads(s)})


def _assigning(body: Sequence[kernel.Statement], used: set[Variable]) -> list[Any]:
    steps: list[Any] = []
    for s in body:
        if isinstance(s, kernel.Repeat):
            # All of the next state is read before any is written: one part may be another's value.
            nexts = [Tile(Variable(x.next.dtype, "next"), x.current.axes) for x in s.state]
            held = {x.current.variable for x in s.state}
            inner = _assigning(s.body, used)
            for x, following in zip(s.state, nexts, strict=True):
                if x.next == x.current:
                    continue
                if x.next.variable in held:
                    inner.insert(0, _copy(following, x.next))
                inner.append(Assign(x.current, following if x.next.variable in held else x.next))
            steps += [Assign(x.current, x.init) for x in s.state]
            steps.append(dataclasses.replace(s, body=inner))
            steps += [_copy(x.final, x.current) for x in s.state if x.final.variable in used]
        elif isinstance(s, kernel.Branch):
            bodies: list[Any] = [
                [*_assigning(branch, used), *map(Assign, s.results, values)]
                for branch, values in zip(s.bodies, s.yields, strict=True)
            ]
            steps.append(dataclasses.replace(s, bodies=bodies))
        else:
            steps.append(s)
    return steps


def _copy(result: Tile, source: Tile) -> Let:
    return Let(result, "copy", [source], {}, None)


def walk(body: Sequence[Any], loops: int = 0) -> Iterator[tuple[Step, int]]:
    """Every step, and the number of loops around it."""
    for s in body:
        if isinstance(s, Step):
            yield s, loops
        for block in kernel.blocks(s):
            yield from walk(block, loops + isinstance(s, kernel.Repeat))


def reads(step: Step) -> list[Tile]:
    return [step.value] if isinstance(step, Assign) else kernel.reads(step)


def is_op(step: Step, *names: str) -> bool:
    return isinstance(step, Let) and step.op in names


def space(step: Step) -> tuple[Axis, ...]:
    """The axes that a step loops over."""
    match step:
        case kernel.Store():
            return tuple(dict.fromkeys([*step.address.axes, *step.value.axes]))
        case kernel.Assert():
            return step.condition.axes
        case Let(op="reduce"):
            return step.operands[0].axes
    return step.result.axes


def depth(dot: Step) -> Axis:
    """The axis that a dot sums over."""
    return next(axis for axis in reads(dot)[0].axes if axis not in space(dot))


def taken(take: Let) -> tuple[Tile, dict[Axis, Tile], Sequence[Tile]]:
    """The tile that a `take` reads, the index for each of the axes that it picks, and its masks."""
    tile, *rest = take.operands
    axes = [tile.axes[position] for position in take.attrs["positions"]]
    return tile, dict(zip(axes, rest, strict=False)), rest[len(axes) :]


def size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.block for axis in axes)


class Definitions:
    """Where each tile comes from. Those in `inlined` have no array: each reader recomputes them."""

    def __init__(self, body: Sequence[Any]) -> None:
        self.of: dict[Variable, Let | Load] = {}
        self.inlined: set[Variable] = set()
        for step, _ in walk(body):
            if isinstance(step, Let | Load):
                self.of[step.result.variable] = step
            if isinstance(step, Let) and self._is_trivial(step):
                self.inlined.add(step.result.variable)

    def _is_trivial(self, let: Let) -> bool:
        """Constants, and arithmetic on positions."""
        if not let.result.axes:
            return let.op == "constant"
        is_cheap = let.op == "expand" or not (
            let.op in ("hash", "reduce", "take")
            or any(x.dtype.is_floating_point for x in (let.result, *let.operands))
        )
        return is_cheap and all(x.variable in self.inlined or not x.axes for x in let.operands)

    def renamed(self, tile: Tile) -> Let | Load:
        """The definition of `tile`, in the names that `tile` gives its axes."""
        step = self.of[tile.variable]
        names = dict(zip(step.result.axes, tile.axes, strict=True))

        def rename(x: Tile) -> Tile:
            return Tile(x.variable, tuple(names[axis] for axis in x.axes))

        if isinstance(step, Let):
            return dataclasses.replace(step, result=tile, operands=[*map(rename, step.operands)])
        terms = tuple((rename(x), stride) for x, stride in step.address.terms)
        address = step.address._replace(terms=terms, masks=tuple(map(rename, step.address.masks)))
        return dataclasses.replace(step, result=tile, address=address)

    def sources(self, tiles: Sequence[Tile]) -> list[Tile]:
        """`tiles`, and all that recomputing the inlined ones among them reads."""
        found, pending = dict.fromkeys(tiles), list(tiles)
        while pending:
            if (tile := pending.pop()).variable in self.inlined:
                fresh = [x for x in reads(self.renamed(tile)) if x not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
        return list(found)

    def constant(self, tile: Tile) -> Any:
        step = self.of.get(tile.variable)
        return step.attrs["value"] if isinstance(step, Let) and step.op == "constant" else None

    def stride(self, terms: Sequence[tuple[Index, int]], axis: Axis, lanes: int) -> int | None:
        """The distance between neighbours in a vector along `axis`, if that is a constant."""
        total = 0
        for tile, stride in terms:
            if (slope := self.slope(tile, axis, lanes)) is None:
                return None
            total += slope * stride
        return total

    def slope(self, tile: Index, axis: Axis | None, lanes: int) -> int | None:
        """How much an index grows from one lane of a vector to the next."""
        if not isinstance(tile, Tile):
            return int(tile is None or tile is axis)
        if not axis or axis not in tile.axes:
            return 0
        let = self.renamed(tile) if tile.variable in self.inlined else None
        if not isinstance(let, Let) or tile.dtype.itemsize < 4:
            return None
        slopes: list[Any] = [self.slope(x, axis, lanes) for x in let.operands]
        numbers = [self.constant(x) for x in let.operands]
        if None in slopes:
            return None
        match let.op, *numbers:
            case ("arange",):
                return 1
            case ("cast" | "expand" | "add", *_):
                return int(sum(slopes))
            case ("mul", int(factor), _) | ("mul", _, int(factor)):
                return int(sum(slopes) * factor)
            case ("quot" | "rem", _, int(divisor)) if slopes[0] == 1:
                # A reshape. No vector straddles a multiple of the divisor.
                if divisor % lanes == self._factor(let.operands[0], axis, lanes) % lanes == 0:
                    return int(let.op == "rem")
        return None if any(slopes) else 0

    def _factor(self, tile: Tile, axis: Axis, lanes: int) -> int:
        """A number that divides the first lane of each of `tile`'s vectors."""
        step = self.of.get(tile.variable)
        if not isinstance(step, Let) or step.op not in ("constant", "arange", "add", "mul", "cast"):
            return 1
        if step.op == "constant":
            return int(step.attrs["value"]) if not tile.dtype.is_floating_point else 1
        if step.op == "arange":
            return lanes if axis in tile.axes else 1
        factors = [self._factor(x, axis, lanes) for x in reads(self.renamed(tile))]
        return math.gcd(*factors) if step.op == "add" else math.prod(factors)

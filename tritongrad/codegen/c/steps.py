"""A kernel's statements as C sees them, with loop state as assignments."""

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


def row_major(axes: Sequence[Axis]) -> dict[Axis, int]:
    return {axis: size(axes[i + 1 :]) for i, axis in enumerate(axes)}


def size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.block for axis in axes)

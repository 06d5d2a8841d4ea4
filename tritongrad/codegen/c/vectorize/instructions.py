"""A kernel's statements in the form that C needs: loops and branches assign to their variables.

h = for t, carrying c = h0:                  c = h0
  n = add c, x                 becomes       for t:
  yield n                                      n = add c, x
                                               c = n
                                             h = copy c
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from tritongrad.ir import Location, kernel
from tritongrad.ir.kernel import Assert, Axis, Barrier, Let, Load, Store, Tile, Variable

Leaf = TypeVar("Leaf")


@dataclass
class Assign:
    """Sets the state of a loop, or the result of a branch."""

    result: Tile
    value: Tile
    location: Location | None = None


Instruction: TypeAlias = Let | Load | Store | Assert | Assign


@dataclass(eq=False)
class CLoop(Generic[Leaf]):
    """A loop of the kernel. Its state is assigned in its body, so `source.state` is not used."""

    source: kernel.Repeat
    body: Tree[Leaf]
    # If set, the loop looks for Ctrl-C and for failed checks, and counts this much work each time.
    work_per_poll: int | None = None


@dataclass(eq=False)
class CBranch(Generic[Leaf]):
    source: kernel.Branch
    bodies: Sequence[Tree[Leaf]]


# Each step of vectorisation keeps the loops and branches, and makes other leaves between them.
Tree: TypeAlias = list[Leaf | CLoop[Leaf] | CBranch[Leaf]]
Instructions: TypeAlias = Tree[Instruction | Barrier]

# What a stride multiplies: a tile, the position along an axis, or for None the lane of the vector.
IndexTerm: TypeAlias = Tile | Axis | None


def with_assignments(body: Sequence[kernel.Statement]) -> Instructions:
    return _assigning(body, {x.variable for s in kernel.walk(body) for x in kernel.reads(s)})


def _assigning(body: Sequence[kernel.Statement], used: set[Variable]) -> Instructions:
    result: Instructions = []
    for s in body:
        if isinstance(s, kernel.Repeat):
            result += [Assign(x.current, x.init) for x in s.state]
            result.append(CLoop(s, _loop_body(s, used)))
            result += [_copy(x.final, x.current) for x in s.state if x.final.variable in used]
        elif isinstance(s, kernel.Branch):
            bodies: list[Instructions] = [
                [*_assigning(branch, used), *map(Assign, s.results, values)]
                for branch, values in zip(s.bodies, s.yields, strict=True)
            ]
            result.append(CBranch(s, bodies))
        else:
            result.append(s)
    return result


def _loop_body(loop: kernel.Repeat, used: set[Variable]) -> Instructions:
    """State that is set from other state reads a copy, made before anything is assigned."""
    body, currents = _assigning(loop.body, used), {x.current.variable for x in loop.state}
    for x in loop.state:
        if x.next == x.current:
            continue
        value = x.next
        if value.variable in currents:
            value = Tile(Variable(x.next.dtype, "next"), x.current.axes)
            body.insert(0, _copy(value, x.next))
        body.append(Assign(x.current, value))
    return body


def _copy(result: Tile, source: Tile) -> Let:
    return Let(result, "copy", [source], {}, None)


def walk(body: Instructions, loop_depth: int = 0) -> Iterator[tuple[Instruction, int]]:
    """Every instruction, and the number of loops around it."""
    for s in body:
        if isinstance(s, CLoop):
            yield from walk(s.body, loop_depth + 1)
        elif isinstance(s, CBranch):
            for branch in s.bodies:
                yield from walk(branch, loop_depth)
        elif not isinstance(s, Barrier):
            yield s, loop_depth


def reads(instruction: Instruction) -> list[Tile]:
    return [instruction.value] if isinstance(instruction, Assign) else kernel.reads(instruction)


def is_op(instruction: Instruction, *names: str) -> bool:
    return isinstance(instruction, Let) and instruction.op in names


def iteration_space(instruction: Instruction) -> tuple[Axis, ...]:
    """The axes that an instruction loops over, not counting the inner axis of a `dot`."""
    match instruction:
        case Store():
            return instruction.axes
        case Assert():
            return instruction.condition.axes
        case Let(op="reduce"):
            return instruction.operands[0].axes
    return instruction.result.axes


def row_major(axes: Sequence[Axis]) -> dict[Axis, int]:
    return {axis: count_lanes(axes[i + 1 :]) for i, axis in enumerate(axes)}


def count_lanes(axes: Sequence[Axis]) -> int:
    return math.prod(axis.block for axis in axes)

"""Finds the faults that leave a kernel well typed and give a wrong number: a missing mask, a
missing barrier, and an access outside its buffer.

Each search takes a kernel whose scoping and types are right, and yields the statements at fault.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir import dims
from tritongrad.ir.kernel.nodes import (
    Assert,
    Axis,
    Barrier,
    Branch,
    GridBarrier,
    Kernel,
    Let,
    Load,
    Repeat,
    Statement,
    Store,
    Tile,
    Variable,
)
from tritongrad.ir.kernel.ops import COMBINE, INDEX_DTYPES, reduced_axis
from tritongrad.ir.nodes import Value


class Hazard(NamedTuple):
    statement: Statement
    cause: str


# Masks

# If the operands of these hold a reduction's identity in their padding, so does the result.
_KEEPS_IDENTITY = {*COMBINE.values(), "cast", "expand", "round_to_tf32", "reduce", "dot"}


def missing_masks(kernel: Kernel) -> Iterator[Hazard]:
    """The accesses, reductions and assertions that would use the padding of an axis.

    An access needs a mask that varies along each padded axis. A reduction or an assertion needs its
    operand's padding replaced by a constant, as in `select mask, x, 0`. Whether the mask has the
    right bound is not checked here.
    """
    return _Padding().block(kernel.body)


class _Padding:
    def __init__(self) -> None:
        self.constants: set[Variable] = set()
        # For a variable, the positions of the axes whose padding has been replaced by a constant.
        self.filled: dict[Variable, list[int]] = {}

    def filled_axes(self, tile: Tile) -> set[Axis]:
        return {tile.axes[position] for position in self.filled.get(tile.variable, ())}

    def fill(self, tile: Tile, axes: set[Axis]) -> None:
        self.filled[tile.variable] = [i for i, axis in enumerate(tile.axes) if axis in axes]

    def block(self, body: Sequence[Statement]) -> Iterator[Hazard]:
        for s in body:
            match s:
                case Let():
                    if s.op in ("reduce", "dot") and self.reduces_padding(s):
                        yield Hazard(s, "this op reduces over padding that no mask has replaced")
                    self.let(s)
                case Load() | Store():
                    masked = {axis for mask in s.address.masks for axis in mask.axes}
                    axes = s.result.axes if isinstance(s, Load) else s.axes
                    if any(axis.is_padded and axis not in masked for axis in axes):
                        yield Hazard(s, "this access has no mask for a padded axis")
                case Assert(condition):
                    filled = self.filled_axes(condition)
                    if any(axis.is_padded and axis not in filled for axis in condition.axes):
                        yield Hazard(s, "this assertion tests padding that no mask has replaced")
                case Repeat():
                    yield from self.repeat(s)
                case Branch():
                    for branch in s.bodies:
                        yield from self.block(branch)

    def reduces_padding(self, let: Let) -> bool:
        axis = reduced_axis(let)
        return axis.is_padded and any(axis not in self.filled_axes(x) for x in let.operands)

    def let(self, let: Let) -> None:
        passes_on = let.op in ("cast", "expand") and let.operands[0].variable in self.constants
        if let.op == "constant" or passes_on:
            self.constants.add(let.result.variable)
        elif let.op == "select" and let.operands[2].variable in self.constants:
            mask, x, _ = let.operands
            self.fill(let.result, {*mask.axes} | self.filled_axes(x))
        elif let.op in _KEEPS_IDENTITY and any(x.variable in self.filled for x in let.operands):
            axes = {axis for x in let.operands for axis in x.axes}
            for x in let.operands:
                axes -= {*x.axes} - self.filled_axes(x)
            self.fill(let.result, axes)

    def repeat(self, loop: Repeat) -> Iterator[Hazard]:
        """A running total starts as a constant, and is filled wherever its terms are."""
        totals = [state for state in loop.state if state.init.variable in self.constants]
        for state in totals:
            self.fill(state.current, {*state.current.axes})
        yield from self.block(loop.body)
        for state in totals:
            self.fill(state.final, self.filled_axes(state.next))


# Barriers


def missing_barriers(kernel: Kernel) -> Iterator[Hazard]:
    """The accesses to scratch memory that may race with another thread of the same program.

    Which thread holds which lane is up to the target. So a barrier must separate a store from every
    load of the same buffer, whichever comes first, also from one iteration to the next.

    What programs exchange needs a grid barrier after each store. It needs none after a load, as the
    next store goes to the buffer's other slot.
    """
    if not kernel.scratch:
        return
    scratch, hazards = set(kernel.scratch), list[Hazard]()
    exchanged = set(kernel.cooperation.exchanged if kernel.cooperation else ())

    def visit(
        body: Sequence[Statement], pending: frozenset[tuple[type, Value]]
    ) -> frozenset[tuple[type, Value]]:
        """Maps the accesses since the last barrier before `body` to those after it."""
        for s in body:
            match s:
                case GridBarrier():
                    pending = frozenset()
                case Barrier():
                    pending = frozenset(x for x in pending if x[1] in exchanged)
                case Load() if (buffer := s.address.buffer) in exchanged:
                    if (Store, buffer) in pending:
                        cause = "this reads what other programs stored, with no grid barrier since"
                        hazards.append(Hazard(s, cause))
                case Load() | Store() if (buffer := s.address.buffer) in scratch:
                    if isinstance(s, Load) and (Store, buffer) in pending:
                        cause = "this reads scratch memory with no barrier since it was stored"
                        hazards.append(Hazard(s, cause))
                    elif isinstance(s, Store) and (Load, buffer) in pending:
                        cause = "this overwrites scratch memory with no barrier since it was read"
                        hazards.append(Hazard(s, cause))
                    pending |= {(type(s), buffer)}
                case Repeat():  # the body may run no times, or again after its own end
                    while not (after := visit(s.body, pending)) <= pending:
                        pending |= after
                case Branch():
                    pending = visit(s.bodies[0], pending) | visit(s.bodies[1], pending)
        return pending

    visit(kernel.body, frozenset())
    yield from hazards


# Bounds

_INDEX_ARITHMETIC: dict[str, Callable[..., int | None]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "eq", "lt", "le")},
    **{
        "and": operator.and_,
        "min": min,
        "cast": int,
        "expand": int,
        "reshape": int,
        "shr": operator.rshift,
    },
    "quot": lambda a, b: a // b if a >= 0 < b else None,
    "rem": lambda a, b: a % b if a >= 0 < b else None,
}


def stray_accesses(kernel: Kernel, lengths: Mapping[Value, int]) -> Iterator[Hazard]:
    """The accesses that are outside their buffers at a corner of the launch.

    A corner is the first or the last lane, in the first or the last iteration of the first or the
    last program. That is where a shifted read without its mask goes astray. An address or a mask
    that depends on data, or on a symbolic size, is not checked.
    """
    counts = [dims.cdiv(n, block) if isinstance(n, int) else None for n, block in kernel.grid]
    if 0 not in counts:
        programs = None if None in counts else math.prod(filter(None, counts))
        # The last lane of the last program is often padding, so its first lane is tried too.
        for corner in ((_first, _first), (_last, _last), (_last, _first)):
            yield from _Corner(kernel, lengths, programs, *corner).block(kernel.body)


def _first(count: int) -> int:
    return 0


def _last(count: int) -> int:
    return count - 1


class _Corner:
    """Evaluates a kernel's index arithmetic in one lane."""

    def __init__(
        self,
        kernel: Kernel,
        lengths: Mapping[Value, int],
        programs: int | None,
        choose_block: Callable[[int], int],
        choose_lane: Callable[[int], int],
    ) -> None:
        """`choose_block` chooses the program, and the iteration of each loop."""
        self.lengths, self.choose_block, self.choose_lane = lengths, choose_block, choose_lane
        self.program = None if programs is None else choose_block(programs)
        self.known = {x: dim for x, dim in kernel.scalars.items() if isinstance(dim, int)}

    def set(self, tile: Tile, value: int | None) -> None:
        if value is not None:
            self.known[tile.variable] = value

    def block(self, body: Sequence[Statement]) -> Iterator[Hazard]:
        """The bodies of a branch are left out, since its condition may keep them in bounds."""
        for s in body:
            if isinstance(s, Let):
                if not s.result.dtype.is_floating_point:
                    self.set(s.result, self.evaluate(s))
            elif isinstance(s, Load | Store):
                yield from self.access(s)
            elif isinstance(s, Repeat):
                count = self.known.get(s.length.variable) if s.length else None
                if s.index and count:
                    self.set(s.index, self.choose_block(count))
                if count is None or count > 0:
                    yield from self.block(s.body)

    def evaluate(self, let: Let) -> int | None:
        match let.op:
            case "constant":
                return int(let.attrs["value"])
            case "arange":
                return self.choose_lane(let.result.axes[0].block)
            case "program_id":
                return self.program
        operands = [self.known.get(x.variable) for x in let.operands]
        if let.op not in _INDEX_ARITHMETIC or None in operands:
            return None
        value = _INDEX_ARITHMETIC[let.op](*operands)
        if value is None or let.result.dtype not in (torch.bool, *INDEX_DTYPES):
            return None
        wraps = let.result.dtype != torch.bool and abs(value) > torch.iinfo(let.result.dtype).max
        return None if wraps else value

    def access(self, s: Load | Store) -> Iterator[Hazard]:
        address, known = s.address, self.known
        length = self.lengths.get(address.buffer)
        if not length or not all(known.get(mask.variable) for mask in address.masks):
            return
        if all(tile.variable in known for tile, _ in address.terms):
            index = address.offset + sum(known[x.variable] * stride for x, stride in address.terms)
            if not 0 <= index < length:
                cause = f"this access reaches element {index} of a buffer of {length}, with no mask"
                yield Hazard(s, cause)

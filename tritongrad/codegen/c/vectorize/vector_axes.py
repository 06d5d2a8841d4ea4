"""Chooses the axis that each instruction is vectorised along. Its array has that axis last.

    x = load buffer(i + 64 * j)          becomes          x, y and s along i, where x is contiguous
    y = exp x
    s = reduce y, along j

Instructions that pass a tile on elementwise form a class, and share one choice. Then each class in
turn takes the axis that is cheapest, given the choices of the others.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from networkx.utils import UnionFind

from tritongrad.codegen.c.vectorize.definitions import Definitions
from tritongrad.codegen.c.vectorize.instructions import (
    Instruction,
    Instructions,
    count_lanes,
    is_op,
    iteration_space,
    reads,
    row_major,
    walk,
)
from tritongrad.ir.kernel import Assert, Axis, Let, Load, Store, Tile
from tritongrad.ir.kernel.ops import reduced_axis, take_operands
from tritongrad.passes.lower.machine.cpu import Cpu

_ASSUMED_TRIP_COUNT = 32
_ROUNDS = 3


def lanes_along(axis: Axis, most: int) -> int:
    """The width of the vectors, which must divide the axis. Two lanes of many are not worth it."""
    lanes = math.gcd(axis.block, most)
    return lanes if lanes >= min(4, most) else 1


def _key(instruction: Instruction) -> Hashable:
    """All the assignments to one variable have the same key, and so the same layout."""
    if isinstance(instruction, Store | Assert):
        return id(instruction)
    return instruction.result.variable


class VectorAxes:
    def __init__(self, body: Instructions, definitions: Definitions, cpu: Cpu) -> None:
        self._definitions, self._tuning = definitions, cpu.tuning
        self._vector_width = cpu.facts.vector_width
        weighted = [
            (s, _ASSUMED_TRIP_COUNT**loop_depth)
            for s, loop_depth in walk(body)
            if iteration_space(s) and _key(s) not in definitions.inlined
        ]
        self._writers = {
            s.result.variable: s for s, _ in weighted if not isinstance(s, Store | Assert)
        }
        self._classes = UnionFind()
        for s, _ in weighted:
            for x in self._arrays_read(s):
                if self._flows_into(x, s):
                    self._classes.union(x.variable, _key(s))
        self._reader_counts = Counter(
            (x, self._class_of(s)) for s, _ in weighted for x in self._arrays_read(s)
        )
        self._chosen: dict[Hashable, Axis] = {}
        candidates: dict[Hashable, Sequence[Axis]] = {}
        affected: dict[Hashable, list[tuple[Instruction, int]]] = defaultdict(list)
        for s, weight in weighted:
            own = self._class_of(s)
            candidates.setdefault(own, iteration_space(s)[::-1])
            self._chosen[own] = candidates[own][0]
            for other in {own, *(self._classes[x.variable] for x in self._arrays_read(s))}:
                affected[other].append((s, weight))
        for own, axes in [*candidates.items()] * _ROUNDS:
            if len(axes) > 1:
                costs = [self._cost_with(own, axis, affected[own]) for axis in axes]
                self._chosen[own] = axes[costs.index(min(costs))]

    def of(self, instruction: Instruction) -> Axis | None:
        """The vector axis of an instruction, or None if it computes a scalar."""
        return self._chosen[self._class_of(instruction)] if iteration_space(instruction) else None

    def strides(self, tile: Tile) -> dict[Axis, int]:
        """The strides of the array that holds `tile`, outermost first."""
        order = list(range(len(tile.axes)))
        if order:
            writer = self._writers[tile.variable]
            last = self.of(writer)
            order.sort(key=lambda position: writer.result.axes[position] is last)
        return row_major([tile.axes[position] for position in order])

    def is_strided(self, x: Tile, reader: Instruction) -> bool:
        """Whether the lanes of the vectors that `reader` takes from the array of `x` are apart."""
        inlined = self._definitions.inlined
        if not x.axes or x.variable in inlined or _key(reader) in inlined:
            return False
        axis = self.of(reader)
        return any(a is axis and stride != 1 for a, stride in self.strides(x).items())

    def needs_transpose(self, x: Tile, reader: Instruction) -> bool:
        """Whether that read is strided, and transposing whole vectors beats reading each lane."""
        if x.dtype not in (torch.float32, torch.float64) or not self.is_strided(x, reader):
            return False
        *_, innermost = self.strides(x)
        return innermost.block >= self._vector_width

    def _class_of(self, instruction: Instruction) -> Hashable:
        own: Hashable = self._classes[_key(instruction)]
        return own

    def _arrays_read(self, instruction: Instruction) -> list[Tile]:
        inlined = self._definitions.inlined
        return [x for x in reads(instruction) if x.axes and x.variable not in inlined]

    def _flows_into(self, x: Tile, reader: Instruction) -> bool:
        """Loads, stores and `expand` are where a layout may change, so they join no classes."""
        writer = self._writers[x.variable]
        is_same = {*iteration_space(writer)} == {*x.axes} == {*iteration_space(reader)}
        may_change = (
            isinstance(writer, Load) or isinstance(reader, Store) or is_op(reader, "expand")
        )
        return is_same and writer.result == x and not may_change

    def _cost_with(
        self, own: Hashable, axis: Axis, affected: Sequence[tuple[Instruction, int]]
    ) -> float:
        self._chosen[own] = axis
        return sum(self._cost(s) * weight for s, weight in affected)

    def _cost(self, s: Instruction) -> float:
        """In vector operations. The readers of a transposed copy share its cost."""
        own, size = self._class_of(s), count_lanes(iteration_space(s))
        axis, tuning = self._chosen[own], self._tuning
        lanes = lanes_along(axis, self._vector_width)
        strided_reads = sum(
            tuning.c_transposed_share / self._reader_counts[x, own]
            if self.needs_transpose(x, s)
            else 1
            for x in self._arrays_read(s)
            if self.is_strided(x, s)
        )
        if isinstance(s, Load | Store):
            if self._definitions.stride(s.address.terms, axis, lanes) != 1:
                strided_reads += 1
        elif isinstance(s, Let) and s.op == "take":
            source, indices, _ = take_operands(s)
            terms = [(indices.get(a, a), stride) for a, stride in self.strides(source).items()]
            strided_reads = 0 if self._definitions.stride(terms, axis, lanes) == 1 else 1
        elif isinstance(s, Let) and s.op == "dot":  # it packs an operand, from any layout
            return size / lanes * reduced_axis(s).block + strided_reads
        cost = size / lanes + strided_reads * size * tuning.c_strided_element_cost
        if isinstance(s, Let) and s.op == "reduce" and axis not in s.result.axes:
            cost += size / axis.block * tuning.c_horizontal_total_cost
        return cost

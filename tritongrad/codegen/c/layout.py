"""Chooses the axis that each step is vectorised along. Its result is stored with that axis last.

Ops that hand a tile on elementwise share one choice. Each such group then takes, in turn, the
axis that is cheapest given the choices of the others.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from networkx.utils import UnionFind

from tritongrad.codegen.c import steps
from tritongrad.codegen.c.definitions import Definitions
from tritongrad.codegen.c.steps import Step
from tritongrad.ir.kernel import Assert, Axis, Let, Load, Store, Tile, Variable

# Costs, in vector operations.
_STRIDED_ELEMENT = 1.5
_TRANSPOSED = 0.4  # of that, shared by the readers in one group
_HORIZONTAL_TOTAL = 3
_TRIPS = 32
_ROUNDS = 3


def lanes_along(axis: Axis, most: int) -> int:
    """Vectors divide their axis evenly. Two lanes of a wide vector are not worth having."""
    lanes = math.gcd(axis.block, most)
    return lanes if lanes >= min(4, most) else 1


def _key(step: Step) -> Hashable:
    return id(step) if isinstance(step, Store | Assert) else step.result.variable


class Layouts:
    def __init__(self, body: Sequence[Any], definitions: Definitions, lanes: int) -> None:
        self.definitions, self.lanes = definitions, lanes
        found = [
            (step, _TRIPS**depth)
            for step, depth in steps.walk(body)
            if steps.space(step) and _key(step) not in definitions.inlined
        ]
        self._writers: dict[Any, Step] = {_key(step): step for step, _ in found}
        self._groups = UnionFind()
        for step, _ in found:
            for x in self._arrays(step):
                if self._flows_into(x, step):
                    self._groups.union(x.variable, _key(step))
        self._readers = Counter(
            (x, self._groups[_key(step)]) for step, _ in found for x in self._arrays(step)
        )
        self._axis: dict[Hashable, Axis] = {}
        candidates: dict[Hashable, Sequence[Axis]] = {}
        affected: dict[Hashable, list[tuple[Step, int]]] = defaultdict(list)
        for step, weight in found:
            own = self._groups[_key(step)]
            candidates.setdefault(own, steps.space(step)[::-1])
            self._axis[own] = candidates[own][0]
            for group in {own, *(self._groups[x.variable] for x in self._arrays(step))}:
                affected[group].append((step, weight))
        for group, axes in [*candidates.items()] * _ROUNDS:
            if len(axes) > 1:
                costs = [self._cost_with(group, axis, affected[group]) for axis in axes]
                self._axis[group] = axes[costs.index(min(costs))]

    def vector_axis(self, step: Step) -> Axis | None:
        return self._axis[self._groups[_key(step)]] if steps.space(step) else None

    def strides(self, tile: Tile) -> dict[Axis, int]:
        """Those of `tile`'s array, outermost first."""
        order = list(range(len(tile.axes)))
        if order:
            writer: Any = self._writers[tile.variable]
            last = self.vector_axis(writer)
            order.sort(key=lambda position: writer.result.axes[position] is last)
        return steps.row_major([tile.axes[position] for position in order])

    def is_across(self, x: Tile, reader: Step) -> bool:
        """Whether the lanes of the vectors that `reader` takes from `x` are apart."""
        if (
            not x.axes
            or x.variable in self.definitions.inlined
            or _key(reader) in self.definitions.inlined
        ):
            return False
        axis = self.vector_axis(reader)
        return any(a is axis and stride != 1 for a, stride in self.strides(x).items())

    def is_transposed(self, x: Tile, reader: Step) -> bool:
        """Whether they are, and shuffling whole vectors of `x` beats reading each element."""
        is_float = x.dtype in (torch.float32, torch.float64)
        return is_float and self.is_across(x, reader) and [*self.strides(x)][-1].block >= self.lanes

    def _arrays(self, step: Step) -> list[Tile]:
        inlined: set[Variable] = self.definitions.inlined
        return [x for x in steps.reads(step) if x.axes and x.variable not in inlined]

    def _flows_into(self, x: Tile, step: Step) -> bool:
        writer: Any = self._writers[x.variable]
        is_same = {*steps.space(writer)} == {*x.axes} == {*steps.space(step)}
        is_free = isinstance(writer, Load) or isinstance(step, Store) or steps.is_op(step, "expand")
        return is_same and writer.result == x and not is_free

    def _cost_with(self, group: Hashable, axis: Axis, users: Sequence[tuple[Step, int]]) -> float:
        self._axis[group] = axis
        return sum(self._cost(step) * weight for step, weight in users)

    def _cost(self, step: Step) -> float:
        axis, size = self.vector_axis(step), steps.size(steps.space(step))
        assert axis
        lanes = lanes_along(axis, self.lanes)
        group = self._groups[_key(step)]
        across = [x for x in self._arrays(step) if self.is_across(x, step)]
        strided = sum(
            _TRANSPOSED / self._readers[x, group] if self.is_transposed(x, step) else 1
            for x in across
        )
        if isinstance(step, Load | Store):
            strided += self.definitions.stride(step.address.terms, axis, lanes) != 1
        elif isinstance(step, Let) and step.op == "take":
            tile, indices, _ = steps.taken(step)
            terms = [(indices.get(a, a), stride) for a, stride in self.strides(tile).items()]
            strided = self.definitions.stride(terms, axis, lanes) != 1
        cost = size / lanes + strided * size * _STRIDED_ELEMENT
        if steps.is_op(step, "dot"):  # it packs an operand, from any layout
            return size / lanes * steps.depth(step).block + strided
        if isinstance(step, Let) and step.op == "reduce" and axis not in step.result.axes:
            cost += size / axis.block * _HORIZONTAL_TOTAL
        return cost

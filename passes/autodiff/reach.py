"""Which inputs a value's gradient reaches on every run, and which on some.

    y = x * w if p else x + b.detach()     surely reaches x, may reach w, and never reaches b

A set of inputs is an integer, with a bit for each parameter's position. Inside a loop each carry
has a further bit, so a body is visited once however many trips it makes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Loop, Op, Value
from tritongrad.ir.derivatives import gradient_edges
from tritongrad.ir.flow import Edges
from tritongrad.ir.types import is_differentiable


class Reach(NamedTuple):
    surely: int = 0
    maybe: int = 0  # includes `surely`

    @property
    def doubtful(self) -> int:
        return self.maybe & ~self.surely

    def both(self, other: Reach) -> Reach:
        """Of a value that is computed from two."""
        return Reach(self.surely | other.surely, self.maybe | other.maybe)

    def either(self, other: Reach) -> Reach:
        """Of a value that is one of two."""
        return Reach(self.surely & other.surely, self.maybe | other.maybe)


def bits(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


def members(mask: int) -> Iterator[int]:
    """The inverse of `bits`, in increasing order."""
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


class Reaches:
    """The `Reach` of each value of a function, among the parameters at `wrt`."""

    def __init__(
        self,
        function: Function,
        wrt: Iterable[int],
        edges: Edges = gradient_edges,
        tells_new: bool = False,
    ) -> None:
        """With `tells_new`, the bit after the parameters' says that a value is none of them."""
        self._found = {function.params[i]: Reach(1 << i, 1 << i) for i in wrt}
        self.edges, self.new = edges, tells_new << len(function.params)
        self._new = Reach(self.new, self.new)
        self._positions = itertools.count(len(function.params) + 1)
        self.carries: dict[int, Value] = {}  # by the position of their bit
        self._block(function.ops)

    def __getitem__(self, value: Value) -> Reach:
        return self._found.get(value) or Reach()

    def _block(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if isinstance(op, Loop):
                self._loop(op)
            elif op.name in ("cond", "recompute"):
                for region in op.regions:
                    self._block(region.ops)
                for result, *choices in zip(
                    op.results, *(r.results for r in op.regions), strict=True
                ):
                    self._found[result] = functools.reduce(Reach.either, (self[x] for x in choices))
            else:
                self._found.update(dict.fromkeys(op.results, self._new))
                for source, target in self.edges(op):
                    self._found[target] = self[target].both(self[source])

    def _loop(self, loop: Loop) -> None:
        positions = {}
        for i, carry in enumerate(loop.carries):
            if is_differentiable(carry.current.dtype):
                position = next(self._positions)
                positions[position], self.carries[position] = i, carry.current
                self._found[carry.current] = Reach(1 << position, 1 << position)
        self._found.update({x.item: self[x.whole].both(self._new) for x in loop.xs})
        self._block(loop.body.ops)
        own = bits(positions)

        def on_trip(value: Value, state: Sequence[Reach]) -> Reach:
            surely, maybe = self[value]
            for position in members(maybe & own):
                carried = state[positions[position]]
                surely |= carried.surely if surely >> position & 1 else 0
                maybe |= carried.maybe
            return Reach(surely & ~own, maybe & ~own)

        # The reaches of the loop's results after 0, 1, 2... trips, until they come round again.
        state = (*(self[carry.init] for carry in loop.carries), *(self._new for _ in loop.ys))
        trips: dict[tuple[Reach, ...], int] = {}
        while state not in trips:
            trips[state] = len(trips)
            stacks = zip(loop.ys, state[len(loop.carries) :], strict=True)
            state = (
                *(on_trip(carry.next, state) for carry in loop.carries),
                *(so_far.both(on_trip(y.item, state)) for y, so_far in stacks),
            )
        outcomes, start = list(trips), trips[state]
        if isinstance(loop.trips, int):
            cycled = start + (loop.trips - start) % (len(outcomes) - start)
            outcomes = [outcomes[loop.trips if loop.trips < start else cycled]]
        elif loop.count and loop.carries[0].init.constant:  # a while that starts for certain
            outcomes = outcomes[min(start, 1) :]
        for result, *choices in zip(loop.results[bool(loop.count) :], *outcomes, strict=True):
            self._found[result] = functools.reduce(Reach.either, choices)

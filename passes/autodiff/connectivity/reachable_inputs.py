"""A static analysis of which inputs a value's gradient reaches on every run, and which on some.

    y = x * w if p else x + b.detach()        surely reaches x, may reach w, and never reaches b

A set of inputs is a bit mask, with a bit for the position of each parameter. Inside a loop each
carry has a further bit, so that a body is visited once, whatever its trip count.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Loop, Op, Value
from tritongrad.ir.analysis.dataflow import Edges
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.types import is_differentiable


class Reach(NamedTuple):
    """The inputs that one value's gradient reaches, as two bit masks."""

    surely: int = 0
    maybe: int = 0  # includes `surely`

    @property
    def uncertain(self) -> int:
        return self.maybe & ~self.surely

    def both(self, other: Reach) -> Reach:
        """The reach of a value that is computed from two values."""
        return Reach(self.surely | other.surely, self.maybe | other.maybe)

    def either(self, other: Reach) -> Reach:
        """The reach of a value that is one of two values."""
        return Reach(self.surely & other.surely, self.maybe | other.maybe)


def bit_mask(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


def members(mask: int) -> Iterator[int]:
    """The positions of the bits that are set, in increasing order."""
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


class ReachAnalysis:
    """The `Reach` of each value of a function, among the parameters at `wrt`."""

    def __init__(
        self,
        function: Function,
        wrt: Iterable[int],
        edges: Edges = gradient_edges,
        marks_computed: bool = False,
    ) -> None:
        """marks_computed: use the bit after the parameters' to say that an op has computed a value.

        A value without that bit is a parameter that loops and branches have passed on unchanged.
        """
        self.edges = edges
        self.computed_bit = 1 << len(function.params) if marks_computed else 0
        self.carries: dict[int, Value] = {}  # by the position of their bit
        self._found = {function.params[i]: Reach(1 << i, 1 << i) for i in wrt}
        self._computed = Reach(self.computed_bit, self.computed_bit)
        self._free_bits = itertools.count(len(function.params) + 1)
        self._block(function.ops)

    def __getitem__(self, value: Value) -> Reach:
        return self._found.get(value) or Reach()

    def _block(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if isinstance(op, Loop):
                self._loop(op)
            elif has_trait(op, Trait.YIELDS):
                for region in op.regions:
                    self._block(region.ops)
                yielded = (region.results for region in op.regions)
                for result, *choices in zip(op.results, *yielded, strict=True):
                    self._found[result] = functools.reduce(Reach.either, (self[x] for x in choices))
            else:
                self._found.update(dict.fromkeys(op.results, self._computed))
                for source, target in self.edges(op):
                    self._found[target] = self[target].both(self[source])

    def _loop(self, loop: Loop) -> None:
        carry_of_bit = {}
        for i, carry in enumerate(loop.carries):
            if is_differentiable(carry.current.dtype):
                bit = next(self._free_bits)
                carry_of_bit[bit], self.carries[bit] = i, carry.current
                self._found[carry.current] = Reach(1 << bit, 1 << bit)
        self._found.update({x.item: self[x.whole].both(self._computed) for x in loop.xs})
        self._block(loop.body.ops)
        own = bit_mask(carry_of_bit)

        def substituted(value: Value, state: Sequence[Reach]) -> Reach:
            """The reach of `value` in an iteration whose carries have the reaches in `state`."""
            surely, maybe = self[value]
            for bit in members(maybe & own):
                carried = state[carry_of_bit[bit]]
                surely |= carried.surely if surely >> bit & 1 else 0
                maybe |= carried.maybe
            return Reach(surely & ~own, maybe & ~own)

        # The reaches of the loop's results after 0, 1, 2, ... iterations, until they repeat.
        state = (*(self[carry.init] for carry in loop.carries), *(self._computed for _ in loop.ys))
        first_seen: dict[tuple[Reach, ...], int] = {}
        while state not in first_seen:
            first_seen[state] = len(first_seen)
            stacks = zip(loop.ys, state[len(loop.carries) :], strict=True)
            state = (
                *(substituted(carry.next, state) for carry in loop.carries),
                *(so_far.both(substituted(y.item, state)) for y, so_far in stacks),
            )
        outcomes, cycle_start = list(first_seen), first_seen[state]
        if isinstance(loop.trips, int):
            in_cycle = cycle_start + (loop.trips - cycle_start) % (len(outcomes) - cycle_start)
            outcomes = [outcomes[loop.trips if loop.trips < cycle_start else in_cycle]]
        elif loop.count and loop.carries[0].init.constant:  # a `while` that runs at least once
            outcomes = outcomes[min(cycle_start, 1) :]
        results = [x for x in loop.results if x is not loop.count]
        for result, *choices in zip(results, *outcomes, strict=True):
            self._found[result] = functools.reduce(Reach.either, choices)

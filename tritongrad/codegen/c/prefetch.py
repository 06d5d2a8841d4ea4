"""Has each trip of a loop fetch what the next one will read and write.

The hardware does not follow a loop's many short runs. And a fetch is hidden only by arithmetic
beside it, so each goes to the busiest nest that has its axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tritongrad.codegen.c import steps
from tritongrad.codegen.c.definitions import Definitions
from tritongrad.codegen.c.nests import Nest, written
from tritongrad.ir.kernel import Address, Load, Repeat, Store, Tile
from tritongrad.ir.recursion import deep
from tritongrad.passes.lower.coordinates import Coordinate

_LINE = 16  # elements
_STILL = Coordinate()


def add_prefetches(loop: Repeat, definitions: Definitions) -> None:
    """`loop` has been scheduled."""
    body: Sequence[Any] = loop.body
    nests = [s for s in body if isinstance(s, Nest) and not s.is_dot]
    homes = {address: nest for nest in nests[::-1] for address in _accesses(nest, definitions)}
    by_masks = sorted(homes, key=lambda address: -len(address.masks))
    plainest = {address.buffer: len(address.masks) for address in by_masks}
    rate = _rates(loop, definitions)
    for address, home in homes.items():
        rates = [x * stride for tile, stride in address.terms if (x := rate(tile))]
        drift = sum(rates, _STILL) * (-1 if loop.reverse else 1)
        is_far = len(rates) == len(address.terms) and (drift.terms or abs(drift.offset) >= _LINE)
        is_neighbour = len(address.masks) > plainest[address.buffer]  # in a stencil
        if not is_far or is_neighbour:
            continue
        needed = {x.variable for x in definitions.sources([tile for tile, _ in address.terms])}
        ready = [n for n in nests if needed.isdisjoint(written(body[body.index(n) :]))]
        alike = (
            n for n in ready if n.vector_axis is home.vector_axis and {*n.axes} == {*home.axes}
        )
        if busiest := max(alike, key=lambda nest: nest.cost, default=None):
            terms, offset = (*address.terms, *drift.terms), address.offset + drift.offset
            busiest.prefetches.append(Address(address.buffer, terms, offset, ()))


def _accesses(nest: Nest, definitions: Definitions) -> Iterator[Address]:
    for step in nest.with_inlined(definitions):
        if isinstance(step, Load | Store) and {*step.address.axes} == {*nest.axes} != set():
            yield step.address


def _rates(loop: Repeat, definitions: Definitions) -> Callable[[Tile], Coordinate | None]:
    """How much an index grows with the loop's counter, if that is the same on every trip."""
    inside = set(written([loop]))

    @functools.cache
    @deep
    def rate(tile: Tile) -> Coordinate | None:
        step = definitions.of.get(tile.variable)
        if step is None or tile.dtype.is_floating_point:
            return None if step else Coordinate(offset=int(tile == loop.index))
        operands = steps.reads(step)
        rates: list[Coordinate] = [x for x in map(rate, operands) if x]
        if len(rates) < len(operands):
            return None
        if steps.is_op(step, "add", "cast", "expand") or all(x == _STILL for x in rates):
            return sum(rates, _STILL)
        for moving, factor in zip(rates, operands[::-1], strict=True):
            if not steps.is_op(step, "mul") or factor.axes or factor.variable in inside:
                continue
            if (number := definitions.constant(factor)) is not None:
                return moving * int(number)
            if not moving.terms:
                return Coordinate.of(factor) * moving.offset
        return None

    return rate

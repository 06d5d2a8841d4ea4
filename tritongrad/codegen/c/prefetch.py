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

_MIN_DRIFT = 16  # elements: a cache line


def add_prefetches(loop: Repeat, definitions: Definitions) -> None:
    """`loop` has been scheduled."""
    body: Sequence[Any] = loop.body
    nests = [s for s in body if isinstance(s, Nest) and not s.is_dot]
    homes = {address: nest for nest in nests[::-1] for address in _accesses(nest, definitions)}
    by_masks = sorted(homes, key=lambda address: -len(address.masks))
    plainest = {address.buffer: len(address.masks) for address in by_masks}
    rate = _rates(loop, definitions)
    for address, home in homes.items():
        rates = [rate(tile) for tile, _ in address.terms]
        drift = sum((n or 0) * stride for n, (_, stride) in zip(rates, address.terms, strict=True))
        is_neighbour = len(address.masks) > plainest[address.buffer]  # in a stencil
        if None in rates or abs(drift) < _MIN_DRIFT or is_neighbour:
            continue
        needed = {x.variable for x in definitions.sources([tile for tile, _ in address.terms])}
        ready = [n for n in nests if needed.isdisjoint(written(body[body.index(n) :]))]
        alike = (
            n for n in ready if n.vector_axis is home.vector_axis and {*n.axes} == {*home.axes}
        )
        if busiest := max(alike, key=lambda nest: nest.cost, default=None):
            offset = address.offset + (-drift if loop.reverse else drift)
            busiest.prefetches.append(address._replace(offset=offset, masks=()))


def _accesses(nest: Nest, definitions: Definitions) -> Iterator[Address]:
    for step in nest.with_inlined(definitions):
        if isinstance(step, Load | Store) and {*step.address.axes} == {*nest.axes} != set():
            yield step.address


def _rates(loop: Repeat, definitions: Definitions) -> Callable[[Tile], int | None]:
    """How much an index grows with the loop's counter, if that is a constant."""

    @functools.cache
    @deep
    def rate(tile: Tile) -> int | None:
        step = definitions.of.get(tile.variable)
        if step is None or tile.dtype.is_floating_point:
            return None if step else int(tile == loop.index)
        rates: list[Any] = [*map(rate, steps.reads(step))]
        factors = [n for x in steps.reads(step) if (n := definitions.constant(x)) is not None]
        if None not in rates and steps.is_op(step, "add", "cast", "expand"):
            return int(sum(rates))
        if None not in rates and steps.is_op(step, "mul") and factors:
            return int(sum(rates) * factors[0])
        return 0 if rates.count(0) == len(rates) else None

    return rate

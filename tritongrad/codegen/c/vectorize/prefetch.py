"""Has each iteration of a loop prefetch what the next one will read and write.

    for t:                                       for t:
      for j:  h = tanh(h + xs(t, j))   becomes     for j:  prefetch xs(t + 1, j)
                                                           h = tanh(h + xs(t, j))

The hardware's prefetcher does not follow a loop's many short rows. And only arithmetic beside a
fetch can hide it, so each goes to the busiest group that has its axes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

from tritongrad.codegen.c.vectorize.definitions import Definitions
from tritongrad.codegen.c.vectorize.grouping import FusedGroup, written
from tritongrad.codegen.c.vectorize.instructions import CLoop, is_op, reads
from tritongrad.ir.kernel import Address, Load, Store, Tile
from tritongrad.ir.recursion import deep
from tritongrad.passes.lower.kernels.indexing import Coordinate

_CACHE_LINE = 16  # elements
_ZERO = Coordinate()


def plan_prefetches(
    loop: CLoop[FusedGroup], definitions: Definitions
) -> dict[FusedGroup, list[Address]]:
    """The addresses that each group directly inside `loop` should prefetch."""
    body, prefetches = loop.body, defaultdict[FusedGroup, list[Address]](list)
    groups = [s for s in body if isinstance(s, FusedGroup) and not s.dot]
    first_users = {x: group for group in groups[::-1] for x in _accesses(group, definitions)}
    by_masks = sorted(first_users, key=lambda address: -len(address.masks))
    fewest_masks = {address.buffer: len(address.masks) for address in by_masks}
    rate = _rates(loop, definitions)
    for address, user in first_users.items():
        rates = [x * stride for tile, stride in address.terms if (x := rate(tile))]
        step = sum(rates, _ZERO) * (-1 if loop.source.reverse else 1)
        is_known = len(rates) == len(address.terms)
        leaves_line = step.terms or abs(step.offset) >= _CACHE_LINE
        is_neighbour = len(address.masks) > fewest_masks[address.buffer]  # in a stencil
        if not is_known or not leaves_line or is_neighbour:
            continue
        needed = {x.variable for x in definitions.sources([tile for tile, _ in address.terms])}
        candidates = (
            group
            for group in groups
            if group.vector_axis is user.vector_axis
            and {*group.axes} == {*user.axes}
            and needed.isdisjoint(written(body[body.index(group) :]))
        )
        if busiest := max(candidates, key=lambda group: group.cost, default=None):
            terms, offset = (*address.terms, *step.terms), address.offset + step.offset
            prefetches[busiest].append(Address(address.buffer, terms, offset, ()))
    return dict(prefetches)


def _accesses(group: FusedGroup, definitions: Definitions) -> Iterator[Address]:
    """The addresses that vary along all of the group's axes."""
    for s in group.with_inlined(definitions):
        if isinstance(s, Load | Store) and group.axes and {*s.address.axes} == {*group.axes}:
            yield s.address


def _rates(
    loop: CLoop[FusedGroup], definitions: Definitions
) -> Callable[[Tile], Coordinate | None]:
    """A function that gives how much an index grows with the loop's counter, or None if that is
    not the same on every iteration."""
    inside = set(written([loop]))

    @functools.cache
    @deep
    def rate(tile: Tile) -> Coordinate | None:
        definition = definitions.of.get(tile.variable)
        if definition is None:
            return Coordinate(offset=1) if tile == loop.source.index else _ZERO
        if tile.dtype.is_floating_point:
            return None
        operands = reads(definition)
        rates: list[Coordinate] = [x for x in map(rate, operands) if x]
        if len(rates) < len(operands):
            return None
        if is_op(definition, "add", "cast", "expand") or all(x == _ZERO for x in rates):
            return sum(rates, _ZERO)
        if is_op(definition, "sub", "max", "min") and rates[1] == _ZERO:
            return rates[0]  # a prefetch does no harm where the bound holds the index still
        if not is_op(definition, "mul"):
            return None
        for moving, factor in zip(rates, operands[::-1], strict=True):
            if factor.axes or factor.variable in inside:
                continue
            if (number := definitions.constant(factor)) is not None:
                return moving * int(number)
            if not moving.terms:
                return Coordinate.of(factor) * moving.offset
        return None

    return rate

"""How the occurrences of one event get out of the loops around it.

An event starts as a flag that says whether it happened, the iteration of each loop around it, and
its values. Each loop passes those on in one of three ways:

- An error keeps its *first* occurrence, in carries.
- A call *stacks* a row for every iteration, which gives each value one more axis.
- A loop that the data ends cannot return a stack from inside another loop or a branch, where all
  sizes must agree. It fills a *buffer* of some capacity with the rows that happened. If that turns
  out to be full, the host runs the detailed function with a larger one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritongrad.frontend.events.recording import Event
from tritongrad.ir import Value, build

FIRST_CAPACITY = 32


class Entry(NamedTuple):
    """What the host needs to know to read one event's results."""

    what: Event | str  # a string is the report of one of the compiler's own checks
    places: Sequence[int]  # in the program: of each loop around it, outermost first, and its own
    buffers: Sequence[int] = ()  # which axes of its flags are buffers, counted from the end
    start: int = 0  # the position of its flags among the function's results
    width: int = 0  # how many results it has

    @property
    def is_error(self) -> bool:
        return isinstance(self.what, str) or self.what.is_error


class Log(NamedTuple):
    entry: Entry
    values: Sequence[Value]  # the flags, the iteration of each loop, and the event's operands


def over(loop: build.LoopBuilder, log: Log, capacity: int | None) -> Log:
    """What one iteration's `log` comes to after `loop`. `capacity` is None if it may stack."""
    if log.entry.is_error:
        return Log(log.entry, _first(loop, log.values))
    if capacity is None:
        return Log(log.entry, [*map(loop.stack, log.values)])
    entry = log.entry._replace(buffers=(*log.entry.buffers, -1 - log.values[0].rank))
    return Log(entry, _buffered(loop, log.values, capacity))


def _first(loop: build.LoopBuilder, values: Sequence[Value]) -> list[Value]:
    kept = [loop.carry(build.zeros(x.type)) for x in values]
    with build.block(loop.ops):
        return [
            loop.advance(old, build.select(build.broadcast(kept[0], old.shape, ()), old, new))
            for old, new in zip(kept, values, strict=True)
        ]


def _buffered(loop: build.LoopBuilder, values: Sequence[Value], capacity: int) -> list[Value]:
    """Every iteration writes to the first free row, and keeps that row only if it happened."""
    used, flags = loop.carry(build.size(0), "lines"), values[0]
    buffers = [loop.carry(build.zeros(x.type.stacked(capacity))) for x in values]
    with build.block(loop.ops):
        happened = build.reduce("sum", build.cast(flags, torch.int64), range(flags.rank)) > 0
        loop.advance(
            used, build.apply("min", used + build.cast(happened, torch.int64), capacity - 1)
        )
        return [
            loop.advance(buffer, build.scatter("set", buffer, x, [used]))
            for buffer, x in zip(buffers, values, strict=True)
        ]

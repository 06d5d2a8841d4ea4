"""Finds the order in which eager code would make a call's draws from Python's generators.

    noise = random.gauss(0, 1)              [gauss, Repeated(n, [random, randint])]
    for t in range(n):
        if random.random() < 0.5: ...
        k = random.randint(1, 3)

The host follows that order before each call, and fills the tables of python/calls/draws.py. There
is no such order if a draw is under a branch, or in a loop that may end early. Then capture starts
over, and reads that generator as a stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.draw_record import Draw, DrawTable, capacity_for
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Loop, Op, Value

_RUN_ONCE = "recompute", "custom_gradient"


class Repeated(NamedTuple):
    """The draws of a loop."""

    trip_count: Any  # an int, or else a size that the host measures
    steps: Sequence[Step]


Step: TypeAlias = int | Repeated  # an int is a position in `DrawPlan.tables`


class PlannedTable(NamedTuple):
    generator: int  # its position among the objects that the guard fetches
    draw: Draw
    examples: Any
    position: int  # among the inputs
    cursor: int | None  # likewise, for a stream


class DrawPlan(NamedTuple):
    """What the host must draw before a call. For a stream, it is the most that may be used."""

    tables: Sequence[PlannedTable]
    steps: Sequence[Step]


class DrawOrder:
    """The draws that are in a finished trace. The tables of abandoned traces are dropped."""

    def __init__(self, tracer: Tracer, ops: Sequence[Op]) -> None:
        self.tracer, self.tables = tracer, list[DrawTable]()
        self._by_use: Mapping[Value, DrawTable] = {
            use: table for table in tracer.draws.tables for use in table.uses
        }
        self._undecided: list[DrawTable] = []  # the data decides how often these are drawn
        self.steps = [*self._steps(ops, [], True)] if self._by_use else []
        for table in tracer.draws.tables:
            if table not in self.tables:
                tracer.inputs.pop(id(table.numbers), None)
        if self.tables and (location := tracer.draws.state_used_at):
            cause = "the function draws from a generator, and also reads or sets its state"
            raise CaptureError(cause, "Seed it before the call.", location)
        for table in self._undecided:
            self._require_stream(table)

    def _steps(self, ops: Sequence[Op], indices: list[Value], is_sure: bool) -> Iterator[Step]:
        """`is_sure` says that `ops` run once for each iteration of the loops at `indices`."""
        for op in ops:
            if op.results and (table := self._by_use.get(op.results[0])):
                if table.cursor is not None or not is_sure or table.indices != indices:
                    self._undecided.append(table)
                if table not in self.tables:
                    self.tables.append(table)
                yield self.tables.index(table)
            elif isinstance(op, Loop):
                is_counted = is_sure and not op.count and not op.reverse
                if steps := [*self._steps(op.body.ops, [*indices, op.index], is_counted)]:
                    yield Repeated(self._bound(op), steps)
            else:
                for region in op.regions:
                    yield from self._steps(region.ops, indices, is_sure and op.name in _RUN_ONCE)

    def _bound(self, loop: Loop) -> Any:
        if (bound := self.tracer.staging.trip_counts.get(loop.index)) is None:
            cause = "this loop draws from Python or NumPy, but has no bound on its iterations"
            raise CaptureError(cause, "Draw with torch.rand.", loop.location)
        return bound

    def _require_stream(self, table: DrawTable) -> None:
        tracer, streams = self.tracer, self.tracer.decisions.streams
        most = self._count(self.steps, table.generator)
        if table.cursor is not None and most <= len(table.numbers):
            return
        if tracer.tracks_all:
            cause = "under torch.func, the data may not decide how often a generator is drawn from"
            raise CaptureError(cause, "Draw before the branch.", table.location)
        streams = {**streams, table.generator: capacity_for(most)}
        tracer.reconsider(replace(tracer.decisions, streams=streams))

    def _count(self, steps: Sequence[Step], generator: Any) -> Any:
        return sum(
            int(self.tables[step].generator is generator)
            if isinstance(step, int)
            else step.trip_count * self._count(step.steps, generator)
            for step in steps
        )

    def plan(self, objects: list[int], measured: Callable[[Any], Any]) -> DrawPlan | None:
        """The generators are appended to `objects`. `measured` has the host compute a size."""
        paths, inputs = self.tracer.host.reads.paths, [*self.tracer.inputs]
        planned = []
        for table in self.tables:
            objects.append(paths.index(table.generator))
            cursor = None if table.cursor is None else inputs.index(id(table.cursor))
            position = inputs.index(id(table.numbers))
            planned.append(
                PlannedTable(len(objects) - 1, table.draw, table.examples, position, cursor)
            )

        def on_host(steps: Sequence[Step]) -> list[Step]:
            return [
                x if isinstance(x, int) else Repeated(measured(x.trip_count), on_host(x.steps))
                for x in steps
            ]

        return DrawPlan(planned, on_host(self.steps)) if planned else None

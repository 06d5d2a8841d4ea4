"""Carries out a call's events once its program has run: prints its lines, and raises its error.

The program's results say which events have happened, and in which iterations. Sorting those by
their places in the program gives the order in which eager code would have met them. See
frontend/events/lowering.py for the results.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch import torch_operators
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.failed_calls import NeedsEagerCall, handler_may_catch
from tritongrad.driver.program_store import Compiler
from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.events import logs, lowering, stacks
from tritongrad.frontend.events.recording import Event, UnknownError
from tritongrad.ir import Location, check_errors
from tritongrad.ir.errors import NumberLimitError, TapeLimitError, UnsetItemError

_GROWTH = 8  # of the buffers' capacity, each time that one is full


class _Occurrence(NamedTuple):
    order: tuple[int, ...]  # each enclosing loop's place and iteration, and then its own place
    row: int
    entry: logs.Entry
    values: Sequence[Tensor]  # for each hole, the rows of all this event's occurrences


class EventRunner:
    def __init__(self, captured: Captured, compiler: Compiler) -> None:
        assert captured.events
        self.source, self.layout, self.objects = captured.events
        self.compiler, self.is_transformed = compiler, captured.is_transformed
        self.may_rerun = bool(captured.handlers)
        self.leaves_errors_to_python = False  # whether any call that fails is made again
        self._detailed: dict[int, tuple[Differentiable, lowering.Layout]] = {}  # by capacity
        self._capacity = logs.FIRST_CAPACITY

    def run(
        self, program: Callable[[Any], list[Tensor]], args: Sequence[Any], objects: Sequence[Any]
    ) -> list[Tensor]:
        """Return `program(args)`, after carrying out its events. The guard fetched `objects`."""
        known: dict[Any, Any] = {x: objects[i] for x, i in self.objects.items()}
        try:
            results = program(args)
        except (TapeLimitError, MemoryError, CaptureError):
            raise
        except Exception as error:  # it may only follow from a check that has failed before it
            failure = error
        else:
            if self._has_failed(results):
                del results
                self._fail(args, known)
                cause = "a check has failed in the compiled program, but not when it was repeated"
                remedy = "It is within rounding of its limit. Give it some margin."
                raise NeedsEagerCall(CaptureError(cause, remedy, self.layout.location))
            if self.layout.entries:
                found = _occurrences(self.layout, results)
                _carry_out(self._in_detail(args) if found is None else found, known)
            return results
        if not self.is_transformed:
            self._fail(args, known)
        raise failure

    def _has_failed(self, results: Sequence[Tensor]) -> bool:
        if self.layout.failures is None:
            return False
        count = results[self.layout.failures]
        return not torch_operators.is_all_true(count == 0) if self.is_transformed else bool(count)

    def _fail(self, args: Sequence[Any], known: dict[Any, Any]) -> None:
        """Raise the first error of the call, after the lines that come before it."""
        if self.leaves_errors_to_python:
            raise NeedsEagerCall(CaptureError("a check has failed", "", self.layout.location))
        if self.is_transformed:
            cause = "a check has failed under a torch.func transform, which hides its values"
            remedy = "Make the call without the transform, or without fullgraph=True, to see why."
            raise NeedsEagerCall(CaptureError(cause, remedy, self.layout.location))
        found = self._in_detail(args)
        lines = [*itertools.takewhile(lambda x: not x.entry.is_error, found)]
        if len(lines) == len(found):
            return
        first = found[len(lines)]
        if isinstance(event := first.entry.what, str):
            error = check_errors.failure(event)
            if not self.may_rerun and not isinstance(error, NumberLimitError | UnsetItemError):
                _carry_out(lines, known)  # otherwise the call may be made again
            raise error
        error = event.recipe.make(known | _filled(event, first))
        if isinstance(error, CaptureError):
            raise NeedsEagerCall(error)
        if isinstance(error, UnknownError):
            cause = "this branch leads to a `raise` that cannot be compiled, and the call took it"
            remedy = "No error came out of the call, so it is caught, or depends on a random draw."
            reason = CaptureError(cause, remedy, Location(*event.stack[0][:2]))
            raise NeedsEagerCall(reason, will_raise=True)
        if event.handler:
            raise NeedsEagerCall(handler_may_catch(error, event.handler)) from error
        _carry_out(lines, known)
        while known:  # the traceback would keep the loops' progress bars open
            known.popitem()
        stacks.raise_from(event.stack, error)

    def _in_detail(self, args: Sequence[Any]) -> list[_Occurrence]:
        """Run the program again, for its events alone. It draws the same random numbers."""
        capacity = self._capacity
        while True:
            with compiling():
                if capacity not in self._detailed:
                    function, layout, _ = lowering.lowered(self.source, 0, capacity, True)
                    self._detailed[capacity] = Differentiable(function, [], self.compiler), layout
            compiled, layout = self._detailed[capacity]
            with torch.no_grad():
                results = compiled.forward(args, compiled.result_count)
            if (found := _occurrences(layout, results)) is not None:
                self._capacity = capacity
                return found
            capacity *= _GROWTH


def _occurrences(layout: lowering.Layout, results: Sequence[Tensor]) -> list[_Occurrence] | None:
    """All that has happened, in order. None if a buffer may have been too small for that."""
    found: list[_Occurrence] = []
    for entry in layout.entries:
        if not entry.width:
            found.append(_Occurrence((*entry.places, 0), 0, entry, ()))
            continue
        flags, *rest = results[entry.start : entry.start + entry.width]
        if not flags.any():
            continue
        if any(flags.select(axis, -2).any() for axis in entry.buffers):
            return None
        rows, depth = [x.detach()[flags].cpu() for x in rest], len(entry.places) - 1
        steps = [*(x.tolist() for x in rows[:depth]), itertools.repeat(0) if depth else [0]]
        columns = itertools.chain(*zip(map(itertools.repeat, entry.places), steps, strict=True))
        values = rows[depth:]
        found += (
            _Occurrence(order, row, entry, values)
            for row, order in enumerate(zip(*columns, strict=False))
        )
    return sorted(found, key=operator.itemgetter(0))


def _filled(event: Event, occurrence: _Occurrence) -> dict[Any, Any]:
    pairs = zip(event.holes, occurrence.values, strict=True)
    return {hole: hole.filled(rows[occurrence.row]) for hole, rows in pairs}


def _callers() -> Iterator[stacks.Frame]:
    """The frames around the compiled call, without the wrappers that eager code would not have."""
    yield from itertools.dropwhile(
        lambda frame: source.is_library(frame.globals.get("__name__")), stacks.running()
    )


def _carry_out(lines: Sequence[_Occurrence], known: dict[Any, Any]) -> None:
    """`known` has the objects from before the call, and gains the events' results."""
    for line in lines:
        event = line.entry.what
        assert isinstance(event, Event)
        if event.advances:
            next(known[event.advances], None)
            continue
        known |= _filled(event, line)
        stack = [*itertools.islice(itertools.chain(event.stack, _callers()), event.depth)]
        try:
            result = stacks.call_from(stack, *event.recipe.parts(known))
        except Warning as error:  # a filter has made it an error
            if event.handler:
                raise NeedsEagerCall(handler_may_catch(error, event.handler)) from error
            raise
        if event.result:
            known[event.result] = result

"""Carries out a call's events once its program has run: prints its lines, and raises its error.

The program's results say which events have happened, and in which iterations. Sorting those by
their places in the program gives the order in which eager code would have met them. See
frontend/events/lowering.py for the results.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch import torch_operators
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.failed_calls import NeedsEagerCall, handler_may_catch
from tritongrad.driver.program_store import Compiler
from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.events import logs, lowering, stacks
from tritongrad.frontend.events.recipes import Hole, Slot
from tritongrad.frontend.events.recording import Event
from tritongrad.ir import check_errors
from tritongrad.ir.errors import NumberLimitError, TapeLimitError

_GROWTH = 8  # of the buffers' capacity, each time that one is full


class _Occurrence(NamedTuple):
    order: Sequence[int]
    entry: logs.Entry
    values: Sequence[Tensor]  # for each hole, the rows of all this event's occurrences
    row: int


class EventRunner:
    def __init__(self, captured: Captured, compiler: Compiler) -> None:
        assert captured.events
        self.source, self.layout = captured.events
        self.compiler, self.is_transformed = compiler, captured.is_transformed
        self.may_rerun = bool(captured.handlers or captured.deferred)
        self.leaves_errors_to_python = False  # whether any call that fails is made again
        self._detailed: dict[int, tuple[Differentiable, lowering.Layout]] = {}  # by capacity
        self._capacity = logs.FIRST_CAPACITY

    def run(self, program: Callable[[Any], list[Tensor]], args: Sequence[Any]) -> list[Tensor]:
        """Return `program(args)`, after carrying out its events."""
        try:
            results = program(args)
        except (TapeLimitError, MemoryError, CaptureError):
            raise
        except Exception as error:  # it may only follow from a check that has failed before it
            failure = error
        else:
            if self._has_failed(results):
                del results
                self._fail(args)
                cause = "a check has failed in the compiled program, but not when it was repeated"
                remedy = "It is within rounding of its limit. Give it some margin."
                raise NeedsEagerCall(CaptureError(cause, remedy, self.layout.location))
            if self.layout.entries:
                found = _occurrences(self.layout, results)
                _carry_out(self._in_detail(args) if found is None else found)
            return results
        if not self.is_transformed:
            self._fail(args)
        raise failure

    def _has_failed(self, results: Sequence[Tensor]) -> bool:
        if self.layout.failures is None:
            return False
        count = results[self.layout.failures]
        return not torch_operators.is_all_true(count == 0) if self.is_transformed else bool(count)

    def _fail(self, args: Sequence[Any]) -> None:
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
        event, stack = found[len(lines)].entry.what, list[stacks.Frame]()
        if isinstance(event, str):
            error = check_errors.failure(event)
        else:
            error, stack = event.recipe.make(_filled(event, found[len(lines)])), [*event.stack]
            if isinstance(error, CaptureError):
                raise NeedsEagerCall(error)
            if event.handler:
                raise NeedsEagerCall(handler_may_catch(error, event.handler)) from error
        if not self.may_rerun and not isinstance(error, NumberLimitError):
            _carry_out(lines)  # otherwise the call may be made again
        stacks.raise_from(stack, error)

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
    found = []
    for entry in layout.entries:
        flags, *rest = results[entry.start : entry.start + entry.count]
        if not flags.any():
            continue
        if any(flags.select(axis, -2).any() for axis in entry.buffers):
            return None
        rows, depth = [x.detach()[flags].cpu() for x in rest], len(entry.places) - 1
        steps = zip(*(x.tolist() for x in rows[:depth]), strict=True) if depth else [()]
        for row, iterations in enumerate(steps):
            pairs = zip(entry.places, (*iterations, 0), strict=True)
            found.append(_Occurrence([*itertools.chain(*pairs)], entry, rows[depth:], row))
    return sorted(found, key=lambda x: x.order)


def _filled(event: Event, occurrence: _Occurrence) -> dict[Hole | Slot, Any]:
    pairs = zip(event.holes, occurrence.values, strict=True)
    return {hole: hole.filled(rows[occurrence.row]) for hole, rows in pairs}


def _carry_out(lines: Sequence[_Occurrence]) -> None:
    known: dict[Hole | Slot, Any] = {}
    for line in lines:
        event = line.entry.what
        assert isinstance(event, Event)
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


def _callers() -> Iterator[stacks.Frame]:
    yield from stacks.of(traceback.walk_stack(frame_at(0)))

"""Counts the iterations of a loop that Python runs itself, and tells whether it is over layers.

A loop is over layers if its items could not be stacked into tensors, or if most of its iterations
use a parameter that no earlier one has. It is listed once it has called torch and gone round again.
"""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.frontend.trace.unrolled_loops import FOR_LAYERS, Reason, UnrolledLoop
from tritongrad.ir import Location

AS_A_STATEMENT = "Write it as a `for` statement or a list comprehension."


class Unrolling:
    """One run of the loop at `location`, of which `done` iterations have been peeled."""

    def __init__(self, location: Location | None, reason: Reason, done: int = 0) -> None:
        self.tracer, self.location, self.reason = active(), location, reason
        self.done, self.started, self.calls = done, 0, self.tracer.torch_calls
        self.kinds: set[Hashable] = set()  # of its items
        self.parameters: set[int] = set()
        self.uses = len(self.tracer.parameter_uses)  # how many came before this iteration
        self.with_new_parameters = 0  # how many iterations used some

    def note_iteration(self, item: Any = 0) -> None:
        """An iteration is about to start."""
        tracer = self.tracer
        used, self.uses = tracer.parameter_uses[self.uses :], len(tracer.parameter_uses)
        self.with_new_parameters += not self.parameters.issuperset(used)
        self.parameters.update(used)
        self.kinds.add(self._kind(item))
        self.started += 1
        if self.started < 2 or tracer.torch_calls == self.calls or not self.location:
            return
        is_unlike = len(self.kinds) > 1 or None in self.kinds or self.reason.remedy == FOR_LAYERS
        is_over_layers = is_unlike or self.with_new_parameters > max(self.started // 2, 1)
        note(self.location, UnrolledLoop(self.reason, self.done + self.started, is_over_layers))

    def _kind(self, item: Any) -> Hashable:
        """What is equal for items that could be stacked, or None if this one could not be."""
        if type(item) is dict:
            item = [*item.values()]
        if type(item) is list or is_a(item, tuple):
            kinds = tuple(map(self._kind, item))
            return None if None in kinds else kinds
        if is_a(item, torch.nn.Parameter):
            return None
        if is_a(item, Tensor):
            with self.tracer.paused():
                return item.ndim and tuple(map(str, item.shape))
        return 0 if is_a(item, (Number, SymbolicScalar, torch.SymInt, np.ndarray)) else None


def note(location: Location, loop: UnrolledLoop) -> None:
    """Of several runs of one loop, the longest is listed."""
    listed = active().downgrades.unrolled
    if location not in listed or listed[location].iterations < loop.iterations:
        listed[location] = loop


def note_iteration(cause: str) -> None:
    """Rewritten code calls this at the top of each `while` in a function that cannot be staged."""
    if tracer := current():
        frame, runs = frame_at(1), tracer.downgrades.unstaged_loops
        if (key := (frame, frame.f_lineno)) not in runs:
            reason = Reason(cause, "Move the loop to a function of its own.")
            runs[key] = Unrolling(source.location_of(frame), reason)
        runs[key].note_iteration()

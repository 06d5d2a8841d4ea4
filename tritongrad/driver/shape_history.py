"""Decides which sizes and numbers to make symbolic: by default, those that have changed."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

from tritongrad.compat.torch import torch_modes
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.retries import Varying
from tritongrad.frontend.state.host_values import NumberHistory
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.decisions import SizeDecision
from tritongrad.tuning import Tuning


class ShapeHistory:
    """The shapes that one function has been compiled for, by the name of each tensor."""

    def __init__(self, dynamic: bool | None, tuning: Tuning) -> None:
        self.dynamic, self.tuning = dynamic, tuning
        self._seen: dict[tuple[str, int], list[int | None]] = {}  # None where a size has changed
        self._decision = SizeDecision()
        self.numbers = NumberHistory()

    def __copy__(self) -> ShapeHistory:
        other = ShapeHistory(self.dynamic, self.tuning)
        other._seen = {key: [*shape] for key, shape in self._seen.items()}
        other._decision, other.numbers = self._decision, copy.copy(self.numbers)
        return other

    def expect(self, label: str, shape: Sequence[int | None]) -> None:
        """Say beforehand which of a tensor's sizes vary, with None for each."""
        self._seen[label, len(shape)] = list(shape)

    def varying(self, state: Snapshot) -> Varying:
        """The axes to make symbolic, which are added as the call reads each tensor."""
        found: dict[int, list[int]] = {}

        def note(path: AccessPath) -> None:
            if is_a(path.value, torch.Tensor) and not is_a(path.value, torch.nn.Parameter):
                with torch_modes.without_overrides():
                    if axes := self._varying_axes(path.label, path.value):
                        found[id(path.value)] = axes

        if self.dynamic is not False:
            state.observe(note)
        keep_symbolic = bool(self.dynamic) or not self.tuning.specializes_cell_widths
        numbers = None if self.dynamic is False else self.numbers
        return Varying(found, keep_symbolic, self._decision, numbers)

    def _varying_axes(self, label: str, x: torch.Tensor) -> list[int]:
        if is_lazy(x) or x.is_nested:
            return []
        seen = self._seen.setdefault((label, x.ndim), list(x.shape))
        is_forced = self.dynamic and not label.startswith("self")
        seen[:] = (
            n if n == old and not is_forced else None for n, old in zip(x.shape, seen, strict=True)
        )
        return [axis for axis, size in enumerate(seen) if size is None]

    def learn(self, captured: Captured) -> None:
        """Remember which sizes had to be constant, so that the next capture starts there."""
        self._decision = captured.sizes

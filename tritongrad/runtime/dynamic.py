"""Which sizes to make symbolic."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

from tritongrad import torch_internals
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.decisions import SizeDecision
from tritongrad.frontend.paths import Path
from tritongrad.frontend.python_state import Snapshot
from tritongrad.frontend.retries import Varying
from tritongrad.frontend.value_kinds import is_a


class ShapeHistory:
    """The shapes that one function has been compiled for, by the name of each tensor."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self._seen: dict[tuple[str, int], list[int | None]] = {}  # None where a size has changed
        self._decision = SizeDecision()

    def expect(self, label: str, shape: Sequence[int | None]) -> None:
        """Say beforehand which of a tensor's sizes vary, with None for each."""
        self._seen[label, len(shape)] = list(shape)

    def varying(self, state: Snapshot) -> Varying:
        """The axes to make symbolic, which are added as the call reads each tensor."""
        found: dict[int, list[int]] = {}

        def note(path: Path) -> None:
            if is_a(path.value, torch.Tensor) and not is_a(path.value, torch.nn.Parameter):
                with torch_internals.plain_calls():
                    if axes := self._varying_axes(path.label, path.value):
                        found[id(path.value)] = axes

        if self.dynamic is not False:
            state.observe(note)
        return Varying(found, bool(self.dynamic), self._decision)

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
        """What could not be symbolic in this call is not tried again in the next."""
        self._decision = captured.sizes

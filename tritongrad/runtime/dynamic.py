"""Which sizes to make symbolic."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritongrad.frontend.capture import Captured
from tritongrad.frontend.decisions import SizeDecision
from tritongrad.frontend.retries import Varying
from tritongrad.frontend.state_walk import Fact


class ShapeHistory:
    """The shapes that one function has been compiled for, by the name of each tensor."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self._seen: dict[tuple[str, int], list[int | None]] = {}  # None where a size has changed
        self._decision = SizeDecision()

    def expect(self, label: str, shape: Sequence[int | None]) -> None:
        """Say beforehand which of a tensor's sizes vary, with None for each."""
        self._seen[label, len(shape)] = list(shape)

    def varying(self, facts: Sequence[Fact]) -> Varying:
        """Note this call's shapes. Returns the axes to make symbolic."""
        found = {}
        for fact in facts if self.dynamic is not False else ():
            x = fact.expected
            if fact.test != "tensor" or isinstance(x, torch.nn.Parameter) or x.is_nested:
                continue
            seen = self._seen.setdefault((fact.label, x.ndim), list(x.shape))
            is_forced = self.dynamic and not fact.label.startswith("self")
            seen[:] = (
                n if n == old and not is_forced else None
                for n, old in zip(x.shape, seen, strict=True)
            )
            if axes := [axis for axis, size in enumerate(seen) if size is None]:
                found[id(x)] = axes
        return Varying(found, bool(self.dynamic), self._decision)

    def learn(self, captured: Captured) -> None:
        """What could not be symbolic in this call is not tried again in the next."""
        self._decision = captured.sizes

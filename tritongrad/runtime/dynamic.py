"""Which sizes to make symbolic, and what to do about a program that cannot have them so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from tritongrad.frontend.input_shapes import InputShapes
from tritongrad.frontend.state_walk import Fact

R = TypeVar("R")


class ShapeHistory:
    """The shapes that one function has been compiled for, by the name of each tensor."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self._seen: dict[tuple[str, int], list[int | None]] = {}  # None where a size has changed
        self._failures = 0

    def expect(self, label: str, shape: Sequence[int | None]) -> None:
        """Say beforehand which of a tensor's sizes vary, with None for each."""
        self._seen[label, len(shape)] = list(shape)

    def varying(self, facts: Sequence[Fact]) -> dict[int, list[int]]:
        """Note this call's shapes. Returns the axes to make symbolic, by each tensor's id."""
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
        return found

    def compile(self, facts: Sequence[Fact], attempt: Callable[[InputShapes], R]) -> R:
        """Torch's symbolic shapes have gaps. Constant sizes have none, so those come last."""
        axes = self.varying(facts)
        failures = self._failures
        while axes and failures < 2:
            try:
                result = attempt(
                    InputShapes(axes, divides=not failures, is_forced=bool(self.dynamic))
                )
                break
            except Exception:  # a real fault shows again with constants, and more clearly
                failures += 1
        else:
            result = attempt(InputShapes())
        self._failures = failures
        return result

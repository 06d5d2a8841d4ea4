"""The running sums of the gradients in one region."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tritongrad.ir import Dim, Value, build


class Cotangents:
    """Maps values of the linear program to their gradients so far. Absent means zeros."""

    def __init__(self) -> None:
        self._sums: dict[Value, Value] = {}
        # Gradients of slices wait here, so that those of a `chunk` become one `concat`.
        self._slices: dict[Value, dict[tuple[int, Dim], dict[tuple[int, int], Value]]]
        self._slices = defaultdict(lambda: defaultdict(dict))

    def add(self, value: Value, gradient: Value) -> None:
        self._sums[value] = self._sums[value] + gradient if value in self._sums else gradient

    def add_rows(self, value: Value, zeros: Value, rows: Value, indices: Sequence[Value]) -> None:
        """Add a gather's gradient. It goes straight into the sum, never into a table of its own."""
        self._sums[value] = build.scatter("add", self._sums.get(value, zeros), rows, indices)

    def add_slice(
        self, value: Value, gradient: Value, axis: int, start: Dim, step: int, length: Dim
    ) -> None:
        size = gradient.shape[axis]
        if step != 1 or not isinstance(start, int) or not isinstance(size, int):
            self.add(value, build.unslice(gradient, axis, start, step, length))
            return
        spans, span = self._slices[value][axis, length], (start, start + size)
        spans[span] = spans[span] + gradient if span in spans else gradient

    def pop(self, value: Value) -> Value | None:
        for (axis, length), spans in self._slices.pop(value, {}).items():
            while spans:  # each round lays end to end the spans that do not overlap
                parts, end = [], 0
                for start, stop in sorted(spans):
                    if start >= end:
                        part = spans.pop((start, stop))
                        if start > end:
                            parts.append(build.zeros(build.resized(part.type, axis, start - end)))
                        parts.append(part)
                        end = stop
                if length != end:
                    parts.append(build.zeros(build.resized(parts[0].type, axis, length - end)))
                self.add(value, build.concat(parts, axis))
        gradient = self._sums.pop(value, None)
        if gradient is not None and gradient.constant is None:
            gradient.name = gradient.name or value.name
        return gradient

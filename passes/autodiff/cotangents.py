"""The running sums of the gradients in one region."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Dim, Value, build
from tritongrad.ir.types import PREDICATE, compute_dtype


class Cotangent(NamedTuple):
    """A gradient, and whether one arrives at all: not from a branch that is not taken, say.

    Where none does, the value is zeros. Eager autograd would not run the ops before it, so those
    zeros must not meet their derivatives, which may be infinite.
    """

    value: Value
    arrives: Value | bool = True
    has_gaps: bool = False  # whether only some of its rows may have been used; see `masking.py`

    def flag(self) -> Value:
        arrives = self.arrives
        return arrives if isinstance(arrives, Value) else build.constant(arrives, PREDICATE)

    def masked(self) -> Cotangent:
        """With exact zeros where none arrives, whatever they have been multiplied by."""
        if self.arrives is True or self.value.dtype.is_complex:
            return self
        mask = build.broadcast(self.flag(), self.value.shape, ())
        return self._replace(value=build.select(mask, self.value, 0))


def either(a: Value | bool, b: Value | bool) -> Value | bool:
    if isinstance(a, bool) or a is b:
        return a if a is True else b
    return either(b, a) if isinstance(b, bool) else a | b


class Cotangents:
    """Maps values of the linear program to their gradients so far. Absent means zeros.

    Contributions wait until there are `group` of them, and are then summed at once, in float32 if
    they are half, so that their buffers can go.
    """

    def __init__(self, group: int) -> None:
        self._group = group
        self._sums: dict[Value, Value] = {}
        self._arrivals: dict[Value, Value | bool] = {}
        self._whole: set[Value] = set()  # those of which every row surely gets a gradient
        self._picked: set[Value] = set()
        self._waiting: dict[Value, list[Value]] = defaultdict(list)
        # Gradients of slices wait here, so that those of a `chunk` become one `concat`.
        self._slices: dict[Value, dict[tuple[int, Dim], dict[tuple[int, int], Value]]]
        self._slices = defaultdict(lambda: defaultdict(dict))

    def _note(self, value: Value, gradient: Cotangent) -> Value:
        self._arrivals[value] = either(self._arrivals.get(value, False), gradient.arrives)
        if gradient.has_gaps:
            self._picked.add(value)
        elif gradient.arrives is True:
            self._whole.add(value)
        return gradient.value

    def add(self, value: Value, gradient: Cotangent) -> None:
        self._add(value, self._note(value, gradient))

    def _add(self, value: Value, gradient: Value) -> None:
        self._waiting[value].append(gradient)
        if len(self._waiting[value]) == self._group:
            is_sum = self._group > 1 or value in self._sums
            total = self._take(value)
            assert total
            self._sums[value] = build.fence(total, "fusion") if is_sum else total

    def _take(self, value: Value) -> Value | None:
        terms = [*filter(None, [self._sums.pop(value, None)]), *self._waiting.pop(value, ())]
        if len(terms) > 1:
            terms = [build.cast(term, compute_dtype(value.dtype)) for term in terms]
        return build.total(terms) if terms else None

    def add_rows(
        self, value: Value, zeros: Value, gradient: Cotangent, indices: Sequence[Value]
    ) -> None:
        """Add a gather's gradient. It goes straight into the sum, never into a table of its own."""
        table, rows = self._take(value) or zeros, self._note(value, gradient)
        self._sums[value] = build.scatter("add", table, build.cast(rows, table.dtype), indices)

    def add_slice(
        self, value: Value, part: Cotangent, axis: int, start: Dim, step: int, length: Dim
    ) -> None:
        gradient = self._note(value, part)
        size = gradient.shape[axis]
        if step != 1 or not isinstance(start, int) or not isinstance(size, int):
            self._add(value, build.unslice(gradient, axis, start, step, length))
            return
        spans, span = self._slices[value][axis, length], (start, start + size)
        spans[span] = spans[span] + gradient if span in spans else gradient

    def pop(self, value: Value) -> Cotangent | None:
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
                self._add(value, build.concat(parts, axis))
        if (total := self._take(value)) is None:
            return None
        gradient = build.cast(total, value.dtype)
        if gradient.constant is None:
            gradient.name = gradient.name or value.name
        has_gaps = value in self._picked and value not in self._whole
        return Cotangent(gradient, self._arrivals.pop(value), has_gaps)

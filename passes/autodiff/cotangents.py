"""The running sums of the gradients in one region, while `transpose` goes through it backwards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Dim, Value, build
from tritongrad.ir.types import PREDICATE, compute_dtype

Flag = Value | bool  # a bool that is known either at compile time or only at run time


class Cotangent(NamedTuple):
    """A gradient, and whether it is defined.

    A value that only an untaken branch reads has no gradient: eager autograd would not run the
    backward of the ops that made it. Here they do run, on zeros. Those zeros must stay zeros, even
    where a slope is infinite.
    """

    value: Value
    is_defined: Flag = True
    has_unused_rows: bool = False  # whether some rows may be undefined: see `nan_masking`

    def flag(self) -> Value:
        """`is_defined`, as a value."""
        flag = self.is_defined
        return flag if isinstance(flag, Value) else build.constant(flag, PREDICATE)

    def masked(self) -> Cotangent:
        """Exact zeros if the gradient is undefined, whatever it has been multiplied by."""
        if self.is_defined is True or self.value.dtype.is_complex:
            return self
        mask = build.broadcast(self.flag(), self.value.shape, ())
        return self._replace(value=build.select(mask, self.value, 0))


def either(a: Flag, b: Flag) -> Flag:
    """`a or b`. It emits an op only if neither is known at compile time."""
    if isinstance(a, bool) or a is b:
        return a if a is True else b
    return either(b, a) if isinstance(b, bool) else a | b


class IntoSlice(NamedTuple):
    """Says that a gradient is that of the slice `start::step`, along an axis of this `length`."""

    axis: int
    start: Dim
    step: int
    length: Dim


class IntoRows(NamedTuple):
    """Says that a gradient is that of the rows at `indices`, in a table shaped like `zeros`."""

    zeros: Value
    indices: Sequence[Value]


class Cotangents:
    """Maps each value of the linear function to its gradient so far. A missing one is zeros.

    The terms of a gradient wait until there are `group` of them. They are then summed at once, in
    float32 if their type is half, so that their buffers can be freed.
    """

    def __init__(self, group: int) -> None:
        self._group = group
        self._sums: dict[Value, Value] = {}
        self._waiting: dict[Value, list[Value]] = defaultdict(list)
        self._is_defined: dict[Value, Flag] = {}
        self._wholly_used: set[Value] = set()  # every row of these surely has a gradient
        self._partly_used: set[Value] = set()  # these have a term with unused rows
        # The gradients of slices wait here, so that those of a `chunk` become one `concat`:
        # value -> (axis, its length) -> (start, stop) -> gradient
        self._slices: dict[Value, dict[tuple[int, Dim], dict[tuple[int, int], Value]]]
        self._slices = defaultdict(lambda: defaultdict(dict))

    def add(
        self, value: Value, gradient: Cotangent, where: IntoSlice | IntoRows | None = None
    ) -> None:
        """Add a term to the gradient of `value`, or to the part of it that `where` names."""
        if isinstance(where, IntoRows):
            # The rows go straight into the sum, and never into a table of their own.
            table = self._take_sum(value) or where.zeros
            self._record_flags(value, gradient)
            rows = build.cast(gradient.value, table.dtype)
            self._sums[value] = build.scatter("add", table, rows, where.indices)
            return
        self._record_flags(value, gradient)
        if where:
            self._add_slice(value, gradient.value, where)
        else:
            self._add_term(value, gradient.value)

    def pop(self, value: Value) -> Cotangent | None:
        """Emit and remove the whole gradient of `value`. None if it has none."""
        for (axis, length), spans in self._slices.pop(value, {}).items():
            while spans:
                self._add_term(value, _concat_disjoint(spans, axis, length))
        if (total := self._take_sum(value)) is None:
            return None
        gradient = build.cast(total, value.dtype)
        if gradient.constant is None:
            gradient.name = gradient.name or value.name
        has_unused_rows = value in self._partly_used and value not in self._wholly_used
        return Cotangent(gradient, self._is_defined.pop(value), has_unused_rows)

    def _record_flags(self, value: Value, gradient: Cotangent) -> None:
        self._is_defined[value] = either(self._is_defined.get(value, False), gradient.is_defined)
        if gradient.has_unused_rows:
            self._partly_used.add(value)
        elif gradient.is_defined is True:
            self._wholly_used.add(value)

    def _add_term(self, value: Value, term: Value) -> None:
        self._waiting[value].append(term)
        if len(self._waiting[value]) == self._group:
            is_sum = self._group > 1 or value in self._sums
            total = self._take_sum(value)
            assert total
            # Without the barrier, fusion would merge this sum with the next, and keep all terms.
            self._sums[value] = build.fence(total, "fusion") if is_sum else total

    def _add_slice(self, value: Value, term: Value, where: IntoSlice) -> None:
        axis, start, step, length = where
        size = term.shape[axis]
        if step != 1 or not isinstance(start, int) or not isinstance(size, int):
            self._add_term(value, build.unslice(term, axis, start, step, length))
            return
        spans, span = self._slices[value][axis, length], (start, start + size)
        spans[span] = spans[span] + term if span in spans else term

    def _take_sum(self, value: Value) -> Value | None:
        terms = [*filter(None, [self._sums.pop(value, None)]), *self._waiting.pop(value, ())]
        if len(terms) > 1:
            terms = [build.cast(term, compute_dtype(value.dtype)) for term in terms]
        return build.total(terms) if terms else None


def _concat_disjoint(spans: dict[tuple[int, int], Value], axis: int, length: Dim) -> Value:
    """Remove some of `spans` that do not overlap, and concatenate them, with zeros in the gaps."""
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
    return build.concat(parts, axis)

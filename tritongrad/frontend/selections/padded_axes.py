"""Where the real entries of a padded axis lie. They are always in their order, but not adjacent.

    size            from                    padded shape    the real entries
    %n              x[mask], mask[4, 8]     [4, 8]          mask
    %n              x[:length], x[24]       [24]            the first %n
    3*%n            [3, %n], flattened      [3, 24]         those of %n, in each row
    %n + 1          cat of [%n] and [1]     [25]            those of %n, and the last

The sizes and shapes that the methods take are those from before padding, and the values are new.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from tritongrad.frontend.selections.making import NONZERO, Selection
from tritongrad.ir import Dim, Op, Shape, Size, TensorType, Value, build, dims, extern
from tritongrad.ir.nodes import Scalar, walk
from tritongrad.ir.types import INDEX

_SHORT = 64  # up to this length, a running count compares all pairs of positions, which fuses


class Unpaddable(Exception):
    """The op has no form that works on padded axes."""


class Selected(NamedTuple):
    """One selection."""

    source: Dim  # the size of what it selects from
    mask: Value  # true at its entries
    is_prefix: bool  # whether they come before all padding


class PaddedAxes:
    def __init__(self, ops: Sequence[Op], renamed: Callable[[Dim], Dim]) -> None:
        """Find the padded sizes in `ops`. `renamed` gives a size in terms of the new values."""
        self.renamed = renamed
        self.selected: dict[Dim, Selected] = {}  # filled in as padding comes to each
        self.factors: dict[Dim, Shape] = {}  # of the sizes that a reshape merges or splits
        self.parts: dict[Dim, Shape] = {}  # of the sizes that a concatenation makes
        self._padded: set[Dim] = set()
        for op in walk(ops):
            if isinstance(op.tag, Selection):
                self._padded.add(Size.of(op.result))
            elif op.name == "concat":
                self._note(self.parts, tuple(x.shape[op.attrs["axis"]] for x in op.operands), sum)
            elif op.name == "reshape" and not op.operands[0].made_by("iota"):
                shapes = op.operands[0].shape, op.result.shape
                for group in dims.reshape_groups(*shapes):
                    for axes, others, shape in zip(group, group[::-1], shapes, strict=True):
                        if len(axes) > 1 and len(others) == 1:
                            self._note(self.factors, tuple(shape[a] for a in axes), dims.product)

    def _note(self, table: dict[Dim, Shape], sizes: Shape, whole: Callable[[Shape], Dim]) -> None:
        if self.any_padded(sizes) and (size := whole(sizes)) not in self._padded:
            table[size] = sizes
            self._padded.add(size)

    def any_padded(self, shape: Iterable[Dim]) -> bool:
        return not self._padded.isdisjoint(shape)

    def is_prefix(self, size: Dim) -> bool:
        """Whether each entry has the same position with padding as without."""
        if factors := self.factors.get(size):
            return self.is_prefix(factors[0]) and not self.any_padded(factors[1:])
        if parts := self.parts.get(size):
            return self.is_prefix(parts[-1]) and not self.any_padded(parts[:-1])
        return size not in self.selected or self.selected[size].is_prefix

    def shape(self, shape: Iterable[Dim]) -> Shape:
        """The padded shape, in which one axis may have become several."""
        return tuple(n for size in shape for n in self._shape(size))

    def _shape(self, size: Dim) -> Shape:
        if size in self.selected:
            return self.selected[size].mask.shape
        if size in self.parts:
            return (sum(self.flat(self.parts[size])),)
        return self.shape(self.factors[size]) if size in self.factors else (self.renamed(size),)

    def flat(self, shape: Iterable[Dim]) -> Shape:
        """The padded shape, with one axis for each axis of `shape`."""
        return tuple(dims.product(self._shape(size)) for size in shape)

    def axes(self, shape: Shape, axes: Iterable[int]) -> list[int]:
        """The axes of the padded shape that some `axes` of `shape` have become."""
        ends = [0, *itertools.accumulate(len(self._shape(size)) for size in shape)]
        return [new for axis in axes for new in range(ends[axis], ends[axis + 1])]

    def outline(self, shape: Shape) -> list[Dim]:
        """Equal for two shapes if a reshape between them leaves the padding where it belongs."""
        found: list[Dim] = [1]
        pending = list(shape[::-1])
        while pending:
            if (size := pending.pop()) in self.factors:
                pending += self.factors[size][::-1]
            elif size in self._padded:
                found += [size, 1]
            else:
                found[-1] = found[-1] * size
        return found

    def number(self, size: Dim) -> Value:
        """`size` without padding, as a scalar."""
        if isinstance(new := self.renamed(size), int):
            return build.size(new)
        return build.total(
            functools.reduce(Value.__mul__, values, build.size(factor))
            for values, factor in new.terms
        )

    def mask(self, shape: Shape, axes: Iterable[int] | None = None) -> Value | None:
        """True at the real entries of `shape`, or None if all are. `axes` are those to look at."""
        masks = [
            build.broadcast(self._mask(shape[axis]), self.shape(shape), self.axes(shape, [axis]))
            for axis in (range(len(shape)) if axes is None else axes)
            if shape[axis] in self._padded
        ]
        return functools.reduce(Value.__and__, masks) if masks else None

    def _mask(self, size: Dim) -> Value:
        if size in self.selected:
            return self.selected[size].mask
        if size in self.parts:
            return build.concat([*map(self.flat_mask, self.parts[size])], 0)
        everywhere = TensorType(torch.bool, self._shape(size))
        return self.mask(self.factors.get(size, ())) or build.constant(True, everywhere)

    def flat_mask(self, size: Dim) -> Value:
        return build.reshape(self._mask(size), self.flat([size]))

    def filled(
        self, x: Value, shape: Shape, fill: Scalar = 0, axes: Iterable[int] | None = None
    ) -> Value:
        """`x`, with `fill` in its padding. No gradient passes through the padding either."""
        mask = self.mask(shape, axes)
        return build.select(mask, x, fill) if mask else x

    def counts(self, size: Dim) -> Value:
        """For each place of the flat axis, the number of real entries up to and including it."""
        (length,) = self.flat([size])
        if self.is_prefix(size):
            return build.iota((length,)) + 1
        ones = build.cast(self.flat_mask(size), torch.int64)
        if not isinstance(length, int) or length > _SHORT:
            return extern.emit("aten.cumsum.default", [ones, 0], {}, [ones.type])[0]
        pairs = length, length
        is_before = build.iota(pairs, 1) <= build.iota(pairs, 0)
        return build.reduce("sum", build.select(is_before, build.spread(ones, pairs, [0]), 0), [1])

    def positions(self, shape: Shape) -> Value:
        """The position that each real entry has in the flattened `shape`, without padding."""
        padded = self.shape(shape)
        total = build.zeros(INDEX.with_shape(padded))
        for axis, size in enumerate(shape):
            own = build.reshape(self.counts(size) - 1, self._shape(size))
            total = total * build.broadcast(self.number(size), padded, ())
            total = total + build.broadcast(own, padded, self.axes(shape, [axis]))
        return total

    def without_padding(self, x: Value, shape: Shape) -> Value:
        """`x` at its true sizes, which the host then has to read."""
        if not self.any_padded(shape):
            return x
        x = build.reshape(x, self.flat(shape))
        for axis, size in enumerate(shape):
            if self.is_prefix(size):
                x = build.narrow(x, axis, 0, self.renamed(size))
            else:
                rows = build.gather(build.move_axis(x, axis, 0), [self._places(size)])
                x = build.move_axis(rows, 0, axis)
        return x

    def with_padding(self, x: Value, shape: Shape) -> Value:
        """The inverse of `without_padding`."""
        for axis, (size, length) in enumerate(zip(shape, self.flat(shape), strict=True)):
            if self.is_prefix(size):
                x = build.pad(x, axis, 0, length - x.shape[axis])
            else:
                rows = build.move_axis(x, axis, 0)
                blank = build.zeros(build.resized(rows.type, 0, length))
                x = build.move_axis(
                    build.scatter("set", blank, rows, [self._places(size)]), 0, axis
                )
        return build.reshape(x, self.shape(shape))

    def _places(self, size: Dim) -> Value:
        type = INDEX.with_shape((self.renamed(size), 1))
        return build.reshape(
            extern.emit(NONZERO, [self.flat_mask(size)], {}, [type])[0], type.shape[:1]
        )

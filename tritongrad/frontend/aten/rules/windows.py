"""Rules for sliding windows (`unfold` and pooling), and for reflection and replication padding.

An axis becomes two, the windows and the *taps* within each, and pooling reduces over the taps:

    max_pool1d(x, 2), on [6]        reshape to [3, 2], then the maximum over the last axis

Pooling handles one axis at a time, last first, which also keeps torch's choice among equal maxima.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tritongrad.frontend.aten.rules.indexing import Positions, at_least_1d, take_along
from tritongrad.frontend.aten.rules.table import axis_of, conform, length, rule_for, widened
from tritongrad.ir import Dim, TensorType, Value, build
from tritongrad.ir.build import apply, equal, reduce, select
from tritongrad.ir.dims import cdiv

# Up to this many taps are read as slices, whose gradient fuses and needs no atomics. More are read
# by a gather.
_FEW_TAPS = 4


class _Windows(NamedTuple):
    """Where the windows lie along one axis. Both values have the shape [windows, taps]."""

    positions: Value
    inside: Value  # false for a tap that falls in the padding
    tiles: bool  # whether they lie end to end from position 0, so that a reshape reads them
    spacing: tuple[int, int, int] | None = None  # the stride, padding and dilation, if regular

    def read(self, x: Value, axis: int) -> Value:
        """`x`, with `axis` replaced by two: the windows and their taps."""
        count, taps = self.positions.shape
        if self.tiles:
            covered = build.narrow(x, axis, 0, count * taps)
            return build.reshape(covered, (*x.shape[:axis], count, taps, *x.shape[axis + 1 :]))
        if self.spacing and isinstance(taps, int) and taps <= _FEW_TAPS:
            stride, pad, dilation = self.spacing
            padded = build.pad(x, axis, pad, pad + stride - 1)  # ceil_mode may run past the end
            parts = [build.narrow(padded, axis, i * dilation, count, stride) for i in range(taps)]
            column = (*x.shape[:axis], count, 1, *x.shape[axis + 1 :])
            return build.concat([build.reshape(part, column) for part in parts], axis + 1)
        return Positions(x, {axis: select(self.inside, self.positions, 0)}).read()

    def mask(self, taps: Value, axis: int) -> Value:
        """`inside`, broadcast to the shape of `taps`, which `read` gave."""
        if self.tiles:
            return build.constant(True, taps.type.with_dtype(torch.bool))
        return build.broadcast(self.inside, taps.shape, [axis, axis + 1])

    def counts(self) -> Value:
        """For each window, how many of its taps are inside the input."""
        return reduce("sum", build.cast(self.inside, torch.int64), [1])


def _regular(size: Dim, count: Dim, taps: Dim, stride: int, pad: int, dilation: int) -> _Windows:
    """`count` evenly spaced windows over an axis of length `size`."""
    positions = (build.iota((count, taps)) * stride + build.iota((count, taps), 1) * dilation) - pad
    inside = (positions >= 0) & (positions < conform(size, positions.type))
    spacing = stride, pad, dilation
    spare = size - count * taps
    fits = isinstance(spare, int) and spare >= 0
    return _Windows(positions, inside, fits and spacing == (taps, 0, 1), spacing)


def _adaptive(size: int, count: int) -> _Windows:
    """The `count` windows of adaptive pooling, which may differ in length by one."""
    taps = max(cdiv((i + 1) * size, count) - i * size // count for i in range(count))
    window, tap = build.iota((count, taps)), build.iota((count, taps), 1)
    positions = apply("quot", window * size, count) + tap
    return _Windows(positions, positions * count < (window + 1) * size, size % count == 0)


def _per_axis(rank: int, values: int | Sequence[int]) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * (rank // len(values))


def _pool_windows(
    rank: int, out: TensorType, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> dict[int, _Windows]:
    options = (_per_axis(rank, v) for v in (kernel, stride or kernel, padding, dilation))
    return {
        axis: _regular(x.shape[axis], out.shape[axis], *settings)
        for axis, *settings in zip(range(x.rank - rank, x.rank), *options, strict=True)
    }


def _sums(x: Value, windows: dict[int, _Windows]) -> Value:
    for axis, window in reversed(windows.items()):
        taps = window.read(x, axis)
        x = reduce("sum", select(window.mask(taps, axis), taps, 0), [axis + 1])
    return x


def _means(out: TensorType, x: Value, windows: dict[int, _Windows], counts: Sequence[Value]) -> Any:
    total = _sums(widened(x, out.dtype), windows)
    spread = [build.broadcast(n, out.shape, [a]) for a, n in zip(windows, counts, strict=True)]
    divisor = build.cast(functools.reduce(Value.__mul__, spread), total.dtype)
    return build.cast(total / divisor, out.dtype)


def _avg_pool(
    rank: int,
    out: TensorType,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    if not x.dtype.is_floating_point:
        return NotImplemented
    windows = _pool_windows(rank, out, x, kernel, stride, padding, 1)
    if count_include_pad and not ceil_mode:
        divisor = divisor or math.prod(_per_axis(rank, kernel))
    if divisor:
        return build.cast(_sums(widened(x, out.dtype), windows) / divisor, out.dtype)
    counted = list(windows.values())
    if count_include_pad:  # but not what ceil_mode adds beyond it
        counted = [
            w._replace(inside=w.positions < conform(x.shape[axis] + pad, w.positions.type))
            for (axis, w), pad in zip(windows.items(), _per_axis(rank, padding), strict=True)
        ]
    return _means(out, x, windows, [w.counts() for w in counted])


def _maxima(out: TensorType, x: Value, windows: dict[int, _Windows]) -> Any:
    """The maxima, and their positions in the flattened input.

    As in torch, the first of equal maxima wins, unless there is a NaN. Then the last NaN wins.
    """
    if not x.dtype.is_floating_point:
        return NotImplemented
    x, stride = widened(x, out.dtype), 1
    flat = build.zeros(x.type.with_dtype(torch.int64))
    for axis, window in reversed(windows.items()):
        flat += build.iota(x.shape, axis) * conform(stride, flat.type)
        stride *= x.shape[axis]  # type: ignore[assignment]
        taps, across = window.read(x, axis), [axis + 1]
        inside, tap = window.mask(taps, axis), build.iota(taps.shape, axis + 1)
        keys = select(inside, build.stop_gradient(taps), -math.inf)
        is_max = inside & equal(keys, build.spread(reduce("max", keys, across), keys.shape, across))
        first = reduce("min", select(is_max, tap, length(taps, axis + 1) - 1), across)
        last_nan = reduce("max", select(build.is_nan(keys), tap, -1), across)
        best = select(last_nan < 0, first, last_nan)
        column = build.reshape(best, build.resized(taps.type, axis + 1, 1).shape)
        x, flat = (
            build.reshape(take_along(y, axis + 1, column), best.shape)
            for y in (taps, window.read(flat, axis))
        )
    return [build.cast(x, out.dtype), flat]


def _max_pool(
    rank: int,
    out: TensorType,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Any:
    return _maxima(out, x, _pool_windows(rank, out, x, kernel, stride, padding, dilation))


def _adaptive_pool(is_max: bool, rank: int, out: TensorType, x: Value, _: Any) -> Any:
    if 0 in out.shape or not x.dtype.is_floating_point:
        return NotImplemented
    counts: Any = out.shape
    windows = {a: _adaptive(length(x, a), counts[a]) for a in range(x.rank - rank, x.rank)}
    if is_max:
        return _maxima(out, x, windows)
    return _means(out, x, windows, [w.counts() for w in windows.values()])


for _rank in (2, 3):
    rule_for(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    rule_for(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule_for(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_pool, False, _rank))
    rule_for(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_pool, True, _rank))


@rule_for("unfold")
def _unfold(out: TensorType, x: Value, dim: int, size: Dim, step: int) -> Value:
    if not x.rank:
        return build.narrow(at_least_1d(x), 0, 0, size)
    axis = axis_of(x, dim)
    windows = _regular(x.shape[axis], out.shape[axis], size, step, 0, 1)
    if windows.tiles:
        return build.move_axis(windows.read(x, axis), axis + 1, x.rank)
    positions = Positions(x, {axis: windows.positions})
    is_disjoint = isinstance(size, int) and size <= step
    taps = positions.read() if is_disjoint else positions.read(overlaps=True)
    return build.move_axis(taps, axis + 1, x.rank)


def _reflected(x: Value, axis: int, before: Dim, after: Dim) -> list[Value]:
    starts = (1, before), (x.shape[axis] - 1 - after, after)
    return [build.flip(build.narrow(x, axis, start, n), axis) for start, n in starts]


def _replicated(x: Value, axis: int, before: Dim, after: Dim) -> list[Value]:
    ends = (0, before), (x.shape[axis] - 1, after)
    return [
        build.expand(build.narrow(x, axis, end, 1), build.resized(x.type, axis, n).shape)
        for end, n in ends
    ]


def _pad(
    margins: Callable[..., list[Value]], out: TensorType, x: Value, widths: Sequence[int]
) -> Value:
    for axis, before, after in zip(
        reversed(range(x.rank)), widths[::2], widths[1::2], strict=False
    ):
        low, high = margins(x, axis, max(before, 0), max(after, 0))
        x = build.narrow(build.concat([low, x, high], axis), axis, max(-before, 0), out.shape[axis])
    return x


for _rank in (1, 2, 3):
    rule_for(f"reflection_pad{_rank}d")(functools.partial(_pad, _reflected))
    rule_for(f"replication_pad{_rank}d")(functools.partial(_pad, _replicated))

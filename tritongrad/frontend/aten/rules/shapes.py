"""Rules for views, concatenation, padding, and factories such as `zeros` and `arange`.

The fake kernel has already computed the result's shape, so most rules take it from `out`:

    x[1], on f32[3, 4]      reshape(slice(x, axis 0, start 1, length 1), [4])

The rule for a view must be a chain of ops on the first operand, so that trace/aliasing.py can write
back through it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tritongrad.frontend.aten.rules.indexing import take
from tritongrad.frontend.aten.rules.table import axis_of, conform, length, overwritten, rule_for
from tritongrad.frontend.trace.aliasing import replace_slice
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, TensorType, Value, build
from tritongrad.ir.nodes import Operand, Scalar


@rule_for("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
@rule_for(
    "prims.squeeze", "prims.view_of", "prims.collapse_view", "prims.split_dim", "prims.reshape"
)
def _reshape(out: TensorType, x: Value, *_: Any) -> Any:
    return build.reshape(x, out.shape) if x.dtype == out.dtype else NotImplemented


@rule_for("expand")
def _expand(out: TensorType, x: Value, *_: Any, **__: Any) -> Value:
    return build.expand(x, out.shape)


@rule_for("as_strided")
def _as_strided(out: TensorType, x: Value, _: Any, __: Any, offset: Any = None) -> Any:
    """Only a view of the first element is the same whatever the layout of `x`."""
    if out.numel != 1 or offset is not None or 0 in x.shape:
        return NotImplemented
    for axis in range(x.rank):
        x = build.narrow(x, axis, 0, 1)
    return build.reshape(x, out.shape)


@rule_for("prims.broadcast_in_dim")
def _broadcast_in_dim(out: TensorType, x: Value, _: Any, axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return build.expand(build.reshape(x, [sizes.get(i, 1) for i in range(out.rank)]), out.shape)


@rule_for("permute", "prims.transpose")
def _permute(out: TensorType, x: Value, dims: Sequence[int]) -> Value:
    return build.transpose(x, (axis_of(x, dim) for dim in dims))


@rule_for("transpose", "t")
def _transpose(out: TensorType, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return build.transpose(x, (swap.get(axis, axis) for axis in range(x.rank)))


@rule_for("slice")
def _slice(
    out: TensorType,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    axis = axis_of(x, dim)
    first = _from_start(x, axis, start or 0) if out.shape[axis] else 0
    return build.narrow(x, axis, first, out.shape[axis], step)


def _from_start(x: Value, axis: int, index: Dim) -> Dim:
    """A possibly negative `index`, counted from the start. Symbolic sizes get guards here."""
    size = active().sizes.size
    if not size(index) < 0:
        return index
    return 0 if size(index + x.shape[axis]) < 0 else index + x.shape[axis]


@rule_for("narrow_copy")
def _narrow(out: TensorType, x: Value, dim: int, start: int, size: Dim) -> Value:
    axis = axis_of(x, dim)
    return build.narrow(x, axis, _from_start(x, axis, start), size)


@rule_for("select")
def _select(out: TensorType, x: Value, dim: int, index: Dim) -> Value:
    axis, sizes = axis_of(x, dim), active().sizes
    if not sizes.is_known(sizes.size(x.shape[axis])):  # torch could not check the index
        return take(x, axis, build.size(index), wrap=True).read()
    return build.reshape(build.narrow(x, axis, _from_start(x, axis, index), 1), out.shape)


@rule_for("unbind")
def _unbind(out: TensorType, x: Value, dim: int = 0) -> list[Value]:
    return [_select(out, x, dim, index) for index in range(length(x, dim))]


@rule_for("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _split(out: TensorType, x: Value, sizes: Dim | Sequence[Dim], dim: int = 0) -> list[Value]:
    axis = axis_of(x, dim)
    if isinstance(sizes, Dim):
        total, each = length(x, dim), active().sizes.constant(sizes)
        sizes = [min(each, total - start) for start in range(0, total, each or 1)] or [0]
    return [build.narrow(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@rule_for("slice_scatter")
def _slice_scatter(
    out: TensorType,
    x: Value,
    new: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    axis = axis_of(x, dim)
    if not new.shape[axis]:
        return x
    return replace_slice(x, build.cast(new, x.dtype), axis, _from_start(x, axis, start or 0), step)


@rule_for("select_scatter")
def _select_scatter(out: TensorType, x: Value, new: Value, dim: int, index: int) -> Value:
    axis = axis_of(x, dim)
    row = build.reshape(build.cast(new, x.dtype), build.resized(out, axis, 1).shape)
    return replace_slice(x, row, axis, _from_start(x, axis, index), 1)


@rule_for("cat", "prims.cat")
def _cat(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    parts = [build.cast(part, out.dtype) for part in parts]
    joined = build.concat([part for part in parts if part.rank == out.rank], dim % out.rank)
    return _depending_on_empty(joined, parts)


def _depending_on_empty(joined: Value, parts: Sequence[Value]) -> Value:
    """`joined`, made to depend on its empty `parts`.

    A concatenation drops them, but torch gives each an empty gradient, and not None.
    """
    for part in parts:
        if 0 in part.shape and part.dtype.is_floating_point:
            nothing = build.reduce("sum", part, range(part.rank))
            joined = overwritten(conform(nothing, joined.type), joined)
    return joined


@rule_for("stack")
def _stack(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    shape = build.resized(out, dim % out.rank, 1).shape
    return _cat(out, [build.reshape(part, shape) for part in parts], dim)


@rule_for("flip", "prims.rev")
def _flip(out: TensorType, x: Value, dims: Sequence[int]) -> Value:
    return functools.reduce(build.flip, [axis_of(x, dim) for dim in dims if x.rank], x)


@rule_for("roll")
def _roll(out: TensorType, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    x = x if dims else build.reshape(x, [out.numel])
    x = x if x.rank else build.reshape(x, [1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(x, dim)
        size, moved = x.shape[axis], shift + x.shape[axis] if shift < 0 else shift
        if isinstance(size, int) or abs(shift) > active().sizes.size(size):
            moved = shift % max(length(x, axis), 1)
        halves = build.narrow(x, axis, size - moved, moved), build.narrow(x, axis, 0, size - moved)
        x = build.concat(halves, axis)
    return build.reshape(x, out.shape)


@rule_for("repeat")
def _repeat(out: TensorType, x: Value, repeats: Sequence[int]) -> Value:
    shape = (1,) * (out.rank - x.rank) + x.shape
    interleaved = [size for pair in zip(repeats, shape, strict=True) for size in pair]
    tiled = build.broadcast(build.reshape(x, shape), interleaved, range(1, 2 * out.rank, 2))
    return build.reshape(tiled, out.shape)


@rule_for("constant_pad_nd")
def _pad(out: TensorType, x: Value, widths: Sequence[int], value: Scalar = 0) -> Value:
    for axis, before, after in zip(
        reversed(range(x.rank)), widths[::2], widths[1::2], strict=False
    ):
        padded = build.pad(x, axis, max(before, 0), max(after, 0), value)
        x = _depending_on_empty(build.narrow(padded, axis, max(-before, 0), out.shape[axis]), [x])
    return x


def _filled(value: Scalar, out: TensorType, *_: Any, **__: Any) -> Value:
    return build.constant(value, out)


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    rule_for(_name, f"{_name}_like", f"new_{_name}")(functools.partial(_filled, _value))
rule_for("empty_strided", "new_empty_strided", "empty_permuted")(functools.partial(_filled, 0))


@rule_for("full", "full_like", "new_full", "scalar_tensor")
def _full(out: TensorType, *args: Operand, **_: Any) -> Value:
    return conform(args[-1], out)


@rule_for("eye")
def _eye(out: TensorType, *_: Any, **__: Any) -> Value:
    return build.cast(build.equal(build.iota(out.shape, 0), build.iota(out.shape, 1)), out.dtype)


@rule_for("arange")
def _arange(out: TensorType, *bounds: Any, **_: Any) -> Value:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    steps = build.iota(out.shape)
    if out.dtype.is_floating_point and (start, step) != (0, 1):
        steps = build.cast(steps, torch.float64)
    if (start, step) != (0, 1):
        steps = steps * conform(step, steps.type) + conform(start, steps.type)
    return build.cast(steps, out.dtype)

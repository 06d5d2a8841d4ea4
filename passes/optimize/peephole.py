"""The rewrites of single ops that `simplify` applies: constant folding, identities, merged views.

Before:

    func @f(%x: f32[3]) {
      %wide = broadcast %x <axes = [1]> : f32[100, 3]
      %e = exp %wide : f32[100, 3]
      %t = transpose %e <order = [1, 0]> : f32[3, 100]
      %y = transpose %t <order = [1, 0]> : f32[100, 3]
      return %y
    }

After `simplify`:

    func @f(%x: f32[3]) {
      %e = exp %x : f32[3]
      %y = broadcast %e <axes = [1]> : f32[100, 3]
      return %y
    }

Each rule emits and returns a cheaper value for the op's result, or returns None. Every rule must be
exact, also at NaN, infinity and -0.0. So `x * 0` stays, and so does `x + 0` on floats.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch

from tritongrad.ir import Op, Value, build, dims
from tritongrad.ir.interpreter.tensors import Interpreter
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.types import dtype_kind

# This bounds compile time, and is no matter of speed: without it, a tensor that grows by one part
# at a time would be flattened again for each part.
_MAX_FLATTENED_PARTS = 64


def rewrite(op: Op) -> Value | None:
    if op.name in ("constant", "extern"):
        return None
    if 0 in op.result.shape:
        return build.zeros(op.result.type)
    rule = _RULES.get(op.name)
    return _fold_constants(op) or (rule(op) if rule else None) or _defer_broadcast(op)


def _fold_constants(op: Op) -> Value | None:
    numbers = [x.constant for x in op.operands]
    if not numbers or numbers[0] is None or None in numbers:
        return None
    if has_trait(op, Trait.VIEW, Trait.IDENTITY) and op.name != "copy":
        return build.constant(numbers[0], op.result.type)
    if not has_trait(op, Trait.ELEMENTWISE) or dtype_kind(op.result.dtype) == "c":
        return None
    # An op that may raise must do so when it runs, and only then.
    if op.name in ("quot", "rem"):
        if not numbers[1]:
            return None
    elif has_trait(op, Trait.MAY_FAULT):
        return None
    cpu = torch.device("cpu")
    xs = [torch.tensor(x.constant, dtype=x.dtype, device=cpu) for x in op.operands]
    scalar = Op(op.name, [], [Value(op.result.type.with_shape(()))])
    return build.constant(Interpreter(cpu).primitive(scalar, *xs).item(), op.result.type)


def _defer_broadcast(op: Op) -> Value | None:
    """f(broadcast(x)) -> broadcast(f(x)), which is less to compute and less to save."""
    sources = [x.made_by("broadcast") for x in op.operands if x.constant is None]
    if not has_trait(op, Trait.ELEMENTWISE) or not sources or sources[0] is None:
        return None
    axes, shape = sources[0].attrs["axes"], sources[0].operands[0].shape
    if any(source is None or source.attrs["axes"] != axes for source in sources):
        return None

    def before_broadcast(x: Value) -> Value:
        assert x.op
        if x.constant is None:
            return x.op.operands[0]
        return build.constant(x.constant, x.type.with_shape(shape))

    type = op.result.type.with_shape(shape)
    result = build.one(op.name, map(before_broadcast, op.operands), type, **op.attrs)
    return build.broadcast(result, op.result.shape, axes)


def _without_identity(op: Op, identity: int) -> Value | None:
    """If one operand of a commutative op is its identity element, the other operand."""
    x, y = op.operands
    if y.constant == identity:
        return x
    return y if x.constant == identity else None


def _div(op: Op) -> Value | None:
    """x / 4 -> x * 0.25. Only a power of two has an exact reciprocal."""
    x, divisor = op.operands[0], op.operands[1].constant
    if divisor == 1:
        return x
    if divisor is None or dtype_kind(x.dtype) != "f" or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    tiny = torch.finfo(x.dtype).tiny
    return x * (1 / divisor) if tiny <= abs(divisor) <= 1 / tiny else None


def _select(op: Op) -> Value | None:
    pred, x, y = op.operands
    if pred.constant is not None:
        return x if pred.constant else y
    return x if x is y else None


def _cast(op: Op) -> Value | None:
    """cast(cast(x)) -> cast(x), if the inner cast loses nothing."""
    inner = op.operands[0].made_by("cast")
    if inner is None:
        return None
    source, middle = inner.operands[0].dtype, inner.result.dtype
    is_exact = source == torch.bool or (
        dtype_kind(source) == dtype_kind(middle) == "f" and source.itemsize < middle.itemsize
    )
    return build.cast(inner.operands[0], op.result.dtype) if is_exact else None


def _broadcast(op: Op) -> Value | None:
    """broadcast(broadcast(x)) -> broadcast(x)"""
    inner = op.operands[0].made_by("broadcast")
    if inner is None:
        return None
    axes = [op.attrs["axes"][axis] for axis in inner.attrs["axes"]]
    return build.broadcast(inner.operands[0], op.result.shape, axes)


def _transpose(op: Op) -> Value | None:
    """transpose(transpose(x)) -> transpose(x)"""
    inner = op.operands[0].made_by("transpose")
    if inner is None:
        return None
    return build.transpose(inner.operands[0], (inner.attrs["order"][i] for i in op.attrs["order"]))


def _reshape(op: Op) -> Value | None:
    (x,) = op.operands
    if x.type == op.result.type:
        return x
    if inner := x.made_by("reshape"):
        return build.reshape(inner.operands[0], op.result.shape)
    concat = x.made_by("concat")
    return _reshape_parts(concat, op.result) if concat else None


def _reshape_parts(concat: Op, result: Value) -> Value | None:
    """reshape(concat(a, b)) -> concat(reshape(a), reshape(b)), so that a kernel sees the parts.

    It applies where the reshape merges the concatenated axis with the axes after it, which leaves
    each part in one piece.
    """
    for old_axes, new_axes in dims.reshape_groups(concat.result.shape, result.shape):
        if old_axes[0] == concat.attrs["axis"] and len(old_axes) > len(new_axes) == 1:
            parts = []
            for part in concat.operands:
                size = dims.product(part.shape[axis] for axis in old_axes)
                shape = build.resized(result.type, new_axes[0], size).shape
                parts.append(build.reshape(part, shape))
            return build.concat(parts, new_axes[0])
    return None


def _concat(op: Op) -> Value | None:
    """concat(concat(a, b), c) -> concat(a, b, c)"""

    def parts(x: Value) -> Sequence[Value]:
        inner = x.made_by("concat")
        return inner.operands if inner and inner.attrs == op.attrs else [x]

    flat = [part for x in op.operands for part in parts(x)]
    if len(op.operands) < len(flat) <= _MAX_FLATTENED_PARTS:
        return build.concat(flat, op.attrs["axis"])
    return None


def _slice(op: Op) -> Value | None:
    """slice(concat(parts)) -> concat(slices of the parts that it overlaps)"""
    inner, axis = op.operands[0].made_by("concat"), op.attrs["axis"]
    if inner is None or inner.attrs["axis"] != axis or op.attrs["step"] != 1:
        return None
    start, size, starts = op.attrs["start"], op.result.shape[axis], _part_starts(inner)
    if not (isinstance(start, int) and isinstance(size, int) and starts):
        return None
    kept = []
    for i in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, start + size)):
        low, high = max(start, starts[i]), min(start + size, starts[i + 1])
        kept.append(build.narrow(inner.operands[i], axis, low - starts[i], high - low))
    return build.concat(kept, axis)


@functools.lru_cache(maxsize=16)  # a stack of thousands of parts may be sliced once for each
def _part_starts(concat: Op) -> list[int] | None:
    """Where each part starts, and where the last one ends. None if a length is symbolic."""
    lengths = [part.shape[concat.attrs["axis"]] for part in concat.operands]
    static = [length for length in lengths if isinstance(length, int)]
    return [0, *itertools.accumulate(static)] if static == lengths else None


def _reduce(op: Op) -> Value | None:
    (x,), axes = op.operands, op.attrs["axes"]
    if 0 in x.shape:  # then it is a sum or a product: torch rejects an empty max or min
        return build.constant(1 if op.attrs["kind"] == "prod" else 0, op.result.type)
    return build.reshape(x, op.result.shape) if all(x.shape[axis] == 1 for axis in axes) else None


def _check_index(op: Op) -> Value | None:
    index, size = op.operands[0], op.attrs["size"]
    if (known := index.constant) is not None:
        return index if isinstance(size, int) and 0 <= known < size else None
    iota = _iota_behind(index)
    spare = size - iota.shape[0] if iota else None
    return index if isinstance(spare, int) and spare >= 0 else None


def _lt(op: Op) -> Value | None:
    """iota < 0 -> false, so that `x[arange(n), i]` is seen to count along an axis."""
    x, y = op.operands
    return build.zeros(op.result.type) if y.constant == 0 and _iota_behind(x) else None


def _iota_behind(x: Value) -> Value | None:
    """The `iota` whose elements `x` repeats or reshapes, if there is one."""
    while view := x.made_by("broadcast", "reshape"):
        x = view.operands[0]
    return x if x.made_by("iota") else None


# An op needs no entry here: one that has none is only simplified less.
_RULES: dict[str, Callable[[Op], Value | None]] = {
    "add": lambda op: _without_identity(op, 0) if dtype_kind(op.result.dtype) == "i" else None,
    "mul": lambda op: _without_identity(op, 1),
    "div": _div,
    "size": lambda op: build.size(op.attrs["dim"]) if isinstance(op.attrs["dim"], int) else None,
    "dot": lambda op: build.zeros(op.result.type) if 0 in op.operands[0].shape else None,
    "scatter": lambda op: op.operands[0] if 0 in op.operands[1].shape else None,
    "identity": lambda op: op.operands[0],
    "lt": _lt,
    "select": _select,
    "cast": _cast,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "concat": _concat,
    "reduce": _reduce,
    "check_index": _check_index,
}

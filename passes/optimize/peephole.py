"""Local rewrites. Each gives a cheaper value for an op, or None, and is exact at NaN and -0.0."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from tritongrad.ir import Op, Value, build, dims
from tritongrad.ir.interpreter import Interpreter
from tritongrad.ir.ops import ELEMENTWISE, VIEWS, kind

_MOST_JOINED = 64  # or else growing a tensor one part at a time would take quadratic time


def rewrite(op: Op) -> Value | None:
    if op.name in ("constant", "extern"):
        return None
    if 0 in op.result.shape:
        return build.zeros(op.result.type)
    rule = _RULES.get(op.name)
    return _fold(op) or (rule(op) if rule else None) or _defer_broadcast(op)


def _fold(op: Op) -> Value | None:
    numbers = [x.constant for x in op.operands]
    if not numbers or numbers[0] is None or None in numbers:
        return None
    if op.name in VIEWS or op.name in ("stop_gradient", "fence"):
        return build.constant(numbers[0], op.result.type)
    if op.name not in ELEMENTWISE or op.name == "check_index" or kind(op.result.dtype) == "c":
        return None
    if op.name in ("quot", "rem") and not numbers[1]:
        return None
    cpu = torch.device("cpu")
    xs = [torch.tensor(x.constant, dtype=x.dtype, device=cpu) for x in op.operands]
    scalar = Op(op.name, [], [Value(op.result.type.with_shape(()))])
    return build.constant(Interpreter(cpu).primitive(scalar, *xs).item(), op.result.type)


def _defer_broadcast(op: Op) -> Value | None:
    """f(broadcast(x)) -> broadcast(f(x)): less to compute, and less to save."""
    sources = [x.made_by("broadcast") for x in op.operands if x.constant is None]
    if op.name not in ELEMENTWISE or not sources or sources[0] is None:
        return None
    axes, shape = sources[0].attrs["axes"], sources[0].operands[0].shape
    if any(source is None or source.attrs["axes"] != axes for source in sources):
        return None

    def small(x: Value) -> Value:
        assert x.op
        if x.constant is None:
            return x.op.operands[0]
        return build.constant(x.constant, x.type.with_shape(shape))

    result = build.one(
        op.name, map(small, op.operands), op.result.type.with_shape(shape), **op.attrs
    )
    return build.broadcast(result, op.result.shape, axes)


def _unit(op: Op, unit: int) -> Value | None:
    """The other operand of a commutative op, where one operand is `unit`."""
    x, y = op.operands
    return x if y.constant == unit else y if x.constant == unit else None


def _select(op: Op) -> Value | None:
    pred, x, y = op.operands
    if pred.constant is not None:
        return x if pred.constant else y
    return x if x is y else None


def _cast(op: Op) -> Value | None:
    inner = op.operands[0].made_by("cast")
    if inner is None:
        return None
    source, middle = inner.operands[0].dtype, inner.result.dtype
    exact = source == torch.bool or (
        kind(source) == kind(middle) == "f" and source.itemsize < middle.itemsize
    )
    return build.cast(inner.operands[0], op.result.dtype) if exact else None


def _broadcast(op: Op) -> Value | None:
    inner = op.operands[0].made_by("broadcast")
    if inner is None:
        return None
    axes = [op.attrs["axes"][axis] for axis in inner.attrs["axes"]]
    return build.broadcast(inner.operands[0], op.result.shape, axes)


def _transpose(op: Op) -> Value | None:
    inner = op.operands[0].made_by("transpose")
    if inner is None:
        return None
    return build.transpose(inner.operands[0], (inner.attrs["order"][i] for i in op.attrs["order"]))


def _reshape(op: Op) -> Value | None:
    (x,), shape = op.operands, op.result.shape
    if x.type == op.result.type:
        return x
    if inner := x.made_by("reshape"):
        return build.reshape(inner.operands[0], shape)
    joined = x.made_by("concat")
    for olds, news in dims.reshape_groups(x.shape, shape) if joined else ():
        # Parts that stay whole when axes merge are joined afterwards, where a kernel sees them.
        if joined and olds[0] == joined.attrs["axis"] and len(olds) > len(news) == 1:
            sizes = [dims.product(part.shape[axis] for axis in olds) for part in joined.operands]
            types = [build.resized(op.result.type, news[0], size) for size in sizes]
            return build.concat(
                [build.reshape(p, t.shape) for p, t in zip(joined.operands, types, strict=True)],
                news[0],
            )
    return None


def _concat(op: Op) -> Value | None:
    def parts(x: Value) -> Sequence[Value]:
        inner = x.made_by("concat")
        return inner.operands if inner and inner.attrs == op.attrs else [x]

    flat = [part for x in op.operands for part in parts(x)]
    return (
        build.concat(flat, op.attrs["axis"])
        if len(op.operands) < len(flat) <= _MOST_JOINED
        else None
    )


def _slice(op: Op) -> Value | None:
    inner, axis = op.operands[0].made_by("concat"), op.attrs["axis"]
    if inner is None or inner.attrs["axis"] != axis or op.attrs["step"] != 1:
        return None
    start, size, starts = op.attrs["start"], op.result.shape[axis], _starts(inner)
    if not (isinstance(start, int) and isinstance(size, int) and starts):
        return None
    kept = []
    for i in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, start + size)):
        low, high = max(start, starts[i]), min(start + size, starts[i + 1])
        kept += [build.narrow(inner.operands[i], axis, low - starts[i], high - low)]
    return build.concat(kept, axis)


@functools.lru_cache(maxsize=16)  # a stack of thousands may be sliced as often
def _starts(concat: Op) -> list[int] | None:
    lengths = [part.shape[concat.attrs["axis"]] for part in concat.operands]
    static = [length for length in lengths if isinstance(length, int)]
    return [0, *itertools.accumulate(static)] if static == lengths else None


def _reduce(op: Op) -> Value | None:
    (x,), axes = op.operands, op.attrs["axes"]
    if 0 in x.shape:  # only sums and products: torch refuses the others
        return build.constant(op.attrs["kind"] == "prod", op.result.type)
    return build.reshape(x, op.result.shape) if all(x.shape[axis] == 1 for axis in axes) else None


def _check_index(op: Op) -> Value | None:
    index, size = op.operands[0], op.attrs["size"]
    known = index.constant
    return index if known is not None and isinstance(size, int) and 0 <= known < size else None


_RULES: dict[str, Callable[[Op], Value | None]] = {
    "add": lambda op: _unit(op, 0) if kind(op.result.dtype) == "i" else None,
    "mul": lambda op: _unit(op, 1),
    "div": lambda op: op.operands[0] if op.operands[1].constant == 1 else None,
    "size": lambda op: build.size(op.attrs["dim"]) if isinstance(op.attrs["dim"], int) else None,
    "dot": lambda op: build.zeros(op.result.type) if 0 in op.operands[0].shape else None,
    "scatter": lambda op: op.operands[0] if 0 in op.operands[1].shape else None,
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

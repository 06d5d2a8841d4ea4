"""Functions that append ops to the block being built.

    with build.block() as ops:
        y = build.apply("tanh", build.dot(x, w) + 1)

Where an op would do nothing, as a cast to the same dtype would, no op is made and the operand is
returned.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch

from tritongrad.ir.dims import Dim, Shape, Size, without
from tritongrad.ir.nodes import (
    Carry,
    Location,
    Loop,
    Op,
    Operand,
    Region,
    Scalar,
    Sequenced,
    Value,
    current_block,
    current_location,
)
from tritongrad.ir.ops import Trait, names_with
from tritongrad.ir.types import INDEX, TensorType, as_element, dtype_kind

T = TypeVar("T")

_COMPARISONS = names_with(Trait.COMPARISON)


class _Setting(Generic[T]):
    """Sets a context variable for the length of a `with` block.

    It is entered once or twice for every op, and `contextmanager` would take four times as long.
    """

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self.variable, self.value = variable, value

    def __enter__(self) -> T:
        self.token = self.variable.set(self.value)
        return self.value

    def __exit__(self, *_: object) -> None:
        self.variable.reset(self.token)


def block(ops: list[Op] | None = None) -> contextlib.AbstractContextManager[list[Op]]:
    """Within this context, new ops are appended to `ops`, or to a new list."""
    return _Setting(current_block, [] if ops is None else ops)


def at(location: Location | None) -> contextlib.AbstractContextManager[Location | None]:
    """Within this context, new ops get `location` as their source line, unless it is None."""
    return _Setting(current_location, location or current_location.get())


def insert(*ops: Op) -> None:
    """Append ops that exist already."""
    current_block.get().extend(ops)


def emit(
    name: str,
    operands: Iterable[Value],
    types: Iterable[TensorType],
    attrs: Mapping[str, Any] | None = None,
    regions: Sequence[Region] = (),
    tag: object = None,
) -> Sequence[Value]:
    """Append any op but a loop, with results of the given `types`."""
    results = [Value(type) for type in types]
    insert(Op(name, list(operands), results, attrs or {}, regions, current_location.get(), tag))
    return results


def one(name: str, operands: Iterable[Value], type: TensorType, **attrs: Any) -> Value:
    """Append an op that has one result and no region."""
    return emit(name, operands, [type], attrs)[0]


def region(body: Callable[..., Iterable[Value]], types: Iterable[TensorType] = ()) -> Region:
    """The region that `body` builds when it is called with parameters of these `types`."""
    params = [Value(type) for type in types]
    with block() as ops:
        results = list(body(*params))
    return Region(params, ops, results)


def constant(value: Scalar, type: TensorType) -> Value:
    """`value`, converted as torch would convert it, in every element."""
    return one("constant", [], type, value=as_element(value, type.dtype))


def zeros(type: TensorType) -> Value:
    return constant(0, type)


def size(dim: Dim) -> Value:
    return constant(dim, INDEX) if isinstance(dim, int) else one("size", [], INDEX, dim=dim)


def as_dim(value: Value) -> Dim:
    """The inverse of `size`."""
    if op := value.made_by("size", "constant"):
        dim: Dim = op.attrs["dim" if op.name == "size" else "value"]
        return dim
    return Size.of(value)


def iota(shape: Shape, axis: int = 0) -> Value:
    """Each element's position along `axis`."""
    return broadcast(one("iota", [], INDEX.stacked(shape[axis])), shape, [axis])


def _lift(operands: Sequence[Operand]) -> list[Value]:
    type = next(x.type for x in operands if isinstance(x, Value))
    return [x if isinstance(x, Value) else constant(x, type) for x in operands]


def apply(name: str, *operands: Operand) -> Value:
    """An elementwise op. Numbers become constants of the other operand's type."""
    values = _lift(operands)
    type = values[0].type
    return one(name, values, type.with_dtype(torch.bool) if name in _COMPARISONS else type)


def equal(x: Value, y: Operand) -> Value:
    return apply("eq", x, y)


def is_nan(x: Value) -> Value:
    return apply("ne", x, x)


def select(pred: Value, if_true: Operand, if_false: Operand) -> Value:
    x, y = _lift([if_true, if_false])
    return one("select", [pred, x, y], x.type)


def total(terms: Iterable[Value]) -> Value:
    """The sum of one or more terms."""
    return functools.reduce(Value.__add__, terms)


def sign(x: Value) -> Value:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def cast(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else one("cast", [x], x.type.with_dtype(dtype))


def stop_gradient(x: Value, **attrs: Any) -> Value:
    return one("stop_gradient", [x], x.type, **attrs) if dtype_kind(x.dtype) in "fc" else x


def identity(x: Value) -> Value:
    """`x` as a second value, which `gradients` can tell from the first."""
    return one("identity", [x], x.type)


def fence(x: Value, against: str) -> Value:
    """`x`, behind an optimization barrier against "fusion", "sinking" or "zeros"."""
    return one("fence", [x], x.type, against=against)


def check(condition: Value, error: type[Exception], message: str) -> Op:
    """Raise `error` unless every element of `condition` is true."""
    emit("check", [condition], [], {"error": error.__name__, "message": message})
    return current_block.get()[-1]


def check_index(index: Value, size: Dim, error: type[Exception] = IndexError) -> Value:
    attrs = {} if error is IndexError else {"error": error.__name__}
    return one("check_index", [index], index.type, size=size, **attrs)


def broadcast(x: Value, shape: Iterable[Dim], axes: Iterable[int]) -> Value:
    """`x` repeated to `shape`. Its own axes end up at `axes`."""
    type = x.type.with_shape(shape)
    return x if type.rank == x.rank else one("broadcast", [x], type, axes=tuple(axes))


def spread(x: Value, shape: Shape, reduced: Iterable[int]) -> Value:
    """`x` repeated along the axes that a reduction took from `shape`."""
    return broadcast(x, shape, sorted(set(range(len(shape))) - set(reduced)))


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast by NumPy's rules."""
    extra = len(shape) - x.rank
    kept = [axis for axis in range(extra, len(shape)) if x.shape[axis - extra] == shape[axis]]
    return broadcast(reshape(x, [shape[axis] for axis in kept]), shape, kept)


def transpose(x: Value, order: Iterable[int]) -> Value:
    order = tuple(order)
    if order == tuple(range(x.rank)):
        return x
    return one("transpose", [x], x.type.with_shape(x.shape[axis] for axis in order), order=order)


def untranspose(x: Value, order: Sequence[int]) -> Value:
    """The inverse of `transpose` with the same `order`."""
    return transpose(x, map(order.index, range(len(order))))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    return transpose(x, [*order[:destination], source, *order[destination:]])


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    type = x.type.with_shape(shape)
    return x if type == x.type else one("reshape", [x], type)


def resized(type: TensorType, axis: int, size: Dim) -> TensorType:
    return type.with_shape((*type.shape[:axis], size, *type.shape[axis + 1 :]))


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """A `slice` of `size` positions along `axis`."""
    if size == x.shape[axis]:
        return x
    step = 1 if size == 1 else step
    return one("slice", [x], resized(x.type, axis, size), axis=axis, start=start, step=step)


def flip(x: Value, axis: int) -> Value:
    return one("flip", [x], x.type, axis=axis)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    type = resized(parts[0].type, axis, sum(part.shape[axis] for part in parts))
    return one("concat", parts, type, axis=axis)


def pad(x: Value, axis: int, before: Dim, after: Dim, value: Scalar = 0) -> Value:
    low, high = ([constant(value, resized(x.type, axis, n))] if n else [] for n in (before, after))
    return concat([*low, x, *high], axis)


def unslice(x: Value, axis: int, start: Dim, step: int, length: Dim) -> Value:
    """Zeros of the given `length` along `axis`, with `x` in the slice `start::step`."""
    span = (x.shape[axis] - 1) * step + 1 if x.shape[axis] else 0
    if step > 1:
        columns = reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        spaced = resized(x.type, axis, x.shape[axis] * step).shape
        x = narrow(reshape(pad(columns, axis + 1, 0, step - 1), spaced), axis, 0, span)
    return pad(x, axis, start, length - start - span)


def reduce(kind: str, x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(sorted(axes))
    type = x.type.with_shape(without(x.shape, *axes))
    return one("reduce", [x], type, kind=kind, axes=axes) if axes else x


def dot(a: Value, b: Value) -> Value:
    return one("dot", [a, b], a.type.with_shape((*a.shape[:-1], b.shape[-1])))


def gather(table: Value, indices: Sequence[Value]) -> Value:
    shape = (*indices[0].shape, *table.shape[len(indices) :])
    return one("gather", [table, *indices], table.type.with_shape(shape))


def scatter(mode: str, table: Value, rows: Value, indices: Sequence[Value]) -> Value:
    return one("scatter", [table, rows, *indices], table.type, mode=mode)


def cond(pred: Value, if_true: Region, if_false: Region) -> Sequence[Value]:
    return emit("cond", [pred], [x.type for x in if_true.results], regions=[if_true, if_false])


class LoopBuilder:
    """Collects a loop part by part. Build its body in `block(builder.ops)`, then `finish`."""

    def __init__(self, length: Dim | None, reverse: bool = False) -> None:
        """A scan of `length` iterations, or a while if `length` is None."""
        self.count = Value(INDEX, "trips")
        self.length, self.reverse = length, reverse
        self.tag: object = None
        self.trips = Size.of(self.count) if length is None else length
        self.index = Value(INDEX, "t")
        self.ops: list[Op] = []
        self._carries: dict[Value, Carry] = {}
        self._xs: dict[Value, Value] = {}
        self._ys: dict[Value, Value] = {}

    def carry(self, init: Value, name: str = "") -> Value:
        """Add a carry that starts as `init`. Returns its value in the current iteration."""
        current = Value(init.type, name)
        self._carries[current] = Carry(init, current, current, Value(init.type, name))
        return current

    def advance(self, current: Value, next: Value) -> Value:
        """Set a carry's value for the next iteration. Returns its value after the loop."""
        self._carries[current] = self._carries[current]._replace(next=next)
        return self._carries[current].final

    def scan(self, whole: Value, name: str = "") -> Value:
        """The row of `whole` that the current iteration reads."""
        return self._xs.setdefault(whole, Value(whole.type.with_shape(whole.shape[1:]), name))

    def stack(self, item: Value, name: str = "") -> Value:
        """The loop's result that stacks the `item` of every iteration."""
        return self._ys.setdefault(item, Value(item.type.stacked(self.trips), name))

    def finish(self) -> Loop:
        loop = Loop(
            self.count if self.length is None else self.length,
            self.index,
            list(self._carries.values()),
            [Sequenced(whole, item) for whole, item in self._xs.items()],
            [Sequenced(whole, item) for item, whole in self._ys.items()],
            self.ops,
            reverse=self.reverse,
            location=current_location.get(),
            tag=self.tag,
        )
        insert(loop)
        return loop

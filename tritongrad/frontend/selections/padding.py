"""Pads each selection to its bound, so that its size is no longer one that the data decides.

    before                                  after
    %n = reduce (cast %mask)
    %s = gather %x, (nonzero %mask)         %s = select %mask, %x, 0        : f32[4]
    %y = log %s             : f32[%n]       %y = log %s                     : f32[4]
    %total = reduce %y                      %total = reduce (select %mask, %y, 0)

The padding may hold anything, such as the logarithm of 0 above, and so may its gradient. Neither
does harm, because a `select` stands wherever a value enters or leaves a padded axis: after a
broadcast along it, before a reduction over it, and on both sides of a matmul. The derivative of a
`select` is a `select`, so that holds for gradients of every order.

An op that has no padded form, such as a sort, gets its operands at their true sizes, for which the
host waits. That is not possible in a loop or a branch, so there it is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from tritongrad.frontend.checks import emit
from tritongrad.frontend.selections import batched_externs, padded_indexing
from tritongrad.frontend.selections.batched_externs import is_batched
from tritongrad.frontend.selections.making import Selection, is_selected
from tritongrad.frontend.selections.padded_axes import PaddedAxes, Selected, Unpaddable
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Loop, Op, Region, Size, TensorType, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.ops import Trait, names_with
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import dtype_kind

_KEEP_POSITIONS = names_with(Trait.ELEMENTWISE, Trait.IDENTITY) | {"constant", "gradients"}


def pad_selections(body: Region, renamed: Rewriter) -> Region:
    """`body` with padded selections. `renamed` leads to its values, and is made to follow them."""
    padder = _Padder(body)
    with build.block() as ops:
        padder.run(body.ops)
        results = [padder.padded.without_padding(padder[x], x.shape) for x in body.results]
    renamed.mapping = padder.mapping | {x: padder[y] for x, y in renamed.mapping.items()}
    return Region((), ops, results)


def require_padded_form(op: Op) -> None:
    """Refuse the new extern `op` now if padding would, so that its loop or branch can act on it."""
    tracer = active()
    if tracer.scope is not tracer.root and is_selected(_sizes(op)) and not is_batched(op):
        _refuse(op)


def _sizes(op: Op) -> list[Dim]:
    shapes = (size for x in (*op.operands, *op.results) for size in x.shape)
    return [*shapes, *(x for x in op.attrs.values() if isinstance(x, Size))]


def _refuse(op: Op) -> NoReturn:
    what = op.attrs.get("target", f"the `{op.name}` in this line")
    tags = (x.op.tag for x in dims.symbols(*_sizes(op)) if x.op)
    emit.refuse(
        f"in a loop or a branch, {what} cannot take a selection, whose size the data decides",
        "Apply it to the whole tensor and select afterwards, or mask with torch.where.",
        (site for tag in tags if isinstance(tag, Selection) for site in tag.sites),
        op.location,
    )


class _Padder(Rewriter):
    def __init__(self, body: Region) -> None:
        super().__init__()
        self.padded, self.live = (
            PaddedAxes(body.ops, self.dim),
            dataflow.live(body.ops, body.results),
        )
        self.outermost = set(body.ops)
        self.zeroed: set[Value] = set()  # the new values whose padding is known to be zero

    def type(self, type: TensorType) -> TensorType:
        return type.with_shape(self.padded.shape(type.shape)) if type.symbols else type

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op.tag, Selection):
            return [self.selection(op)]
        if not is_selected(sizes := _sizes(op)):
            return self.copy(op)
        if op.results and not op.regions and self.live.isdisjoint(op.results):
            return [build.zeros(self.type(x.type)) for x in op.results]
        try:
            with build.block() as ops:
                results = self.with_padding(op, sizes)
        except Unpaddable:
            if op not in self.outermost or op.regions:
                _refuse(op)
            return self.at_true_sizes(op)
        build.insert(*ops)
        return results

    def with_padding(self, op: Op, sizes: Sequence[Dim]) -> Sequence[Value]:
        padded, operands = self.padded, self.values(op.operands)
        is_whole = all(padded.any_padded([n]) or not is_selected([n]) for n in sizes)
        if op.name == "size":
            return [padded.number(op.attrs["dim"])]
        if op.name == "reshape" and op.operands[0].made_by("iota"):
            return [padded.positions(op.result.shape)]
        if op.name == "iota":
            return [padded.positions(op.result.shape)]
        if not is_whole and op.name != "slice" and op not in self.outermost:
            raise Unpaddable
        if padded_indexing.is_nonzero(op, padded):
            places = padded.positions(op.operands[0].shape)
            return [build.reshape(places, padded.shape(op.result.shape))]
        if isinstance(op, Loop) and padded.any_padded([op.trips]):
            return self.scan_over_padding(op)
        if op.name == "check":
            condition = padded.filled(operands[0], op.operands[0].shape, True)
            return build.emit("check", [condition], [], op.attrs)
        if op.name == "extern":
            return batched_externs.call(padded, op, operands)
        if op.name == "dot":
            return [self.dot(op)]
        if rule := _RULES.get(op.name):
            return [rule(padded, op, *operands)]
        if op.regions or op.name in _KEEP_POSITIONS:
            return self.copy(op)
        raise Unpaddable

    def at_true_sizes(self, op: Op) -> Sequence[Value]:
        operands = [self.padded.without_padding(self[x], x.shape) for x in op.operands]
        types = [Rewriter.type(self, x.type) for x in op.results]
        results = build.emit(op.name, operands, types, self.attrs(op))
        pairs = zip(results, op.results, strict=True)
        return [self.padded.with_padding(new, old.shape) for new, old in pairs]

    def selection(self, op: Op) -> Value:
        """Record the selection whose size `op` defines, and return that size."""
        padded = self.padded
        if op.name == "reduce":
            (old,) = op.operands
            assert old.op
            mask = padded.filled(self[old.op.operands[0]], old.shape, False)
            count = build.reduce("sum", build.cast(mask, torch.int64), range(mask.rank))
            selected = Selected(old.type.numel, mask, is_prefix=False)
        else:
            source, count = (
                build.as_dim(op.operands[1]),
                build.apply("min", *self.values(op.operands)),
            )
            places = padded.positions((source,))
            mask = padded.filled(
                places < build.broadcast(count, places.shape, ()), (source,), False
            )
            selected = Selected(source, mask, padded.is_prefix(source))
        padded.selected[Size.of(op.result)] = selected
        return count

    def dot(self, op: Op) -> Value:
        padded, shape = self.padded, op.result.shape
        a, b = (
            build.reshape(padded.filled(self[x], x.shape), padded.flat(x.shape))
            for x in op.operands
        )
        return padded.filled(build.reshape(build.dot(a, b), padded.shape(shape)), shape)

    def scan_over_padding(self, old: Loop) -> Sequence[Value]:
        """A scan over every place of the axis, whose body runs only at the real entries."""
        padded, (trips,) = self.padded, self.padded.flat([old.trips])
        loop = build.LoopBuilder(trips, old.reverse)
        carries = [loop.carry(self[carry.init]) for carry in old.carries]
        rows = [
            loop.scan(build.reshape(self[whole], (trips, *self.type(item.type).shape)))
            for whole, item in old.xs
        ]
        is_real, is_prefix = loop.scan(padded.flat_mask(old.trips)), padded.is_prefix(old.trips)
        index = loop.index if is_prefix else loop.scan(padded.counts(old.trips) - 1)
        with build.block(loop.ops):
            step = build.region(lambda: self.inline(old.body, [index, *carries, *rows]))
            skip = build.region(lambda: [*carries, *(build.zeros(self[y].type) for _, y in old.ys)])
            results = build.cond(is_real, step, skip)
        finals = [loop.advance(*pair) for pair in zip(carries, results, strict=False)]
        stacks = [loop.stack(y) for y in results[len(carries) :]]
        loop.finish()
        shapes = (padded.shape(whole.shape) for whole, _ in old.ys)
        return [*finals, *map(build.reshape, stacks, shapes)]


def _broadcast(padded: PaddedAxes, op: Op, x: Value) -> Value:
    shape, kept = op.result.shape, op.attrs["axes"]
    x = build.broadcast(x, padded.shape(shape), padded.axes(shape, kept))
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return padded.filled(x, shape, axes=added) if dtype_kind(x.dtype) in "fc" else x


def _reduce(padded: PaddedAxes, op: Op, x: Value) -> Value:
    shape, kind, axes = op.operands[0].shape, op.attrs["kind"], op.attrs["axes"]
    x = padded.filled(x, shape, _neutral(kind, x.dtype), axes)
    return build.reduce(kind, x, padded.axes(shape, axes))


def _neutral(kind: str, dtype: torch.dtype) -> Scalar:
    if kind in ("sum", "prod") or dtype == torch.bool:
        return kind in ("prod", "min")
    if dtype.is_floating_point:
        return math.inf if kind == "min" else -math.inf
    return torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min


def _transpose(padded: PaddedAxes, op: Op, x: Value) -> Value:
    return build.transpose(x, padded.axes(op.operands[0].shape, op.attrs["order"]))


def _reshape(padded: PaddedAxes, op: Op, x: Value) -> Value:
    if padded.outline(op.operands[0].shape) != padded.outline(op.result.shape):
        raise Unpaddable
    return build.reshape(x, padded.shape(op.result.shape))


def _concat(padded: PaddedAxes, op: Op, *parts: Value) -> Value:
    axis, shape = op.attrs["axis"], op.result.shape
    sizes = tuple(x.shape[axis] for x in op.operands)
    if not padded.any_padded([*sizes, shape[axis]]):
        return build.concat(parts, *padded.axes(shape, [axis]))
    if padded.parts.get(shape[axis]) != sizes:
        raise Unpaddable
    flat = [
        build.reshape(x, padded.flat(old.shape)) for x, old in zip(parts, op.operands, strict=True)
    ]
    return build.reshape(build.concat(flat, axis), padded.shape(shape))


def _slice_or_flip(padded: PaddedAxes, op: Op, x: Value) -> Value:
    axis, old, shape = op.attrs["axis"], op.operands[0].shape, op.result.shape
    start, type = op.attrs.get("start", 0), x.type.with_shape(padded.shape(shape))
    if not is_selected([old[axis], shape[axis], start]):
        attrs = {**op.attrs, "axis": padded.axes(old, [axis])[0]}
        attrs |= {"start": padded.renamed(start)} if op.name == "slice" else {}
        return build.one(op.name, [x], type, **attrs)
    if is_selected([shape[axis]]) and not padded.any_padded([shape[axis]]):
        raise Unpaddable
    size, length = shape[axis], padded.number(old[axis])
    index = padded.positions((size,)) * op.attrs.get("step", -1)
    first = length - 1 if op.name == "flip" else padded.number(start)
    index = index + build.broadcast(first, index.shape, ())
    fits = (index >= 0) & (index < build.broadcast(length, index.shape, ()))
    build.check(padded.filled(fits, (size,), True), IndexError, "index out of range")
    index = build.reshape(build.select(fits, index, 0), () if size == 1 else padded.flat([size]))
    table = build.move_axis(build.reshape(x, padded.flat(old)), axis, 0)
    rows = build.gather(table, [padded_indexing.located(padded, old[axis], index)])
    rows = rows if size == 1 else build.move_axis(rows, 0, axis)
    return padded.filled(build.reshape(rows, type.shape), shape, axes=[axis])


def _divide(padded: PaddedAxes, op: Op, x: Value, divisor: Value) -> Value:
    """An integer division by zero would trap."""
    return build.apply(op.name, x, padded.filled(divisor, op.result.shape, 1))


def _hash(padded: PaddedAxes, op: Op, key: Value, _: Value) -> Value:
    """Any distinct counters give random bits, and those of the padded shape cost least."""
    return build.apply("hash", key, build.reshape(build.iota((key.type.numel,)), key.shape))


_RULES: dict[str, Callable[..., Value]] = {
    **{"broadcast": _broadcast, "reduce": _reduce, "transpose": _transpose, "reshape": _reshape},
    **{"concat": _concat, "slice": _slice_or_flip, "flip": _slice_or_flip},
    **{"quot": _divide, "rem": _divide, "hash": _hash},
    "gather": padded_indexing.gather,
    "scatter": padded_indexing.scatter,
    "check_index": padded_indexing.check_index,
}

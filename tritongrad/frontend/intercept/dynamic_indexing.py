"""Indexing by integers that are known only at run time.

Torch would read such an index on the host. Here it becomes a `gather`, which is still a view:

    xs[t]               gather %xs[%t]
    xs[t : t + 3]       gather %xs[%t + iota(3)]
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.aten.rules.indexing import take
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Size, Value, build, dims
from tritongrad.ir.types import dtype_kind


def is_position(item: Any) -> bool:
    """Whether an index item is one run-time integer: a symbolic scalar or a 0-d tensor."""
    if isinstance(item, SymbolicScalar):
        return item.value.dtype == torch.int64
    is_integer = (
        isinstance(item, Tensor) and dtype_kind(item.dtype) == "i" and item.dtype != torch.uint8
    )
    return is_integer and not item.ndim


def _is_window(item: Any) -> bool:
    return isinstance(item, slice) and any(
        isinstance(x, SymbolicScalar) for x in (item.start, item.stop)
    )


def _axes_consumed(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def apply(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Apply the run-time items of `index` to `x`. Returns that view, and the remaining index."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(is_position(item) or _is_window(item) for item in items):
        return x, index
    spans = [_axes_consumed(item) for item in items]
    axis, rest = 0, []
    hidden = x.ndim - sum(spans)
    for item, span in zip(items, spans, strict=True):
        if is_position(item):
            x = select(x, axis, item)
            continue
        if _is_window(item):
            x, item = window(x, axis, item), slice(None)
        rest.append(item)
        axis += hidden if item is Ellipsis else span
    return x, tuple(rest)


def select(x: Tensor, axis: int, position: Tensor | SymbolicScalar) -> Tensor:
    tracer = active()
    with tracer.paused():
        view = x.select(axis, 0)
    index = position.value if isinstance(position, SymbolicScalar) else tracer.read(position)
    sites = position.sites if isinstance(position, SymbolicScalar) else frozenset()
    tracer.bind_view(view, x, take(tracer.read(x), axis, index, wrap=True, sites=sites).read())
    return view


def window(x: Tensor, axis: int, span: slice) -> Tensor:
    """A slice whose bounds depend on a loop's index, and whose length is constant."""
    tracer = active()
    bounds = [
        SymbolicScalar.lift(bound)
        for bound in (0 if span.start is None else span.start, span.stop)
        if bound is not None
    ]
    start, *stop = (polynomial(bound.value) for bound in bounds)
    length = stop[0] - start if stop and span.step is None else None
    if (
        not isinstance(length, int)
        or length < 1
        or not _stays_within(start, x.shape[axis] - length)
    ):
        symbolic = [x for x in (span.start, span.stop) if isinstance(x, SymbolicScalar)]
        symbolic[0].concretize()
    if length == 1:
        return select(x, axis, bounds[0]).unsqueeze(axis)
    with tracer.paused():
        view = x.narrow(axis, 0, length)
    index = build.broadcast(bounds[0].value, (length,), ()) + build.iota((length,))
    tracer.bind_view(view, x, take(tracer.read(x), axis, index).read())
    return view


def polynomial(value: Value) -> Dim:
    """An integer `value` as a polynomial in the values that it is a sum or product of."""
    if op := value.made_by("add", "sub", "mul"):
        a, b = map(polynomial, op.operands)
        return a * b if op.name == "mul" else a + b if op.name == "add" else a - b
    return build.as_dim(value)


def _stays_within(start: Dim, last: Any) -> bool:
    """Whether `start` is in [0, last] on every iteration. Otherwise Python would clip the slice."""
    tracer = active()
    index, *others = dict.fromkeys(dims.symbols(start)) or [None]
    trip_count = tracer.staging.trip_counts.get(index)
    is_linear = isinstance(start, Size) and all(len(monomial) < 2 for monomial, _ in start.terms)
    if others or trip_count is None or not is_linear:
        return False
    return all(0 <= dims.evaluate(start, lambda _, t=t: t) <= last for t in (0, trip_count - 1))  # type: ignore[misc]

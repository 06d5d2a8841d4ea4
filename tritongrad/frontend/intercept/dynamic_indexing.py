"""Indexing by integers that are known only at run time.

Torch would read such an index on the host. Here it becomes a `gather`, which is still a view:

    xs[t]               gather %xs[%t]
    xs[t : t + 3]       gather %xs[%t + iota(3)]
    xs[:n]              gather %xs[iota(min(%n, 24))], which is a selection
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.aten.guarded_tensors import is_guardable
from tritongrad.frontend.aten.rules.indexing import checked, take
from tritongrad.frontend.checks import emit
from tritongrad.frontend.checks.index_bounds import least, polynomial
from tritongrad.frontend.events.untaken_branches import assumes
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of, host_constant
from tritongrad.frontend.selections import making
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
    return isinstance(item, slice) and any(map(is_run_time, (item.start, item.stop)))


def is_run_time(bound: Any) -> bool:
    if isinstance(bound, Tensor):
        return active().read(bound).constant is None
    return isinstance(bound, SymbolicScalar) or _is_selected(bound)


def settled(bound: Any) -> Any:
    """A slice's `bound`, as a constant under a guard where that gives the better program."""
    if not isinstance(bound, Tensor | SymbolicScalar):
        return bound
    tracer, bound = active(), host_constant(_integer(host_constant(bound)))
    if isinstance(bound, SymbolicScalar) and is_guardable(bound.value):
        tracer.scalars.has_tensor_bounds = True
        return bound.as_index() if tracer.decisions.has_constant_numbers else bound
    return bound


def _is_selected(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and making.is_selected([active().sizes.dim(size)])


def _is_all(span: slice) -> bool:
    return span.start is None and span.stop is None and span.step is None


def _axes_consumed(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def apply(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Apply the run-time items of `index` to `x`. Returns that view, and the remaining index."""
    items = list(index) if isinstance(index, tuple) else [index]
    if any(map(_is_window, items)):
        items = [
            slice(settled(s.start), settled(s.stop), s.step) if _is_window(s) else s for s in items
        ]
        index = tuple(items)
    has_selection = active().selections.sizes and any(map(_is_selected, x.shape))
    if not has_selection and not any(is_position(item) or _is_window(item) for item in items):
        return x, index
    spans = [_axes_consumed(item) for item in items]
    axis, rest = 0, []
    hidden = x.ndim - sum(spans)
    for item, span in zip(items, spans, strict=True):
        # Torch cannot tell where a constant index falls in a selection.
        is_selected = has_selection and axis < x.ndim and _is_selected(x.shape[axis])
        if is_position(item) or (is_selected and type(item) is int):
            x = select(x, axis, SymbolicScalar.lift(item) if type(item) is int else item)
            continue
        if _is_window(item) or (is_selected and isinstance(item, slice) and not _is_all(item)):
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
    """A slice with a run-time bound, or of a selection. Its length may be one that varies."""
    tracer, given = active(), (span.start, span.stop)
    size = tracer.sizes.dim(x.shape[axis])
    bounds = [None if n is None else SymbolicScalar.lift(_integer(n)) for n in given]
    sites = frozenset(site for n in bounds if n is not None for site in n.sites)
    if span.step is not None and (type(span.step) is not int or span.step != 1):
        cause = "a slice whose length is known only at run time cannot have a step"
        emit.refuse(cause, "Take the step first, and then the slice.", sites)
    first = build.size(0) if bounds[0] is None else bounds[0].value
    end = build.size(size) if bounds[1] is None else bounds[1].value
    start, length = polynomial(first), polynomial(end) - polynomial(first)
    if span.stop is None and isinstance(start, int) and start < 0 and least(size + start) >= 0:
        return _fixed_window(x, axis, SymbolicScalar(end + start, sites), -start)
    if isinstance(length, int) and length > 0:
        last = x.shape[axis] - length
        if tracer.sizes.is_known(last) and _stays_within(start, last):
            return _fixed_window(x, axis, SymbolicScalar(first, sites), length)
    first, end, nominal = _clipped(first, end, size)
    count = end - first
    if emit.known_ranges().of(count).low < 0:
        count = build.apply("max", count, 0)
    if isinstance(length, int) and length > 0:
        size = length
        if assumes(build.equal(count, length), "an end of the tensor cuts this slice short"):
            return _fixed_window(x, axis, SymbolicScalar(first, sites), length)
    places = build.iota((making.length_of(count, size, sites, nominal, assumes),))
    if first.constant != 0:
        places = places + build.broadcast(first, places.shape, ())
    return making.view_at(x, axis, places)


def _integer(bound: Any) -> Any:
    if isinstance(bound, Tensor) and bound.numel() == 1 and dtype_kind(bound.dtype) in "bi":
        return SymbolicScalar.of(bound, int)
    if class_of(bound) is float or isinstance(bound, Tensor):
        raise TypeError("slice indices must be integers or None or have an __index__ method")
    return bound if class_of(bound) is int else +bound if class_of(bound) else operator.index(bound)


def _clipped(first: Value, end: Value, size: Dim) -> tuple[Value, Value, Value]:
    """Where a slice starts and ends in an axis of `size`, by Python's rules. It is empty unless the
    end is the greater. The third result is its length, if the axis is long enough."""
    ranges, length = emit.known_ranges(), build.size(size)
    nominal = [n + length if ranges.of(n).high < 0 else n for n in (first, end)]
    if ranges.of(first).low < 0:
        first = build.select(first < 0, build.apply("max", first + length, 0), first)
    if ranges.of(end).high < 0:
        end = end + length
    elif polynomial(end) != size and not ranges.is_within(end, size + 1):
        end = build.select(end < 0, end + length, build.apply("min", end, length))
    return first, end, nominal[1] - nominal[0]


def _fixed_window(x: Tensor, axis: int, start: SymbolicScalar, length: int) -> Tensor:
    if length == 1:
        return select(x, axis, start).unsqueeze(axis)
    index = build.broadcast(start.value, (length,), ()) + build.iota((length,))
    return making.view_at(x, axis, checked(index, active().read(x).shape[axis]))


def _stays_within(start: Dim, last: Any) -> bool:
    """Whether `start` is in [0, last] on every iteration. Otherwise Python would clip the slice."""
    tracer = active()
    index, *others = dict.fromkeys(dims.symbols(start)) or [None]
    trip_count = tracer.staging.trip_counts.get(index)
    is_linear = isinstance(start, Size) and all(len(monomial) < 2 for monomial, _ in start.terms)
    if others or trip_count is None or not is_linear:
        return False
    return all(0 <= dims.evaluate(start, lambda _, t=t: t) <= last for t in (0, trip_count - 1))  # type: ignore[misc]

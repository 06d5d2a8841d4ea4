"""What a `for` loop runs over, as a length and a function from an index to an item.

    zip(xs, range(1, n))        length min(len(xs), n - 1), and item t is (xs[t], 1 + t)

A loop over such a `SymbolicIterable` can be staged. A loop over anything else is unrolled.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.aten import guarded_tensors
from tritongrad.frontend.events import grad_labels
from tritongrad.frontend.python.values import lists, tables, tensor_lists
from tritongrad.frontend.python.values.tables import SHORT
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active

SPLITS = [getattr(x, name) for x in (torch, Tensor) for name in ("unbind", "split", "chunk")]


@dataclass(frozen=True)
class SymbolicIterable:
    length: Any  # an int, a size or a SymbolicScalar, or None if there is no end
    at: Callable[[Any], Any]
    native: Callable[[], Any]  # makes the iterable that eager Python would have
    sources: tuple[tuple[list[Any], int], ...] = ()  # lists that it reads, with their lengths

    def item(self, iteration: Any) -> Any:
        self.check()
        return self.at(iteration)

    def check(self) -> None:
        """Refuse a loop that resizes the list it runs over, since `length` was fixed beforehand."""
        if any(len(items) != length for items, length in self.sources):
            cause = "this loop changes the length of the list that it runs over"
            raise CaptureError(cause, "Use a `while` with an index, or loop over a copy.")

    def __iter__(self) -> Iterator[Any]:
        yield from self.native()

    def __len__(self) -> int:
        return len(self.native())

    def __getitem__(self, index: Any) -> Any:
        return self.native()[index]


class SymbolicRange(SymbolicIterable):
    """A `range` with run-time bounds. Any use other than a loop makes the bounds constants."""

    @staticmethod
    def of(*bounds: Any) -> SymbolicRange:
        return SymbolicRange(**vars(of_range(*bounds)))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(range, name):
            raise AttributeError(f"'range' object has no attribute {name!r}")
        return getattr(self.native(), name)

    def __eq__(self, other: object) -> bool:
        return bool(
            self.native() == (other.native() if isinstance(other, SymbolicRange) else other)
        )

    def __hash__(self) -> int:
        return hash(self.native())

    def __repr__(self) -> str:
        return repr(self.native())


@dataclass(frozen=True)
class HeaderIterator:
    """An iterator made in a loop's header, such as a `zip`. Nothing else can see it advance."""

    iterator: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


class Proxy:
    """The base of the proxies for an object `x` whose iteration is written in Python."""

    def __init__(self, x: Any) -> None:
        self.x = x


def as_symbolic(x: Any) -> SymbolicIterable | None:
    """`x` as a symbolic iterable, or None if a loop over it must be unrolled."""
    if isinstance(x, range):
        return of_range(x.start, x.stop, x.step)
    if isinstance(x, Tensor) and x.ndim:
        return _unbind(x)
    if lists.has_segments(x):
        return _rows(x, lists.dense(lists.settled(x) if lists.is_growing(x) else x))
    x = x.table if type(x) is tables.VaryingItems else x
    has_items = type(x) in (list, tuple) or (type(x) is np.ndarray and x.ndim > 0)
    if has_items and len(x) > SHORT:
        if tables.is_table(x):
            return _table(x)
        return active().staging.split_pieces.get(id(x)) or _tensors(x)
    return x if isinstance(x, SymbolicIterable) else None


def bounds_of(x: Any) -> tuple[Any, ...] | None:
    """The arguments of `range`, if `x` is a plain or a symbolic one."""
    if type(x) is range:
        return x.start, x.stop, x.step
    native = x.native if isinstance(x, SymbolicIterable) else None
    return native.args if isinstance(native, functools.partial) and native.func is range else None


def as_argument(x: Any) -> Any:
    """What a function gets for `x`, which a call in a loop's header has returned."""
    if not isinstance(x, SymbolicIterable):
        return x
    is_known = all(type(bound) is int for bound in bounds_of(x) or ())
    return x.native() if is_known else SymbolicRange(**vars(x))


def _sized(items: Sequence[Any]) -> tuple[tuple[list[Any], int], ...]:
    return ((items, len(items)),) if isinstance(items, list) else ()


def _rows(items: Sequence[Any], segment: lists.ListSegment) -> SymbolicIterable:
    """Iterate over a list with segments, whose items are the rows of `segment`."""
    before = list(items)

    def at(t: Any) -> Any:
        if any(map(operator.is_not, items, before)):  # the loop assigns to its own list
            lists.refuse(before)
        return segment.item(t)

    length = _known(segment.rows[0].shape[0])
    return SymbolicIterable(length, at, lambda: lists.whole(items), _sized(items))


def _tensors(items: Sequence[Any]) -> SymbolicIterable | None:
    """Iterate over a long list of tensors of one type, such as the frames of a sequence."""
    if not tensor_lists.is_sequence(items):
        return None
    before = list(items)

    def at(t: Any) -> Any:
        if not isinstance(t, SymbolicScalar):
            return items[t]
        segment = tensor_lists.stacked(items, t) if _are_identical(items, before) else None
        return t.concretize() if segment is None else segment.item(t)

    return SymbolicIterable(len(items), at, lambda: items, _sized(items))


def _table(items: Sequence[Any]) -> SymbolicIterable:
    """Iterate over a list or an array of numbers, such as a schedule of step sizes."""
    before = list(items) if type(items) is list else items
    live = tables.VaryingItems(items)

    def at(t: Any) -> Any:
        if not isinstance(t, SymbolicScalar):
            return live[operator.index(t)]
        if before is not items and not _are_identical(items, before):
            t.concretize()  # the loop changes its own list
        return tables.item(items, t)

    native = live if tables.varying_path(items) else items
    return SymbolicIterable(tables.length(items), at, lambda: native, _sized(items))


def _are_identical(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def note_pieces(function: Any, pieces: Any, x: Tensor, *args: Any, **kwargs: Any) -> None:
    """Remember that `pieces` came from splitting `x`, so that a loop over them can index `x`."""
    if len(pieces) <= SHORT or any(piece.shape != pieces[0].shape for piece in pieces):
        return
    is_unbind = function.__name__ == "unbind"
    dim = kwargs.get("dim", kwargs.get("axis", (*args, 0)[0 if is_unbind else min(1, len(args))]))
    symbolic = _unbind(x[...], dim) if is_unbind else _split(x, pieces[0].shape[dim], dim)
    if not isinstance(symbolic, SymbolicIterable):
        return

    def at(t: Any) -> Any:
        if type(t) is int:
            return pieces[t]
        piece = symbolic.at(t)
        active().autograd.pieces[id(piece)] = getattr(t, "sites", frozenset())
        return piece

    active().staging.split_pieces[id(pieces)] = replace(symbolic, at=at, native=lambda: pieces)


def _known(size: Any) -> Any:
    """`size` itself if the host knows it, or a symbolic scalar if it depends on the data."""
    return size if active().sizes.is_known(size) else SymbolicScalar.of(size)


def _integer(x: Any) -> Any:
    x = symbolic_scalars.host_constant(x)  # a constant trip count gives the best loop
    if isinstance(x, Tensor) and x.numel() == 1 and not x.is_floating_point():
        x = SymbolicScalar.of(x, int)
    if isinstance(x, SymbolicScalar) and guarded_tensors.is_guardable(x.value):
        # One loop serves every value, but it cannot be unrolled.
        active().scalars.has_tensor_bounds = True
        return x.as_index() if active().decisions.has_constant_numbers else x
    return _known(x) if symbolic_scalars.class_of(x) in (int, bool) else operator.index(x)


def of_range(*bounds: Any) -> SymbolicIterable:
    bounds = tuple(map(_integer, bounds))
    range(*[1] * len(bounds))  # raises as Python does for too few or too many
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    range(0, 0, step := operator.index(step))
    distance = stop - start if step > 0 else start - stop
    length = distance if abs(step) == 1 else (distance + abs(step) - 1) // abs(step)
    if not isinstance(length, SymbolicScalar) and length < 0:
        length = 0
    return SymbolicIterable(length, lambda t: start + t * step, functools.partial(range, *bounds))


def _count(start: Any = 0, step: Any = 1) -> Any:
    native = functools.partial(itertools.count, start, step)
    return (
        SymbolicIterable(None, lambda t: start + t * step, native)
        if type(step) is int
        else native()
    )


def _unbind(x: Tensor, dim: int = 0) -> SymbolicIterable:
    before = (slice(None),) * range(x.ndim)[dim]
    # Eager Python makes all the rows now, so the current grad mode decides their history.
    mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    return SymbolicIterable(
        _known(x.shape[dim]),
        mode(lambda t: grad_labels.as_row(active(), x[(*before, t)])),
        mode(lambda: x.unbind(dim)),
    )


def _split(x: Tensor, split_size: Any, dim: int = 0) -> Any:
    if (
        type(split_size) is not int
        or not 0 < split_size <= x.shape[dim]
        or x.shape[dim] % split_size
    ):
        return x.split(split_size, dim)
    return _unbind(x.unflatten(dim, (-1, split_size)), dim % x.ndim)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    def native() -> Iterable[Any]:
        return zip(*map(lists.whole, iterables), strict=strict)

    parts = [symbolic for x in iterables if (symbolic := as_symbolic(x)) is not None]
    lengths = [part.length for part in parts if part.length is not None]
    if not lengths or len(parts) < len(iterables):
        return native()
    if any(isinstance(n, SymbolicScalar) for n in lengths):
        if strict:
            return native()
        length = functools.reduce(lambda a, b: symbolic_scalars.select(b < a, b, a), lengths)
    elif strict and (len(lengths) < len(parts) or any(n != lengths[0] for n in lengths)):
        return native()
    else:
        length = min(lengths)
    read = tuple(sized for part in parts for sized in part.sources)
    return SymbolicIterable(length, lambda t: tuple(part.at(t) for part in parts), native, read)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (symbolic := as_symbolic(iterable)) is None:
        return enumerate(iterable, start)
    native = functools.partial(enumerate, symbolic, start)
    return replace(symbolic, at=lambda t: (start + t, symbolic.at(t)), native=native)


def _reversed(sequence: Any) -> Any:
    symbolic = None if isinstance(sequence, Tensor) else as_symbolic(sequence)
    if symbolic is None or symbolic.length is None:
        return reversed(sequence)
    last = symbolic.length - 1
    return replace(
        symbolic, at=lambda t: symbolic.at(last - t), native=lambda: reversed(symbolic.native())
    )


# The overrides of these functions that apply in a loop's header.
HEADERS: dict[Any, Callable[..., Any]] = {
    **{range: of_range, zip: _zip, enumerate: _enumerate, reversed: _reversed},
    **{itertools.count: _count, torch.unbind: _unbind, Tensor.unbind: _unbind},
    **{torch.split: _split, Tensor.split: _split},
}

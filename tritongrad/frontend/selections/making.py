"""Gives each selection a symbolic size, which torch sees as one that the data decides.

    x[mask]         %n = reduce (cast %mask) <kind = "sum">;  gather %x, (nonzero %mask) : f32[%n]
    x[:length]      %n = min %length, 24;  gather %x, iota : f32[%n]

That IR is right as it stands, but no kernel can hold a tensor whose size changes. So the op that
defines the size is marked, for padding.py. Selections that are computed alike share one size, so
that `h[~done]` lines up with `x[~done]`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_symbols
from tritongrad.frontend.checks import emit
from tritongrad.frontend.checks.index_bounds import least, polynomial
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Size, Value, build, dims, extern
from tritongrad.ir.nodes import current_block
from tritongrad.ir.types import INDEX

NONZERO = "aten.nonzero.default"
_DEPTH = 8  # how many ops deep two masks or lengths are compared


class Selection(NamedTuple):
    """The tag of an op that defines a selection's size."""

    sites: frozenset[LoopSite]  # the loops whose unrolling would make the size a constant


def is_selected(shape: Iterable[Dim]) -> bool:
    """Whether a size in `shape` depends on a selection's."""
    return any(x.op and isinstance(x.op.tag, Selection) for x in dims.symbols(*shape))


def count_of(mask: Value) -> Size:
    """The number of true elements in `mask`, as a size."""

    def define() -> Value:
        axes, ones = tuple(range(mask.rank)), build.cast(mask, torch.int64)
        return build.one("reduce", [ones], INDEX, kind="sum", axes=axes)

    flat = mask
    while op := flat.made_by("reshape", "identity"):
        flat = op.operands[0]
    return _shared(("mask", _outline(flat)), define, frozenset())


def size_of(number: Value) -> Any:
    """The integer `number` as torch's size, if it is a selection's, as `mask.sum()` is. Or None."""
    sizes, counted = active().sizes, number
    if (size := polynomial(number)) in active().selections.sizes.values():
        return sizes.size(size) if sizes.are_visible([size], active().scope) else None
    while op := counted.made_by("identity", "reshape"):
        counted = op.operands[0]
    total = counted.made_by("reduce")
    ones = total and total.attrs["kind"] == "sum" and total.operands[0].made_by("cast")
    if number.type != INDEX or not ones or ones.operands[0].dtype != torch.bool:
        return None
    return sizes.size(count_of(ones.operands[0]))


def positions_of(mask: Value) -> Value:
    """The positions of the true elements in the flattened `mask`, in order."""
    count, flat = count_of(mask), build.reshape(mask, [mask.type.numel])
    (column,) = extern.emit(NONZERO, [flat], {}, [INDEX.with_shape((count, 1))])
    return build.reshape(column, [count])


def length_of(
    length: Value,
    bound: Dim,
    sites: frozenset[LoopSite] = frozenset(),
    nominal: Value | None = None,
    assumes: Callable[[Value, str], bool] | None = None,
) -> Size:
    """The lesser of `length`, which is not negative, and `bound`, as a size.

    `nominal` is what the length would be if no end of an axis cut it short. With another
    selection of that nominal length, this one shares its size if `assumes` takes them for equal.
    """

    def define() -> Value:
        return build.apply("min", length, build.size(bound))

    known, alike = active().selections.sizes, ("nominal", _outline(nominal or length))
    is_uncut = emit.known_ranges().is_within(length, bound + 1)
    key = "length", _outline(length), None if is_uncut else bound
    if assumes and _is_visible(alike) and not _is_visible(key):
        is_equal = build.equal(define(), build.size(known[alike]))
        if assumes(is_equal, "this slice is lined up with another, but the two differ in length"):
            return known[alike]
    is_new, known[alike] = not _is_visible(key), _shared(key, define, sites)
    if is_new and min(least(polynomial(length)), least(bound)) > 0:  # attention asks for this
        torch_symbols.promise(active().sizes.size(known[alike]) >= 1)
    return known[alike]


def prefix(x: Tensor, axis: int, length: Value, sites: frozenset[LoopSite] = frozenset()) -> Tensor:
    """The view `x[:length]` along `axis`, where `length` is not negative."""
    size = length_of(length, active().sizes.dim(x.shape[axis]), sites)
    return view_at(x, axis, build.iota((size,)))


def view_at(x: Tensor, axis: int, positions: Value) -> Tensor:
    """The view of `x` at consecutive `positions` along `axis`, which are in range."""
    tracer = active()
    length = tracer.sizes.size(positions.shape[0])
    with tracer.paused():
        if not tracer.sizes.is_known(length):
            torch_symbols.promise(length <= x.shape[axis])
        view = x.narrow(axis, 0, length)
    rows = build.gather(build.move_axis(tracer.read(x), axis, 0), [positions])
    tracer.bind_view(view, x, build.move_axis(rows, 0, axis))
    return view


def _shared(key: Hashable, define: Callable[[], Value], sites: frozenset[LoopSite]) -> Size:
    """The size that `key` has had, if it is visible here. Otherwise a new one from `define`."""
    tracer = active()
    known = tracer.selections.sizes
    if not _is_visible(key):
        known[key] = Size.of(define())
        current_block.get()[-1].tag = Selection(sites)
        tracer.sizes.size(known[key])  # records the region that it belongs to
    return known[key]


def _is_visible(key: Hashable) -> bool:
    tracer = active()
    known = tracer.selections.sizes
    return key in known and tracer.sizes.are_visible([known[key]], tracer.scope)


def _outline(value: Value, depth: int = _DEPTH) -> Hashable:
    """Equal for values that the same ops compute from the same values."""
    op = value.op
    if op and op.name in ("identity", "stop_gradient"):
        return _outline(op.operands[0], depth)
    if not op or not depth or op.regions or op.name == "extern" or op.tag or op.results[1:]:
        return value
    if value.type == INDEX and (form := polynomial(value)) != Size.of(value):
        if isinstance(form, int):
            return form
        terms = [(tuple(_outline(x, depth - 1) for x in xs), n) for xs, n in form.terms]
        (variables, factor), *others = terms
        is_one = len(variables) == 1 and factor == 1 and not others
        return variables[0] if is_one else frozenset(Counter(terms).items())
    attrs = tuple((k, repr(x) if isinstance(x, float) else x) for k, x in op.attrs.items())
    return op.name, value.type, attrs, *(_outline(x, depth - 1) for x in op.operands)

"""Arithmetic on the positions of a list's items, which may be known only at run time."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad.frontend.checks import emit, index_bounds
from tritongrad.frontend.phis import questions
from tritongrad.frontend.python.values import lists
from tritongrad.frontend.python.values.lists import ListSegment
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Size, dims


def is_run_time(index: Any) -> bool:
    return isinstance(index, SymbolicScalar | Tensor)


def as_integer(index: Any) -> Any:
    """An index as an integer, which may be symbolic."""
    index = symbolic_scalars.host_constant(index)
    if isinstance(index, Tensor) and index.numel() == 1 and not index.is_floating_point():
        return SymbolicScalar.of(index, int)
    return index if symbolic_scalars.class_of(index) is int else operator.index(index)


def form_of(number: Any) -> Dim:
    return (
        number
        if type(number) is int
        else index_bounds.polynomial(SymbolicScalar.lift(number).value)
    )


def least_of(number: Any) -> Any:
    return index_bounds.least(form_of(number))


def is_plain(entries: Sequence[Any], index: int) -> bool:
    """Whether Python's own count to `index` passes no segment."""
    passed = entries[index:] if index < 0 else entries[: index + 1]
    return not any(type(entry) is ListSegment for entry in passed)


def oriented(entries: Sequence[Any]) -> tuple[list[Any], bool]:
    """The entries with the end that grows last, and whether that reverses them."""
    ends = {x.past.layout.at_front for x in entries if type(x) is ListSegment and x.past}
    if len(ends) > 1:
        lists.refuse(entries)
    return (lists.mirrored(entries), True) if True in ends else ([*entries], False)


def site_of(entries: Sequence[Any]) -> LoopSite:
    site: LoopSite = lists.markers(entries)[-1].past.site
    return site


def steady_distance(distance: Any, entries: Sequence[Any]) -> int | None:
    """What `distance` is at first, if it follows a counter that the program keeps by itself.

    So it does in `while ...: xs.append(f(xs[k])); k += 1`. Capture is refused in the end, unless
    the trace shows that the counter keeps pace with the list.
    """
    tracer, form = active(), form_of(distance)
    index = tracer.scope.indices[0]
    phis = {x: tracer.phis.by_value.get(x) for x in dims.symbols(form) if x is not index}
    if not phis or not all(phi and phi.is_open and phi.sources for phi in phis.values()):
        return None

    def at(step: int, position: Dim) -> Dim:
        """The distance, with each counter at its first value (0) or at its next (-1)."""
        sources = {x: phi.sources[step].value for x, phi in phis.items() if phi}
        values = {x: index_bounds.polynomial(source) for x, source in sources.items()}
        return dims.substitute(form, lambda x: values.get(x, position))

    def check() -> None:
        is_kept = all(phi and not phi.is_open for phi in phis.values())  # or the trace was dropped
        if is_kept and at(-1, Size.of(index) + 1) != form:
            cause = "this index does not keep a fixed distance from the end of a list with no bound"
            remedy = "Count from the list's end, or use a `for` over a range, with a `break`."
            emit.refuse(cause, remedy, lists.sites_of(entries), tracer.pinned_location)

    if not isinstance(first := at(0, 0), int) or first < 1:
        return None
    questions.ask_later(tracer, check)
    return first

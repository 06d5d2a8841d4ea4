"""Arithmetic on the positions of a list's items, which may be known only at run time."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad.frontend.checks import index_bounds
from tritongrad.frontend.phis import questions
from tritongrad.frontend.python.values import lists
from tritongrad.frontend.python.values.lists import ListSegment
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Phi
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Size, Value, dims

_UNSTEADY = "the distance of an index from the end of its list"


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


def steady_distance(position: Any, length: Any) -> int | None:
    """How far `position` is from the end of a list at first, if it follows the program's counter.

    So it does in `while ...: xs.append(f(xs[k])); k += 1`. If the trace shows in the end that the
    counter does not keep pace with the list, capture starts over without this guess.
    """
    tracer, counted = active(), [*{*dims.symbols(form_of(length))}]
    if _UNSTEADY in tracer.decisions.tracked or len(counted) != 1:
        return None
    index, form = counted[0], form_of(length - position)
    phis = {x: tracer.phis.by_value.get(x) for x in dims.symbols(form) if x is not index}
    if not phis or not all(_is_carried(phi, index) for phi in phis.values()):
        return None

    def at(step: int, iteration: Dim) -> Dim:
        """The distance, with each counter at its first value (0) or at its next (-1)."""
        sources = {x: phi.sources[step].value for x, phi in phis.items() if phi}
        values = {x: index_bounds.polynomial(source) for x, source in sources.items()}
        return dims.substitute(form, lambda x: values.get(x, iteration))

    def check() -> None:
        is_kept = all(phi and not phi.is_open for phi in phis.values())  # or the trace was dropped
        if is_kept and at(-1, Size.of(index) + 1) != form:
            questions.track(tracer, _UNSTEADY)

    if not isinstance(first := at(0, 0), int) or first < 1:
        return None
    questions.ask_later(tracer, check)
    return first


def _is_carried(phi: Phi | None, index: Value) -> bool:
    """Whether `phi` is a carry of the loop that has this `index`, which is still being traced."""
    if phi is None or not phi.is_open or not phi.sources or phi.tensor is None:
        return False
    return next(iter(active().indices_around(phi.tensor)), None) is index

"""Lists whose items are assigned by an index that is known only at run time.

    hs = [None] * n                 rows = zeros(n, *h.shape)
    for t in range(n):              for t in range(n):
        hs[t] = h                       rows[t] = h

For as long as the outermost loop or branch that assigns to the list is traced, the list is *open*:
its one entry is a `ListSegment`, whose rows are written in place. That happens before the statement
is traced, so the first assignment ends the trace with `NeedsSlots`.

An item that is unlike the assigned ones, such as None, leaves its slot unset. Reading such a slot
is an error when the program runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from tritongrad.frontend.checks import emit
from tritongrad.frontend.phis import tensor_attributes
from tritongrad.frontend.python.values import abstract_values, frozen, lists
from tritongrad.frontend.python.values.abstract_values import Conflict
from tritongrad.frontend.python.values.lists import ListSegment, bookkeeping
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.snapshot import recording_snapshots
from tritongrad.frontend.trace.decisions import LoopSite, Retrace
from tritongrad.frontend.trace.tracer import active

R = TypeVar("R")


class NeedsSlots(Retrace):
    """Ends the traces of all loops and branches that `owner` is older than."""

    def __init__(self, owner: list[Any], abstract: Any, sites: frozenset[LoopSite]) -> None:
        self.owner, self.abstract, self.sites = owner, abstract, sites


def opening(stage: Callable[[], R]) -> R:
    """Call `stage`, with each list open that it assigns to and no statement around it knows."""
    originals: dict[int, tuple[list[Any], list[Any]]] = {}
    try:
        while True:
            try:
                result = stage()
                break
            except NeedsSlots as need:
                if any(x.label_of(need.owner) is not None for x in recording_snapshots()):
                    raise
                owner, entries = originals.setdefault(id(need.owner), (need.owner, [*need.owner]))
                owner[:] = [_opened(entries, need)]
    except BaseException:
        for owner, entries in originals.values():
            owner[:] = entries
        raise
    for owner, _ in originals.values():
        owner[:] = [_closed(x) if _is_open(x) else x for x in owner]
    return result


def _closed(segment: ListSegment) -> ListSegment:
    frozen.freeze(segment.rows, segment.sites)
    return replace(segment, owner=None)


def _is_open(entry: Any) -> bool:
    return type(entry) is ListSegment and entry.owner is not None


def assign(owner: list[Any], index: Any, value: Any) -> None:
    """`owner[index] = value`."""
    sites = index.sites if isinstance(index, SymbolicScalar) else frozenset()
    sites = sites.union(*(x.sites for x in owner if type(x) is ListSegment))
    snapshot = active().call.snapshot
    if snapshot and snapshot.label_of(owner) is not None:
        cause = "a list from outside the call is assigned to by an index that changes at run time"
        emit.refuse(cause, "Make the list inside the function, or write into a tensor.", sites)
    if lists.is_growing(owner) or (len(owner) > 1 and any(map(_is_open, owner))):
        cause = "a compiled loop both appends to this list and assigns to its items"
        emit.refuse(cause, "Do only one of the two.", sites)
    opening(functools.partial(_write, owner, index, value, sites))


@bookkeeping()
def _write(owner: list[Any], index: Any, value: Any, sites: frozenset[LoopSite]) -> None:
    segment = owner[0] if owner and _is_open(owner[0]) and owner[0].owner is owner else None
    try:
        abstract = abstract_values.generalize(value, constants=True)
        abstract = abstract_values.join(segment.abstract, abstract) if segment else abstract
        tensors = [*abstract_values.flatten(value, abstract)]
        if not tensors or any(abstract_values.copied(value, abstract)):
            raise Conflict
    except Conflict:
        _refuse_unlike(sites)
    if not segment or abstract is not segment.abstract:
        raise NeedsSlots(owner, abstract, sites)
    frozen.freeze(tensors, sites)
    for rows, x in zip(segment.rows, tensors, strict=True):
        tensor_attributes.note_appended(active(), x)
        rows[index] = x
    if segment.is_set is not None:
        segment.is_set[index] = True


def _refuse_unlike(sites: frozenset[LoopSite]) -> NoReturn:
    emit.refuse(
        "the items that are assigned to this list by a run-time index are not all alike",
        "Assign tensors or numbers, or tuples of them, of one shape.",
        sites,
    )


@bookkeeping()
def _opened(entries: Sequence[Any], need: NeedsSlots) -> ListSegment:
    abstract = need.abstract
    for entry in entries:
        with contextlib.suppress(Conflict):
            abstract = abstract_values.join(abstract, lists.kind_of(entry))
    try:
        abstract_values.check(abstract, active().scope, strict=True)
    except Conflict:
        _refuse_unlike(need.sites)
    segment = lists.with_gaps(entries, abstract, need.sites)
    frozen.freeze(segment.rows, segment.sites)
    tracer, is_set = active(), segment.is_set
    rows = [tracer.wrap(tracer.read(x), x.device) for x in segment.rows]
    return replace(
        segment, rows=rows, is_set=None if is_set is None else is_set.clone(), owner=need.owner
    )

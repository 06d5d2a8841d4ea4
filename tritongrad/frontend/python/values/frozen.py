"""Forbids writes in place to the tensors whose values are copied, as by a list's buffer.

hs[t] = h           the buffer gets a copy of `h`
h += 1              refused: in eager mode this changes `hs[t]` too
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from torch import Tensor

from tritongrad.frontend.checks import emit
from tritongrad.frontend.phis import questions
from tritongrad.frontend.regions.branches import may_alias_set
from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Phi
from tritongrad.frontend.trace.tracer import active

_CAUSE = "this writes in place to a tensor that is in a list which a compiled loop indexes"
_REMEDY = "Write out of place, as in `a = a + b`, or use a clone."


def freeze(tensors: Iterable[Tensor], sites: frozenset[LoopSite], cause: str = _CAUSE) -> None:
    """Refuse any later write to the memory of `tensors`, or to memory that it may be.

    Unrolling the loops at `sites` would allow such writes.
    """
    tracer, refuse = active(), functools.partial(emit.refuse, cause, _REMEDY, sites)
    for x in tensors:
        storage = tracer.storage(x)
        found, phis = _sources(storage)
        witness = Storage(storage.value, tracer.root, (), refuse_write=refuse)
        for source in found:
            if not any(other.refuse_write for other in source.may_alias):
                source.may_alias.add(witness)
        questions.assume(tracer, phis, functools.partial(_check_later, storage, found, sites))


def _sources(storage: Storage) -> tuple[set[Storage], set[Phi]]:
    """All memory that `storage` may be, and the phis on the way there."""
    tracer, found, phis, pending = active(), set[Storage](), set[Phi](), [storage]
    while pending:
        if (source := pending.pop()) not in found and not source.refuse_write:
            found.add(source)
            if phi := tracer.phis.by_storage.get(source):
                phis.add(phi)
                pending += (tracer.storage(x.tensor) for x in phi.sources if x.tensor is not None)
    return found | may_alias_set(storage), phis


def _check_later(storage: Storage, known: set[Storage], sites: frozenset[LoopSite]) -> None:
    """A carry may turn out to be a tensor from before its loop, which was not frozen in time."""
    root = active().root
    if any(x.is_written and x.scope is root for x in _sources(storage)[0] - known):
        emit.refuse(_CAUSE, _REMEDY, sites, active().pinned_location)

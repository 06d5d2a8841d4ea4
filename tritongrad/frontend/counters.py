"""Numbers outside the call that the call itself changes, such as a count of steps.

    def forward(self, x):           before the call, the guard reads `self.steps` and adds 1
        self.steps += 1             after it, that sum is assigned to `self.steps`
        return x / self.steps

As a constant, such a *counter* would fail its own guard on every call. So once an attempt has found
one, capture starts over with a placeholder stored in its place. No code sees its real value then,
and a loop that changes it carries it like any other number.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.scalars.varying_numbers import host_values
from tritongrad.frontend.state.host_values import BOOLS, MAY_VARY
from tritongrad.frontend.state.paths import AccessPath, GuardTest
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.state.value_kinds import namespace_of
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace.tracer import Tracer


def install(tracer: Tracer) -> None:
    """Store the placeholders. They are undone with the call's other changes."""
    reads = tracer.host.reads
    reads.hidden.clear()
    for (watched, key), path in tracer.decisions.counters.items():
        if path not in reads.specialized:
            path.test = GuardTest.CLASS
            reads.hidden.add(path)
            watched.restore(watched.contents() | {key: SymbolicScalar.on_host(path)})


def settle(tracer: Tracer, state: Snapshot) -> set[tuple[WatchedObject, Any]]:
    """Start over if the call has changed a new counter. Returns those whose values no guard tests.

    An array that the guard computes must not be changed at all, so that also starts over.
    """
    host, decisions, found = tracer.host, tracer.decisions, {}
    for watched in state.watched_objects if host_values() else ():
        now, keys = watched.changes()
        if keys and host.computes_arrays and host.reads.path_of(watched.owner) in host.arrays:
            host.computes_arrays = False
            tracer.reconsider(replace(decisions, constant_numbers=decisions.constant_numbers + 1))
        for key in keys:
            is_new = (watched, key) not in decisions.counters and class_of(now.get(key))
            if is_new and (path := _path_to_counter(tracer, state, watched, key)):
                found[watched, key] = path
    if found:
        host.reads.specialized -= {*found.values()}
        tracer.reconsider(replace(decisions, counters={**decisions.counters, **found}))
    for (watched, key), path in decisions.counters.items():
        if key not in watched.changes()[1]:  # it was set to what it had been, which is not replayed
            host.reads.specialize(path)
    return {at for at, path in decisions.counters.items() if not _is_needed(path, state)}


def _is_needed(counter: AccessPath, state: Snapshot) -> bool:
    """Whether a guard tests its value, or one computed from it. A condition does not count."""
    computed = {counter}
    for path in state.paths:
        if any(x in computed for x in path.operands if isinstance(x, AccessPath)):
            computed.add(path)
    return any(type(x.value) not in BOOLS for x in computed & state.reads.specialized)


def _path_to_counter(
    tracer: Tracer, state: Snapshot, watched: WatchedObject, key: Any
) -> AccessPath | None:
    old, reads, instance = watched.before.get(key), state.reads, watched.instance
    if type(old) not in MAY_VARY or (instance is None and not isinstance(watched.owner, dict)):
        return None
    with reads.tentatively() as paths:
        if instance is None:
            reads.item(watched.owner, key)
        elif (members := namespace_of(instance)) is not None and key in members:
            reads.member(instance, members, key)
        else:
            reads.field(instance, key, old)
    if not paths or (path := paths[-1]).value is not old or path.is_internal:
        return None
    if not state.is_argument(watched.owner if instance is None else instance):
        return path
    # An argument is often made anew, with the same number. Its changes are replayed in any case.
    return path if path in reads.specialized and tracer.host.varies(path, old) else None

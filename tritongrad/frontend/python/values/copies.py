"""Makes sure that copying a container or an object out of a region goes unnoticed.

    old = state = {"h": h}
    if x.sum() > 0:
        state = {"h": 2 * h}
    state["h"] = 0              # in eager mode this may or may not change `old`

Unless it is the same object on every path, a container comes out of a compiled loop or branch as a
copy. If the program then changes the copy or the original, eager code could see that change through
both names. So where the original has another name, both are watched, and a change to either is
refused. So is asking whether they are the same object.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterable
from typing import Any

from tritongrad import source
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.values import instances
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state import watches
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active, current


def is_opaque(x: Any) -> bool:
    """Whether `x` is a library's object that holds more than its attributes."""
    is_bag = isinstance(x, instances.BAGS) or type(x) in pytree.SUPPORTED_NODES
    return source.is_library(type(x).__module__) and not is_bag


def is_mutable(x: Any) -> bool:
    """Whether `x` is something that a region would copy, and that can be changed."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return not (is_opaque(x) or x.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    if type(x) is types.MethodType or instances.is_permanent(x):
        return False
    return isinstance(x, list | dict) or instances.can_rebuild(x)


def has_a_name(x: Any) -> bool:
    """Whether `x` can be reached from older objects, or from a running function's locals."""
    tracer = active()
    if type(x) is types.CellType and instances.existed(x):  # a running function may have it
        return True
    if id(x) in tracer.staging.copies or (
        tracer.call.snapshot and tracer.call.snapshot.label_of(x) is not None
    ):
        return True
    pending = [
        v for frame in source.user_frames(tracer.call.caller) for v in locals_of(frame).values()
    ]
    for watched in tracer.call.snapshot.watched_objects if tracer.call.snapshot else ():
        pending += watched.contents().values()  # what the call has stored, as in a global dict
    seen = {}
    while pending:
        if (value := pending.pop()) is x:
            return True
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _members(value)
    return False


def _members(x: Any) -> Iterable[Any]:
    is_closed = kinds.is_data(x) or kinds.is_a(x, type) or is_opaque(x)
    return [*instances.members(x), None if is_closed else kinds.namespace_of(x)]


def watch(objects: Iterable[Any], sites: frozenset[LoopSite]) -> None:
    """Forbid later changes to `objects`. Unrolling the loops at `sites` would allow them."""
    for x in objects:
        active().staging.copies.setdefault(id(x), (watches.contents_of(x), sites, source.caller()))


def refuse_changes() -> None:
    for watched, sites, location in active().staging.copies.values():
        if watched.changes()[1]:
            emit.refuse(
                f"{_kind(watched)} that is passed on or collected here changes later, "
                "and may have another name",
                "Build a new one instead of changing it.",
                sites,
                location,
            )


def _kind(watched: watches.WatchedObject) -> str:
    if watched.instance is not None and not dataclasses.is_dataclass(watched.instance):
        return f"a `{type(watched.instance).__name__}`"
    is_variable = type(watched.owner) is types.CellType
    return "a variable of a closure" if is_variable else "a list, dict or dataclass"


def require_identities(*collections: Any) -> None:
    """Native code is about to compare the items of `collections`, at any depth, with each other."""
    first_of: dict[type, Any] = {}
    watched = tracer.staging.copies if (tracer := current()) else {}
    pending, seen = list(collections) if watched else [], set()
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        seen.add(id(x))
        if kinds.collection_class(x) or type(x) is types.MethodType:
            pending += instances.members(x)
        is_copied = id(x) in watched and goes_by_identity(x, "__eq__")
        if is_copied and first_of.setdefault(type(x), x) is not x:
            require_identity(x)


def goes_by_identity(x: Any, method: str) -> bool:
    """Whether `x` has `method`, which is `__eq__` or `__hash__`, from `object`."""
    return getattr(type(x), method) is getattr(object, method)


def require_identity(*objects: Any) -> None:
    """The program asks for the identity of one object, or whether two are the same one."""
    watched = tracer.staging.copies if (tracer := current()) else {}
    if all(id(x) in watched and type(x) is type(objects[0]) for x in objects):
        emit.refuse(
            f"the identity of this `{type(objects[0]).__name__}` depends on the path taken, as a "
            "loop or branch has either passed it on or replaced it",
            "Keep a flag beside it, and test that.",
            {site for x in objects for site in watched[id(x)][1]},
        )

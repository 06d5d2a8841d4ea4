"""Makes sure that copying a list, dict or dataclass out of a region goes unnoticed.

    old = state = {"h": h}
    if x.sum() > 0:
        state = {"h": 2 * h}
    state["h"] = 0              # in eager mode this may or may not change `old`

Unless it is the same object on every path, a container comes out of a compiled loop or branch as a
copy. If the program then changes the copy or the original, eager code could see that change through
both names. So where the original has another name, both are watched, and a change to either is
refused.
"""

from __future__ import annotations

import argparse
import dataclasses
import types
from collections import ChainMap, UserDict, UserList
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.checks import emit
from tritongrad.frontend.state import watches
from tritongrad.frontend.state.contents import PLAIN, cell_contents
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active

_BAGS = torch.nn.Module, types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap


def is_opaque(x: Any) -> bool:
    """Whether `x` is a library's object that holds more than its attributes."""
    is_bag = isinstance(x, _BAGS) or type(x) in pytree.SUPPORTED_NODES
    return source.is_library(type(x).__module__) and not is_bag


def is_mutable(x: Any) -> bool:
    """Whether `x` is a container that a region would copy, and that can be changed."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return not (is_opaque(x) or x.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    return isinstance(x, list | dict)


def has_a_name(x: Any) -> bool:
    """Whether `x` can be reached from the call's arguments, or from a running function's locals."""
    tracer = active()
    if id(x) in tracer.staging.copies or (
        tracer.call.snapshot and tracer.call.snapshot.label_of(x) is not None
    ):
        return True
    pending = [
        v for frame in source.user_frames(tracer.call.caller) for v in locals_of(frame).values()
    ]
    seen = set()
    while pending:
        if (value := pending.pop()) is x:
            return True
        if id(value) not in seen:
            seen.add(id(value))
            pending += _members(value)
    return False


def _members(x: Any) -> Iterable[Any]:
    if isinstance(x, (*PLAIN, Tensor, type)):
        return ()
    if isinstance(x, list | tuple | dict):
        return x.values() if isinstance(x, dict) else x
    if isinstance(x, types.FunctionType):
        return map(cell_contents, x.__closure__ or ())
    return () if is_opaque(x) else getattr(x, "__dict__", {}).values()


def watch(objects: Iterable[Any], sites: frozenset[LoopSite]) -> None:
    """Forbid later changes to `objects`. Unrolling the loops at `sites` would allow them."""
    for x in objects:
        active().staging.copies.setdefault(id(x), (watches.contents_of(x), sites, source.caller()))


def refuse_changes() -> None:
    for watched, sites, location in active().staging.copies.values():
        if watched.changes()[1]:
            emit.refuse(
                "a list, dict or dataclass that is passed on or collected here changes later, "
                "and may have another name",
                "Build a new one instead of changing it.",
                sites,
                location,
            )

"""A list, dict or dataclass comes out of a loop or branch as a copy, unless it is the same on each
path. That cannot be noticed while the original has no other name, or while neither changes.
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
from tritongrad.frontend import watches
from tritongrad.frontend.containers import PLAIN, cell_contents
from tritongrad.frontend.staging import numbers
from tritongrad.frontend.tracer import Site, active
from tritongrad.torch_internals import pytree

_BAGS = torch.nn.Module, types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap


def is_opaque(x: Any) -> bool:
    """Whether `x` is a library's object, and more than a bag of attributes."""
    is_bag = isinstance(x, _BAGS) or type(x) in pytree.SUPPORTED_NODES
    return source.is_library(type(x).__module__) and not is_bag


def is_mutable(x: Any) -> bool:
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return not (is_opaque(x) or x.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    return isinstance(x, list | dict)


def has_a_name(x: Any) -> bool:
    """Whether the call was given `x`, or a variable of a running function leads to it."""
    staging = active().staging
    if id(x) in staging.copies or (staging.given and staging.given.label_of(x) is not None):
        return True
    pending = [v for frame in source.user_frames(staging.caller) for v in frame.f_locals.values()]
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


def watch(objects: Iterable[Any], sites: frozenset[Site]) -> None:
    """From now on, these must not change. Unrolling the loops at `sites` would allow that."""
    for x in objects:
        active().staging.copies.setdefault(id(x), (watches.contents_of(x), sites, source.caller()))


def refuse_changes() -> None:
    for container, sites, location in active().staging.copies.values():
        if container.changes()[1]:
            numbers.refuse(
                "a list, dict or dataclass that is passed on or collected here changes later, "
                "and may have another name",
                "Build a new one instead of changing it.",
                sites,
                location,
            )

"""The phis of one capture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tritongrad.frontend.decisions import Site
from tritongrad.frontend.memory import Storage
from tritongrad.ir import Location, Value


class Loops(NamedTuple):
    """The loops that could be compiled otherwise, to make the sources of a phi agree."""

    to_peel: frozenset[Site] = frozenset()
    to_unroll: frozenset[Site] = frozenset()


class Source(NamedTuple):
    value: Value
    tensor: Tensor | None = None  # None for memory that is written in place, which stays one tensor


@dataclass(eq=False)
class Phi:
    sources: list[Source]
    loops: Loops
    tensor: Tensor | None = None
    is_open: bool = False  # a carry whose body is being traced, so that a source is missing
    answers: dict[str, Value] = field(default_factory=dict)  # at run time, by question


class Narrow(NamedTuple):
    """How a tensor may fall short of its type when the program runs eagerly. See narrow.py."""

    classes: frozenset[type] = frozenset()  # it may be a Python number of one of these
    missing: frozenset[int] = frozenset()  # it may be a tensor that lacks these axes, from -1 down
    phis: frozenset[Phi] = frozenset()  # which it comes from


@dataclass
class Phis:
    by_value: dict[Value, Phi] = field(default_factory=dict)
    by_storage: dict[Storage, Phi] = field(default_factory=dict)
    narrow: dict[Value, Narrow] = field(default_factory=dict)
    numbers: set[Value] = field(default_factory=set)  # the narrow values that are sure to be one
    unread: set[Value] = field(default_factory=set)  # these fill a variable that is not set
    items: dict[int, frozenset[Site]] = field(default_factory=dict)  # of a loop's list, by id
    of_items: set[str] = field(default_factory=set)  # the attributes that any such item had
    appended: list[Tensor] = field(default_factory=list)  # the tensors that became such items
    unanswered: set[str] = field(default_factory=set)  # questions that some carry loses track of
    to_ask_again: list[tuple[Callable[[], object], Location | None]] = field(default_factory=list)
    compared: set[Storage] = field(default_factory=set)  # of the tensors that `is` was asked of
    has_outer_writes: bool = False  # whether a region has written a tensor from outside it

"""The data that describes the phis of one capture. frontend/phis explains and uses it.

A phi is a value where control flow joins, such as a loop's carry. It is one of several sources.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.ir import Location, Value


class PhiLoops(NamedTuple):
    """The loops that could be peeled or unrolled, so that the sources of a phi would agree."""

    to_peel: frozenset[LoopSite] = frozenset()
    to_unroll: frozenset[LoopSite] = frozenset()


class PhiSource(NamedTuple):
    """What a phi is on one path."""

    value: Value
    tensor: Tensor | None = None  # None for memory that is written in place: that stays one tensor


@dataclass(eq=False)
class Phi:
    sources: list[PhiSource]
    loops: PhiLoops
    tensor: Tensor | None = None  # the fake that the user's code holds
    is_open: bool = False  # true of a carry while the body is traced: its next value is missing
    answers: dict[str, Value] = field(default_factory=dict)  # computed at run time, by question


class Broadcasted(NamedTuple):
    """A tensor that is smaller in eager mode than its IR type says. See phis/broadcasts.py."""

    classes: frozenset[type] = frozenset()  # it may be a Python number of one of these classes
    missing: frozenset[int] = frozenset()  # it may lack these axes, counted from the end
    phis: frozenset[Phi] = frozenset()  # the phis that it is computed from


@dataclass
class Phis:
    """All the phis of one attempt, and the open questions about them."""

    by_value: dict[Value, Phi] = field(default_factory=dict)
    by_storage: dict[Storage, Phi] = field(default_factory=dict)
    broadcasted: dict[Value, Broadcasted] = field(default_factory=dict)
    # The broadcasted values that are always numbers.
    numbers: set[Value] = field(default_factory=set)
    # Dummy values, for a variable that is unassigned on some path.
    undefined: set[Value] = field(default_factory=set)
    # The tensors taken from a list that a loop appended to, by id, with those loops.
    items: dict[int, frozenset[LoopSite]] = field(default_factory=dict)
    # The tensors that were appended to such lists, and the Python attributes that they had.
    item_attributes: set[str] = field(default_factory=set)
    appended: list[Tensor] = field(default_factory=list)
    # The questions whose run-time answer some carry cannot pass on.
    unanswered: set[str] = field(default_factory=set)
    # The questions to ask again at the end of capture, each with the user's line.
    to_ask_again: list[tuple[Callable[[], object], Location | None]] = field(default_factory=list)
    compared: set[Storage] = field(default_factory=set)  # of the operands of an `is`
    has_outer_writes: bool = False  # whether a region has written a tensor from outside it

"""What the builder of a kernel is told of the host program around it. It changes none of that."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tritongrad.ir import Dim, Value
from tritongrad.ir.host import Layout
from tritongrad.passes.lower.machine.model import Machine


@dataclass(frozen=True)
class KernelContext:
    machine: Machine
    layouts: Mapping[Value, Layout]  # of the values that are, or will be, in memory
    integers: Collection[Value]  # the values that the host holds as Python ints
    parts: Mapping[Value, Sequence[tuple[Dim, int]]] = field(default_factory=dict)  # see Kernel
    budget: float = math.inf  # the most tiles to compute, before giving up with TooLong
    may_not_end: bool = False  # whether a `while` may be endless, so that Ctrl-C must reach it


class TooLong(Exception):
    """A kernel has gone over its budget."""

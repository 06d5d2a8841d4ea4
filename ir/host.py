"""The host program: allocations, launches, calls to torch, and the loops that stay on the host.

A `Value` names a tensor variable here. Where it appears in a `Dim`, it names a Python int.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tritongrad.ir.dims import Dim, Shape
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.nodes import Location, Op, Value


class Layout(NamedTuple):
    """Where a tensor's elements are, counted from the first element of `buffer`."""

    buffer: Value
    shape: Shape
    strides: Shape
    offset: Dim = 0


@dataclass
class Allocate:
    buffer: Value
    reuses: Value | None = None  # a dead buffer of the same type, whose memory will do
    turns: int = 0  # if set, the trips of the loop around it may go round this many buffers


@dataclass
class Launch:
    kernel: Kernel


@dataclass
class TapedLaunch:
    """Launch a `while` kernel with room for `capacity` trips, and again if that runs out."""

    kernel: Kernel
    count: Value
    capacity: Value
    tapes: Sequence[Value]
    location: Location | None
    also_read: Sequence[Value] = ()  # with the count. These and it are then allocated as one.


@dataclass
class Call:
    """A `dot` left to the vendor library, or an `extern`."""

    op: Op
    operands: Sequence[Layout]  # without the seed of a random one
    seed: Value | None = None


@dataclass
class Read:
    """Wait for the device, and read an integer from it."""

    value: Value
    source: Layout
    what: str = "a size"


# How Python spells arithmetic on the numbers that the host knows.
OPERATORS = {
    **{"add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})", "sqrt": "({} ** 0.5)"},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max", "cdiv", "quot", "rem")},
    **{name: f"{name}({{}})" for name in ("int", "float", "bool", "abs")},
    **{"eq": "({} == {})", "ne": "({} != {})", "lt": "({} < {})", "le": "({} <= {})"},
    **{"and": "({} & {})", "or": "({} | {})", "xor": "({} ^ {})", "not": "(not {})"},
    **{"neg": "(-{})", "select": "({1} if {0} else {2})", "hash": "splitmix({}, {})"},
}


class Apply(NamedTuple):
    operator: str
    operands: Sequence[Expression]


Expression: TypeAlias = Dim | float | Apply


@dataclass
class Define:
    """Work out a number on the host."""

    value: Value
    expression: Expression


@dataclass
class Check:
    """Raise unless a Python bool is true."""

    condition: Value
    report: str  # see ir/checks.py
    location: Location | None


@dataclass
class Bind:
    targets: Sequence[Value]
    sources: Sequence[Layout]


@dataclass
class For:
    index: Value
    length: Dim
    reverse: bool
    body: Sequence[Statement]
    location: Location | None


@dataclass
class While:
    condition: Value
    index: Value
    count: Value
    tapes: Sequence[Value]  # they grow with the trips
    body: Sequence[Statement]
    location: Location | None


@dataclass
class If:
    condition: Layout | Value  # a bare value is a Python bool, so the host need not wait
    bodies: Sequence[Sequence[Statement]]
    location: Location | None


Statement: TypeAlias = (
    Allocate | Launch | TapedLaunch | Call | Read | Define | Check | Bind | For | While | If
)


class Scheduled(NamedTuple):
    """How one loop or branch runs."""

    kind: str
    location: Location | None
    schedule: str  # "resident", "single" or "stepped"
    reason: str


@dataclass
class Program:
    name: str
    params: Sequence[Layout | Value]  # a bare value is a Python int
    body: Sequence[Statement]
    results: Sequence[Layout | Value]
    schedules: Sequence[Scheduled]
    limits: Mapping[int, int]  # it is right only up to these values, by the parameter's position

    @property
    def kernels(self) -> list[Kernel]:
        return [s.kernel for s, _ in walk(self.body) if isinstance(s, Launch | TapedLaunch)]


def blocks(statement: Statement) -> Sequence[Sequence[Statement]]:
    if isinstance(statement, For | While):
        return [statement.body]
    return statement.bodies if isinstance(statement, If) else []


def walk(body: Iterable[Statement], in_loop: bool = False) -> Iterator[tuple[Statement, bool]]:
    """Every statement, and whether a host loop repeats it."""
    for statement in body:
        yield statement, in_loop
        for block in blocks(statement):
            yield from walk(block, in_loop or not isinstance(statement, If))

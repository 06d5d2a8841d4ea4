"""Values, ops, regions and functions.

A region reads the values of the regions around it directly. That is the one capture convention:
`Op.reads` says what any op captures. Nodes are not changed once built; passes make new ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from tritongrad.ir import dims
from tritongrad.ir.dims import Dim, Shape, Size
from tritongrad.ir.types import TensorType

Scalar: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | Scalar"

_serials = itertools.count()


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _apply(name: str, *operands: Operand) -> Value:
    from tritongrad.ir.build import apply  # the builder imports this module

    return apply(name, *operands)


def _binary(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return (lambda x, y: _apply(name, y, x)) if reflected else (lambda x, y: _apply(name, x, y))


class Value:
    """An SSA value. Operators other than `==` emit ops into the block being built."""

    __slots__ = ("example", "name", "op", "serial", "type")

    def __init__(self, type: TensorType, name: str = "", example: int | None = None) -> None:
        self.type = type
        self.example = example  # of a symbolic size, for cost models
        self.name = name  # a hint for printers; need not be unique
        self.op: Op | None = None  # None for the parameter of a region
        self.serial = next(_serials)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def label(self) -> str:
        """Its name or, for want of one, that of its op."""
        return self.name or (self.op.name if self.op else "input")

    def made_by(self, *names: str) -> Op | None:
        """The op that defines this value, if it is one of `names`."""
        return self.op if self.op is not None and self.op.name in names else None

    @property
    def constant(self) -> Scalar | None:
        """The number in every element, if this is a constant."""
        op = self.made_by("constant")
        return op.attrs["value"] if op else None

    def __repr__(self) -> str:
        return f"%{self.name or self.serial}: {self.type}"

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")

    def __neg__(self) -> Value:
        return _apply("neg", self)

    def __invert__(self) -> Value:
        return _apply("not", self)


def sizes_of(values: Iterable[Value]) -> list[Value]:
    """The SSA integers in the types of `values`."""
    return [size for value in values for size in value.type.symbols]


@dataclass(frozen=True, eq=False)
class Region:
    """One block of ops."""

    params: Sequence[Value]
    ops: Sequence[Op]
    results: Sequence[Value]

    @cached_property
    def defined(self) -> set[Value]:
        """The values defined directly in this region."""
        return {*self.params, *(value for op in self.ops for value in op.results)}

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """The values of outer regions that this one reads."""
        reads = [*sizes_of(self.params), *(x for op in self.ops for x in op.reads), *self.results]
        return tuple(value for value in dict.fromkeys(reads) if value not in self.defined)

    @cached_property
    def deaths(self) -> list[list[Value]]:
        """For each op, the values of this region that nothing needs after it."""
        needed, deaths = set(self.results), []
        for op in reversed(self.ops):
            touched = [x for x in (*op.reads, *op.results) if x in self.defined]
            deaths.append([x for x in touched if x not in needed])
            needed.update(touched)
        return deaths[::-1]


@dataclass(frozen=True, eq=False)
class Function(Region):
    """A region that captures nothing."""

    name: str = "main"


@dataclass(eq=False, repr=False)
class Op:
    name: str
    operands: Sequence[Value]
    results: Sequence[Value]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    regions: Sequence[Region] = ()
    location: Location | None = None

    def __post_init__(self) -> None:
        self.claim()

    def claim(self) -> Op:
        """Be the op of its results, which a discarded trial op may have taken."""
        for result in self.results:
            result.op = self
        return self

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def sizes(self) -> list[Value]:
        """The SSA integers in this op's attributes and result types, other than its own."""
        found = sizes_of(self.results)
        if self.attrs:
            found = [*dims.symbols(*self.attrs.values()), *found]
        return found and [value for value in found if value not in self.results]

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        """Every outer value that this op needs: operands, sizes, and its regions' captures."""
        captured = (value for region in self.regions for value in region.captures)
        return tuple(dict.fromkeys([*self.operands, *self.sizes, *captured]))

    def __repr__(self) -> str:
        return f"<{self.name} -> {list(self.results)}>"


class Carry(NamedTuple):
    """One piece of loop state."""

    init: Value
    current: Value  # the body's parameter
    next: Value  # the body's result
    final: Value  # the loop's result


class Sequenced(NamedTuple):
    """A tensor whose leading axis is time, and the body's view of it on one trip."""

    whole: Value
    item: Value


class Loop(Op):
    """A `scan`, which runs `trips` times, or a `while`, which runs while its first carry is true.

    A `while` has no `xs`, and its first result is the number of trips it made. On the trip with a
    given `index` the body reads `xs[index]` and writes `ys[index]`; a reverse scan counts down.
    """

    def __init__(
        self,
        trips: Dim | Value,
        index: Value,
        carries: Sequence[Carry],
        xs: Sequence[Sequenced],
        ys: Sequence[Sequenced],
        ops: Sequence[Op],
        *,
        reverse: bool = False,
        location: Location | None = None,
    ) -> None:
        """`trips` is the length of a scan, or the value that receives a while's count."""
        self.count = trips if isinstance(trips, Value) else None
        self.trips = Size.of(trips) if isinstance(trips, Value) else trips
        self.index, self.carries, self.xs, self.ys, self.reverse = index, carries, xs, ys, reverse
        self.body = Region(
            [index, *(c.current for c in carries), *(x.item for x in xs)],
            ops,
            [*(c.next for c in carries), *(y.item for y in ys)],
        )
        results = [*(c.final for c in carries), *(y.whole for y in ys)]
        super().__init__(
            "while" if self.count else "scan",
            [*(c.init for c in carries), *(x.whole for x in xs)],
            [self.count, *results] if self.count else results,
            {} if self.count else {"trips": trips},
            [self.body],
            location,
        )

    def replace(self, **changes: Any) -> Loop:
        """A loop over the same values, with some of its parts exchanged."""
        parts: dict[str, Any] = {
            "trips": self.count or self.trips,
            "index": self.index,
            "carries": self.carries,
            "xs": self.xs,
            "ys": self.ys,
            "ops": self.body.ops,
            "reverse": self.reverse,
            "location": self.location,
        }
        return Loop(**(parts | changes))

    @property
    def always_runs(self) -> bool:
        return isinstance(self.trips, int) and self.trips > 0


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """`ops` and all the ops nested in them, in program order."""
    for op in ops:
        yield op
        for region in op.regions:
            yield from walk(region.ops)


def defined_in(op: Op) -> set[Value]:
    """The values of `op`'s regions, at any depth."""
    return {value for inner in walk([op]) for region in inner.regions for value in region.defined}

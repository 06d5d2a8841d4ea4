"""Values, ops, regions and functions.

A region reads the values of the regions around it directly, without parameters for them.
`Op.reads` lists all that an op reads, in that way or any other.

**Ownership.** A result belongs to one op, `value.op`, and no second op can be built with it. A pass
leaves its input as it was, so two functions may share ops, and many versions of one may be alive.
Only an op that a pass has made itself and not yet returned, such as a `Rewriter.draft`, may be
taken apart with `release` or `replace`. The verifier rejects a function that holds such a remnant.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from tritongrad.ir import dims
from tritongrad.ir.dims import Dim, Shape, Size
from tritongrad.ir.types import TensorType, as_element

Scalar: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | Scalar"

_serials = itertools.count()


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


# Where new ops go, and the source line that they get. `build.block` and `build.at` set these.
current_block: ContextVar[list[Op]] = ContextVar("block")
current_location: ContextVar[Location | None] = ContextVar("location", default=None)


def _append(name: str, operands: list[Value], type: TensorType, **attrs: Any) -> Value:
    result = Value(type)
    current_block.get().append(Op(name, operands, [result], attrs, (), current_location.get()))
    return result


def _binary(name: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    """A Python operator of `Value`. A number becomes a constant of the other operand's type."""

    def operator(x: Value, y: Operand) -> Value:
        if not isinstance(y, Value):
            y = _append("constant", [], x.type, value=as_element(y, x.dtype))
        x, y = (y, x) if reflected else (x, y)
        type = x.type.with_dtype(torch.bool) if name in ("lt", "le") else x.type
        return _append(name, [x, y], type)

    return operator


class Value:
    """An SSA value. Its Python operators, except `==`, append ops to the block being built."""

    __slots__ = ("example", "name", "op", "serial", "type")

    def __init__(self, type: TensorType, name: str = "", example: int | None = None) -> None:
        self.type = type
        self.example = example  # if this is a symbolic size: a value that it had, for cost models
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
        """The value's name, or else the name of the op that defines it."""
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
        return _append("neg", [self], self.type)

    def __invert__(self) -> Value:
        return _append("not", [self], self.type)


def sizes_of(values: Iterable[Value]) -> list[Value]:
    """The values that the symbolic dimensions of `values` mention."""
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
    # The version of the text that it was parsed from, so that it prints as it was written.
    text_version: int | None = None


@dataclass(eq=False, repr=False)
class Op:
    name: str
    operands: Sequence[Value]
    results: Sequence[Value]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    regions: Sequence[Region] = ()
    location: Location | None = None
    # A pass may mark an op that has regions, to find its copy again after `simplify`. The mark
    # means nothing to the program, and is no part of the text form.
    tag: object = None

    def __post_init__(self) -> None:
        for result in self.results:
            assert result.op is None, f"{result} is a result of {result.op} already"
            result.op = self

    def release(self) -> None:
        """Give up the results, so that other ops can be built with them. This op is then spent."""
        for result in self.results:
            assert result.op is self, f"{self} has been taken apart already"
            result.op = None

    def replace(self, **changes: Any) -> Op:
        """An op with some fields changed, which takes over the results. This op is then spent."""
        self.release()
        return dataclasses.replace(self, **changes)

    def trial(self, **changes: Any) -> Op:
        """What `replace` would return, for a cost model to look at. The results stay with this op,
        so the trial cannot be part of a function."""
        trial = dataclasses.replace(self, results=(), **changes)
        trial.results = self.results
        return trial

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def sizes(self) -> list[Value]:
        """The values in the dimensions of its attributes and results, other than its results."""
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
    """One loop-carried variable."""

    init: Value  # the loop's operand: its value before the first iteration
    current: Value  # the body's parameter
    next: Value  # the body's result
    final: Value  # the loop's result: its value after the last iteration


class Sequenced(NamedTuple):
    """A tensor with one row for each iteration, and the row that one iteration reads or writes."""

    whole: Value
    item: Value


class Loop(Op):
    """A `scan`, which runs `trips` times, or a `while`, which runs while its first carry is true.

    A `while` has no `xs`, and its first result, `count`, is its trip count. The iteration with a
    given `index` reads `xs[index]` and writes `ys[index]`. A reverse scan counts `index` down.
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
        tag: object = None,
    ) -> None:
        """`trips` is the trip count of a scan, or the result that holds that of a while."""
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
            tag,
        )

    def replace(self, **changes: Any) -> Loop:
        """A loop with some parts changed, which takes over the values. This loop is then spent."""
        parts: dict[str, Any] = {
            "trips": self.count or self.trips,
            "index": self.index,
            "carries": self.carries,
            "xs": self.xs,
            "ys": self.ys,
            "ops": self.body.ops,
            "reverse": self.reverse,
            "location": self.location,
            "tag": self.tag,
        }
        self.release()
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

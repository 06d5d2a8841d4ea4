"""Dimensions: plain integers, or polynomials in `i64` values, such as `%n*4 + 1`.

A symbolic size is an integer parameter of the function, and the trip count of a `while` is a result
of that loop, so one mechanism serves both. Polynomials are kept in normal form, so that equal sizes
compare equal.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

# A variable of a polynomial is a `nodes.Value`. A value has a shape, so this module comes first and
# cannot name that class. It reads only a variable's `serial` and `example`.
Variable: TypeAlias = Any
Monomial: TypeAlias = tuple[Variable, ...]

# What cost models assume for a size that is known only at run time, and has no example.
TYPICAL_SIZE = 64
_SERIAL = operator.attrgetter("serial")


class NotConstant(TypeError):
    """Python needs the value of a size or a number that is known only at run time."""


def not_constant(x: object, *_: object) -> NoReturn:
    raise NotConstant(f"the value of {x} is not known while compiling")


@dataclass(frozen=True)
class Size:
    """A sum of products of variables. It is never a constant: those are plain `int`s."""

    terms: tuple[tuple[Monomial, int], ...]  # each with its coefficient

    @staticmethod
    def of(value: Variable) -> Size:
        return Size((((value,), 1),))

    def __add__(self, other: Dim) -> Dim:
        return _normalize([*self.terms, *_terms(other)]) if other != 0 else self

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        return _normalize((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    if not TYPE_CHECKING:  # hidden, so that a type checker still reports any use of these
        __index__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = not_constant
        __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = not_constant
        __mod__ = __rmod__ = __divmod__ = __rdivmod__ = __pow__ = __rpow__ = not_constant


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Size) else (((), dim),)


def _normalize(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        total[tuple(sorted(monomial, key=_SERIAL))] += factor
    kept = [(monomial, factor) for monomial, factor in total.items() if factor]
    if not any(monomial for monomial, _ in kept):
        return total[()]
    return Size(tuple(sorted(kept, key=lambda term: [*map(_SERIAL, term[0])])))


def cdiv(n: int, divisor: int) -> int:
    """Division that rounds up."""
    return -(-n // divisor)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def without(shape: Shape, *axes: int) -> Shape:
    """The shape that is left when `axes` are removed."""
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def symbols(*dims: Dim) -> Iterator[Variable]:
    """The variables that `dims` mention."""
    for dim in dims:
        if isinstance(dim, Size):
            yield from (value for monomial, _ in dim.terms for value in monomial)


def substitute(dim: Dim, replacement: Callable[[Variable], Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    total: Dim = 0
    for monomial, factor in dim.terms:
        total = total + product(map(replacement, monomial)) * factor
    return total


def evaluate(dim: Dim, lookup: Callable[[Variable], int]) -> int:
    return sum(factor * math.prod(map(lookup, monomial)) for monomial, factor in _terms(dim))


def estimate(dim: Dim) -> int:
    """A likely value of `dim`, for cost models."""
    return max(evaluate(dim, lambda value: value.example or TYPICAL_SIZE), 0)


def to_text(dim: Dim, name: Callable[[Variable], str]) -> str:
    """`dim` as an expression that is valid both in IR text and in Python."""
    if isinstance(dim, int):
        return str(dim)
    products = []
    for monomial, factor in dim.terms:
        factors = sorted(map(name, monomial))
        if abs(factor) != 1 or not factors:
            factors.append(str(abs(factor)))
        products.append((factor < 0, not monomial, "*".join(factors)))
    text = " ".join(f"{'-' if minus else '+'} {body}" for minus, _, body in sorted(products))
    return text[2:] if text[0] == "+" else "-" + text[2:]


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest groups of axes that a reshape maps onto each other, as (old axes, new axes).

    From [6, 4] to [2, 3, 4] they are ([0], [0, 1]) and ([1], [2]). No group has an axis of size 1.
    """
    ends = [
        {product(shape[: axis + 1]): axis for axis, size in enumerate(shape) if size != 1}
        for shape in (old, new)
    ]
    groups, i, j = [], 0, 0
    for prefix, last in ends[0].items():
        if prefix in ends[1]:
            sources = [axis for axis in range(i, last + 1) if old[axis] != 1]
            targets = [axis for axis in range(j, ends[1][prefix] + 1) if new[axis] != 1]
            groups.append((sources, targets))
            i, j = last + 1, ends[1][prefix] + 1
    return groups

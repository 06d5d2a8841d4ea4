"""Bounds on the elements of a value, from which capture shows that a check cannot fail.

    scan %t in %n { %k = add %t, 1; %ok = ne %k, 0 }     gives     %k in [1, n], and %ok true

Integers are also compared as polynomials, so that `t < n` is known whatever `n` is. A bool is an
integer from 0 to 1. A float whose range has an infinite end may also be NaN.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritongrad.ir import build, dims
from tritongrad.ir.dims import Dim, Size
from tritongrad.ir.nodes import Carry, Loop, Op, Value
from tritongrad.ir.ops import ARITHMETIC, Trait, has_trait
from tritongrad.ir.recursion import deep
from tritongrad.ir.types import dtype_kind

MOST = 2**48  # no tensor has more elements, and no op is executed more often
_MOST_TERMS = 8  # in a polynomial. With no limit, a long sum would take quadratic time.


class Range(NamedTuple):
    low: Any
    high: Any

    @property
    def is_point(self) -> bool:
        return bool(self.low == self.high)

    @property
    def is_finite(self) -> bool:
        return bool(-math.inf < self.low and self.high < math.inf)

    def lies_in(self, other: Range) -> bool:
        return bool(other.low <= self.low and self.high <= other.high)


_ANYTHING, _FALSE, _TRUE = Range(-math.inf, math.inf), Range(0, 0), Range(1, 1)


def limits(dtype: torch.dtype) -> Range:
    if dtype_kind(dtype) == "i":
        return Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return Range(0, 1) if dtype == torch.bool else _ANYTHING


def hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs))


def _corners(function: Callable[..., Any], *operands: Range) -> Range:
    """The range of a function that is monotonic in each operand."""
    try:
        values = [*itertools.starmap(function, itertools.product(*operands))]
    except (OverflowError, ValueError, ZeroDivisionError):
        return _ANYTHING
    return _ANYTHING if any(x != x for x in values) else Range(min(values), max(values))


def _magnitude(x: Range) -> Range:
    return Range(max(x.low, -x.high, 0), max(-x.low, x.high))


def _quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _remainder(x: Range, y: Range) -> Range:
    if x.is_point and y.is_point and y.low:
        return _corners(lambda a, b: a - b * _quotient(a, b), x, y)
    most = max(_magnitude(y).high - 1, 0)
    return Range(max(min(x.low, 0), -most), min(max(x.high, 0), most))


def _bitwise(name: str, x: Range, y: Range) -> Range:
    function = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}[name]
    if (x.is_point and y.is_point) or hull([x, y]).lies_in(Range(0, 1)):
        return _corners(function, x, y)
    masks = [r.high for r in (x, y) if r.low >= 0]
    if name == "and" and masks:
        return Range(0, min(masks))
    return Range(0, 2 ** max(masks).bit_length() - 1) if len(masks) == 2 else _ANYTHING


def _arithmetic(name: str, xs: Sequence[Range], is_float: bool) -> Range:
    if (definition := ARITHMETIC.get(name)) is None:
        return _ANYTHING
    if definition.monotonic:
        return _corners(definition.monotonic, *xs)
    if definition.bounds:
        return Range(*definition.bounds)
    match name, xs:
        case "abs", [x]:
            return _magnitude(x)
        case "div" | "quot", [x, y] if _magnitude(y).low > 0:
            return _corners(operator.truediv if is_float else _quotient, x, y)
        case "pow", [x, y] if x.low > 0 or (x.low == 0 and y.low > 0):
            return _corners(math.pow, x, y)
        case "rem", [x, y] if not is_float:
            return _remainder(x, y)
        case "and" | "or" | "xor", [x, y]:
            return _bitwise(name, x, y)
        case "shl" | "shr", [x, y] if y.lies_in(Range(0, 63)):
            return _corners(operator.lshift if name == "shl" else operator.rshift, x, y)
    return _ANYTHING


class _Drift(NamedTuple):
    """How a value is computed from a carry.

    Either a number in `step` is added to the carry, up to `times` times, or the value is reset to a
    number in one of `resets`, which does not depend on the carry.
    """

    step: Range | None  # it includes zero. None if the value is always reset.
    times: int = 1
    resets: tuple[Range, ...] = ()


def _either(drifts: Sequence[_Drift]) -> _Drift:
    """The drift of a value that may take any one of these paths."""
    steps, resets = [d.step for d in drifts if d.step], [r for d in drifts for r in d.resets]
    times = max(d.times for d in drifts)
    return _Drift(hull(steps) if steps else None, times, (hull(resets),) if resets else ())


def _then(first: _Drift, second: _Drift) -> _Drift:
    """The drift of one computation followed by another."""
    both = _either([first, second])
    step = first.step and second.step and _corners(operator.add, first.step, second.step)
    return both._replace(step=step or both.step)


class Ranges:
    """Computes ranges on demand, and remembers them."""

    def __init__(self, given: Mapping[Value, Range], lengths: Mapping[Value, Dim]) -> None:
        """`given` has ranges to assume, and `lengths` the most iterations by loop index."""
        self.given, self.lengths = dict(given), dict(lengths)
        self._carries: dict[Value, tuple[Loop, Carry]] = {}  # by their current value
        self._ranges: dict[Value, Range] = {}
        self._polynomials: dict[Value, Dim] = {}
        self._drifts: dict[tuple[Value, Value], _Drift] = {}

    def enter(self, loop: Loop) -> None:
        """Register a loop. Call this before asking about the values of its body."""
        self._carries.update({carry.current: (loop, carry) for carry in loop.carries})
        self.lengths.setdefault(loop.index, MOST if loop.count else loop.trips)

    def holds(self, condition: Value) -> bool:
        return self.of(condition) == _TRUE

    def is_within(self, index: Value, size: Dim) -> bool:
        return bool(self.of(index).low >= 0 and self.of_dim(size - self._polynomial(index)).low > 0)

    def of(self, value: Value) -> Range:
        found, whole = self.unwrapped(value), limits(value.dtype)
        return found if found.lies_in(whole) else whole

    @deep
    def unwrapped(self, value: Value) -> Range:
        """The range that `value` would have if its own op could not overflow."""
        if value in self.given:
            return self.given[value]
        if value in self._carries:
            return self._carried(*self._carries[value])
        if value not in self._ranges:
            self._ranges[value] = self._compute(value)
        return self._ranges[value]

    def of_dim(self, dim: Dim) -> Range:
        return Range(self._least(dim), -self._least(dim * -1))

    def _least(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        for monomial, factor in reversed(dim.terms):
            if len(monomial) == 1 and monomial[0] in self.lengths.keys() - self.given.keys():
                end = 0 if factor > 0 else self.lengths[monomial[0]] - 1
                return self._least(dim + (end - Size.of(monomial[0])) * factor)
        times = functools.partial(_corners, operator.mul)
        terms = (functools.reduce(times, map(self.of, xs), Range(n, n)) for xs, n in dim.terms)
        return sum(term.low for term in terms)

    @deep
    def _polynomial(self, value: Value) -> Dim:
        """An integer as a polynomial. If it is none, or may have overflowed, it is a variable."""
        if value not in self._polynomials:
            fits = self.unwrapped(value).lies_in(limits(value.dtype))
            form = self._expanded(value) if fits and value not in self.given else None
            self._polynomials[value] = Size.of(value) if form is None else form
        return self._polynomials[value]

    def _expanded(self, value: Value) -> Dim | None:
        op = value.op
        if op is None or value.dtype != torch.int64:
            return None
        if op.name in ("constant", "size"):
            return build.as_dim(value)
        if op.name == "select" and (test := self.of(op.operands[0])).is_point:
            return self._polynomial(op.operands[2 - test.low])
        if op.name not in ("add", "sub", "mul") or value.rank:
            return None
        a, b = map(self._polynomial, op.operands)
        if op.name == "mul" and isinstance(a, Size) and isinstance(b, Size):
            return None
        form: Dim = getattr(operator, op.name)(a, b)
        return form if isinstance(form, int) or len(form.terms) <= _MOST_TERMS else None

    def _compute(self, value: Value) -> Range:
        op, is_float = value.op, dtype_kind(value.dtype) in "fc"
        if value in self.lengths:
            return Range(0, max(self._max_trip_count(value) - 1, 0))
        if (number := value.constant) is not None and (not is_float or value.dtype.itemsize == 8):
            return Range(number, number) if number == number else _ANYTHING
        if op is None or (is_float and value.dtype != torch.float64):
            return _ANYTHING
        if op.regions:
            return self._result(op, value)
        if (form := self._expanded(value)) is not None:
            return self.of_dim(form)
        if has_trait(op, Trait.VIEW, Trait.IDENTITY) or op.name == "gather":
            return self.of(op.operands[0])
        found = self._primitive(op, [*map(self.of, op.operands)], is_float)
        floats = (x for x in op.operands if dtype_kind(x.dtype) == "f")
        if is_float and found.is_finite and not all(self.of(x).is_finite for x in floats):
            return found._replace(high=math.inf)  # it may be NaN
        return found

    def _primitive(self, op: Op, xs: Sequence[Range], is_float: bool) -> Range:
        match op.name:
            case name if has_trait(op, Trait.COMPARISON):
                return self._comparison(name, *op.operands)
            case "select":
                return xs[2 - xs[0].low] if xs[0].is_point else hull(xs[1:])
            case "not" if op.result.dtype == torch.bool:
                return Range(1 - xs[0].high, 1 - xs[0].low)
            case "cast" if op.result.dtype == torch.bool:
                return _TRUE if _magnitude(xs[0]).low > 0 else Range(0, 1)
            case "cast":
                return _corners(float if is_float else math.trunc, xs[0])
            case "iota":
                return Range(0, max(self.of_dim(op.result.shape[0]).high - 1, 0))
            case "reduce" if op.attrs["kind"] in ("max", "min") and not is_float:
                return xs[0]
            case "reduce" if op.attrs["kind"] == "sum" and not is_float:
                count = self.of_dim(dims.product(op.operands[0].shape[a] for a in op.attrs["axes"]))
                return _corners(operator.mul, xs[0], Range(0, min(count.high, MOST)))
            case "mul" if op.operands[0] is op.operands[1]:
                xs = [_magnitude(xs[0])] * 2
        return _arithmetic(op.name, xs, is_float)

    def _comparison(self, name: str, a: Value, b: Value) -> Range:
        x, y = self.of(a), self.of(b)
        above, below = y.high < x.low, x.high < y.low
        at_least, at_most = y.high <= x.low, x.high <= y.low
        if a.dtype == torch.int64:
            gap = self.of_dim(self._polynomial(a) - self._polynomial(b))
            above, below = above or gap.low > 0, below or gap.high < 0
            at_least, at_most = at_least or gap.low >= 0, at_most or gap.high <= 0
        same = a is b or (at_least and at_most)
        always, never = {"lt": (below, at_least), "le": (at_most, above)}.get(
            name, (same, above or below)
        )
        always = always and x.is_finite and y.is_finite  # NaN fails all three
        always, never = (never, always) if name == "ne" else (always, never)
        return _TRUE if always else _FALSE if never else Range(0, 1)

    def _max_trip_count(self, index: Value) -> int:
        return int(max(min(self.of_dim(self.lengths[index]).high, MOST), 0))

    def _result(self, op: Op, value: Value) -> Range:
        if has_trait(op, Trait.YIELDS):
            return hull(map(self.of, self._yielded(op, value)))
        if not isinstance(op, Loop):
            return _ANYTHING
        self.enter(op)
        if value is op.count:
            return Range(self.of(op.carries[0].init).low, self._max_trip_count(op.index))
        for carry in op.carries:
            if carry.final is value:
                return self.of(carry.next if op.always_runs else carry.current)
        return self.of(next(item for whole, item in op.ys if whole is value))

    def _yielded(self, op: Op, value: Value) -> list[Value]:
        regions = op.regions
        if op.name == "cond" and (test := self.of(op.operands[0])).is_point:
            regions = [regions[1 - test.low]]
        return [region.results[op.results.index(value)] for region in regions]

    def _carried(self, loop: Loop, carry: Carry) -> Range:
        """A carry's range, from one pass over the body in which the carry may start as anything."""
        self.given[carry.current] = _ANYTHING
        if carry.current.dtype == torch.int64:
            outer = self._ranges, self._polynomials
            self._ranges, self._polynomials = {}, {}
            step, times, resets = self._over_iterations(loop, carry)
            start = hull([self.of(carry.init), *resets])
            self._ranges, self._polynomials = outer
            total = _corners(operator.mul, step or Range(0, 0), Range(times, times))
            self.given[carry.current] = _corners(operator.add, start, total)
        return self.given[carry.current]

    def _over_iterations(self, loop: Loop, carry: Carry) -> _Drift:
        drift = self._drift(carry.next, carry.current)
        return drift._replace(times=min(drift.times * self._max_trip_count(loop.index), MOST))

    @deep
    def _drift(self, value: Value, origin: Value) -> _Drift:
        if (value, origin) not in self._drifts:
            drift = self._follow(value, origin) or _Drift(None, resets=(self.of(value),))
            self._drifts[value, origin] = drift
        return self._drifts[value, origin]

    def _follow(self, value: Value, origin: Value) -> _Drift | None:
        op = value.op
        if value is origin or op is None:
            return _Drift(Range(0, 0)) if value is origin else None
        if has_trait(op, Trait.YIELDS) or op.name in ("select", "reshape", "identity"):
            sources = self._yielded(op, value) if op.regions else op.operands[-2:]
            return _either([self._drift(x, origin) for x in sources])
        if isinstance(op, Loop) and (found := [c for c in op.carries if c.final is value]):
            self.enter(op)
            return _then(self._drift(found[0].init, origin), self._over_iterations(op, found[0]))
        sides = {"add": (op.operands, op.operands[::-1]), "sub": (op.operands,)}.get(op.name, ())
        for base, term in sides:
            if (drift := self._drift(base, origin)).step:
                step = self.of(term) if op.name == "add" else _corners(operator.neg, self.of(term))
                return _then(drift, _Drift(hull([step, Range(0, 0)])))
        return None

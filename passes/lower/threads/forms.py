"""How a tile is divided among a program's threads.

With 256 threads, each element of a vector of 64 is held by 4 *neighbours*, which are threads of one
warp. A matrix that is reduced to such a vector gives those 4 all the terms of their element. Each
holds a quarter of them in its registers.

A *form* has an entry for each axis of a tile: None for an axis that runs across the threads, and a
`Split` for an axis of terms.

    the form        of                      is a tile of
    ()              a scalar                []
    (None,)         a vector of 64          [256]
    (split, None)   a matrix of 64 by 64    [16, 256], to be reduced along the matrix's first axis
    (split,)        a vector of 64          [16, 256], to be combined with that matrix
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tritongrad.ir import kernel
from tritongrad.ir.dims import cdiv
from tritongrad.ir.kernel import Axis, Let, Load, Statement, Store, Tile, Variable

_RUNS = 4, 2  # a thread reads up to 16 bytes of shared memory at once


class Split(NamedTuple):
    """How the terms of a reduction are dealt out."""

    results: int  # the lanes of the vector that it gives
    sharers: int  # the neighbours that hold different terms of one result
    run: int  # they take turns, and each takes so many adjacent terms

    @classmethod
    def of(cls, terms: Axis, results: int, neighbours: int) -> Split:
        """A long run is read faster. A short one is taken if that skips much more padding."""
        sharers = min(neighbours, terms.block)
        long, short = (cls(results, sharers, min(terms.block // sharers, n)) for n in _RUNS)
        return short if 4 * short.used_terms(terms) <= 3 * long.used_terms(terms) else long

    def used_terms(self, axis: Axis) -> int:
        """How many of a thread's terms are not padding in every one of the sharers."""
        lanes = min(axis.extent or axis.block, axis.block)
        return cdiv(lanes, self.run * self.sharers) * self.run


Form: TypeAlias = tuple[Split | None, ...]
Use: TypeAlias = tuple[Variable, Form]


def split_of(form: Form) -> Split | None:
    return next(filter(None, form), None)


@dataclass(frozen=True)
class Threads:
    """The threads of one program. No vector has more lanes than there are threads."""

    count: int
    warp_size: int

    def neighbours(self, lanes: int) -> int:
        """How many threads of a warp hold each element of a vector."""
        return min(self.count // lanes, self.warp_size)

    def form(self, axes: Sequence[Axis], reduced: int = 0) -> Form:
        """The form of a scalar or a vector, or that in which a matrix is reduced along an axis."""
        if len(axes) < 2:
            return (None,) * len(axes)
        results = axes[1 - reduced].block
        split = Split.of(axes[reduced], results, self.neighbours(results))
        return (None, split) if reduced else (split, None)


def form_within(tile: Tile, axes: Sequence[Axis], form: Form) -> Form:
    """The form in which `tile` lines up with a tile that has these `axes` and this `form`."""
    return tuple(form[axes.index(axis)] for axis in tile.axes)


class Forms:
    """The forms in which a kernel needs each of its tiles.

    A matrix is computed once in each, so it never moves between threads. So is a vector of
    positions or masks. Any other vector is computed across the threads, and then *exchanged*.
    """

    def __init__(self, body: Sequence[Statement], threads: Threads) -> None:
        self._threads = threads
        self._makers: dict[Variable, Let | Load] = {}
        self._copies: dict[Variable, list[tuple[Tile, Tile]]] = defaultdict(list)  # (to, from)
        self._positional: set[Variable] = set()
        self._needed: dict[Variable, dict[Form, None]] = defaultdict(dict)
        self._stored: dict[int, Form] = {}  # by the id of a store or an assertion
        statements = [*kernel.walk(body)]
        for s in statements:
            self._note_definitions(s)
        for s in statements:
            if isinstance(s, Let) and s.op == "reduce":
                self._need(self._missing(self.operands(s, ())))
        for s in statements:
            if isinstance(s, Store | kernel.Assert):
                self._choose_form(s)

    def of(self, tile: Tile) -> list[Form]:
        """The forms in which the statement that defines `tile` computes it."""
        needed = self._needed[tile.variable]
        if len(tile.axes) == 2:
            return [*needed]
        own = self._threads.form(tile.axes)
        return [*{own: None} | needed] if tile.variable in self._positional else [own]

    def of_effect(self, s: Store | kernel.Assert) -> Form:
        return self._stored[id(s)]

    def is_exchanged(self, use: Use) -> bool:
        variable, form = use
        return len(form) == 1 and form != (None,) and variable not in self._positional

    def operands(self, s: Let | Load | Store | kernel.Assert, form: Form) -> list[Use]:
        """What a statement reads, when it is run in `form`."""
        if isinstance(s, Let) and s.op == "reduce":
            (x,) = s.operands
            return [(x.variable, self._threads.form(x.axes, s.attrs["position"]))]
        return [(x.variable, form_within(x, axes_of(s), form)) for x in kernel.reads(s)]

    def reads_whole_pairs(self, load: Load) -> bool:
        """Whether this loads a vector whose lanes 2i and 2i + 1 are adjacent, start at an even
        address, and are masked alike."""

        def made_by(x: Tile, op: str) -> Let | None:
            maker = self._makers.get(x.variable)
            return maker if isinstance(maker, Let) and maker.op == op else None

        def is_even_bound(mask: Tile) -> bool:
            if not (test := made_by(mask, "lt")) or not made_by(test.operands[0], "arange"):
                return False
            bound = made_by(test.operands[1], "constant")
            return bool(bound and bound.attrs["value"] % 2 == 0)

        _, terms, offset, masks = load.address
        along = [(bool(made_by(x, "arange")) and x.size > 1, n) for x, n in terms if x.axes]
        return (
            len(load.result.axes) == 1
            and along == [(True, 1)]
            and all(n % 2 == 0 for n in (offset, *(n for x, n in terms if not x.axes)))
            and all(is_even_bound(mask) for mask in masks if mask.axes)
        )

    def _note_definitions(self, s: Statement) -> None:
        copies: list[tuple[Tile, Tile]] = []
        if isinstance(s, Let | Load):
            self._makers[s.result.variable] = s
        if isinstance(s, Let) and (s.op == "expand" or not s.result.dtype.is_floating_point):
            is_local = s.op != "reduce"  # a reduction gives its result only across the threads
            if is_local and all(x.variable in self._positional or not x.axes for x in s.operands):
                self._positional.add(s.result.variable)
        elif isinstance(s, kernel.Repeat):
            for x in s.state:
                copies += [(x.current, x.init), (x.current, x.next), (x.final, x.current)]
                copies.append((x.current, x.final))
        elif isinstance(s, kernel.Branch):
            copies = [pair for ys in s.yields for pair in zip(s.results, ys, strict=True)]
        for target, source in copies:
            self._copies[target.variable].append((target, source))

    def _choose_form(self, s: Store | kernel.Assert) -> None:
        """A matrix can be stored from either form. Take the one that needs less new work."""
        forms = [self._threads.form(axes_of(s), reduced) for reduced in (0, 1)]
        missing = {form: self._missing(self.operands(s, form)) for form in forms}
        self._stored[id(s)] = form = min(forms, key=lambda form: len(missing[form]))
        self._need(missing[form])

    def _need(self, uses: Sequence[Use]) -> None:
        for variable, form in uses:
            self._needed[variable][form] = None

    def _missing(self, uses: Sequence[Use]) -> list[Use]:
        """`uses` and all that they are computed from, as far as those are not needed already."""
        found: dict[Use, None] = {}
        pending = [*uses]
        while pending:
            variable, form = use = pending.pop()
            if any(form) and use not in found and form not in self._needed[variable]:
                found[use] = None
                pending += self._sources(use) if not self.is_exchanged(use) else ()
        return [*found]

    def _sources(self, use: Use) -> Iterator[Use]:
        variable, form = use
        if maker := self._makers.get(variable):
            yield from self.operands(maker, form)
        for target, source in self._copies[variable]:
            yield source.variable, form_within(source, target.axes, form)


def axes_of(s: Let | Load | Store | kernel.Assert) -> Sequence[Axis]:
    """The axes that a statement's form is about."""
    if isinstance(s, Store):
        return s.axes
    return s.condition.axes if isinstance(s, kernel.Assert) else s.result.axes

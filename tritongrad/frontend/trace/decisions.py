"""The choices that an attempt at capture starts from, and the signals that end an attempt early.

The first attempt is the most ambitious: every loop is staged, and every size that has varied
between calls is symbolic. After a failure that is not a bug in tritongrad, frontend/retries.py
gives up one such choice and tries again:

    for t in range(20): y = layers[t](y)    Python needs `t`, so the next attempt unrolls this loop

If nothing is left to give up, the failure is final.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, TypeAlias

from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace.unrolled_loops import Reason
from tritongrad.ir import Location

LoopSite: TypeAlias = CodeType  # identifies a loop in the user's source, by its body's code
MOST_PEELED = 4  # the most iterations to trace before a loop, until its state stops changing


class Symbols(enum.IntEnum):
    """Which sizes may be symbolic. Some of torch's operators fail on symbolic sizes, so each later
    level allows fewer.
    """

    ALL = 0
    POLYNOMIALS = 1  # in the inputs' sizes; a size such as `n // 2` is made constant
    NONE = 2


@dataclass(frozen=True)
class SizeDecision:
    """Which sizes may be symbolic, and the failure that ruled out the others."""

    symbols: Symbols = Symbols.ALL
    location: Location | None = None  # of that failure
    cause: str = ""


class StartOver(BaseException):
    """Ends an attempt that has learned a fact which it needed from the start, such as that two
    symbolic sizes are equal. It is not an `Exception`, so that the user's handlers let it pass."""


class Reconsider(BaseException):
    """Ends an attempt that has chosen new `Decisions` for the next. See `Tracer.reconsider`."""


class Retrace(BaseException):
    """Ends the trace of a loop's or a branch's body, which has found that it needs other state."""


@dataclass(frozen=True)
class Decisions:
    """What earlier attempts have decided. The methods that change it return a new one."""

    sizes: SizeDecision = SizeDecision()
    unrolled: Mapping[LoopSite, Reason] = field(default_factory=dict)
    # For each loop: how many of its first iterations are traced before it, and why.
    peeled: Mapping[LoopSite, tuple[int, str]] = field(default_factory=dict)
    tracked: frozenset[str] = frozenset()  # the questions that phis answer at run time
    assumes_sizes: bool = False  # see `assumes` in events/untaken_branches.py
    deferred: frozenset[Location | None] = frozenset()  # the lines refused only if they are reached
    # For each random generator that is read as a stream, the length of its table (draw_order.py).
    streams: Mapping[AccessPath, int] = field(default_factory=dict)
    # The numbers from before the call that it changes, each with its path (counters.py).
    counters: Mapping[tuple[WatchedObject, Any], AccessPath] = field(default_factory=dict)
    constant_numbers: int = 0  # how many numbers that vary have been specialized by starting over
    has_constant_numbers: bool = False  # whether all of them are, as a last resort
    # The loops that run up to a bound on their trip count, and skip the surplus iterations.
    masked: frozenset[LoopSite] = frozenset()
    # The classes and generators that look like progress bars, but that the program depends on.
    not_bars: frozenset[object] = frozenset()

    @property
    def rank(self) -> tuple[int, ...]:
        """A measure of progress. Each new decision raises it, and it is bounded, so retries end."""
        peeled = sum(map(self.peeled_iterations, self.peeled), len(self.masked))
        numbers = self.constant_numbers, len(self.counters), sum(self.streams.values())
        rest = len(self.unrolled), len(self.tracked), peeled, *numbers
        lasting = len(self.not_bars), len(self.deferred)
        return *lasting, self.has_constant_numbers, self.assumes_sizes, self.sizes.symbols, *rest

    def afresh(self, sizes: SizeDecision) -> Decisions:
        """Only the decisions that hold whatever else has been given up."""
        return Decisions(sizes, deferred=self.deferred, not_bars=self.not_bars)

    def unrolling(self, sites: set[LoopSite], reason: Reason) -> Decisions:
        return replace(self, unrolled={**self.unrolled, **dict.fromkeys(sites, reason)})

    def peeled_iterations(self, site: LoopSite) -> int:
        return self.peeled[site][0] if site in self.peeled else 0

    def may_peel(self, site: LoopSite) -> bool:
        return self.peeled_iterations(site) < MOST_PEELED

    def peeling(self, sites: set[LoopSite], cause: str) -> Decisions:
        """Peel one iteration of each loop at `sites`, or twice as many as before."""
        more = {site: (2 * self.peeled_iterations(site) or 1, cause) for site in sites}
        return replace(self, peeled={**self.peeled, **more})

    def with_fewer_symbols(self, location: Location | None, cause: str) -> Decisions:
        """Also forgets which loops to unroll, since symbolic sizes may have been their obstacle."""
        sizes = SizeDecision(Symbols(self.sizes.symbols + 1), location, cause)
        return replace(self, sizes=sizes, unrolled={})

    def tracking(self, question: str) -> Decisions:
        return replace(self, tracked=self.tracked | {question})

"""What an attempt at capture starts from, and how a failed attempt leads to the next.

The first attempt is the most ambitious: every loop is staged, and every size that has changed is
symbolic. A failure that is not a bug of ours gives up one of those, or else is final.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import TypeAlias

from tritongrad.ir import Location

Site: TypeAlias = CodeType  # a loop in the user's source, by the code of its body
MOST_PEELED = 4  # trips that run before a loop, for its state to settle


class Symbols(enum.IntEnum):
    """Which sizes may be symbolic. Torch's symbolic shapes have gaps, and constants have none."""

    ALL = 0
    POLYNOMIALS = 1  # of the inputs' sizes. A quotient is made constant.
    NONE = 2


@dataclass(frozen=True)
class SizeDecision:
    symbols: Symbols = Symbols.ALL
    location: Location | None = None  # of the failure that led to it
    cause: str = ""


class Reconsider(BaseException):
    """Ends an attempt that has found what the next must do otherwise. See `Tracer.reconsider`."""


@dataclass(frozen=True)
class Decisions:
    sizes: SizeDecision = SizeDecision()
    unrolled: Mapping[Site, str] = field(default_factory=dict)  # and why
    peeled: Mapping[Site, tuple[int, str]] = field(default_factory=dict)  # how many trips, and why
    tracked: frozenset[str] = frozenset()  # the questions that phis carry answers to

    @property
    def rank(self) -> tuple[int, ...]:
        """Each new decision raises it, and a program has only so many to make."""
        peeled = sum(map(self.peeled_trips, self.peeled))
        return self.sizes.symbols, len(self.unrolled), len(self.tracked), peeled

    def unrolling(self, sites: set[Site], cause: str) -> Decisions:
        return replace(self, unrolled={**self.unrolled, **dict.fromkeys(sites, cause)})

    def peeled_trips(self, site: Site) -> int:
        return self.peeled[site][0] if site in self.peeled else 0

    def may_peel(self, site: Site) -> bool:
        return self.peeled_trips(site) < MOST_PEELED

    def peeling(self, sites: set[Site], cause: str) -> Decisions:
        more = {site: (2 * self.peeled_trips(site) or 1, cause) for site in sites}
        return replace(self, peeled={**self.peeled, **more})

    def with_fewer_symbols(self, location: Location | None, cause: str) -> Decisions:
        """The loops get another chance, since the sizes may have been what stopped them."""
        sizes = SizeDecision(Symbols(self.sizes.symbols + 1), location, cause)
        return replace(self, sizes=sizes, unrolled={})

    def tracking(self, question: str) -> Decisions:
        return replace(self, tracked=self.tracked | {question})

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


class MustTrack(BaseException):
    """The program asks about a tensor what only a run-time value can answer. See appearance.py."""


@dataclass(frozen=True)
class Decisions:
    sizes: SizeDecision = SizeDecision()
    unrolled: Mapping[Site, str] = field(default_factory=dict)  # and why
    tracked: frozenset[str] = frozenset()  # the questions that loops and branches carry answers to

    @property
    def rank(self) -> tuple[int, ...]:
        """Each new decision raises it, and a program has only so many to make."""
        return self.sizes.symbols, len(self.unrolled), len(self.tracked)

    def unrolling(self, sites: set[Site], cause: str) -> Decisions:
        return replace(self, unrolled={**self.unrolled, **dict.fromkeys(sites, cause)})

    def with_fewer_symbols(self, location: Location | None, cause: str) -> Decisions:
        """The loops get another chance, since the sizes may have been what stopped them."""
        sizes = SizeDecision(Symbols(self.sizes.symbols + 1), location, cause)
        return replace(self, sizes=sizes, unrolled={})

    def tracking(self, question: str) -> Decisions:
        return replace(self, tracked=self.tracked | {question})

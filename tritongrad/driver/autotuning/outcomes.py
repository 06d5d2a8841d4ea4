"""What came of autotuning one call. It is kept in this process, and in the cache folder."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from tritongrad.driver.arguments import argument_kind
from tritongrad.driver.autotuning.configs import Config
from tritongrad.frontend.capture import Captured
from tritongrad.ir import to_text
from tritongrad.passes.lower.machine.model import power_of_two
from tritongrad.runtime import cache
from tritongrad.targets import Target


class Tried(NamedTuple):
    """One change to the fastest way so far."""

    change: str  # for people to read, as is `reason`
    verdict: Literal["taken", "no faster", "dropped"]
    seconds: float = 0.0  # of forward plus backward
    seconds_before: float = 0.0  # without the change, timed in turn with it
    reason: str = ""  # why it was dropped

    @property
    def finding(self) -> str:
        times = f"{self.seconds * 1e3:,.3f} ms against {self.seconds_before * 1e3:,.3f}"
        return self.reason or times


class Outcome(NamedTuple):
    obstacle: str = ""  # why nothing was timed, if that is so
    tried: Sequence[Tried] = ()
    winner: Config = Config()
    cut_short_at: float | None = None  # the time budget, if it ran out

    def is_final(self, budget: float) -> bool:
        """Whether another search, for so many seconds, would get no further."""
        return not self.obstacle and (self.cut_short_at is None or self.cut_short_at >= budget)

    def __str__(self) -> str:
        if self.obstacle:
            return f"not timed, as {self.obstacle}"
        text = f"{len(self.tried)} tried"
        if self.cut_short_at is not None:
            text += f" within the limit of {self.cut_short_at:g} s"
        if not (taken := [x for x in self.tried if x.verdict == "taken"]):
            return f"{text}, and the default stays"
        gain = math.prod(x.seconds_before / x.seconds for x in taken)
        return f"{text}, and {len(taken)} taken: {gain:.2f} times as fast as the default"


_known: dict[str, Outcome] = {}  # the folder may be read-only


def key_of(captured: Captured, target: Target) -> str:
    """All that an outcome depends on: the program, the device, and the versions of the tools."""
    function = captured.function
    parts = (
        re.sub(r" loc\(#\d+:\d+\)|^#\d+ = .*", "", to_text(function), flags=re.MULTILINE),
        [power_of_two(x.example or 1) for x in function.params[: captured.size_count]],
        [
            (x.requires_grad or i in captured.new_leaves, x.is_leaf)
            + (() if i in captured.symbolic else (argument_kind(x),))
            for i, x in enumerate(captured.inputs)
        ],
        target.fingerprint(),
        torch.__version__,
        _own_sources(),
    )
    return f"autotuning {hashlib.sha256(ascii(parts).encode()).hexdigest()}"


@functools.cache
def _own_sources() -> str:
    """A digest of this package. Another version has other plans, or has them in another order."""
    folders = os.walk(Path(__file__).parents[2], followlinks=True)
    files = sorted(Path(x, name) for x, _, names in folders for name in names)
    return hashlib.sha256(b"".join(x.read_bytes() for x in files if x.suffix == ".py")).hexdigest()


def recall(key: str) -> Outcome | None:
    if not (note := cache.read_note(key)):
        return _known.get(key)
    obstacle, tried, (thresholds, ranks), cut_short_at = json.loads(note)
    thresholds = {name: tuple(x) if type(x) is list else x for name, x in thresholds.items()}
    return Outcome(obstacle, [Tried(*x) for x in tried], Config(thresholds, ranks), cut_short_at)


def remember(key: str, outcome: Outcome) -> None:
    """An obstacle may lie in one call's data, so it is not kept for other processes."""
    _known[key] = outcome
    if not outcome.obstacle:
        cache.write_note(key, json.dumps(outcome).encode())

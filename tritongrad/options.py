"""The options of `compile`, and checks that report a wrong one where the user gives it."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from tritongrad.errors import OptionError
from tritongrad.mode import Mode

P = ParamSpec("P")
R = TypeVar("R")

_CHECKPOINTS = ("auto", "state", "sqrt")
_MODES = tuple(mode.value for mode in Mode)
_TARGETS = ("auto", "cpu", "triton", "reference", "triton:sm_90", "triton:gfx942")


def unknown(what: str, given: Any, known: Iterable[Any]) -> OptionError:
    choices = list(known)
    close = difflib.get_close_matches(str(given), map(str, choices), n=1)
    remedy = f"Did you mean {close[0]!r}? " if close else ""
    return OptionError(
        f"unknown {what} {given!r}", f"{remedy}Use one of: {', '.join(map(repr, choices))}."
    )


def check_checkpoint(policy: Any) -> None:
    if policy not in _CHECKPOINTS and not (type(policy) is int and policy > 0):
        raise unknown(
            "checkpoint policy", policy, [*_CHECKPOINTS, "or a number of slots, such as 20"]
        )


def rejects_unknown_options(fn: Callable[P, R]) -> Callable[P, R]:
    parameters = inspect.signature(fn).parameters
    options = [name for name, p in parameters.items() if p.default is not p.empty]

    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name not in parameters:
                raise unknown(f"option of {fn.__name__}", name, options)
        return fn(*args, **kwargs)

    return checked


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    fullgraph: bool = False
    dynamic: bool | None = None
    checkpoint: str | int = "auto"
    mode: str | None = None  # an older pickle has none, and so gets this default
    parallel_in_time: bool = True  # likewise

    def __post_init__(self) -> None:
        if not re.fullmatch(
            r"auto|cpu|reference|triton(:(sm_\d{2,3}|gfx[0-9a-f]{3,4}))?", str(self.target)
        ):
            raise unknown("target", self.target, _TARGETS)
        if not isinstance(self.fullgraph, bool):
            raise unknown("value of fullgraph", self.fullgraph, (True, False))
        if not isinstance(self.dynamic, bool | None):
            raise unknown("value of dynamic", self.dynamic, (None, True, False))
        if not isinstance(self.parallel_in_time, bool):
            raise unknown("value of parallel_in_time", self.parallel_in_time, (True, False))
        check_checkpoint(self.checkpoint)
        if self.mode not in (None, *_MODES):
            raise unknown("mode", self.mode, _MODES)

    @property
    def chosen_mode(self) -> Mode:
        return Mode(self.mode or "default")

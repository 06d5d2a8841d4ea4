"""Remembers each compilation of a function, and what had changed since the one before."""

from __future__ import annotations

import itertools
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from tritongrad import source
from tritongrad.driver.guards import SETTINGS_CHANGED, Settings
from tritongrad.frontend.state.contents import EMPTY, PLAIN
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.ir import Location

_serials = itertools.count()


class CompileRecord(NamedTuple):
    """One compilation. `tritongrad.compilations` returns these."""

    location: Location | None  # of the call
    guard: str | None  # what the newest graph's guard failed on. None for the first compilation.
    old: str | None  # what that was then and is now, in words, if both are known
    new: str | None

    @property
    def cause(self) -> str:
        if self.guard is None:
            return "it was the first call"
        values = f": it was {self.old}, and is now {self.new}" if self.old else ""
        return f"the guard on `{self.guard}` failed{values}"

    def __str__(self) -> str:
        return f"{self.location or 'A call'} compiled, as {self.cause}"


class CompileHistory:
    def __init__(self) -> None:
        self.records: dict[int, CompileRecord] = {}  # by a number that orders all compilations
        # What the newest compilation read, by label. Words keep none of its objects alive.
        self._values: dict[str, list[str]] = {}
        self._settings: dict[str, str] = {}

    def add(self, changed: str, paths: Sequence[AccessPath], settings: Settings) -> CompileRecord:
        """`changed` is the label that the newest guard returned, or "" if there was none."""
        values, named = defaultdict(list), settings.by_name()
        for path in paths:
            values[path.label].append(_describe(path.value))
        pairs = zip(self._values.get(changed, ()), values[changed], strict=False)
        found = [(changed, old, new) for old, new in pairs]
        if changed == SETTINGS_CHANGED:
            found = [(name, old, named[name]) for name, old in self._settings.items()]
        first = next((x for x in found if x[1] != x[2]), (changed or None, None, None))
        record = self.records[next(_serials)] = CompileRecord(source.caller(), *first)
        self._values, self._settings = values, named
        return record


def _describe(x: Any) -> str:
    if is_a(x, Tensor) and not is_lazy(x) and not x.is_nested:
        words = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)} on {x.device}"]
        if not x.is_sparse and str(x.layout) == "torch.strided" and not x.is_contiguous():
            words.append(f"with strides {x.stride()}")
        if x.requires_grad:
            words.append("that requires grad" if x.is_leaf else "with a history")
        return " ".join(words)
    if x is EMPTY:
        return "absent"
    is_plain = is_a(x, PLAIN) and not (type(x) is int and x.bit_length() > 256)
    return reprlib.repr(x) if is_plain else f"a `{type(x).__name__}`"

"""What a `Tracer` remembers of the draws from Python's and NumPy's generators (calls/draws.py)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritongrad.compat.torch import torch_symbols
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.ir import Location, Value

_LEAST_CAPACITY = 1024  # so that sequences of ordinary lengths share one graph


class ConstantArray(NamedTuple):
    """An array as an argument of a draw. It keeps its dtype, and compares as a whole."""

    data: bytes
    dtype: Any
    shape: tuple[int, ...]


def _argument(x: Any) -> Any:
    return np.frombuffer(x.data, x.dtype).reshape(x.shape) if type(x) is ConstantArray else x


class Draw(NamedTuple):
    """A call of one of a generator's methods, with constant arguments."""

    method: str
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def from_(self, generator: Any) -> Callable[[], Any]:
        """A function that makes this draw."""
        method, keywords = getattr(generator, self.method), dict(self.keywords)
        keywords = {key: _argument(x) for key, x in keywords.items()}
        return functools.partial(method, *map(_argument, self.args), **keywords)


@dataclass(eq=False)
class DrawTable:
    """An input of the function that holds draws: those of one line, or a generator's stream."""

    generator: AccessPath
    draw: Draw
    examples: Any  # a NumPy array, of which each call fills a copy
    numbers: Tensor  # the same, as the input that `explain` and autotuning use
    location: Location | None
    indices: list[Value]  # of the loops around its line, unless it is a stream
    cursor: Tensor | None = None  # for a stream: an input that counts the numbers used
    uses: set[Value] = field(default_factory=set)  # a marker in the IR for each traced draw


@dataclass
class DrawRecord:
    tables: list[DrawTable] = field(default_factory=list)
    state_used_at: Location | None = None  # a line that seeds a global generator, or saves it


def capacity_for(count: int | torch.SymInt) -> int:
    """The length of a table for `count` draws. If that varies, a guard checks that they fit."""
    if isinstance(count, int):
        return max(count, 1)
    capacity = max(_LEAST_CAPACITY, 2 * int(torch_symbols.example_of(count)))
    bool(count <= capacity)
    return capacity

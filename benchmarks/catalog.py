"""Finds a benchmark by its label, such as "lstm", "wave:reduce-overhead" or "gru:64x8x48:bf16".

A label starts with a name from programs.py, harder.py, published.py or the tests' variants. Then
may come sizes in place of the "gpu" ones, "bf16", and "reduce-overhead", the mode to compile in.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harder
import published
import torch
from torch import Tensor

import programs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.samples.variants import VARIANTS

Size = str | tuple[float, ...]  # the name of a size, or the size itself

# By name: the function, what makes its arguments, and its sizes.
_PROGRAMS = VARIANTS | {
    fn.__name__: (fn, arguments, suite.SIZES[fn.__name__])
    for suite in (harder, programs, published)
    for fn, arguments in suite.ARGUMENTS.items()
}


@dataclass(frozen=True)
class Workload:
    name: str
    fn: Callable[..., Tensor]
    make: Callable[..., Sequence[Any]]  # the arguments, from the sizes
    sizes: Mapping[str, tuple[float, ...]]
    dtype: torch.dtype
    options: Mapping[str, Any]  # for `tritongrad.compile`

    @classmethod
    def named(cls, label: str) -> Workload:
        name, *ways = label.split(":")
        if name not in _PROGRAMS:
            raise ValueError(f"no benchmark is called {name!r}")
        (fn, make, sizes), dtype, options = _PROGRAMS[name], torch.float32, {}
        for way in ways:
            if way == "bf16":
                dtype = torch.bfloat16
            elif way == "reduce-overhead":
                options["mode"] = way
            elif re.fullmatch("x".join([r"\d+"] * len(sizes["gpu"])), way):
                sizes = sizes | {"gpu": tuple(map(int, way.split("x")))}
            else:
                like = "x".join(map(str, sizes["gpu"]))
                raise ValueError(f"{way!r} is not bf16, reduce-overhead or sizes such as {like}")
        return cls(name, fn, make, sizes, dtype, options)

    def arguments(self, size: Size = "gpu", device: str = "meta") -> list[Any]:
        """Seeded, so they are the same in every process."""
        with torch.random.fork_rng(devices=[]), torch.device("meta" if device == "meta" else "cpu"):
            torch.manual_seed(0)
            args = self.make(*self.sizes.get(size, size))
        return [self._moved(x, device) if torch.is_tensor(x) else x for x in args]

    def _moved(self, x: Tensor, device: str) -> Tensor:
        dtype = self.dtype if x.dtype == torch.float32 else x.dtype
        return x.detach().to(device, dtype).requires_grad_(x.requires_grad)

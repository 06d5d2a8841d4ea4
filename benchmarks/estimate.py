"""An H100's time for forward plus backward, estimated with no GPU. It fails if a target is missed.

A label is a program's name, which ":bf16" and ":reduce-overhead" may follow. Every time is an
estimate, and docs/gpu-speed.md states its error. "Device" is the time if the host never holds the
GPU up, as in a CUDA graph, and is what is held to the target. "Python" has every call made from
Python.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import harder
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import h100
import programs
from tritongrad.compat.triton import triton_faults
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.tuning import Tuning

# Milliseconds on the model's scale, with Triton 3.7 or later.
TARGETS = {
    "lstm": 1.4,
    "lstm:bf16": 1.8,
    "norm_gru": 2.0,
    "token_rnn": 0.4,
    "crf": 0.32,
    "spiking": 1.15,
    "selective_scan": 1.1,
    "linear_attention": 2.6,
    "long_gate": 0.2,
    "adaptive_ode": 1.1,
    "sinkhorn": 0.45,
    "wave": 5.0,
    "gated_norm": 0.6,
    "wide_lstm:reduce-overhead": 16.0,
    "wide_lstm:bf16:reduce-overhead": 8.0,
}
# No data is computed, so a `while` is given its trips: those at the "cpu" size, scaled by the end
# time.
WHILE_TRIPS = {"adaptive_ode": 1650, "sinkhorn": 70}
_SUITES = programs, harder


def _cell(gates: int, matrices: int = 2) -> Callable[..., int]:
    return lambda t, b, h, *_: 3 * matrices * 2 * t * b * h * gates * h


# Forward plus backward, from the sizes. Where none is given, the roofline counts bytes alone.
_FLOPS: dict[str, Callable[..., float]] = {
    "lstm": _cell(4),
    "wide_lstm": _cell(4),
    "norm_gru": _cell(3),
    "token_rnn": _cell(1, matrices=1),
    "selective_scan": lambda t, b, d, n: 3 * 6 * t * b * d * n,
    "linear_attention": lambda t, heads, d: 3 * 5 * t * heads * d * d,
    "crf": lambda t, b, k: 3 * 4 * t * b * k * k,
    "wave": lambda t, n: 3 * 10 * t * n * n,
    "adaptive_ode": lambda n, _: 3 * 25 * WHILE_TRIPS["adaptive_ode"] * n,
    "sinkhorn": lambda n, _: 3 * 8 * WHILE_TRIPS["sinkhorn"] * n * n,
}


@dataclass(frozen=True)
class Workload:
    """What a label names."""

    name: str
    fn: Callable[..., Tensor]
    arguments: Callable[..., Sequence[Any]]  # makes them from the sizes
    sizes: dict[str, tuple[float, ...]]
    dtype: torch.dtype
    options: dict[str, Any]  # for `tritongrad.compile`

    @classmethod
    def named(cls, label: str) -> Workload:
        name, *ways = label.split(":")
        suite = next((x for x in _SUITES if name in x.SIZES), None)
        if suite is None or set(ways) - {"bf16", "reduce-overhead"}:
            raise ValueError(f"no benchmark is called {label!r}")
        fn = getattr(suite, name)
        dtype = torch.bfloat16 if "bf16" in ways else torch.float32
        options = {"mode": "reduce-overhead"} if "reduce-overhead" in ways else {}
        return cls(name, fn, suite.ARGUMENTS[fn], suite.SIZES[name], dtype, options)

    def examples(self, size: str | Sequence[float] = "gpu") -> list[Any]:
        """Its arguments, as meta tensors. `size` names a size, or is one."""
        with torch.device("meta"):
            args = self.arguments(*self.sizes.get(size, size))
        is_float = [torch.is_tensor(x) and x.dtype == torch.float32 for x in args]
        return [x.to(self.dtype) if cast else x for x, cast in zip(args, is_float, strict=True)]

    def timeline(self, size: str | Sequence[float] = "gpu", **options: Any) -> h100.Timeline:
        trips = WHILE_TRIPS.get(self.name, 100)
        return timeline(self.fn, self.examples(size), trips, **self.options | options)


def timeline(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    while_trips: int = 100,
    tuning: Tuning | None = None,
    **options: Any,
) -> h100.Timeline:
    """Forward, and backward if there is one. Only the shapes and types of `examples` matter.
    `options` are those of `tritongrad.compile`."""
    chosen = Options(target="triton:sm_90", fullgraph=True, **options)
    compiled = CompiledFunction(fn, chosen, tuning)
    # Memory that is never touched costs nothing.
    args = tree_map_only(Tensor, _untouched, [*examples])
    wanted = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]

    def step() -> None:
        if live := [y for y in tree_leaves(compiled(*args)) if y.requires_grad]:
            torch.autograd.grad(live, wanted, [*map(torch.empty_like, live)], allow_unused=True)

    with mock.patch.dict(os.environ, triton_faults.environment()):  # as the kernels are compiled
        return h100.record(step, while_trips)


def _untouched(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", default=[*TARGETS], help="such as lstm:bf16")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the kernels")
    asked = parser.parse_args()
    print(f"{'Estimates, ms':<32}{'Calls':>7}{'Python':>10}{'Device':>10}{'Target':>8}")
    missed = []
    for label in asked.labels:
        found, target = Workload.named(label).timeline(), TARGETS.get(label)
        python, device = found.microseconds / 1e3, found.device_microseconds / 1e3
        print(f"{label:<32}{len(found):>7}{python:>10.3f}{device:>10.3f}{target or '':>8}")
        if asked.verbose:
            print(found)
        sys.stdout.flush()
        if target and device > target:
            missed.append(label)
    if missed:
        sys.exit(f"These miss their targets: {', '.join(missed)}")


if __name__ == "__main__":
    main()

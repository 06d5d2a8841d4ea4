"""Forward plus backward of each benchmark program, by each contender."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from peers import Step, jax_step, torch_step, vendor_lstm
from torch import Tensor

import programs
import tritongrad

_TOLERANCE = 2e-3  # of a result's largest element


def our_step(fn: Callable[..., Tensor], args: Sequence[Tensor], cotangent: Tensor) -> Step:
    return torch_step(tritongrad.compile(fn, target="cpu", fullgraph=True), args, cotangent)


def contenders(name: str, size: str) -> dict[str, Step]:
    """Each has been checked against eager. Inductor unrolls a Python loop, which takes it minutes,
    so it runs only where there is none."""
    fn, args = programs.make(name, size)
    cotangent = torch.randn(fn(*args).shape, generator=torch.Generator().manual_seed(0))
    steps = {"eager": torch_step(fn, args, cotangent), "tritongrad": our_step(fn, args, cotangent)}
    if importlib.util.find_spec("jax"):
        steps["JAX"] = jax_step(name, args, cotangent)
    if name == "lstm":
        steps["nn.LSTM"] = vendor_lstm(args, cotangent)
    if name == "gated_norm":
        steps["Inductor"] = torch_step(torch.compile(fn), args, cotangent)
    check(name, steps)
    return steps


def check(name: str, steps: Mapping[str, Step]) -> None:
    def arrays(step: Step) -> list[Any]:
        return [np.asarray(x.detach() if isinstance(x, Tensor) else x) for x in step()]

    expected = arrays(steps["eager"])
    for contender, step in steps.items():
        for i, (x, y) in enumerate(zip(arrays(step), expected, strict=True)):
            if not np.abs(x - y).max() <= _TOLERANCE * np.abs(y).max():
                raise SystemExit(f"{name}: result {i} of {contender} differs from eager's")


def race(steps: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """Median seconds. The contenders take turns, each a tenth of a second or one call long.

    A turn starts untimed, while the threads of the last contender stop spinning.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            _repeat(step, 0.03)
            times[name] += _repeat(step, 0.1)
    return {name: statistics.median(found) for name, found in times.items()}


def _repeat(step: Callable[[], Any], seconds: float) -> list[float]:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        step()
        marks.append(time.perf_counter())
    return list(np.diff(marks))

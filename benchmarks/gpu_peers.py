"""Builds, checks and times one contender on one program, on a GPU or else on CPU tensors."""

from __future__ import annotations

import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from peers import Step, jax_step, torch_step, trips, vendor_lstm
from torch import Tensor

import programs
import tritongrad

_SECONDS = 0.5  # of timed calls, and at least three of them


class Result(NamedTuple):
    milliseconds: float
    error: float  # the largest relative distance from eager, over the output and the gradients


class Unavailable(Exception):
    """The contender does not apply to this program or machine."""


class Case:
    def __init__(self, name: str, size: str, device: str) -> None:
        self.name, self.device = name, device
        self.fn, self.cpu_args = programs.make(name, size)
        self.args = [x.detach().to(device).requires_grad_(x.requires_grad) for x in self.cpu_args]
        with torch.no_grad():
            shape = self.fn(*self.args).shape
        self.cotangent = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)

    def step(self, fn: Callable[..., Tensor]) -> Step:
        return torch_step(fn, self.args, self.cotangent)

    def eager(self) -> Step:
        return self.step(self.fn)

    def ours(self) -> Step:
        return self.step(tritongrad.compile(self.fn, target="triton", fullgraph=True))

    def graphed(self, build: Callable[[Case], Step]) -> Step:
        if self.device == "cpu" or trips(self.name, self.args):  # a `while` reads the device
            raise Unavailable
        step, graph = build(self), torch.cuda.CUDAGraph()
        for _ in range(2):
            step()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = step()
        return lambda: (graph.replay(), results)[1]

    def vendor(self) -> Step:
        if self.name != "lstm":
            raise Unavailable
        return vendor_lstm(self.args, self.cotangent)

    def inductor(self) -> Step:
        import programs_scan

        fn = functools.partial(getattr(programs_scan, self.name), **trips(self.name, self.args))
        return self.step(torch.compile(fn, fullgraph=True))

    def jax(self) -> Step:
        if not importlib.util.find_spec("jax"):
            raise Unavailable
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        if (jax.default_backend() == "cpu") != (self.device == "cpu"):
            raise Unavailable
        jax.config.update("jax_default_matmul_precision", "highest")
        return jax_step(self.name, self.cpu_args, self.cotangent.cpu())


CONTENDERS: dict[str, Callable[[Case], Step]] = {
    "tritongrad": Case.ours,
    "tritongrad, graphed": lambda case: case.graphed(Case.ours),
    "eager": Case.eager,
    "eager, graphed": lambda case: case.graphed(Case.eager),
    "nn.LSTM": Case.vendor,
    "JAX": Case.jax,
    "Inductor": Case.inductor,
}


@functools.lru_cache(maxsize=1)
def _case(name: str, size: str, device: str) -> tuple[Case, list[Tensor]]:
    case = Case(name, size, device)
    return case, [x.detach() for x in case.eager()()]


def measure(contender: str, name: str, size: str, device: str) -> Result:
    torch.backends.cudnn.allow_tf32 = False  # as for every other contender's matmuls
    if device != "cpu" and torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    case, expected = _case(name, size, device)
    step = CONTENDERS[contender](case)
    errors = [_distance(x, y) for x, y in zip(step(), expected, strict=True)]
    # JAX has its own stream, which torch's events do not see. Its step waits for that.
    return Result(_time(step, on_device=device != "cpu" and contender != "JAX"), np.max(errors))


def _distance(actual: Any, expected: Tensor) -> float:
    """By norm: among millions of spikes, rounding moves a few across their threshold."""
    x = actual.detach() if isinstance(actual, Tensor) else torch.from_numpy(np.array(actual))
    return float((x.to(expected.device) - expected).norm() / expected.norm().clamp(min=1e-30))


def _time(step: Callable[[], Sequence[Any]], on_device: bool) -> float:
    """The median, in milliseconds."""
    step()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1e3 * _SECONDS and len(times) < 100):
        if on_device:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            start.record()
            step()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        else:
            began = time.perf_counter()
            step()
            times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times)

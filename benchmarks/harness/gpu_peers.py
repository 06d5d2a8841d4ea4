"""The GPU check's jobs that build and time each contender on a benchmark program.

`prepare` compiles while other jobs run. `measure` comes later, in the same process, and alone.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from catalog import Workload
from peers import Step, jax_step, torch_step, trips, vendor_lstm
from torch import Tensor

from harness.gpu_device import compile, job, skipped
from harness.gpu_judge import Judge, cotangent
from harness.gpu_scheduler import Result


def captured(step: Step) -> Step:
    """`step` as a CUDA graph. Each call replays it, and returns the same tensors."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # compiling, and cuBLAS's setting up for a stream, cannot be captured
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay() -> Sequence[Any]:
        graph.replay()
        return results

    return replay


class _Race:
    """One program's arguments, and its compiled forms, which later jobs of the process reuse."""

    def __init__(self, device: str, name: str, size: str) -> None:
        self.device, self.name = device, name
        work = Workload.named(name)
        self.fn, self.args = work.fn, work.arguments(size, device)
        self.judge = Judge(self.fn, self.args, work.dtype)
        self.cotangent = cotangent(self.judge.eager["output 0"])

    @functools.cached_property
    def _ours(self) -> Callable[..., Tensor]:
        return compile(self.fn)

    @functools.cached_property
    def _inductor(self) -> Callable[..., Tensor]:
        import programs_scan

        fn = functools.partial(getattr(programs_scan, self.name), **trips(self.name, self.args))
        return torch.compile(fn, fullgraph=True)

    @functools.cached_property
    def _jax(self) -> Step:
        args = [x.detach().cpu().requires_grad_(x.requires_grad) for x in self.args]
        return jax_step(self.name, args, self.cotangent.cpu())

    def step(self, contender: str) -> Step:
        # Autograd ties a leaf to the stream that first uses it, so each step has its own leaves.
        args = [x.detach().requires_grad_(x.requires_grad) for x in self.args]
        match contender.split(", "):
            case [plain, "graphed"]:
                return captured(self.step(plain))
            case ["tritongrad"]:
                return torch_step(self._ours, args, self.cotangent)
            case ["eager"]:
                return torch_step(self.fn, args, self.cotangent)
            case ["Inductor"]:
                return torch_step(self._inductor, args, self.cotangent)
            case ["nn.LSTM"]:
                return vendor_lstm(args, self.cotangent)
            case ["JAX"]:
                return self._jax
        raise ValueError(f"there is no contender called {contender!r}")

    def verdict(self, step: Step) -> Result:
        found = [x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in step()]
        return self.judge.verdict([x.to(self.device) for x in found])


_race = functools.lru_cache(maxsize=1)(_Race)


def _jax_runs_on(device: str) -> bool:
    if not importlib.util.find_spec("jax"):
        return False
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes most of the GPU's memory
    import jax

    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() == "cpu":
        return False
    else:
        jax.config.update("jax_default_device", jax.devices()[torch.cuda.current_device()])
    jax.config.update("jax_default_matmul_precision", "highest")
    return True


@job
def prepare(device: str, name: str, size: str, contender: str) -> Result:
    if contender == "JAX" and not _jax_runs_on(device):
        return skipped("JAX is not installed for this device")
    race = _race(device, name, size)
    return race.verdict(race.step(contender))


@job
def measure(device: str, name: str, size: str, contender: str) -> Result:
    """What is timed is checked first. With no GPU the time means nothing, and is not kept."""
    race = _race(device, name, size)
    step = race.step(contender)
    verdict = race.verdict(step)
    # JAX has its own stream, which torch's events do not see. Its step waits for that.
    timed = timing(step, on_device=device != "cpu" and contender != "JAX")
    return verdict if device == "cpu" else verdict | timed


def timing(step: Step, on_device: bool, seconds: float = 0.3) -> Result:
    """The median and the range of 3 to 100 calls, which take about `seconds` in all."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1e3 * seconds and len(times) < 100):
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
    return {"milliseconds": statistics.median(times), "range": [min(times), max(times)]}

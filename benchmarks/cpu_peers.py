"""Forward plus backward of each benchmark program, by each contender."""

from __future__ import annotations

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import programs
import tritongrad

# One training step. It returns the output, and then the gradients.
Step = Callable[[], Sequence[Any]]

_TOLERANCE = 2e-3  # of a result's largest element
_TESTS_PER_TRIP = {"adaptive_ode": 2, "sinkhorn": 1}


def torch_step(fn: Callable[..., Tensor], args: Sequence[Tensor], cotangent: Tensor) -> Step:
    wrt = [x for x in args if x.requires_grad]

    def step() -> Sequence[Tensor]:
        y = fn(*args)
        return y, *torch.autograd.grad(y, wrt, cotangent)

    return step


def our_step(fn: Callable[..., Tensor], args: Sequence[Tensor], cotangent: Tensor) -> Step:
    return torch_step(tritongrad.compile(fn, target="cpu", fullgraph=True), args, cotangent)


def _vendor_lstm(args: Sequence[Tensor], cotangent: Tensor) -> Step:
    xs, wx, wh, bias = args
    layer = torch.nn.LSTM(*[wh.shape[0]] * 2)
    weights = wx.T, wh.T, bias, torch.zeros_like(bias)
    layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
    wrt = [xs, *[*layer.parameters()][:3]]

    def step() -> Sequence[Tensor]:
        y = layer(xs)[0]
        d_xs, d_wx, d_wh, d_bias = torch.autograd.grad(y, wrt, cotangent)
        return y, d_xs, d_wx.T, d_wh.T, d_bias

    return step


class _CountTests(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func is Tensor.__bool__
        return func(*args, **(kwargs or {}))


def _jax_step(name: str, args: Sequence[Tensor], cotangent: Tensor) -> Step:
    """Forward and backward are one XLA program, on arrays that JAX already holds."""
    import jax
    import programs_jax

    fn = getattr(programs_jax, name)
    if name in _TESTS_PER_TRIP:
        with _CountTests() as tests:
            getattr(programs, name)(*args)
        fn = functools.partial(fn, trips=(tests.count - 1) // _TESTS_PER_TRIP[name])
    wrt = [i for i, x in enumerate(args) if x.requires_grad]

    @jax.jit
    def both_ways(seed: Any, *arrays: Any) -> Sequence[Any]:
        def of_wrt(*chosen: Any) -> Any:
            return fn(*(dict(enumerate(arrays)) | dict(zip(wrt, chosen, strict=True))).values())

        y, pullback = jax.vjp(of_wrt, *(arrays[i] for i in wrt))
        return y, *pullback(seed)

    arrays = [jax.numpy.array(x.detach().numpy()) for x in (cotangent, *args)]
    return lambda: jax.block_until_ready(both_ways(*arrays))


def contenders(name: str, size: str) -> dict[str, Step]:
    """Each has been checked against eager. Inductor unrolls a Python loop, which takes it minutes,
    so it runs only where there is none."""
    fn, args = programs.make(name, size)
    cotangent = torch.randn(fn(*args).shape, generator=torch.Generator().manual_seed(0))
    steps = {"eager": torch_step(fn, args, cotangent), "tritongrad": our_step(fn, args, cotangent)}
    if importlib.util.find_spec("jax"):
        steps["JAX"] = _jax_step(name, args, cotangent)
    if name == "lstm":
        steps["nn.LSTM"] = _vendor_lstm(args, cotangent)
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

"""What the CPU's and the GPU's benchmarks share: a training step by each peer, and a table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import programs

# One training step. It returns the output, and then the gradients.
Step = Callable[[], Sequence[Any]]

_TESTS_PER_TRIP = {"adaptive_ode": 2, "sinkhorn": 1}
WHILES = tuple(_TESTS_PER_TRIP)  # the programs whose iterations depend on their values


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def torch_step(fn: Callable[..., Tensor], args: Sequence[Tensor], cotangent: Tensor) -> Step:
    wrt = [x for x in args if x.requires_grad]

    def step() -> Sequence[Tensor]:
        y = fn(*args)
        return y, *torch.autograd.grad(y, wrt, cotangent)

    return step


def vendor_lstm(args: Sequence[Tensor], cotangent: Tensor) -> Step:
    xs, wx, wh, bias = args
    layer = torch.nn.LSTM(*[wh.shape[0]] * 2, device=xs.device)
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


def trips(name: str, args: Sequence[Tensor]) -> dict[str, int]:
    """The keyword that tells a peer how long a `while` program runs."""
    if name not in _TESTS_PER_TRIP:
        return {}
    with _CountTests() as tests, torch.no_grad():
        getattr(programs, name)(*args)
    return {"trips": (tests.count - 1) // _TESTS_PER_TRIP[name]}


def jax_step(name: str, args: Sequence[Tensor], cotangent: Tensor) -> Step:
    """Forward and backward are one XLA program, on arrays that JAX already holds."""
    import jax
    import programs_jax

    fn = functools.partial(getattr(programs_jax, name), **trips(name, args))
    wrt = [i for i, x in enumerate(args) if x.requires_grad]

    @jax.jit
    def both_ways(seed: Any, *arrays: Any) -> Sequence[Any]:
        def of_wrt(*chosen: Any) -> Any:
            return fn(*(dict(enumerate(arrays)) | dict(zip(wrt, chosen, strict=True))).values())

        y, pullback = jax.vjp(of_wrt, *(arrays[i] for i in wrt))
        return y, *pullback(seed)

    arrays = [jax.numpy.array(x.detach().numpy()) for x in (cotangent, *args)]
    return lambda: jax.block_until_ready(both_ways(*arrays))

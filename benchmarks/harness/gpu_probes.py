"""The GPU check's jobs that use a compiled function as people do on a GPU: on another stream, in a
CUDA graph, under autocast, short of memory, interrupted, and to train a model."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from peers import torch_step
from torch import Tensor

import tritongrad
from harness.gpu_device import compile, job
from harness.gpu_judge import Judge, converted, cotangent
from harness.gpu_peers import captured
from harness.gpu_values import problem
from support import accuracy, demo, oracle
from support.samples import cooperative_cells
from tritongrad.compat.torch.torch_cudnn import CudnnLayer

NEED_A_GPU = "side_stream", "cuda_graph", "replayed_loops", "no_waiting", "out_of_memory", "cudnn"
NAMES = *NEED_A_GPU, "autocast", "activations", "training", "grid_barrier", "ctrl_c"

# A loop kernel between matmuls, one with a lookup and atomics, and a loop stepped by the host.
_COUNTED = {"lstm": "tiny", "token_rnn": "tiny", "wave": (6, 512)}


class _Trial:
    """A compiled training step whose inputs hold other values until `fill` is called."""

    def __init__(self, device: str, name: str, size: Any) -> None:
        fn, self.values = problem(device, name, size)
        self.name, self.judge = name, Judge(fn, self.values, torch.float32)
        self.args = [converted(x, torch.float32) for x in self.values]
        for x in self.args:
            if x.requires_grad:
                x.detach().mul_(0.5)
        seed = cotangent(self.judge.eager["output 0"])
        self.step = torch_step(compile(fn), self.args, seed)

    def fill(self) -> None:
        for x, value in zip(self.args, self.values, strict=True):
            x.detach().copy_(value.detach())

    def check(self, results: Sequence[Tensor]) -> None:
        verdict = self.judge.verdict(results)
        assert verdict["status"] == "ok", f"{self.name}: {verdict['detail']}"


@job
def side_stream(device: str) -> None:
    """The inputs arrive late on the stream, so work that goes to any other reads old values."""
    for name, size in (_COUNTED | {"sinkhorn": "tiny"}).items():
        trial, stream = _Trial(device, name, size), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            trial.step()  # it compiles and allocates now, or else that would outlast the delay
            torch.cuda._sleep(10**9)  # cycles of the GPU's clock
            trial.fill()
            results = trial.step()
        stream.synchronize()
        trial.check(results)


@job
def cuda_graph(device: str) -> None:
    """Forward and backward are captured on some values, and replayed twice on others."""
    for name, size in _COUNTED.items():
        trial = _Trial(device, name, size)
        replay = captured(trial.step)
        trial.fill()
        for _ in range(2):
            trial.check(replay())


def _projected_ring(xs: Tensor, w: Tensor) -> Tensor:
    """A host loop with a library's matmul: its rows are coupled, and too many for one program."""
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h.roll(1, 0) @ w)
    return h


@job
def replayed_loops(device: str) -> None:
    """Under mode="reduce-overhead", the graphs of one call serve other tensors and lengths."""
    rows, width = (8, 64) if device == "cpu" else (512, 512)
    w = (torch.randn(width, width, device=device) / width).requires_grad_()
    lengths = 9, 9, 21, 12
    calls = [(torch.randn(n, rows, width, device=device, requires_grad=True), w) for n in lengths]
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        oracle.agree(functools.partial(compile, mode="reduce-overhead"), _projected_ring, *calls)
    assert spy.call_count >= 2 * len(calls), f"only {spy.call_count} graphs were replayed"


@job
def no_waiting(device: str) -> None:
    """Once it is compiled, a counted loop never makes the host wait for the device."""
    for name, size in _COUNTED.items():
        trial = _Trial(device, name, size)
        trial.step()
        trial.fill()
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = trial.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        trial.check(results)


@contextlib.contextmanager
def _running_out(device: str, what: str) -> Iterator[None]:
    """Only this process is refused memory, so that the other workers can go on."""
    gc.collect()  # or else a later collection could free a large block
    held = []
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(64):  # use up the large blocks that torch has cached
                held.append(torch.empty(2**25, dtype=torch.uint8, device=device))
        yield
    except torch.OutOfMemoryError:
        pass
    except Exception as error:
        raise AssertionError(f"{what} raised {error!r}, not torch.OutOfMemoryError") from error
    else:
        raise AssertionError(f"{what} did not run out of memory")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _leaky_sums(xs: Tensor) -> Tensor:
    h, states = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(0.5 * h + x)
        states.append(h)
    return torch.stack(states)


@job
def out_of_memory(device: str) -> None:
    """Forward and then backward run out, and each time the function works afterwards."""
    xs = torch.randn(32, 2**19, device=device, requires_grad=True)  # 64 MiB, as is the output
    compiled, seed = compile(_leaky_sums), torch.ones_like(xs)

    def works() -> None:
        oracle.agree(lambda _: compiled, _leaky_sums, (xs,))

    works()
    with _running_out(device, "forward"):
        compiled(xs)
    works()
    y = compiled(xs)
    with _running_out(device, "backward"):
        torch.autograd.grad(y, xs, seed)
    works()


def _projected_rnn(xs: Tensor, w: Tensor) -> Tensor:
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h @ w)
    return h @ w  # so the output's type shows whether autocast was heeded


def _under_autocast(fn: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor]:
    def call(xs: Tensor, w: Tensor) -> Tensor:
        with torch.autocast(xs.device.type, dtype):
            return fn(xs, w)

    return call


@job
def autocast(device: str) -> None:
    xs, w = torch.randn(5, 16, 32, device=device), torch.randn(32, 32, device=device) / 8
    args, compiled = (xs.requires_grad_(), w.requires_grad_()), compile(_projected_rnn)
    for dtype in (torch.bfloat16, torch.float16):
        ours, eager = (_under_autocast(fn, dtype) for fn in (compiled, _projected_rnn))
        oracle.agree(lambda _, ours=ours: ours, eager, args, tol=oracle.TOLERANCE[dtype])


@job
def activations(device: str) -> None:
    """`tanh` and its kin keep to their bounds with this GPU's approximate instructions."""
    compiled = compile(accuracy.formulas)
    accuracy.check_bounds(compiled, accuracy.inputs(2**14 if device == "cpu" else 2**22, device))
    accuracy.check_special_values(compiled, device)


@job
def training(device: str) -> None:
    """The model of `make demo` trains with the losses that it has eagerly."""
    smaller = {"length": 8, "batch": 8} if device == "cpu" else {}
    demo.losses_match_eager(device, 4, **smaller)


@job
def grid_barrier(device: str) -> None:
    """A wide LSTM's cooperative kernels end, agree with eager, and give the same bits each time,
    as they would not if a program read a stale value."""
    size = (3, 3, 12) if device == "cpu" else (256, 16, 512)
    with torch.device(device):
        args = cooperative_cells.arguments(*size)
    compiled = cooperative_cells.compile(cooperative_cells.lstm)
    if {x.schedule for x in tritongrad.explain(compiled, *args).schedules} != {"cooperative"}:
        raise AssertionError("this GPU was given no cooperative kernel")
    oracle.agree(lambda _: compiled, cooperative_cells.lstm, args)
    runs = 2 if device == "cpu" else 50
    first, *others = (torch.autograd.grad(compiled(*args)[0].sum(), args[0]) for _ in range(runs))
    assert all(torch.equal(x[0], first[0]) for x in others), "the gradient differs between runs"


@job
def cudnn(device: str) -> None:
    """Wide layers are left to cuDNN and agree with eager, and backward does not rerun forward."""
    xs = torch.randn(50, 16, 32, device=device, requires_grad=True)
    real = CudnnLayer.forward
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        with mock.patch.object(CudnnLayer, "forward", autospec=True, side_effect=real) as calls:
            oracle.agree(compile, kind(32, 512, bidirectional=True, device=device), (xs,))
        assert calls.call_count == 2, f"cuDNN ran forward {calls.call_count} times, not twice"


def _approach_two(x: Tensor, goal: Tensor) -> Tensor:
    while x.max() < goal:
        x = 0.5 * x + 1
    return x


@job
def ctrl_c(device: str) -> None:
    """SIGINT stops an endless loop, and the function works afterwards. With no GPU the loop runs
    as C, since the executor of PTX reports an endless kernel as a fault."""
    target = "cpu" if device == "cpu" else "triton"
    compiled = tritongrad.compile(_approach_two, target=target, fullgraph=True)
    x = torch.rand(64, device=device)
    near, never = x.new_tensor(1.9), x.new_tensor(3.0)
    oracle.agree(lambda _: compiled, _approach_two, (x, near))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    # Another process sends it, since a thread could not while the loop held Python's lock.
    sender = subprocess.Popen(["sh", "-c", f"sleep 1; kill -INT {os.getpid()}"])
    try:
        compiled(x, never).cpu()
    except KeyboardInterrupt:
        oracle.agree(lambda _: compiled, _approach_two, (x, near))
    else:
        raise AssertionError("the endless loop ended without KeyboardInterrupt")
    finally:
        sender.kill()
        sender.wait()

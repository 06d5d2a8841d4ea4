"""Print the versions and devices, and test gradients against eager PyTorch on each target."""

from __future__ import annotations

import argparse
import importlib.util
import platform
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import tritongrad
from tritongrad.command.errors import CommandError
from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.passes.lower.machine.gpu import GpuFacts
from tritongrad.runtime import cache, toolchain

_TOLERANCE = 1e-4  # in float32, relative to the largest entry

# Capture leaves this package's own functions as they are, so the program is a module of its own.
_PROGRAM = """\
import torch


def program(xs, w):
    h, states = torch.zeros_like(xs[0]), []
    for x in xs:
        gate = torch.sigmoid(x + h @ w)
        h = gate * h + (1 - gate) * torch.tanh(x)
        states.append(h)
    square = torch.stack(states).square().sum(0) + 1
    root = square
    while (root * root - square).abs().max() > 1e-3:
        root = (root + square / root) / 2
    return root
"""


def run(options: argparse.Namespace) -> None:
    with ignoring_warnings(tritongrad.FallbackWarning):
        compiler = toolchain.find()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    names = [f"{torch.cuda.get_device_name(x)} ({GpuFacts.of_device(x).name})" for x in gpus]
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton")
    facts = {
        "tritongrad": tritongrad.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": triton.__version__ if triton else "not installed",
        "CPU": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "C compiler": compiler.name if compiler else "none found: install gcc, or set $CC",
        "GPU": ", ".join(names) or "none",
        "cache": cache.directory(),
    }
    for name, value in facts.items():
        print(f"{name:12}{value}")

    print("\nA recurrent cell and a while loop, with their gradients, against eager PyTorch:")
    failed = []
    for label, target, device in _targets(gpus, has_triton=bool(triton)):
        print(f"  {label:28}", end="", flush=True)
        start = time.perf_counter()
        try:
            error = _largest_error(target, device)
            verdict = f"error {error:.0e}, in {time.perf_counter() - start:.1f} s"
        except Exception as exception:  # the other targets may still work
            error, verdict = float("nan"), f"{type(exception).__name__}: {exception}"
        if not error <= _TOLERANCE:
            failed.append(label)
        print(f"{'FAILED' if label in failed else 'ok'}: {verdict}")
    if failed:
        raise CommandError(f"the self-test failed for {'; '.join(failed)}")


def _targets(
    gpus: Sequence[torch.device], has_triton: bool
) -> Iterator[tuple[str, str, torch.device]]:
    cpu = torch.device("cpu")
    yield "C, on the CPU", "cpu", cpu
    yield from ((f"Triton, on {gpu}", "triton", gpu) for gpu in gpus)
    if has_triton and not gpus:
        yield "Triton, in its interpreter", "triton", cpu


def _largest_error(target: str, device: torch.device) -> float:
    program = cache.execute(_PROGRAM, {})["program"]
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 4, 16), (16, 16), (4, 16)
    *args, weights = (torch.randn(x, generator=generator).div(2).to(device) for x in shapes)
    args = [x.requires_grad_() for x in args]

    def observe(fn: Callable[..., Tensor]) -> list[Tensor]:
        result = fn(*args)
        return [result.detach(), *torch.autograd.grad(result, args, weights)]

    compiled = tritongrad.compile(program, target=target, fullgraph=True)
    if tritongrad.explain(compiled, *args).target == "reference":
        raise CommandError("there is no C compiler")
    pairs = zip(observe(compiled), observe(program), strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())

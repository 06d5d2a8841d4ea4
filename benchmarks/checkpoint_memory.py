"""Peak memory and extra steps of each checkpoint policy, for a long loop with a large state.

Each row is a fresh process on the reference target. Memory is the rise in its peak resident size
over forward plus backward, after a short run has compiled and warmed everything else.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import tritongrad

TRIPS, STATE_BYTES = 2000, 2**20


def with_scan(x: Tensor, trips: int) -> Tensor:
    return tritongrad.scan(lambda h, _: (h.sin(), None), x, None, length=trips)[0]


def with_while(x: Tensor, trips: int) -> Tensor:
    return tritongrad.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, h.sin()), (0, x))[1]


def eager(x: Tensor, trips: int) -> Tensor:
    for _ in range(trips):
        x = x.sin()
    return x


class CountSteps(TorchDispatchMode):
    """The step's derivative is a cosine, so each sine is one step."""

    steps = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or else the original function would run

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.steps += func is torch.ops.aten.sin.default
        return func(*args, **(kwargs or {}))


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def measure(loop: str, policy: str) -> None:
    fn = globals()[loop]
    if fn is not eager:
        checkpoint = int(policy) if policy.isdigit() else policy
        fn = tritongrad.compile(fn, target="reference", fullgraph=True, checkpoint=checkpoint)
    with CountSteps():
        fn(torch.rand(4, requires_grad=True), 30).sum().backward()
    x = torch.rand(STATE_BYTES // 4, requires_grad=True)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = megabytes("VmRSS")
    with CountSteps() as counter:
        fn(x, TRIPS).sum().backward()
    rise = megabytes("VmHWM") - before
    name = "eager PyTorch" if fn is eager else f"`{loop.removeprefix('with_')}`"
    print(f"| {name} | {policy} | {rise:,.0f} | {counter.steps - TRIPS:,} |")


def main() -> None:
    print(
        "| Loop | Policy | Rise in peak memory (MB) | Extra steps |\n|---|---|---|---|", flush=True
    )
    # A fixed threshold makes glibc give each freed state back, so the peak is that of live memory.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    rows = [(loop, policy) for loop in ("with_scan", "with_while") for policy in ("sqrt", "20")]
    for row in [("eager", "keeps every state"), *rows]:
        subprocess.run([sys.executable, __file__, *row], env=environment, check=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()

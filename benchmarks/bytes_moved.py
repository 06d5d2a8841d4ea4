"""Bytes that the kernels load and store, forward plus backward, counted in the interpreter."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongrad

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import kernel_audit

BATCH, WIDTH = 4, 16


def token_rnn(tokens: Tensor, table: Tensor, w: Tensor) -> Tensor:
    def step(h: Tensor, token: Tensor) -> tuple[Tensor, None]:
        return torch.tanh(F.embedding(token, table) + h @ w), None

    return tritongrad.scan(step, w.new_zeros(BATCH, WIDTH), tokens)[0]


def two_back(x: Tensor, length: int) -> Tensor:
    def body(i: Tensor, a: tritongrad.TensorArray) -> tuple[Tensor, tritongrad.TensorArray]:
        return i + 1, a.write(i + 1, torch.tanh(a.read(i) * x + a.read(i // 2)))

    start = tritongrad.TensorArray.zeros(length + 1, x).write(0, x)
    return tritongrad.while_loop(lambda i, a: i < length, body, (0, start))[1].stack()


def bytes_moved(fn: Callable[..., Tensor], *args: object) -> int:
    compiled = tritongrad.compile(fn, target="triton", fullgraph=True)
    compiled(*args)  # a while's tape finds its size
    with kernel_audit.interpreting() as audit:
        compiled(*args).sum().backward()
    return sum(launch.bytes_loaded + launch.bytes_stored for launch in audit.launches)


def lookup_bytes_per_trip(rows: int) -> int:
    table, w = (torch.randn(n, WIDTH, requires_grad=True) for n in (rows, WIDTH))
    few, many = (
        bytes_moved(token_rnn, torch.randint(rows, (n, BATCH)), table, w) for n in (10, 20)
    )
    return (many - few) // 10


def main() -> None:
    print("| Loop | Size | Bytes | Ratio |\n|---|---|---|---|")
    small, large = lookup_bytes_per_trip(1_000), lookup_bytes_per_trip(100_000)
    print(f"| Embedding lookup, per trip | 1,000 rows | {small:,} | |")
    print(f"| | 100,000 rows | {large:,} | {large / small:.2f} |")
    x = torch.randn(BATCH, WIDTH, requires_grad=True)
    small, large = bytes_moved(two_back, x, 20), bytes_moved(two_back, x, 200)
    print(f"| `TensorArray`, in all | 20 slots | {small:,} | |")
    print(f"| | 200 slots | {large:,} | {large / small:.2f} |")


if __name__ == "__main__":
    main()

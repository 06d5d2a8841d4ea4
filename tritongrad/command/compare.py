"""Run one call eagerly and compiled, and compare the results, the gradients and the times.

FUNCTION and each ARGUMENT are Python, evaluated in the file. There, a floating type such as
f32[8, 32] is a tensor of normal random numbers that requires grad, and i64[8] is one of zeros.
It exits with 1 unless the two runs are shown to agree.

  tritongrad compare model.py:rnn 'f32[50, 8, 32]' 'w=f32[32, 32] / 6'
  tritongrad compare 'model.py:Net(width=64).eval()' 'f32[8, 3]' --device cuda
"""

from __future__ import annotations

import argparse

import torch

import tritongrad
from tritongrad.command import call
from tritongrad.command.errors import CommandError, UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    call.add_options(parser)
    parser.add_argument("--device", default="cpu", help="where the call's tensors are made")


def run(options: argparse.Namespace) -> None:
    try:
        torch.empty(0, device=options.device)
    except (RuntimeError, AssertionError) as error:  # the latter in a build without CUDA
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot use the device {options.device!r}: {cause}") from None
    torch.manual_seed(0)
    comparison = call.submit(options, tritongrad.compare, _example, options.device)
    print(comparison)
    if not comparison:
        raise CommandError("compiled and eager have not been shown to agree")


def _example(shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zero is the one integer that is an index into anything."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.rand(shape) < 0.5 if dtype == torch.bool else torch.zeros(shape, dtype=dtype)

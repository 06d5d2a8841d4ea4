"""The batched tensors of `is_grads_batched=True` and `jacobian(vectorize=True)`.

They are older than `torch.func.vmap`, and never ask an `autograd.Function` for a batching rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_transforms


def any_batched(args: Sequence[Any]) -> bool:
    return any(map(torch_transforms.is_legacy_batched, args))


def one_by_one(fn: Callable[[list[Any]], Sequence[Tensor]], args: Sequence[Tensor]) -> list[Tensor]:
    """Call `fn` for each entry of the innermost batch among `args`, and batch its results."""
    level, size = max(filter(None, map(torch_transforms.legacy_batch, args)))
    entries = [torch_transforms.without_legacy_batch(x, level, size) for x in args]
    calls = [fn([x[i] for x in entries]) for i in range(size)]
    stacks = map(torch.stack, zip(*calls, strict=True))
    return [torch_transforms.with_legacy_batch(x, level) for x in stacks]

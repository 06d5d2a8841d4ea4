"""Lets capture run on fake CUDA tensors without a GPU, which is how `explain` plans for one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes, torch_operators
from tritongrad.frontend.aten.rules.attention import is_long
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import current

aten = torch.ops.aten

_WIDEST_FLASH = 256


@contextlib.contextmanager
def imitated(state: Snapshot) -> Iterator[None]:
    """Once the call reads a CUDA tensor, make torch choose its kernels as if there were a GPU."""
    op = aten.scaled_dot_product_attention.default
    waiting = [torch_operators.diverted_on_cuda(op, _attention)]

    def note(path: AccessPath) -> None:
        with torch_modes.without_overrides():
            is_cuda = is_a(path.value, Tensor) and path.value.is_cuda
        if is_cuda and waiting and not torch.cuda.is_available():
            stack.enter_context(waiting.pop())

    with contextlib.ExitStack() as stack:
        stack.callback(waiting.clear)
        state.observe(note)
        yield


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Pick the fused kernel that a recent GPU would. Torch picks none when it has no GPU to ask."""
    if not current() or any(x.ndim != 4 or x.dtype != q.dtype for x in (q, k, v)):
        return NotImplemented
    if not is_long(q.shape[2], k.shape[2]) or (is_causal and mask is not None):
        return NotImplemented
    cuda: Any = torch.backends.cuda
    has_own_heads = q.shape[1] == k.shape[1] == v.shape[1]
    if (
        cuda.flash_sdp_enabled()
        and q.dtype in (torch.float16, torch.bfloat16)
        and mask is None
        and q.shape[3] == v.shape[3] <= _WIDEST_FLASH
        and (has_own_heads or enable_gqa)
        and (not is_causal or q.shape[2] == k.shape[2])
    ):
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, scale=scale)[0]
    is_aligned = all(x.shape[3] * x.dtype.itemsize % 16 == 0 for x in (q, v))
    if (
        cuda.mem_efficient_sdp_enabled()
        and q.dtype != torch.float64
        and has_own_heads
        and is_aligned
    ):
        if mask is not None:
            mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            mask = mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, mask, True, dropout, is_causal, scale=scale
        )[0]
    return NotImplemented

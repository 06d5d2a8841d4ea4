"""`scaled_dot_product_attention`, whichever of its fused forms torch picked.

The fused forms for CUDA are never externs: they depend on the alignment and strides of their
operands, which the IR does not keep.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.ir.types import compute_dtype
from tritongrad.torch_internals import is_known_true

# Beyond this many scores a head, torch's blocked kernel for CPUs saves too much memory to pass up.
_MOST_SCORES = 512 * 512


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Inside a decomposition, torch 2.11's `matmul` needs constant sizes."""
    batch = a.shape[:-2]
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b).view(*batch, a.shape[-2], b.shape[-1])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (x.to(compute_dtype(x.dtype)) for x in (q, k, v))
    if k.shape[1] != q.shape[1]:  # groups of queries share a head
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = _matmul(q, k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    total = scores.detach().logsumexp(-1)
    attended = _matmul(torch.dropout(weights, dropout, True), v)
    return attended, total.masked_fill(total == -math.inf, 0)


def _on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if is_known_true(q.shape[-2] * k.shape[-2] > _MOST_SCORES):
        return NotImplemented
    return _attend(q, k, v, attn_mask, dropout, is_causal, scale)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *_: bool,
    scale: float | None = None,
) -> Any:
    return _attend(q, k, v, None, dropout, is_causal, scale)


def _with_bias(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    returns_logsumexp: bool,
    dropout: float = 0,
    is_causal: bool = False,
    *_: bool,
    scale: float | None = None,
) -> Any:
    return _attend(q, k, v, bias, dropout, is_causal, scale)


ATTENTION: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _on_cpu,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _with_bias,
    "_scaled_dot_product_cudnn_attention": _with_bias,
}

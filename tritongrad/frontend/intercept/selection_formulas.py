"""Torch functions that ask for the size of a selection, written in ops that do not.

Each returns NotImplemented if it is given no selection, which leaves the call to torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.types import compute_dtype


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Torch's own asks whether a selection is empty."""
    if active().sizes.is_known(input.numel()) or not isinstance(p, int | float) or not 0 <= p < 1:
        return NotImplemented
    if not training or not p:
        return input
    result = torch.native_dropout(input, p, True)[0]
    return input.copy_(result) if inplace else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """On more than two axes, that of torch 2.11 needs the size of a selection."""
    if input.ndim < 3 or active().sizes.is_known(input.numel()):
        return NotImplemented
    rows = F.linear(input.flatten(0, -2), weight, bias)
    return rows.view(*input.shape[:-1], *weight.shape[:-1])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """That of torch 2.11 needs the size of a selection."""
    if all(active().sizes.is_known(x.numel()) for x in (query, key, value)):
        return NotImplemented
    if enable_gqa or is_causal or torch.is_autocast_enabled(query.device.type):
        return NotImplemented
    q, k, v = (x.to(compute_dtype(x.dtype)) for x in (query, key, value))
    scores = torch.einsum("...qd,...kd->...qk", q, k)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights = torch.ops.aten._safe_softmax(scores, -1)
    weights = torch.native_dropout(weights, dropout_p, True)[0] if dropout_p else weights
    return torch.einsum("...qk,...kd->...qd", weights, v).to(query.dtype)


ON_SELECTIONS: dict[Any, Callable[..., Any]] = {
    F.dropout: _dropout,
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}

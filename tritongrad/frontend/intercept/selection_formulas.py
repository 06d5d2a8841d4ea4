"""Torch functions that ask for the size of a selection, written in ops that do not.

Each returns NotImplemented if it is given no selection, which leaves the call to torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.frontend.checks import emit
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


def batch_norm_of_selection(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Torch's own asks whether a selection is empty, and in training whether it has one entry."""
    tracer = active()
    if tracer.sizes.is_known(input.numel()) or input.ndim < 2 or not eps > 0:
        return NotImplemented
    x = input.to(compute_dtype(input.dtype)).movedim(1, -1)
    if training:
        axes = [*range(x.ndim - 1)]
        count = torch.ones_like(x[..., 0], dtype=torch.int64).sum()
        message = "Expected more than 1 value per channel when training"
        emit.require(tracer.read(count != 1), ValueError, message, frozenset())
        mean = x.sum(axes) / count.clamp(min=1)
        squares = (x - mean).square().sum(axes)
        variance = squares / count.clamp(min=1)
        for old, new in ((running_mean, mean), (running_var, squares / (count - 1))):
            if old is not None:
                with torch.no_grad():
                    old.copy_(torch.where(count > 0, old + momentum * (new - old), old))
    elif running_mean is not None and running_var is not None:
        mean, variance = running_mean.to(x.dtype), running_var.to(x.dtype)
    else:
        return NotImplemented
    x = (x - mean) * (variance + eps).rsqrt()
    x = x if weight is None else x * weight
    x = x if bias is None else x + bias
    return x.movedim(-1, 1).to(input.dtype).contiguous()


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

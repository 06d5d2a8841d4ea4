"""The operators that are captured as simpler ATen calls, mostly by torch's own decompositions.

    aten.silu(x)    becomes    x * sigmoid(x)

Only the listed decompositions are used. Torch writes them to get the values right, and their
derivatives may differ from the operator's at a kink or an overflow. Each one listed here is
compared with eager in the tests' op catalogue. Any other operator becomes an `extern`, which is
slower but has torch's own gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_operators import OpOverload, decomposition_table
from tritongrad.frontend.aten.rules.attention import ATTENTION
from tritongrad.frontend.aten.rules.wide_matmuls import WIDE_PRODUCTS
from tritongrad.ir.types import compute_dtype

_DECOMPOSED = {
    *("addcmul", "addcdiv", "lerp", "frac", "isinf", "isposinf", "isneginf", "nan_to_num"),
    *("leaky_relu", "threshold", "gelu", "silu", "mish", "glu", "hardshrink", "softshrink"),
    *("_prelu_kernel", "native_dropout", "logit", "deg2rad", "rad2deg"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "nll_loss_forward"),
    *("nll_loss2d_forward", "binary_cross_entropy_with_logits"),
    *("tril", "triu", "linspace", "trace", "nansum", "count_nonzero"),
    *("slice_backward", "select_backward", "diagonal_backward", "native_dropout_backward"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "multi_margin_loss"),
    *("block_diag", "diag_embed", "rot90", "linalg_cross", "dist", "_unsafe_masked_index"),
    *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "im2col", "col2im"),
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
}
_NORMS = {
    "native_layer_norm",
    "_fused_rms_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
}


def decomposition_for(op: OpOverload) -> Callable[..., Any] | None:
    """The function that computes `op` from other ATen calls, or None if none is trusted."""
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    if ours := _OURS.get(str(op)):
        return ours
    if op not in decomposition_table:
        return None
    if name in _NORMS:
        return functools.partial(_norm, name, decomposition_table[op])
    return decomposition_table[op] if name in _DECOMPOSED else None


def _norm(name: str, decomposition: Callable[..., Any], *args: Any) -> Any:
    """Run a normalization's decomposition, and detach its statistics.

    Autograd differentiates neither the mean and deviation that it returns, nor the running
    statistics that a batch norm updates.
    """
    is_updating = "batch" in name and isinstance(args[3], Tensor) and args[5]
    updated = [running.clone() for running in args[3:5] if is_updating]
    result, *statistics = decomposition(*args[:3], *updated, *args[3 + len(updated) :])
    for running, new in zip(args[3:], updated, strict=False):
        running.copy_(new.detach())
    return result, *(x.detach() for x in statistics)


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    """Torch's decomposition goes through `as_strided`, which would be a gather."""
    rows = x.reshape(batch, groups, channels // groups * pixels).to(compute_dtype(x.dtype))
    variance, mean = torch.var_mean(rows, -1, correction=0, keepdim=True)
    inverse_std = (variance + eps).rsqrt()  # unlike other norms', these statistics have gradients
    y = ((rows - mean) * inverse_std).reshape(batch, channels, pixels)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape), mean[..., 0], inverse_std[..., 0]


def _as_strided(x: Tensor, shape: list[int], strides: list[int], offset: int | None = None) -> Any:
    """A gather, if the view lies inside a contiguous `x`. The IR has no memory outside `x`."""
    if (
        not x.is_contiguous()
        or offset is not None
        or sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) >= x.numel()
    ):
        return NotImplemented
    index = torch.zeros((1,), dtype=torch.int64, device=x.device)
    for size, stride in zip(shape, strides, strict=True):
        index = index[..., None] + torch.arange(size, device=x.device) * stride
    return x.view(-1)[index][0]


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _addr(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    """Torch's decomposition drops the bias if `beta=0`, but its gradient must be zeros."""
    result = decomposition_table[torch.ops.aten.addr.default](bias, a, b, **scales)
    if scales.get("beta", 1) != 0:
        return result
    return torch.where(torch.ones_like(result, dtype=torch.bool), result, bias)


def _bilinear(x: Tensor, weight: Tensor, y: Tensor, *layout: Any) -> Any:
    if layout[:4] != ([1, 3], [0], [1, 2], [2, 3]):  # the axes that `F.bilinear` passes
        return NotImplemented
    return (torch.einsum("bi,oij->boj", x, weight) * y[:, None]).sum(-1)


def _distances(x: Tensor, y: Tensor, order: float, _: int | None) -> Any:
    if not x.numel() or not y.numel():
        return NotImplemented
    return torch.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], order, -1)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """Torch's decomposition gives a vector one norm, where its kernel gives one for each entry."""
    decomposition = decomposition_table[torch.ops.aten._weight_norm_interface.default]
    if v.ndim != 1:
        return decomposition(v, g, dim)
    return [x[:, 0] for x in decomposition(v[:, None], g.reshape(-1, 1), 0)]


def _copy(target: Tensor, source: Tensor, *_: Any) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


# Our own decompositions, by overload, where torch has none or an unsuitable one.
_OURS: dict[str, Callable[..., Any]] = {
    "aten.native_group_norm.default": _group_norm,
    "aten.as_strided.default": _as_strided,
    "aten._weight_norm_interface.default": _weight_norm,
    "aten.addbmm.default": _addbmm,
    "aten.addr.default": _addr,
    "aten._trilinear.default": _bilinear,
    "aten._cdist_forward.default": _distances,
    "aten.copy.default": _copy,  # for complex tensors, which skip the rules
    **ATTENTION,
    **WIDE_PRODUCTS,
}

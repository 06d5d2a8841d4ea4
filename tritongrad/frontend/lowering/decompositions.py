"""The operators that are captured through torch's own decompositions.

This is a list and not all that torch has, because a decomposition is written for its values: its
derivative may differ from the operator's, at a kink or at an overflow. Each one here is in the
tests' op catalogue. An `extern` is slower, but right by construction.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad.torch_internals import OpOverload, decomposition_table

_DECOMPOSED = {
    *("addcmul", "addcdiv", "lerp", "frac", "isinf", "isposinf", "isneginf", "nan_to_num"),
    *("leaky_relu", "threshold", "gelu", "silu", "mish", "glu", "hardshrink", "softshrink"),
    *("_prelu_kernel", "_safe_softmax", "native_dropout", "logit", "deg2rad", "rad2deg"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_weight_norm_interface"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "nll_loss_forward"),
    *("nll_loss2d_forward", "binary_cross_entropy_with_logits"),
    *("tril", "triu", "eye", "linspace", "trace", "index_fill", "nansum", "count_nonzero", "addr"),
    *("slice_backward", "select_backward"),
}
_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"}


def decomposition_for(op: OpOverload) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or op not in decomposition_table:
        return None
    if name in _BATCH_NORMS:
        return lambda *args: _batch_norm(decomposition_table[op], *args)
    return decomposition_table[op] if name in _DECOMPOSED else None


def _batch_norm(decomposition: Callable[..., Any], *args: Any) -> Any:
    """The running statistics are updated in place, which autograd does not see."""
    results = decomposition(*args)
    if isinstance(args[3], Tensor) and args[5]:
        for statistic in args[3:5]:
            statistic.copy_(statistic.detach())
    return results

"""Translates `scaled_dot_product_attention`, whichever of its fused kernels torch picked.

    short sequences     softmax(q @ k.mT * scale + bias) @ v, as ordinary ops
    long sequences      an extern that calls the fused kernel (`fused_attention.py`)

The formula can fuse with the ops around it, but it stores every score. So long attention keeps
torch's kernel, for both forward and backward. The kernels have no higher derivatives, so those come
from the formula at any length.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_symbols import is_known_true
from tritongrad.frontend.aten.rules import fused_attention
from tritongrad.frontend.aten.rules.fused_attention import KERNELS, AttentionCall
from tritongrad.frontend.selections import making
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.types import compute_dtype

# With more scores than this for each head, the memory that a fused kernel saves matters most.
_MOST_SCORES = 512 * 512


def is_long(rows: Any, columns: Any) -> bool:
    """Whether to keep the fused kernel. Known lengths get a guard on the answer, and data-dependent
    ones count as long unless they are provably short.
    """
    is_short = rows * columns <= _MOST_SCORES
    return not (is_short if active().sizes.is_known(is_short) else is_known_true(is_short))


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """A batched `a @ b`. Inside a decomposition, torch 2.11's `matmul` needs constant sizes."""
    batch = a.shape[:-2]
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b).view(*batch, a.shape[-2], b.shape[-1])


class _Formula:
    """Attention written out as ordinary ops, on [batch, heads, length, features]."""

    def __init__(self, kernel: str, call: AttentionCall) -> None:
        self.kernel, self.call = kernel, call
        self.q, self.k, self.v = map(self.for_each_head, call[:3])
        self.scale = self.q.shape[-1] ** -0.5 if call.scale is None else call.scale
        scores = _matmul(self.q, self.k.mT) * self.scale
        if call.bias is not None:
            scores = scores + call.bias
        if call.is_causal:
            rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
            if kernel == "flash":  # it lines the last query up with the last key, not the first
                rows = rows + (scores.shape[-1] - scores.shape[-2])
            scores = scores.masked_fill(columns > rows[:, None], -math.inf)
        self.scores, self.weights = scores, torch.ops.aten._safe_softmax(scores, -1)

    def for_each_head(self, x: Tensor) -> Tensor:
        """`x` with the heads first, in the dtype to compute in, and repeated for each query head.

        In grouped-query attention, several query heads share one head of keys and values.
        """
        heads, x = self.call.q.shape[2], x.transpose(1, 2).to(compute_dtype(x.dtype))
        return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)

    def gradient_of(self, x: Tensor, by_head: Tensor) -> Tensor:
        """The gradient of `x`, given the gradient `by_head` of `for_each_head(x)`."""
        if by_head.shape[1] != x.shape[2]:
            by_head = by_head.unflatten(1, (x.shape[2], -1)).sum(2)
        return by_head.transpose(1, 2).to(x.dtype)

    def output(self, dropout: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The result of attention, and the logsumexp of each row of scores."""
        total = self.scores.detach().logsumexp(-1)
        return _matmul(dropout(self.weights), self.v), total.masked_fill(total == -math.inf, 0)

    def kernels_dropout(self, x: Tensor) -> Tensor:
        """Drop the same weights that the fused kernel does."""
        if not (p := self.call.dropout_p):
            return x
        kept: Tensor = getattr(fused_attention.kept, self.kernel)(*self.call)
        return x * kept * (0 if p == 1 else 1 / (1 - p))


def _without_repeats(bias: Tensor) -> Tensor:
    """Undo torch's expansion of a mask over batch and heads, which stored would be as large as the
    scores.

    If the bias needs a gradient, only the last expansion is undone. An earlier one is the user's
    own, who could ask for the gradient of each copy.
    """
    expansion, is_constant = active().read(bias).made_by("broadcast"), not bias.requires_grad
    for axis in range(bias.ndim - 1):
        is_new = expansion and axis not in expansion.attrs["axes"]
        if is_known_true(bias.stride(axis) == 0) and (is_new or is_constant):
            bias = torch.ops.aten.slice(bias, axis, 0, 1)
    return bias


def _relate_sizes(call: AttentionCall) -> None:
    """Check that the shapes fit, which also tells torch which symbolic sizes are equal.

    The formula may be traced after capture, when it is too late to learn that.
    """
    q, k, v = (x.shape for x in call[:3])
    fits = q[0] == k[0] and q[3] == k[3] and k[:3] == v[:3]
    fits = fits and (q[2] == k[2] or int(q[2]) % int(k[2]) == 0)
    if call.bias is not None:
        pairs = zip(reversed(call.bias.shape), reversed(call.scores_shape), strict=False)
        fits = fits and all(is_known_true(size == 1) or size == full for size, full in pairs)
    active().sizes.check()
    if not fits:
        raise RuntimeError("the shapes of attention's query, key, value and mask do not fit")


def _attend(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The output, and each row's logsumexp."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    call = AttentionCall(q, k, v, bias, dropout, is_causal, scale)
    # Only the formula can mask the unused rows of a selection, such as a loop's cache of keys.
    is_selected = making.is_selected(active().sizes.dim(x.shape[1]) for x in (q, k))
    if (is_selected and active().scope.indices) or not is_long(q.shape[1], k.shape[1]):
        return _Formula(kernel, call).output(lambda x: torch.dropout(x, dropout, True))
    _relate_sizes(call)
    call = call._replace(bias=bias if bias is None else _without_repeats(bias))
    out, logsumexp = getattr(fused_attention.forward, kernel)(*call)
    return out.transpose(1, 2), logsumexp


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
    return _attend("flash_for_cpu", q, k, v, attn_mask, dropout, is_causal, scale)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *_: bool,
    scale: float | None = None,
) -> Any:
    return _attend("flash", q, k, v, None, dropout, is_causal, scale)


def _with_bias(
    kernel: str,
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
    out, logsumexp = _attend(kernel, q, k, v, bias, dropout, is_causal, scale)
    return out, logsumexp.unsqueeze(-1) if kernel == "cudnn" else logsumexp


ATTENTION: dict[str, Callable[..., Any]] = {
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _on_cpu,
    "aten._scaled_dot_product_flash_attention.default": _flash,
    "aten._scaled_dot_product_efficient_attention.default": functools.partial(
        _with_bias, "efficient"
    ),
    "aten._scaled_dot_product_cudnn_attention.default": functools.partial(_with_bias, "cudnn"),
}


class FusedAttention(torch.autograd.Function):
    """Gives a fused kernel its backward kernel as its gradient."""

    @staticmethod
    def forward(ctx: Any, kernel: str, *args: Any) -> tuple[Tensor, Tensor]:
        out, logsumexp = getattr(fused_attention.forward, kernel)(*args)
        ctx.kernel, ctx.options = kernel, args[4:]
        ctx.save_for_backward(*args[:4], out, logsumexp)
        ctx.mark_non_differentiable(logsumexp)
        ctx.set_materialize_grads(False)
        return out, logsumexp

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        *tensors, out, logsumexp = ctx.saved_tensors
        gradients = getattr(fused_attention.backward, ctx.kernel)(
            *tensors, *ctx.options, out, logsumexp, grad, ctx.needs_input_grad[4]
        )
        return None, *gradients, *[None] * (len(AttentionCall._fields) - len(gradients))


def _forward_formula(kernel: str, *args: Any) -> Any:
    """What autograd differentiates for the forward extern."""
    call = AttentionCall(*args)
    if kernel == "efficient" or call.bias is None or not call.bias.requires_grad:
        return FusedAttention.apply(kernel, *call)
    formula = _Formula(kernel, call)  # the other kernels give no gradient for a bias
    out, logsumexp = formula.output(formula.kernels_dropout)
    return out.transpose(1, 2).to(call.q.dtype), logsumexp


def _backward_formula(kernel: str, *args: Any) -> list[Tensor]:
    """What autograd differentiates for the backward extern, to get second derivatives.

    It recomputes the weights and ignores the saved output and logsumexp, so that no dependence on
    the inputs is missed.
    """
    *arguments, _, _, grad, of_bias = args
    formula = _Formula(kernel, call := AttentionCall(*arguments))
    weights, grad = formula.weights, formula.for_each_head(grad)
    by_weights = formula.kernels_dropout(_matmul(grad, formula.v.mT))
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True))
    gradients = [
        formula.gradient_of(call.q, _matmul(by_scores, formula.k) * formula.scale),
        formula.gradient_of(call.k, _matmul(by_scores.mT, formula.q) * formula.scale),
        formula.gradient_of(call.v, _matmul(formula.kernels_dropout(weights).mT, grad)),
    ]
    if of_bias and call.bias is not None:
        gradients.append(by_scores.sum_to_size(call.bias.shape).to(call.bias.dtype))
    return gradients


ATTENTION_FORMULAS: dict[str, Callable[..., Any]] = {
    str(getattr(operator, kernel)): functools.partial(formula, kernel)
    for operator, formula in (
        (fused_attention.forward, _forward_formula),
        (fused_attention.backward, _backward_formula),
    )
    for kernel in KERNELS
}

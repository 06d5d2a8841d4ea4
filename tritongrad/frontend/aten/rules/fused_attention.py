"""Wraps torch's fused attention kernels as operators that can be externs.

Torch's own operators cannot be externs. They need particular strides and alignments, which the IR
does not keep, and they return random states with dtypes or devices that the IR cannot hold.

Three operators are defined here, each with one overload for each kernel:

    forward     the output, and each row's logsumexp
    backward    the gradients of q, k, v and perhaps the bias
    kept        which weights dropout keeps, for higher derivatives

Queries, keys, values, the output and their gradients are contiguous [batch, length, heads,
features]. Every kernel accepts that order in memory, and a layer's projections produce it. The bias
is not expanded. Dropout depends on the extern's seed: with the same seed, all three drop the same
weights.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.ir.types import compute_dtype

aten = torch.ops.aten

KERNELS = ("flash_for_cpu", "flash", "efficient", "cudnn")

_ALIGNMENT = 16  # in bytes for a pointer, and in elements for the efficient kernel's bias rows
_LOGSUMEXP_BLOCK = 1 if torch.version.hip else 32  # the efficient kernel pads to a multiple of it
_SHORT = 128  # a length that every kernel accepts with dropout
_PROBE_VALUE = 1024.0  # divided by any number of keys, it does not round to zero in float16


class AttentionCall(NamedTuple):
    """The arguments that the three operators start with."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        batch, rows, heads, _ = self.q.shape
        return batch, heads, rows, self.k.shape[1]


def _aligned(x: Tensor) -> Tensor:
    """`x`, aligned and with canonical strides.

    `contiguous` would not do: it ignores the stride of an axis of size 1, which the kernels check.
    """
    return (x.clone() if x.data_ptr() % _ALIGNMENT else x).reshape(-1).view(x.shape)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [_aligned(x).transpose(1, 2) for x in tensors]


def _bias(kernel: str, call: AttentionCall) -> Tensor | None:
    """The bias in the layout that `kernel` requires."""
    if call.bias is None:
        return None
    if kernel != "efficient":
        return _aligned(call.bias)
    columns = call.scores_shape[-1]
    bias = call.bias.expand(*call.bias.shape[:-1], columns)
    if padding := -columns % _ALIGNMENT:
        bias = F.pad(bias, (0, padding))
    return _aligned(bias.contiguous())[..., :columns].expand(call.scores_shape)


def _run(kernel: str, call: AttentionCall) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """The output, each row's logsumexp, and the random state that the kernel's backward takes."""
    qkv, bias = _heads_first(*call[:3]), _bias(kernel, call)
    options, scale = (call.dropout_p, call.is_causal), call.scale
    if kernel == "flash_for_cpu":
        out, logsumexp, *state = aten._scaled_dot_product_flash_attention_for_cpu(
            *qkv, *options, attn_mask=bias, scale=scale
        )
    elif kernel == "efficient":
        out, logsumexp, *state = aten._scaled_dot_product_efficient_attention(
            *qkv, bias, True, *options, scale=scale
        )
        logsumexp = logsumexp[..., : call.q.shape[1]]
    else:
        if kernel == "flash":
            results = aten._scaled_dot_product_flash_attention(*qkv, *options, scale=scale)
        else:
            results = aten._scaled_dot_product_cudnn_attention(
                *qkv, bias, True, *options, scale=scale
            )
        out, logsumexp, state = results[0], results[1].view(call.scores_shape[:3]), results[6:8]
    return out.transpose(1, 2), logsumexp, state


def _random_state(kernel: str, call: AttentionCall) -> Sequence[Tensor]:
    """The random state that the forward kernel would have returned, which backward needs.

    It does not depend on the sizes, so a short forward call with the same seed reproduces it.
    Without dropout, only its type matters.
    """
    if call.dropout_p:
        q, k, v = (x[:1, :_SHORT] for x in call[:3])
        return _run(kernel, AttentionCall(q, k, v, None, call.dropout_p, False, call.scale))[2]
    if kernel == "flash":
        return [call.q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    device = call.q.device if kernel == "cudnn" else "cpu"
    return [torch.empty((), dtype=torch.int64, device=device)] * 2


def _forward(kernel: str, call: AttentionCall) -> tuple[Tensor, Tensor]:
    return _run(kernel, call)[:2]


def _backward(
    kernel: str, call: AttentionCall, out: Tensor, logsumexp: Tensor, grad: Tensor, of_bias: bool
) -> list[Tensor]:
    """The gradients of q, k and v, and with `of_bias`, of the bias (efficient kernel only)."""
    grad, q, k, v, out = _heads_first(grad, *call[:3], out)
    bias, logsumexp, state = _bias(kernel, call), _aligned(logsumexp), _random_state(kernel, call)
    options, scale = (call.dropout_p, call.is_causal), call.scale
    lengths = None, None, q.shape[2], k.shape[2]  # only nested tensors have the first two
    if kernel == "flash_for_cpu":
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, logsumexp, *options, attn_mask=bias, scale=scale
        )
    elif kernel == "flash":
        found = aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, logsumexp, *lengths, *options, *state, scale=scale
        )
    elif kernel == "cudnn":
        saved = out, logsumexp.unsqueeze(-1), *state, bias
        found = aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, k, v, *saved, *lengths, *options, scale=scale
        )
    else:
        saved = bias, out, F.pad(logsumexp, (0, -q.shape[2] % _LOGSUMEXP_BLOCK), value=math.inf)
        wanted = [True, True, True, of_bias]
        found = aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, *saved, *state, call.dropout_p, wanted, call.is_causal, scale=scale
        )
    gradients = [x.transpose(1, 2) for x in found[:3]]
    if of_bias and call.bias is not None:
        gradients.append(found[3].sum_to_size(call.bias.shape))
    return gradients


def _kept(kernel: str, call: AttentionCall) -> Tensor:
    """Which weights dropout keeps.

    No kernel returns its mask. But if all scores are equal and the values are a block of an
    identity matrix, the output is that block of the weights after dropout.
    """
    q, k = torch.zeros_like(call.q), torch.zeros_like(call.k)
    bias = None if call.bias is None else torch.zeros_like(call.bias)
    kept = call.q.new_empty(call.scores_shape, dtype=torch.bool)
    columns, width = kept.shape[-1], call.v.shape[-1]
    for start in range(0, columns, width):
        v = torch.zeros_like(call.v)
        v[:, start:].diagonal(dim1=1, dim2=3).fill_(_PROBE_VALUE)
        with torch.random.fork_rng([v.device] if v.is_cuda else []):
            block = _run(kernel, call._replace(q=q, k=k, v=v, bias=bias))[0].transpose(1, 2)
        kept[..., start : start + width] = block[..., : columns - start] != 0
    return kept


def _fake_forward(call: AttentionCall) -> tuple[Tensor, Tensor]:
    logsumexp = call.q.new_empty(call.scores_shape[:3], dtype=compute_dtype(call.q.dtype))
    return call.q.new_empty(*call.q.shape[:3], call.v.shape[3]), logsumexp


def _fake_backward(call: AttentionCall, *others: Any) -> list[Tensor]:
    of_bias = others[-1]
    return [x.new_empty(x.shape) for x in call[: 4 if of_bias else 3] if isinstance(x, Tensor)]


def _fake_kept(call: AttentionCall) -> Tensor:
    return call.q.new_empty(call.scores_shape, dtype=torch.bool)


_library = torch.library.Library("tritongrad", "FRAGMENT")


def _define(name: str, rest: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define the operator `name`. `rest` is its schema after the arguments of `AttentionCall`."""

    def unpacked(function: Callable[..., Any], *args: Any) -> Any:
        count = len(AttentionCall._fields)
        return function(AttentionCall(*args[:count]), *args[count:])

    start = (
        "Tensor q, Tensor k, Tensor v, Tensor? bias, float dropout_p, bool is_causal, float? scale"
    )
    library: Any = _library
    for kernel in KERNELS:
        overload = f"{name}.{kernel}"
        library.define(f"{overload}({start}{rest}", tags=[torch.Tag.nondeterministic_seeded])
        run = functools.partial(unpacked, functools.partial(real, kernel))
        library.impl(overload, run, "CompositeExplicitAutograd")
        library.impl(overload, functools.partial(unpacked, fake), "Meta")
        library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.tritongrad, name)


forward = _define("scaled_dot_product_attention", ") -> (Tensor, Tensor)", _forward, _fake_forward)
backward = _define(
    "scaled_dot_product_attention_backward",
    ", Tensor out, Tensor logsumexp, Tensor grad, bool of_bias) -> Tensor[]",
    _backward,
    _fake_backward,
)
kept = _define("scaled_dot_product_attention_kept", ") -> Tensor", _kept, _fake_kept)

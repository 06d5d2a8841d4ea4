"""Small programs that together use every primitive, ATen rule and listed decomposition.

Each entry is a function and the kinds of its arguments: a shape is a normal sample, and the
classes below draw from other ranges.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

aten = torch.ops.aten


class Between(NamedTuple):
    low: float
    high: float
    shape: tuple = (2, 3)


class Indices(NamedTuple):
    size: int
    shape: tuple


def sample(kind, dtype):
    if isinstance(kind, Indices):
        return torch.randint(kind.size, kind.shape)
    if isinstance(kind, Between):
        x = kind.low + (kind.high - kind.low) * torch.rand(kind.shape, dtype=torch.float64)
    else:
        x = torch.randn(kind, dtype=torch.float64)
    return x.to(dtype).requires_grad_()


M, ROW, CUBE, SQUARE = (2, 3), (3,), (2, 3, 2), (3, 3)
POSITIVE, UNIT = Between(0.5, 2), Between(0.1, 0.9)


def write(index, value=None):
    def fn(x, y, *positions):
        x = x.clone()
        x[index(*positions)] = y if value is None else value
        return x

    return fn


def batch_norm(x, weight, bias, training):
    mean, variance = x.new_zeros(3) + 0.1, x.new_ones(3)
    return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance


_ANYWHERE = (
    *("neg", "abs", "exp", "exp2", "expm1", "sigmoid", "sin", "cos", "atan", "sinh", "cosh"),
    *("tanh", "asinh", "erf", "erfc", "floor", "ceil", "trunc", "round", "sign", "frac"),
    *("square", "deg2rad", "rad2deg", "nan_to_num", "relu", "sinc"),
)
_ACTIVATIONS = (
    *("elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "logsigmoid", "leaky_relu"),
    *("hardtanh", "relu6", "hardswish", "hardshrink", "softshrink", "softsign"),
    "tanhshrink",
)

ELEMENTWISE = {
    **{name: (getattr(torch, name), M) for name in _ANYWHERE},
    **{name: (getattr(F, name), M) for name in _ACTIVATIONS},
    **{
        n: (getattr(torch, n), POSITIVE)
        for n in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")
    },
    **{n: (getattr(torch, n), UNIT) for n in ("tan", "asin", "acos", "atanh", "logit", "erfinv")},
    **{
        n: (getattr(torch, n), M, ROW)
        for n in ("add", "sub", "mul", "maximum", "minimum", "atan2", "logaddexp")
    },
    **{n: (getattr(torch, n), M, POSITIVE) for n in ("div", "fmod", "remainder", "xlogy")},
    **{n: (getattr(torch, n), M, ROW) for n in ("hypot", "logaddexp2")},
    "xlog1py": (torch.special.xlog1py, M, POSITIVE),
    "round_decimals": (lambda x: x.round(decimals=1) + (x * 50).round(decimals=-1) + x, M),
    "fill": (lambda x, y: (x.clone().zero_() + x, x.clone().fill_(y)), M, ()),
    "acosh": (torch.acosh, Between(1.5, 3)),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), M),
    "threshold": (lambda x: F.threshold(x, 0.25, -2.0), M),
    "prelu": (F.prelu, M, ROW),
    "glu": (F.glu, (2, 4)),
    "pow": (torch.pow, POSITIVE, ROW),
    "pow_numbers": (
        lambda x: x**2 + x**3 + x**0.5 + x**-0.5 + x**-1 + x**-2 + x**1.5 + 2**x,
        POSITIVE,
    ),
    "scalars": (lambda x, y: torch.add(2 - x, y, alpha=3) - torch.sub(x, y, alpha=0.5) / 3, M, M),
    "div_floor": (lambda x, y: torch.div(x, y, rounding_mode="floor") + x, M, POSITIVE),
    "clamp": (lambda x, y: x.clamp(-0.5, 0.5) + x.clamp_min(y) + x.clamp_max(0.25), M, ROW),
    "where": (lambda x, y: torch.where((x > y) & ~(x >= 1) | (x == y), x, y), M, ROW),
    "masked_fill": (lambda x: x.masked_fill(x.isnan() | x.isinf() | (x < 0), 2.0), M),
    "lerp": (torch.lerp, M, M, UNIT),
    "addcmul": (lambda x, y, z: torch.addcmul(x, y, z, value=2).addcdiv(y, z), M, ROW, POSITIVE),
    "detach": (lambda x: x + x.floor().detach() * x, M),
    "cast": (lambda x: x.double() * 2 + x.to(torch.int32), M),
}

REDUCTIONS = {
    **{
        f"{name}{suffix}": (lambda x, name=name, dim=dim: getattr(torch, name)(x, *dim), CUBE)
        for name in ("sum", "mean", "prod", "amax", "amin", "var", "std", "max", "min", "nansum")
        for suffix, dim in (("", ()), ("_dim", (1,)))
    },
    "sum_keepdim": (lambda x: x.sum((0, 2), keepdim=True), CUBE),
    "var_mean": (lambda x: (*torch.var_mean(x, 0, correction=0), *torch.std_mean(x, -1)), CUBE),
    "logsumexp": (lambda x: x.logsumexp((0, 1)), CUBE),
    "argmax": (lambda x: x * x.argmax(1, keepdim=True) + x.argmin(), M),
    "any_all": (lambda x: x * (x > 0).any(0) + (x > -1).all() * (x > 0).count_nonzero(), M),
    **{
        f"norm_{p}": (lambda x, p=p: torch.linalg.vector_norm(x, p, 1), M)
        for p in (-1, 0.5, 1, 2, 3, torch.inf)
    },
    "norm_0": (lambda x: torch.linalg.vector_norm(x, 0) * x, M),
    "aminmax": (lambda x: x * x.floor().long().aminmax(dim=1, keepdim=True).max, M),
    "distances": (lambda x, y: torch.cdist(x, y) + torch.dist(x, y), M, M),
    "backward_ops": (
        lambda g, y: (
            aten._softmax_backward_data(g, y, 1, y.dtype)
            + aten._log_softmax_backward_data(g, y, 1, y.dtype)
            + aten.native_dropout_backward(g, y > 0, 2.0)
            + aten.diagonal_backward(g[:, 0], M, 0, 0, 1)
        ),
        M,
        M,
    ),
    "trace": (torch.trace, SQUARE),
    "softmax": (lambda x: x.softmax(0), M),
    "log_softmax": (lambda x: x.log_softmax(-1), M),
    "safe_softmax": (lambda x: aten._safe_softmax(x, 1), M),
    "normalize": (F.normalize, M),
    "cosine_similarity": (F.cosine_similarity, M, M),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, ROW, w, b), M, ROW, ROW),
    "rms_norm": (lambda x, w: F.rms_norm(x, ROW, w, 1e-5), M, ROW),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 2), (4,), (4,)),
    "instance_norm": (F.instance_norm, (2, 2, 3)),
    "batch_norm_train": (lambda x, w, b: batch_norm(x, w, b, True), CUBE, ROW, ROW),
    "batch_norm_eval": (lambda x, w, b: batch_norm(x, w, b, False), CUBE, ROW, ROW),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), M, (2, 1)),
    "weight_norm of a vector": (lambda v, g: v + torch._weight_norm(v, g, 0), (3,), (3,)),
}

MATMULS = {
    "mm": (torch.mm, M, (3, 2)),
    "mv": (torch.mv, M, ROW),
    "dot": (torch.dot, ROW, ROW),
    "bmm": (torch.bmm, CUBE, (2, 2, 1)),
    "matmul_broadcast": (torch.matmul, CUBE, (2, 2)),
    "linear": (F.linear, M, (2, 3), (2,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (2,), M, (3, 2)),
    "baddbmm": (torch.baddbmm, (1,), CUBE, (2, 2, 1)),
    "addbmm": (torch.addbmm, (1,), CUBE, (2, 2, 1)),
    "bilinear": (F.bilinear, M, (2, 2), CUBE),
    "cross": (torch.linalg.cross, M, M),
    "attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        (1, 2, 3, 2),
        *[(1, 1, 3, 2)] * 2,
    ),
    "addr": (torch.addr, M, (2,), ROW),
    "einsum": (lambda a, b: torch.einsum("ijk,jk->ki", a, b), CUBE, (3, 2)),
}

SHAPES = {
    "reshape": (lambda x: x.sin().transpose(0, 2).reshape(3, 4) * 2, CUBE),
    "permute": (lambda x: x.permute(1, 2, 0).contiguous(), CUBE),
    "squeeze": (lambda x: x[None, :, None].squeeze(0).flatten(1) + 1, M),
    "expand": (lambda x: x[:, None].expand(2, 4, 3) * 2, M),
    "slice": (lambda x: x[1:, :-1] * x[:1, 1:] + x[-1, 0], M),
    "slice_step": (lambda x: x[1::3] * x[:3:2], (6,)),
    "chunk": (lambda x: torch.mul(*x.exp().chunk(2, 1)), (2, 4)),
    "split": (lambda x: [part * i for i, part in enumerate(x.split([1, 2], 1))], M),
    "unbind": (lambda x: torch.sub(*x.unbind()), M),
    "cat": (lambda x, y: torch.cat([x, y.sin(), x], 1), M, (2, 2)),
    "stack": (lambda x, y: torch.stack([x, y], 1), M, M),
    "flip": (lambda x: x.flip(0, 1), M),
    "roll": (lambda x: x.roll((1, -1), (0, 1)) + x.roll(2), M),
    "repeat": (lambda x: x.repeat(2, 1, 2), M),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, 1), M),
    "pad": (lambda x: F.pad(x, (1, -1, 0, 2), value=0.5), M),
    "triangles": (lambda x: x.tril() + 2 * x.triu(1), SQUARE),
    "as_strided": (lambda x: x.as_strided((2, 2), (1, 2)) * 2, M),
    "diagonal": (lambda x: x.diagonal(1) * 2, SQUARE),
    "diagonal_scatter": (lambda x, y: x.diagonal_scatter(y, -1), SQUARE, (2,)),
    "diag_embed": (lambda x: torch.diag_embed(x, 1), (2, 2)),
    "block_diag": (torch.block_diag, M, (1, 2)),
    "rot90": (torch.rot90, M),
    # torch 2.11 cannot differentiate `narrow_copy`.
    "copies": (
        lambda x: torch.t_copy(x[:, :2] * torch.narrow_copy(x.detach(), 1, 1, 2).floor()),
        M,
    ),
    "shuffles": (
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(x, 2), 2).flip(2), 2),
        (1, 4, 1, 2),
    ),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, 0, 3, 2), M, (2, 2)),
    "select_scatter": (lambda x, y: x.select_scatter(y, 0, 1), M, ROW),
    "factories": (
        lambda x: (
            x * torch.arange(1, 7, 2, dtype=x.dtype)
            + torch.eye(3, dtype=x.dtype)
            + torch.linspace(0, 1, 3, dtype=x.dtype)
            + torch.full_like(x, 2) * x.new_ones(3)
        ),
        SQUARE,
    ),
    "literal": (lambda x: x * torch.tensor([1.0, 2.0, 3.0], dtype=x.dtype), M),
}

INDEXING = {
    "index": (lambda x, i: x[i - 1], SQUARE, Indices(3, (4,))),
    "index_two": (lambda x, i, j: x[i, :, j], CUBE, Indices(2, (3, 1)), Indices(2, (2,))),
    "index_middle": (lambda x, i: x[:, i], CUBE, Indices(3, (2, 2))),
    "index_scalar": (lambda x, i, j: x[i, ..., j - 2] * 2, CUBE, Indices(2, ()), Indices(2, ())),
    "index_list": (lambda x: x[:, [2, 0, 2]], M),
    "index_select": (lambda x, i: x.index_select(1, i), M, Indices(3, (4,))),
    "gather": (lambda x, i: x.gather(1, i), M, Indices(3, (2, 4))),
    "gather_one": (lambda x, i: x.gather(0, i), M, Indices(2, (1, 3))),
    "embedding": (lambda w, i: F.embedding(i, w), SQUARE, Indices(3, (2, 3))),
    "one_hot": (lambda x, i: x * F.one_hot(i, 3), M, Indices(3, (2,))),
    "scatter": (lambda x, y, i: x.scatter(1, i, y), M, (2, 1), Indices(3, (2, 1))),
    "scatter_add": (lambda x, y, i: x.scatter_add(1, i, y), M, (2, 4), Indices(3, (2, 4))),
    "index_add": (lambda x, y, i: x.index_add(0, i, y, alpha=2), M, SQUARE, Indices(2, (3,))),
    "index_copy": (lambda x, y: x.index_copy(1, torch.arange(2).flip(0), y), M, (2, 2)),
    "index_fill": (lambda x, y, i: x.index_fill(1, i, y), M, (), Indices(3, (1,))),
    "take": (lambda x, i: x.take(i - 2), M, Indices(6, (2, 2))),
    "put": (lambda x, y, i: x.put(i, y, accumulate=True), M, ROW, Indices(6, (3,))),
    "masked_index": (
        lambda x, i: aten._unsafe_masked_index(x, i < 3, [i], 0.5),
        ROW,
        Indices(5, (4,)),
    ),
    "scatter_mean": (
        lambda x, y, i: x.scatter_reduce(1, i, y, "mean", include_self=False),
        M,
        M,
        Indices(3, M),
    ),
    "write_row": (write(lambda i: i), M, ROW, Indices(2, ())),
    "write_rows": (write(lambda: torch.tensor([2, 0])), SQUARE, ROW),
    "write_slice": (write(lambda: (slice(None), slice(1, 3))), M, (2,)),
    "write_mask": (write(lambda: torch.arange(2) > 0, 0.5), M, ()),
}

LOSSES = {
    **{n: (getattr(F, n), M, M) for n in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")},
    "soft_margin_loss": (lambda x: F.soft_margin_loss(x, torch.ones_like(x)), M),
    "kl_div": (lambda x, p: F.kl_div(x, p, reduction="batchmean"), M, UNIT),
    "bce": (F.binary_cross_entropy, UNIT, UNIT),
    "bce_with_logits": (F.binary_cross_entropy_with_logits, M, UNIT),
    "cross_entropy": (F.cross_entropy, SQUARE, Indices(3, (3,))),
    "cross_entropy_options": (
        lambda x, y: F.cross_entropy(
            x, y, torch.arange(1, 4, dtype=x.dtype), ignore_index=1, label_smoothing=0.1
        ),
        (5, 3),
        Indices(3, (5,)),
    ),
    "cross_entropy_soft": (F.cross_entropy, M, UNIT),
    "cross_entropy_spatial": (F.cross_entropy, CUBE, Indices(3, (2, 2))),
    "multi_margin_loss": (F.multi_margin_loss, M, Indices(3, (2,))),
    "nll_loss": (lambda x, y: F.nll_loss(x, y, reduction="none"), M, Indices(3, (2,))),
}

PREFIXES = {
    **{
        name: (lambda x, name=name: getattr(torch, name)(x, 1), CUBE)
        for name in ("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "sort")
    },
    "searchsorted": (lambda x, y: x * torch.searchsorted(y.sort().values, x), M, (2, 4)),
    "bucketize": (lambda x: x * torch.bucketize(x.round(), x.new_tensor([0, 1]), right=True), M),
    "topk": (lambda x: x.topk(2), M),
}

IMAGE, LINE = (1, 1, 3, 4), (1, 2, 5)

WINDOWS = {
    "unfold": (lambda x: (x.unfold(0, 3, 1) ** 2, x.unfold(0, 2, 2) * 2), (5,)),
    "im2col": (lambda x: F.fold(F.unfold(x, 2, padding=(1, 0)).sin(), (5, 4), 2), IMAGE),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "avg_pool_wide": (lambda x: F.avg_pool1d(x, 5, 1, 2, count_include_pad=False), LINE),
    "avg_pool_tiles": (lambda x: F.avg_pool1d(x, 2), LINE),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), IMAGE),
    "max_pool_tiles": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 2), IMAGE),
    "adaptive_max_pool": (lambda x: F.adaptive_max_pool1d(x, 3), LINE),
    **{
        f"pad_{mode}": (lambda x, mode=mode: F.pad(x, (2, 1, 0, 1), mode), IMAGE)
        for mode in ("reflect", "replicate", "circular")
    },
    **{
        f"interpolate_{mode}": (lambda x, mode=mode: F.interpolate(x, (4, 3), mode=mode), IMAGE)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    },
}

CATALOGUE = ELEMENTWISE | REDUCTIONS | MATMULS | SHAPES | INDEXING | LOSSES | PREFIXES | WINDOWS

"""An LSTM as FlashRNN times it, so that ours can be set beside its published times."""

from __future__ import annotations

import torch
from torch import Tensor


def block_lstm(xs: Tensor, r: Tensor, bias: Tensor) -> Tensor:
    """Each head has its own recurrent matrix. `xs` has been through the input's matmul already."""
    h = c = xs.new_zeros(*xs.shape[1:3], r.shape[1])
    hs = []
    for x in xs:
        i, f, g, o = (x + torch.einsum("bnd,ndg->bng", h, r) + bias).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        hs.append(h)
    return torch.stack(hs)


def _arguments(steps: int, batch: int, heads: int, width: int) -> list[Tensor]:
    xs, r = torch.randn(steps, batch, heads, 4 * width), torch.randn(heads, width, 4 * width)
    return [x.requires_grad_() for x in (xs, r * width**-0.5, torch.randn(heads, 4 * width) / 4)]


ARGUMENTS = {block_lstm: _arguments}
SIZES = {"block_lstm": {"tiny": (4, 3, 2, 16), "cpu": (64, 16, 4, 32), "gpu": (1024, 16, 24, 32)}}

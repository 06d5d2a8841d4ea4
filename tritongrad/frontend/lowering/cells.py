"""The gates of an LSTM and a GRU, from the projections of their input and their state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor


def lstm(x: Tensor, h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    write, keep, candidate, show = (x + h).chunk(4, 1)
    c = keep.sigmoid() * state[-1] + write.sigmoid() * candidate.tanh()
    return [show.sigmoid() * c.tanh(), c]


def gru(x: Tensor, h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, 1), h.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_keep + h_keep).sigmoid() * (state[0] - new)]


def fused(
    cell: Callable[..., list[Tensor]],
    x: Tensor,
    h: Tensor,
    state: Tensor,
    x_bias: Tensor | None = None,
    h_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """What a cell is on CUDA, after its two matmuls."""
    x, h = (y if bias is None else y + bias for y, bias in ((x, x_bias), (h, h_bias)))
    return *cell(x, h, [state]), x.new_empty(0)  # a workspace that nothing reads

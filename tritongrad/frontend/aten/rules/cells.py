"""The elementwise part of an LSTM cell and a GRU cell, which follows their two matmuls.

In each function `x` is the projection of the input, and `h` that of the hidden state. The result is
the next state: `[h, c]` for an LSTM, which reads the old `c` from the end of `state`, and `[h]` for
a GRU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def lstm(x: Tensor, h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (x + h).chunk(4, 1)
    c = forget_gate.sigmoid() * state[-1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * c.tanh(), c]


def gru(x: Tensor, h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, 1), h.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_update + h_update).sigmoid() * (state[0] - new)]


# By the name of torch's function for the whole layer.
BY_LAYER: dict[str, Cell] = {
    "lstm": lstm,
    "gru": gru,
    "rnn_tanh": lambda x, h, _: [(x + h).tanh()],
    "rnn_relu": lambda x, h, _: [(x + h).relu()],
}


def fused(
    cell: Callable[..., list[Tensor]],
    x: Tensor,
    h: Tensor,
    state: Tensor,
    x_bias: Tensor | None = None,
    h_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Replaces CUDA's fused cell operator. `cell` is `lstm` or `gru`."""
    x, h = (y if bias is None else y + bias for y, bias in ((x, x_bias), (h, h_bias)))
    return *cell(x, h, [state]), x.new_empty(0)  # a workspace that nothing reads

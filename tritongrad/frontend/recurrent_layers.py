"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops. Torch's own kernels for them would be unrolled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.frontend import loops
from tritongrad.frontend.tracer import active

# (the input's projection, the state's, the state) -> the next state, whose first part is the output
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm(x: Tensor, h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    write, keep, candidate, show = (x + h).chunk(4, 1)
    c = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return [show.sigmoid() * c.tanh(), c]


def _gru(x: Tensor, h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, 1), h.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_keep + h_keep).sigmoid() * (state[0] - new)]


def _direction(
    cell: Cell,
    xs: Tensor,
    state: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    reverse: bool,
) -> tuple[list[Tensor], Tensor]:
    input_weight, state_weight, *rest = weights
    input_bias, state_bias, *projection = rest if has_biases else (None, None, *rest)

    def step(state: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        new = cell(x, F.linear(state[0], state_weight, state_bias), state)
        new[0] = F.linear(new[0], *projection) if projection else new[0]
        return [y.to(old.dtype) for y, old in zip(new, state, strict=True)], new[0]

    # On a strided input, torch 2.11's `linear` needs constant sizes.
    projected = F.linear(xs.contiguous(), input_weight, input_bias)
    return loops.scan(active(), step, state, projected, xs.shape[0], reverse, None)


def _layers(
    cell: Cell,
    xs: Tensor,
    initial: Any,
    weights: Any,
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> Any:
    if isinstance(has_biases, list | tuple):  # a packed sequence, whose steps differ in size
        return NotImplemented
    states = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + is_bidirectional
    count = len(weights) // (depth * directions)
    xs, finals = xs.transpose(0, 1) if batch_first else xs, []
    for layer in range(depth):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            own, start = weights[i * count : (i + 1) * count], [x[i] for x in states]
            final, ys = _direction(cell, xs, start, own, has_biases, reverse=bool(i % directions))
            finals.append(final)
            outputs.append(ys)
        xs = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
        xs = F.dropout(xs, dropout, training) if layer < depth - 1 else xs
    return xs.transpose(0, 1) if batch_first else xs, *map(torch.stack, zip(*finals, strict=True))


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda x, h, _: [(x + h).tanh()],
    torch.rnn_relu: lambda x, h, _: [(x + h).relu()],
}
LAYERS = {function: functools.partial(_layers, cell) for function, cell in _CELLS.items()}

"""Captures `nn.LSTM`, `nn.GRU` and `nn.RNN` as scans. Torch's own versions would be unrolled.

Each layer and direction becomes one matmul for the inputs of all steps, and then one scan. On
CUDA a wide one is left to cuDNN, unless its sequence is packed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.compat.torch import torch_cudnn, torch_modes
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.compat.torch.torch_symbols import is_known_true
from tritongrad.frontend.aten import cudnn_layers
from tritongrad.frontend.aten.rules import cells
from tritongrad.frontend.checks import emit
from tritongrad.frontend.intercept.packed_sequences import Steps
from tritongrad.frontend.regions import loops
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build

_NO_STEPS = "Expected sequence length to be larger than 0 in RNN"


def _is_faster_in_cudnn(xs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """cuDNN has no forward mode and no checkpoints, so those keep the loop."""
    tracer, tensors = active(), [*state, *weights]
    if tracer.tracks_all or tracer.checkpoint != "auto" or not is_known_true(xs.numel() > 0):
        return False
    if is_known_true(xs.shape[0] < tracer.tuning.cudnn_min_steps):
        return False
    if any(x.dtype != xs.dtype or x.device != xs.device for x in tensors):
        return False
    with tracer.paused():
        if not torch_cudnn.cudnn_takes_rnn(xs.new_empty(1)):
            return False
    return bool(weights[1].numel() * xs.dtype.itemsize >= tracer.tuning.cudnn_min_weight_bytes)


def _by_cudnn(
    kind: str, xs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], reverse: bool
) -> tuple[list[Tensor], Tensor]:
    tracer, tensors = active(), [xs, *state, *weights]
    widths = [size for x in weights for size in tracer.read(x).shape]
    tracer.sizes.specialize(widths, "cuDNN runs this layer")
    tracer.downgrade("this layer is left to cuDNN, which is faster at its width")
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    final, ys = cudnn_layers.emit_layer(kind, [*map(tracer.read, tensors)], trains, reverse)
    return [tracer.wrap(x, xs.device) for x in final], tracer.wrap(ys, xs.device)


def _direction(
    kind: str,
    xs: Tensor,
    state: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    reverse: bool,
    on: Tensor | None,
) -> tuple[list[Tensor], Tensor]:
    """`on` has the rows of each step, if the sequence is packed. The others keep their state."""
    input_weight, state_weight, *rest = weights
    input_bias, state_bias, *projection = rest if has_biases else (None, None, *rest)
    if on is None and not projection and _is_faster_in_cudnn(xs, state, weights):
        return _by_cudnn(kind, xs, state, weights, reverse)

    def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        x, *mask = row
        new = cells.BY_LAYER[kind](x, F.linear(state[0], state_weight, state_bias), state)
        new[0] = F.linear(new[0], *projection) if projection else new[0]
        kept = [y.to(old.dtype) for y, old in zip(new, state, strict=True)]
        if mask:
            kept = [torch.where(mask[0], y, old) for y, old in zip(kept, state, strict=True)]
        return kept, new[0]

    # On a strided input, torch 2.11's `linear` needs constant sizes.
    projected = F.linear(xs.contiguous(), input_weight, input_bias)
    rows = [projected] if on is None else [projected, on[..., None]]
    final, ys = loops.scan(active(), step, state, rows, xs.shape[0], reverse, None)
    return [final[0].to(ys.dtype), *final[1:]], ys  # under autocast, it started in another dtype


def _override(kind: str, *args: Any) -> Any:
    xs = args[0]
    if not (xs.is_cuda and torch.is_autocast_enabled("cuda")) or xs.dtype == torch.float64:
        return _as_loops(kind, *args)
    # On CUDA, autocast casts the input, the states and the weights of the whole layer.
    with active().paused():
        by_cudnn = torch_cudnn.cudnn_takes_rnn(xs.new_empty(1))
        dtype = torch.get_autocast_dtype("cuda")
        dtype = torch_cudnn.cudnn_autocast_dtype(xs.device) if by_cudnn else dtype
    args = pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
    with torch_modes.without_autocast():
        return _as_loops(kind, *args)


def _as_loops(kind: str, *args: Any) -> Any:
    if not isinstance(args[3], list | tuple):
        return _layers(kind, *args)
    data, batch_sizes, *rest = args
    steps = Steps(data, batch_sizes)
    args = steps.padded(data), *rest, False, steps.on
    ys, *finals = _layers(kind, *args)
    return steps.packed(ys), *finals


def _layers(
    kind: str,
    xs: Tensor,
    initial: Any,
    weights: Any,
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
    on: Tensor | None = None,
) -> Any:
    states = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + is_bidirectional
    count = len(weights) // (depth * directions)
    xs, finals = xs.transpose(0, 1) if batch_first else xs, []
    has_steps = build.size(active().sizes.dim(xs.shape[0])) > 0
    emit.require(has_steps, RuntimeError, _NO_STEPS, frozenset())
    for layer in range(depth):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            own, start = weights[i * count : (i + 1) * count], [x[i] for x in states]
            final, ys = _direction(kind, xs, start, own, has_biases, bool(i % directions), on)
            finals.append(final)
            outputs.append(ys)
        xs = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
        xs = F.dropout(xs, dropout, training) if layer < depth - 1 else xs
    return xs.transpose(0, 1) if batch_first else xs, *map(torch.stack, zip(*finals, strict=True))


def _cell(
    kind: str,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """One step on a selection of rows. Torch's own cells need to know how many there are."""
    if active().sizes.is_known(input.shape[0]):
        return NotImplemented
    state = [hx] if isinstance(hx, Tensor) else hx
    new = cells.BY_LAYER[kind](F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return new[0] if isinstance(hx, Tensor) else tuple(new)


LAYERS = {
    **{getattr(torch, kind): functools.partial(_override, kind) for kind in cells.BY_LAYER},
    **{getattr(torch, f"{kind}_cell"): functools.partial(_cell, kind) for kind in cells.BY_LAYER},
}

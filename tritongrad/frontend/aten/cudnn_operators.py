"""Wraps cuDNN's recurrent layer, forward and backward, as two operators that can be externs.

Torch's own cannot be. They overwrite an argument, and only cuDNN knows the size of the *reserve*,
in which forward leaves what backward needs. So forward copies that into a buffer of a size that the
IR can state. If it did not fit, backward runs forward again.

Each operator packs its differentiable results into one tensor, because an extern has a pullback
for each result, and each would cost a whole pass over the sequence:

    states       every step's `h`, and after them an LSTM's last `c`
    gradients    those of the input, the first state and the weights, each flattened
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.compat.torch.torch_cudnn import CudnnLayer
from tritongrad.ir import Dim

_SPARE_BYTES = 2**20  # for cuDNN's alignment and bookkeeping
_reserve_bytes: dict[Hashable, int] = {}  # what cuDNN has used for each shape of layer


def reserve_room(gates: int, steps: Dim, batch: Dim, width: int, itemsize: int) -> Dim:
    """Bytes for the gates of every step, which are `gates` wide together, and three states."""
    return steps * batch * ((gates + 3 * width) * itemsize) + _SPARE_BYTES


def _key(kind: str, xs: Tensor, weights: Sequence[Tensor]) -> Hashable:
    return kind, xs.shape, xs.dtype, xs.device, *(x.shape for x in weights)


def _forward(
    kind: str, xs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], trains: bool
) -> tuple[Tensor, Tensor]:
    with torch.no_grad(), torch_modes.without_autocast():
        ys, c, reserve = CudnnLayer(kind, xs, state, weights).forward(trains)
        (steps, batch, width), rows = ys.shape, len(weights[1])
        size = reserve_room(rows, steps, batch, width, xs.dtype.itemsize) if trains else 0
        assert isinstance(size, int)
        room = reserve.new_empty(size)
        if trains:
            _reserve_bytes[_key(kind, xs, weights)] = len(reserve)
            if len(reserve) <= size:
                room[: len(reserve)] = reserve
        return torch.cat([ys, c]) if kind == "lstm" else ys, room


def _backward(
    kind: str,
    xs: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    states: Tensor,
    room: Tensor,
    d_states: Tensor,
    of_weights: bool,
) -> Tensor:
    with torch.no_grad(), torch_modes.without_autocast():
        layer, steps = CudnnLayer(kind, xs, state, weights), len(xs)
        size = _reserve_bytes.get(_key(kind, xs, weights))
        is_kept = size is not None and 0 < size <= len(room)
        reserve = room[:size].clone() if is_kept else layer.forward(True)[2]
        d_c = d_states[steps:] if kind == "lstm" else None
        found = layer.backward(states[:steps], d_states[:steps], d_c, reserve, of_weights)
        return torch.cat([x.reshape(-1) for x in found])


_library = torch.library.Library("tritongrad", "FRAGMENT")


def _define(name: str, rest: str, function: Callable[..., object]) -> str:
    """The target of its externs. `rest` is its schema after the arguments that both have."""
    library: Any = _library
    library.define(f"{name}(str kind, Tensor xs, Tensor[] state, Tensor[] weights, {rest}")
    library.impl(name, function, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return f"{library.ns}.{name}.default"


FORWARD = _define("cudnn_layer", "bool trains) -> (Tensor, Tensor)", _forward)
BACKWARD = _define(
    "cudnn_layer_backward",
    "Tensor states, Tensor room, Tensor d_states, bool of_weights) -> Tensor",
    _backward,
)

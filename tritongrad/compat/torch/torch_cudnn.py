"""When torch gives a recurrent layer to cuDNN, what autocast then does, and how to call cuDNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def cudnn_autocast_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which cuDNN's recurrent layers run under autocast. Call it under a fake mode.

    Older versions of torch use float16, whatever autocast's own dtype is. This asks by making a
    call. Autocast leaves float64 weights alone, so with those the call does not need cuDNN itself.
    """
    x = torch.empty(1, 1, 1, dtype=torch.float32, device=device)
    weight = torch.empty(1, 1, dtype=torch.float64, device=device)
    one_relu_layer: Any = 0, 1, 0, 1, False, 0.0, False, False, [], None
    results = torch.ops.aten._cudnn_rnn(x, [weight] * 2, 2, weight, x, None, *one_relu_layer)
    return cast(torch.dtype, results[0].dtype)


def cudnn_takes_rnn(x: torch.Tensor) -> bool:
    """Whether eager torch would give a recurrent layer with this input to cuDNN."""
    if not torch.cudnn_is_acceptable(x):
        return False
    if x.dtype != torch.bfloat16:
        return True
    cudnn: Any = torch.backends.cudnn
    is_recent = torch.cuda.is_available() and torch.cuda.get_device_capability(x.device) >= (8, 0)
    return is_recent and cudnn.version() >= 91300


def _aligned(x: Tensor) -> Tensor:
    """cuDNN is given bare addresses. Eager's are of whole tensors, but ours may be of slices."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


class CudnnLayer:
    """One layer and direction, with no dropout or projection. Use it with no grad or autocast.

    `xs` is [steps, batch, features]. `state` is `[h]` or `[h, c]`, each [batch, width].
    """

    def __init__(
        self, kind: str, xs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        aten, count, (_, width) = torch.ops.aten, len(weights), state[0].shape
        sizes = _MODES[kind], width, 0, 1, False  # then: no projection, one layer, time first
        # This copies the weights into one buffer, and makes the tensors given views of that.
        views = [x.clone(memory_format=torch.contiguous_format) for x in weights]
        buffer = aten._cudnn_rnn_flatten_weight(views, count, xs.shape[2], *sizes, False)
        h, c = (*(_aligned(x)[None] for x in state), None)[:2]
        self._inputs, self._sizes = (_aligned(xs), views, count, buffer, h, c), sizes
        self._has_c = c is not None

    def _settings(self, train: bool) -> tuple[Any, ...]:
        return *self._sizes, 0.0, train, False, [], None

    def forward(self, train: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Every `h`, the last `c` as [1, batch, width], and the bytes that backward needs."""
        ys, _, c, reserve, _ = torch.ops.aten._cudnn_rnn(*self._inputs, *self._settings(train))
        return ys, c, reserve

    def backward(
        self, ys: Tensor, d_ys: Tensor, d_c: Tensor | None, reserve: Tensor, of_weights: bool
    ) -> list[Tensor]:
        """The gradients of `xs`, the state and perhaps the weights. It overwrites `reserve`."""
        wanted = [True, True, self._has_c, of_weights]
        ys, d_ys, d_c = _aligned(ys), _aligned(d_ys), None if d_c is None else _aligned(d_c)
        *gradients, d_weights = torch.ops.aten._cudnn_rnn_backward(
            *self._inputs, ys, d_ys, None, d_c, *self._settings(True), reserve, wanted
        )
        return [*gradients[: 2 + self._has_c], *(d_weights if of_weights else ())]

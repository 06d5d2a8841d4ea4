"""When torch gives a recurrent layer to cuDNN, and what autocast then does to it."""

from __future__ import annotations

from typing import Any, cast

import torch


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

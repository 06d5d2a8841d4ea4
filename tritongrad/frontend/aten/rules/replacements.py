"""Functions that replace an operator entirely, so that not even its fake kernel runs.

These operators exist only on CUDA, and some supported version of torch has no working fake kernel
for them. For example, `cudnn_grid_sampler` is captured as the general `grid_sampler_2d`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.aten.rules import cells
from tritongrad.frontend.aten.rules.wide_matmuls import WIDE_SUMS


def _bilinear_samples(image: Tensor, grid: Tensor) -> Tensor:
    """cuDNN's sampler is bilinear, pads with zeros, and aligns the corners."""
    return torch.grid_sampler_2d(image, grid, 0, 0, True)


REPLACEMENTS: dict[str, Callable[..., Any]] = {  # by overload
    "aten._thnn_fused_lstm_cell.default": functools.partial(cells.fused, cells.lstm),
    "aten._thnn_fused_gru_cell.default": functools.partial(cells.fused, cells.gru),
    "aten.cudnn_grid_sampler.default": _bilinear_samples,
    **WIDE_SUMS,
}

"""Custom Triton kernels for five benchmark programs, which the compiler's kernels race.

They are float32, and take only sizes that their blocks divide. Each function is given a way to
launch a kernel, the program's arguments and the output's gradient. It returns the output and then
the arguments' gradients. `make gpu-tune` times them, and `make bench-kernels` estimates them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from catalog import Size, Workload
from torch import Tensor

import h100
from faster_kernels.chunked_attention import linear_attention
from faster_kernels.small_cells import crf, lstm
from faster_kernels.state_space import selective_scan
from faster_kernels.thin_recurrence import long_gate
from tritongrad.compat.triton.triton_interpreter import interpret

_FUNCTIONS = {x.__name__: x for x in (lstm, crf, long_gate, selective_scan, linear_attention)}
# The smallest sizes that exercise them. They also take the "gpu" sizes.
SMALL = {
    "lstm": (5, 2, 64),
    "crf": (5, 2, 32),
    "long_gate": (32, 1, 64),
    "selective_scan": (24, 2, 64, 16),
    "linear_attention": (48, 2, 64),
}
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}


def _launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    if args[0].is_cuda:
        kernel[(programs,)](*args, **options, **_OPTIONS)
    else:
        interpret(kernel, programs, args, options | _OPTIONS)


def step(name: str, args: Sequence[Tensor], cotangent: Tensor) -> Callable[[], Sequence[Tensor]]:
    """Forward and backward, as `peers.torch_step` gives them."""
    detached = [x.detach() for x in args]
    return lambda: _FUNCTIONS[name](_launch, *detached, cotangent)


def estimated(name: str, size: Size = "gpu") -> h100.Timeline:
    args = [torch.empty(x.shape) for x in Workload.named(name).arguments(size)]
    shape = args[0].shape[1:2] if name == "crf" else args[0].shape
    return h100.record(step(name, args, torch.empty(shape)))

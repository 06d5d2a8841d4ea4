"""Torch's dispatch modes, function modes and settings: how to read them and switch them off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.utils.checkpoint
from torch.fx import _symbolic_trace
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

__all__ = ["TorchDispatchMode"]

_CPU = torch.device("cpu")

dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_jit_tracing = torch._C._is_tracing
is_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing

# The names of torch's queries whose answers need no guard of their own. Each is constant during
# capture, or is among the settings that every guard compares anyway.
NEED_NO_GUARD = {
    *("_get_tracing_state", "is_scripting", "is_tracing", "is_compiling", "is_dynamo_compiling"),
    *("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled", "get_default_dtype"),
}


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Suspend every dispatch mode on this thread, ours and the caller's."""
    with _disable_current_modes():
        yield


@contextlib.contextmanager
def without_overrides() -> Iterator[None]:
    """Suspend `__torch_function__` on this thread, for both tensor subclasses and modes."""
    with torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Suspend autocast on this thread, for all devices."""
    with torch._C._DisableAutocast():
        yield


def dispatch_modes_need_every_op() -> bool:
    """Whether an active dispatch mode must see each operator, which compiled code would hide.

    A mode opts out by returning True from `ignore_compile_internals`. The modes of selective
    checkpointing opt out too, but we count them: they would keep buffers that our kernels write to
    later.
    """
    return any(
        mode.is_infra_mode()
        or not mode.ignore_compile_internals()
        or type(mode).__module__ == torch.utils.checkpoint.__name__
        for mode in _get_current_dispatch_mode_stack()
    )


def has_function_modes() -> bool:
    """Whether a function mode is active, other than the one behind `with torch.device(...)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    is_enabled = torch._C._is_torch_function_mode_enabled()
    return is_enabled and any(type(mode) is not DeviceContext for mode in modes)


def default_device() -> torch.device:
    """`torch.get_default_device`, which takes microseconds and makes a tensor that capture sees."""
    if not function_mode_count():
        return _CPU
    modes = torch.overrides._get_current_function_mode_stack()
    device = next((x.device for x in reversed(modes) if type(x) is DeviceContext), _CPU)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def allows_tf32() -> bool:
    """Whether float32 matmuls on CUDA may use TF32.

    Torch has an old and a new API to set this. `get_float32_matmul_precision` raises after the new
    one was used, and this works with both.
    """
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")

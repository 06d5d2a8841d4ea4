"""The private state and helpers of `torch.nn`, and of the rest of torch's Python library."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.distributions import Transform
from torch.distributions.utils import lazy_property

# The parts of an nn.Module's private state that decide what a call does.
SUBMODULES = "_modules"
MODULE_MEMBERS = ("_parameters", "_buffers", SUBMODULES)
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The method by which `DataParallel` makes a shallow copy of a module.
REPLICATE_METHOD = "_replicate_for_data_parallel"

# The modules that define the wrappers of `@torch.no_grad()`, `@torch.autocast(...)` and their kin.
DECORATOR_MODULES = "torch.utils._contextlib", "torch.amp.autocast_mode"

# What `pack_padded_sequence` and `pad_packed_sequence` call, once the batch is sorted.
PACK_PADDED, PAD_PACKED = torch._pack_padded_sequence, torch._pad_packed_sequence

# Some layers read a tensor's values on the host, only to choose a fast path. This maps each
# function that does so to a replacement that always chooses the general path.
WITHOUT_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    torch.nn.modules.transformer._detect_is_causal_mask: (
        lambda mask, is_causal=None, size=None: is_causal is True
    )
}


def is_call_wrapper(frame: FrameType) -> bool:
    """Whether `frame` lies between a caller and a `forward`, or a function that torch decorates.

    Such a frame returns the result unchanged.
    """
    module = frame.f_globals.get("__name__")
    if module == torch.nn.Module.__module__:
        return frame.f_code.co_name in ("_call_impl", "_wrapped_call_impl")
    return module in DECORATOR_MODULES


def global_module_hooks() -> list[dict[int, Callable[..., Any]]]:
    """The tables that `register_module_forward_hook` and its kin add to."""
    module = torch.nn.modules.module
    return [
        module._global_forward_hooks,
        module._global_forward_pre_hooks,
        module._global_backward_hooks,
        module._global_backward_pre_hooks,
    ]


def awaits_first_call(module: Any) -> bool:
    """Whether `module` is a lazy module that its first call has yet to initialise."""
    return "_initialize_hook" in vars(module)


def is_filled_on_first_use(instance: Any, name: str) -> bool:
    """Whether the attribute `name` of `instance` is a cache that `torch.distributions` fills."""
    if isinstance(instance, Transform) and name == "_inv":
        return True
    return isinstance(getattr(type(instance), name, None), lazy_property)

"""Whether a tracer or a mode is watching torch's ops. It would not see what a kernel does."""

from __future__ import annotations

from tritongrad.compat.torch import torch_modes, torch_transforms


def is_traced() -> bool:
    """Whether `jit.trace` is on, or a dispatch mode such as those of export and fake tensors."""
    if torch_modes.dispatch_mode_count() and torch_modes.dispatch_modes_need_every_op():
        return True
    return torch_modes.is_jit_tracing()


def needs_original() -> bool:
    """Whether a call must run the user's own function, so that a tracer or mode sees its ops."""
    if torch_modes.function_mode_count() and torch_modes.has_function_modes():
        return True
    if torch_transforms.under_functorch() and torch_transforms.is_functionalizing():
        return True
    return is_traced() or torch_modes.is_fx_tracing()

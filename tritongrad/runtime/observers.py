"""Whether something is watching torch's ops. It would not see a kernel, so it must not meet one."""

from __future__ import annotations

from tritongrad import torch_internals


def is_traced() -> bool:
    """Under `jit.trace`, or a dispatch mode such as those of `make_fx`, export and fake tensors."""
    if torch_internals.dispatch_mode_count() and torch_internals.dispatch_modes_need_every_op():
        return True
    return torch_internals.is_jit_tracing()


def needs_original() -> bool:
    """Whether a call must run the user's own function, for something that watches it to see."""
    if torch_internals.function_mode_count() and torch_internals.has_function_modes():
        return True
    if torch_internals.under_functorch() and torch_internals.is_functionalizing():
        return True
    return is_traced() or torch_internals.is_fx_tracing()

"""`torch.func`, forward-mode autograd, and the older `vmap` behind `is_grads_batched=True`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._functorch import eager_transforms
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

# The name of the function that a function mode sees when a tensor is given a tangent.
MAKE_DUAL = "_make_dual"

# What the functions made by `torch.func.grad` and `grad_and_value` call, with the arguments
# (func, argnums, has_aux, args, kwargs).
GRAD, GRAD_AND_VALUE = eager_transforms.grad_impl, eager_transforms.grad_and_value_impl
# The modules that define those two wrappers and `functional_call`, which are plain Python.
PLAIN_MODULES = (
    *("torch._functorch.apis.", "torch._functorch.functional_call."),
    *("torch.nn.utils.stateless.", "torch.nn.utils._named_member_accessor."),
)

under_functorch = torch._C._are_functorch_transforms_active
# Takes the wrapper off a tensor that has outlived the `torch.func` transform that made it.
unwrapped_if_dead = torch._C._functorch.unwrap_if_dead
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def under_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is in effect."""
    return under_functorch() or torch.autograd.forward_ad._current_level >= 0


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is among the transforms in effect."""
    functorch = torch._C._functorch
    kinds = (interpreter.key() for interpreter in functorch.get_interpreter_stack() or ())
    return functorch.TransformType.Functionalize in kinds


@contextlib.contextmanager
def without_functorch() -> Iterator[None]:
    """Suspend every `torch.func` transform on this thread."""
    with temporarily_clear_interpreter_stack():
        yield


def legacy_batch(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The level and size of the innermost batch axis that the older `vmap` hides in `tensor`."""
    found, level = None, 0
    while is_legacy_batched(tensor):
        tensor = without_legacy_batch(tensor, level := level + 1, 1)
        found = level, len(tensor)
    return found


def without_legacy_batch(tensor: torch.Tensor, level: int, size: int) -> torch.Tensor:
    """Make the hidden batch the first axis. A tensor that lacks it is repeated `size` times."""
    return torch._remove_batch_dim(tensor, level, size, 0)


def with_legacy_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """Hide the first axis again."""
    return torch._add_batch_dim(tensor, 0, level)

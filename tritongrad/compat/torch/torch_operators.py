"""Torch's operators as objects: their schemas, decompositions and kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload

__all__ = ["HigherOrderOperator", "OpOverload", "decomposition_table"]

# The classes of these modules are operators and their like. They hold no state that a call reads.
OPERATOR_MODULES = "torch._ops", "torch._VF", "torch._C", "torch._library", "torch.utils._pytree"

# Torch's assertions, with the error that each raises. Each takes a condition and a message.
CHECKS: dict[Any, type[Exception]] = {
    torch._check: RuntimeError,
    torch._check_index: IndexError,
    torch._check_value: ValueError,
    torch._check_type: TypeError,
    torch._check_not_implemented: NotImplementedError,
}
check_tensor_all: Callable[..., None] = torch._check_tensor_all  # raises RuntimeError
assert_true: Callable[..., None] = torch._assert  # raises AssertionError
# `torch.all` of a bool tensor, which under `vmap` covers the whole batch. Distributions test by it.
is_all_true: Callable[[torch.Tensor], torch.Tensor] = torch._is_all_true
# Finds the rule for a KL divergence, which torch then memoizes. `register_kl` clears that memo.
dispatch_kl: Callable[[type, type], Any] = torch.distributions.kl._dispatch_kl


def schema(op: OpOverload) -> Any:
    """The names, types and aliasing of the operator's arguments and results."""
    return op._schema


@functools.cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The implementation of `op`, if it consists only of calls to other operators."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_one = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if has_one else None


@contextlib.contextmanager
def diverted_on_cuda(op: OpOverload, handler: Callable[..., Any]) -> Iterator[None]:
    """Give `handler` each call of the composite `op` on CUDA tensors, from any thread.

    If `handler` returns NotImplemented, the call goes to torch's own implementation.
    """
    composite = composite_kernel(op)
    assert composite

    def divert(*args: Any, **kwargs: Any) -> Any:
        result = handler(*args, **kwargs)
        return composite(*args, **kwargs) if result is NotImplemented else result

    with torch.library._scoped_library(op.namespace, "IMPL") as library:
        library.impl(op, divert, "AutogradCUDA")
        yield

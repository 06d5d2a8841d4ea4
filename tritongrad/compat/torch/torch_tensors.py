"""Facts about a tensor that torch keeps private: its version counter, storage and lazy flags."""

from __future__ import annotations

from collections.abc import Callable

import torch

NO_VERSION = -1
# The attributes of a tensor that describe autograd's and the allocator's records of it.
TENSOR_BOOKKEEPING = ("_version", "_base", "_cdata")
IS_VIEW_METHOD = "_is_view"

_unsafe_view = torch.ops.aten._unsafe_view.default._op

has_storage = torch._C._has_storage
is_view = torch.Tensor._is_view
# Takes sizes, strides and a dtype. It is faster than `torch.empty`, as it skips the dispatcher.
empty_on_cpu: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]


def storage_users(storage: torch.UntypedStorage) -> int:
    """The number of tensors that use `storage`, plus one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def storage_id(tensor: torch.Tensor) -> int:
    """A number that two live tensors share if and only if they share a storage."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor | int) -> int:
    """Autograd's count of in-place writes. Integers and inference tensors give `NO_VERSION`."""
    try:
        return tensor._version  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return NO_VERSION


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose `version` follows that of `tensor`, and which keeps no memory alive."""
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


def unsafe_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor in the same memory, whose gradient flows to `tensor`. Grad mode must be on.

    Unlike a view, the alias holds no reference to `tensor`.
    """
    alias: torch.Tensor = _unsafe_view(tensor, tensor.shape)
    return alias


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the tensor is lazily negated, conjugated or zero, so its memory is not its values."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()

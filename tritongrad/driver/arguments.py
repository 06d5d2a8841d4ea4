"""What a kernel may assume of its tensors, and the checks and copies that make those things true.

A kernel reads raw addresses. The guards have checked the types of a call's inputs, but not that
their memory is still allocated. And between forward and backward, a saved-tensor hook or an
assignment to `.data` can have changed anything.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tritongrad.compat.torch import torch_modes, torch_tensors, torch_transforms
from tritongrad.ir import Function, dims
from tritongrad.ir.host import ArgumentKind
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.types import is_differentiable

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def argument_kind(x: Tensor | int) -> ArgumentKind:
    if isinstance(x, int):
        return "int"
    return "dense" if x.is_contiguous() else x.stride()


def survey(args: Iterable[Any]) -> tuple[list[ArgumentKind], set[UntypedStorage]] | None:
    """The kind of each argument, and the set of their storages.

    Returns None if a kernel cannot read some argument directly, such as a sparse tensor, a subclass
    or a lazily negated view. Every call comes through here, so it is written as one loop.
    """
    kinds: list[ArgumentKind] = []
    storages = set()
    for x in args:
        if type(x) not in _PLAIN:
            if not isinstance(x, int):
                return None
            kinds.append("int")
            continue
        try:
            storage = x.untyped_storage()  # sparse and batched tensors have none
            storage.data_ptr()  # a functional tensor, or lazy zeros, has no address
        except RuntimeError:
            return None
        if x.is_contiguous():
            kinds.append("dense")
            end = x.nbytes + (offset * x.itemsize if (offset := x.storage_offset()) else 0)
        else:
            kinds.append(x.stride())
            end = _end(x)
        if (end > storage.nbytes() and x.numel()) or x.is_neg() or x.is_conj():
            return None
        storages.add(storage)
    return kinds, storages


def _end(x: Tensor) -> int:
    """How many bytes of its storage a tensor needs, if it has any elements."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (int(x.storage_offset()) + last + 1) * x.itemsize


def _is_freed(x: Any) -> bool:
    is_plain = type(x) in _PLAIN and torch_tensors.has_storage(x)
    return is_plain and x.numel() > 0 and _end(x) > x.untyped_storage().nbytes()


def plain(x: Any) -> Any:
    """`x` in ordinary strided memory, which sparse and lazily negated or zero tensors lack."""
    if isinstance(x, int):
        return x
    x = torch_transforms.unwrapped_if_dead(x)
    if x.layout != torch.strided:
        return x.to_dense()
    return x.clone() if torch_tensors.is_lazy(x) else x


def dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def separated(results: list[Any], count: int, storages: set[UntypedStorage]) -> list[Any]:
    """Make the first `count` results contiguous, with no memory in common with each other or with
    `storages`, so that the caller may write to them.
    """
    for i in range(count):
        x = results[i]
        if (storage := x.untyped_storage()) in storages or not x.is_contiguous():
            results[i] = dense_copy(x)
        else:
            storages.add(storage)
            if torch_tensors.is_view(x):
                results[i] = x.detach()
    return results


def measured(seeds: Sequence[Tensor], axes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """The size of each (cotangent, axis) in `axes`, as a 0-d tensor."""
    return [torch.full((), seeds[i].shape[axis], device=seeds[i].device) for i, axis in axes]


class Parameters:
    """The parameters of one IR function, and the conversions that make arguments fit them."""

    def __init__(self, function: Function, device: torch.device) -> None:
        self.values, self.device = function.params, device
        sizes = set(sizes_of(self.values))
        read = {*function.results, *(x for op in function.ops for x in op.reads)}
        self.used = {i for i, x in enumerate(self.values) if x in read or x in sizes}
        self.sizes = [i for i, x in enumerate(self.values) if x in sizes]
        self._types = functools.lru_cache(maxsize=256)(self._types_at)

    def shape(self, position: int, sizes: Sequence[Any]) -> tuple[int, ...]:
        """The shape of one parameter. `sizes` are the arguments at the positions `self.sizes`."""
        known = {self.values[i]: int(size) for i, size in zip(self.sizes, sizes, strict=True)}
        return tuple(dims.evaluate(size, known.__getitem__) for size in self.values[position].shape)

    def _types_at(self, *sizes: int) -> list[tuple[int, tuple[int, ...], torch.dtype]]:
        tensors = sorted(self.used.difference(self.sizes))
        return [(i, self.shape(i, sizes), self.values[i].dtype) for i in tensors]

    def conformed(self, args: Sequence[Any]) -> list[Any]:
        """`args`, converted to their parameters' dtypes and device. Raises if a shape is wrong."""
        args, device = [*args], self.device
        sizes = self.sizes and [int(args[i]) for i in self.sizes]
        for i, shape, dtype in self._types(*sizes):
            x = args[i]
            if type(x) is not int and (x.shape != shape or x.dtype != dtype or x.device != device):
                args[i] = self._converted(i, x, shape, dtype)
        return args

    def _converted(self, position: int, x: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
        question = "Was its .data replaced before backward, or changed by a saved-tensor hook?"
        name = self._name(position)
        if x.shape != shape:
            raise RuntimeError(f"{name} had shape {[*shape]}, but now has {[*x.shape]}. {question}")
        if x.dtype != dtype and not is_differentiable(dtype):
            raise RuntimeError(f"{name} was {dtype}, but is now {x.dtype}. {question}")
        return self._checked(position, x).to(self.device, dtype)

    def resolved(self, args: Sequence[Any]) -> list[Any]:
        """`args`, made `plain` where possible. Raises if the memory of a needed one was freed."""
        return [
            plain(self._checked(i, x)) if i in self.used or isinstance(x, int) else self.unused
            for i, x in enumerate(args)
        ]

    @functools.cached_property
    def unused(self) -> Tensor:
        """An argument for any parameter that nothing reads."""
        with torch_modes.without_modes():
            return torch.empty(0, device=self.device)

    def _checked(self, position: int, x: Tensor) -> Tensor:
        if _is_freed(x):
            raise RuntimeError(
                f"{self._name(position)} has shape {list(x.shape)}, but its storage has been "
                f"resized to {x.untyped_storage().nbytes()} bytes"
            )
        return x

    def _name(self, position: int) -> str:
        name = self.values[position].name
        return f"a tensor that a compiled function reads{name and f' (`{name}`)'}"

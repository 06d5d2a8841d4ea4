"""`TensorArray`: slots of one shape, read and written at indices known only at run time."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import InputError
from tritongrad.frontend.regions.structure_checks import describe
from tritongrad.frontend.scalars.symbolic_scalars import class_of
from tritongrad.frontend.trace.tracer import current
from tritongrad.ir.types import dtype_kind


class TensorArray:
    """An immutable array of tensors that can be a loop's carry. `write` returns a new array.

    Compiled, it is one tensor, updated in place wherever no older version is read afterwards. Run
    eagerly it is a tuple of tensors, so that neither way copies the others to change one.
    """

    def __init__(self, slots: Tensor | tuple[Tensor, ...]) -> None:
        """Use `zeros` or `unstack`."""
        self._slots = slots

    @staticmethod
    def zeros(size: int, like: Tensor) -> TensorArray:
        """`size` slots of zeros, each with the shape, dtype and device of `like`."""
        return TensorArray(like.new_zeros(size, *like.shape))

    @staticmethod
    def unstack(x: Tensor) -> TensorArray:
        """A slot for each `x[i]`."""
        if not x.ndim:
            raise InputError(f"TensorArray.unstack got {describe(x)}", "Give it a leading axis.")
        return TensorArray(x.clone())

    def size(self) -> int:
        return len(self._slots)

    def stack(self) -> Tensor:
        return self._slots.clone() if isinstance(self._slots, Tensor) else torch.stack(self._slots)

    def read(self, i: int | Tensor) -> Tensor:
        index = self._index(i)
        return (self._whole()[index] if current() else self._rows()[int(index)]).clone()

    def write(self, i: int | Tensor, value: Tensor) -> TensorArray:
        index, slots = self._index(i), self._slots
        like = slots.new_empty(slots.shape[1:]) if isinstance(slots, Tensor) else slots[0]
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (like.shape, like.dtype):
            cause = f"TensorArray.write got {describe(value)} for a slot of {describe(like)}"
            raise InputError(cause, "Give the value the slot's shape and dtype.")
        if current():
            return TensorArray(self._whole().index_put((index,), value))
        rows = list(self._rows())
        rows[int(index)] = value.clone()
        return TensorArray(tuple(rows))

    def _index(self, i: int | Tensor) -> Tensor:
        if not isinstance(i, Tensor):
            return torch.full((), i if class_of(i) is int else operator.index(i))
        if i.numel() != 1 or dtype_kind(i.dtype) != "i":
            raise InputError(f"a TensorArray's index is {describe(i)}", "Pass one integer.")
        return i.reshape(()).long()

    def _whole(self) -> Tensor:
        return self._slots if isinstance(self._slots, Tensor) else torch.stack(self._slots)

    def _rows(self) -> tuple[Tensor, ...]:
        return self._slots.unbind() if isinstance(self._slots, Tensor) else self._slots

    def __repr__(self) -> str:
        return f"TensorArray({self._slots!r})"


pytree.register_pytree_node(
    TensorArray,
    lambda array: ([array._whole()], None),
    lambda children, _: TensorArray(*children),
    flatten_with_keys_fn=lambda array: ([(pytree.GetAttrKey("slots"), array._whole())], None),
)

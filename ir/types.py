"""Tensor types. Element types are torch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from tritongrad.ir import dims
from tritongrad.ir.dims import Dim, Shape

if TYPE_CHECKING:
    from tritongrad.ir.nodes import Value

DTYPE_NAMES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
    # Kernels never hold complex numbers; they only pass from one `extern` to the next.
    torch.complex64: "c64",
    torch.complex128: "c128",
}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on `dtype` is carried out in: as in torch, half types widen."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    shape: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.numel * self.dtype.itemsize

    @cached_property
    def symbols(self) -> tuple[Value, ...]:
        """The SSA integers in its shape."""
        return tuple(dims.symbols(*self.shape))

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        return TensorType(dtype, self.shape)

    def stacked(self, length: Dim) -> TensorType:
        return self.with_shape((length, *self.shape))

    def spell(self, name: Callable[[Value], str]) -> str:
        sizes = ", ".join(dims.spell(dim, name) for dim in self.shape)
        return DTYPE_NAMES[self.dtype] + (f"[{sizes}]" if sizes else "")

    def __str__(self) -> str:
        return self.spell(lambda value: f"%{value.name or value.serial}")


INDEX = TensorType(torch.int64)
PREDICATE = TensorType(torch.bool)

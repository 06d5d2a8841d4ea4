"""Tensor types. Element types are torch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from tritongrad.ir import dims
from tritongrad.ir.dims import Dim, Shape, Variable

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


def dtype_kind(dtype: torch.dtype) -> str:
    """One letter: "f" for a float, "c" for a complex number, "i" for an integer or "b" for bool."""
    if dtype.is_floating_point or dtype.is_complex:
        return "f" if dtype.is_floating_point else "c"
    return "b" if dtype == torch.bool else "i"


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done. As in torch, half types use float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def as_element(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """`number` as an element of `dtype` holds it. As in torch, an integer wraps around."""
    match dtype_kind(dtype):
        case "b":
            return bool(number)
        case "i":
            limits = torch.iinfo(dtype)
            return int((int(number) - limits.min) % 2**limits.bits + limits.min)
    return float(number)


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
    def symbols(self) -> tuple[Variable, ...]:
        """The values that the shape's symbolic dimensions mention."""
        return tuple(dims.symbols(*self.shape))

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        return TensorType(dtype, self.shape)

    def stacked(self, length: Dim) -> TensorType:
        """The type of `length` such tensors, along a new first axis."""
        return self.with_shape((length, *self.shape))

    def to_text(self, name: Callable[[Variable], str]) -> str:
        sizes = ", ".join(dims.to_text(dim, name) for dim in self.shape)
        return DTYPE_NAMES[self.dtype] + (f"[{sizes}]" if sizes else "")

    def __str__(self) -> str:
        return self.to_text(lambda value: f"%{value.name or value.serial}")


INDEX = TensorType(torch.int64)
PREDICATE = TensorType(torch.bool)

"""Matmuls with an `out_dtype`, which multiply half-precision matrices into float32.

    torch.mm(a, b, out_dtype=torch.float32)     becomes     torch.mm(a.float(), b.float())

The IR's `dot` has a single dtype, so a small product casts its operands first, which is exact. A
large one on a GPU would lose the tensor cores that way, so it stays an extern.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_symbols import is_known_true
from tritongrad.ir.types import compute_dtype

aten = torch.ops.aten

_MOST_PRODUCTS = 256**3


def _formula(matmul: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
    if a.dtype != b.dtype or dtype not in (a.dtype, compute_dtype(a.dtype)):
        raise RuntimeError(f"out_dtype cannot be {dtype} for matrices of {a.dtype} and {b.dtype}")
    return matmul.default(a.to(dtype), b.to(dtype))


def _product(matmul: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
    is_large = is_known_true(a.numel() * b.shape[-1] > _MOST_PRODUCTS)
    if is_large and a.is_cuda and a.dtype != dtype:
        return NotImplemented
    return _formula(matmul, a, b, dtype)


def _added(
    matmul: Any,
    bias: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Any:
    """`addmm` or `baddbmm` with an `out_dtype`."""
    product = matmul.dtype(a, b, dtype)
    product = product if alpha == 1 else product * alpha
    bias = bias.to(dtype).expand(product.shape)
    return product if beta == 0 else product.add(bias, alpha=beta)  # beta=0 ignores even a NaN


_PRODUCTS = {"aten.mm.dtype": aten.mm, "aten.bmm.dtype": aten.bmm}
WIDE_PRODUCTS: dict[str, Callable[..., Any]] = {
    name: functools.partial(_product, matmul) for name, matmul in _PRODUCTS.items()
}
WIDE_FORMULAS: dict[str, Callable[..., Any]] = {
    name: functools.partial(_formula, matmul) for name, matmul in _PRODUCTS.items()
}
WIDE_SUMS: dict[str, Callable[..., Any]] = {
    "aten.addmm.dtype": functools.partial(_added, aten.mm),
    "aten.baddbmm.dtype": functools.partial(_added, aten.bmm),
}

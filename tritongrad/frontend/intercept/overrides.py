"""Overrides of the torch functions that capture cannot simply call.

These would read a tensor's value on the host, hide a loop, or fail on fake tensors. An override
returns NotImplemented to leave the call to torch after all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.compat.torch import torch_operators
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import emit
from tritongrad.frontend.intercept import dynamic_indexing, scalar_arguments
from tritongrad.frontend.intercept.packed_sequences import PACKING
from tritongrad.frontend.intercept.recurrent_layers import LAYERS
from tritongrad.frontend.intercept.selection_formulas import ON_SELECTIONS, batch_norm_of_selection
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, value_of
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.errors import OutOfRangeError
from tritongrad.ir.types import compute_dtype


def _truth(x: Tensor) -> Any:
    if x.numel() != 1:
        return NotImplemented
    if isinstance(truth := SymbolicScalar.of(x, bool), SymbolicScalar):
        raise CaptureError(
            "Python needs a tensor's truth value in a place that cannot be compiled: "
            "a generator, a library's own code, or a function with no source",
            "Use an `if` in a function from a file or notebook, or tritongrad.cond.",
        )
    return bool(truth)


def _item(x: Tensor) -> Any:
    return SymbolicScalar.of(x) if x.numel() == 1 else NotImplemented


def _all_close(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    return SymbolicScalar.of(torch.isclose(input.detach(), other.detach(), *args, **kwargs).all())


def _equal(input: Tensor, other: Tensor) -> Any:
    return SymbolicScalar.of((input == other).all()) if input.shape == other.shape else False


def _select(input: Tensor, dim: int, index: Any) -> Any:
    if not dynamic_indexing.is_position(index):
        return NotImplemented
    return dynamic_indexing.select(input, range(input.ndim)[dim], index)


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if not any(map(dynamic_indexing.is_run_time, (start, length))):
        return NotImplemented
    start, length = map(dynamic_indexing.settled, (start, length))
    if not any(map(dynamic_indexing.is_run_time, (start, length))):
        return input.narrow(dim, start, length)
    axis, size = range(input.ndim)[dim], input.shape[dim]
    start, length = (SymbolicScalar.lift(SymbolicScalar.of(n, int)) for n in (start, length))
    if emit.known_ranges().of(start.value).low < 0:
        start = symbolic_scalars.select(start < 0, start + size, start)
    fits = (start >= 0) & (length >= 0) & (start + length <= size)
    emit.require(fits.value, OutOfRangeError, "start and length exceed the axis", fits.sites)
    return dynamic_indexing.window(input, axis, slice(start, start + length))


def _split(input: Tensor, split_size: Any, dim: int = 0) -> Any:
    """An empty axis is one piece, which torch 2.11 fails to work out for a fake tensor."""
    is_empty = input.ndim and type(length := input.size(dim)) is int and length == 0
    is_even = type(split_size) is int and split_size > 0
    return input.split([0], dim) if is_empty and is_even else NotImplemented


def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    """Check the labels, which torch's version for fake tensors does not."""
    if (
        input.dtype == torch.int64
        and not isinstance(num_classes, SymbolicScalar)
        and num_classes >= 0
    ):
        labels = active().read(input)
        is_class = (labels >= 0) & (labels < value_of(num_classes, labels.type))
        emit.require(is_class, RuntimeError, "Class values must be in [0, num_classes)")
    return NotImplemented


def _batch_norm_with_run_time_momentum(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Accept a symbolic momentum. A layer with `momentum=None` passes 1 / its count of batches."""
    if not isinstance(momentum, SymbolicScalar):
        return NotImplemented
    running = running_mean, running_var
    latest = [torch.zeros_like(x) if training and x is not None else x for x in running]
    result = F.batch_norm(input, latest[0], latest[1], weight, bias, training, 1.0, eps)
    for old, new in zip(running, latest, strict=True):
        if old is not None and new is not None and training:
            share = momentum.tensor(compute_dtype(old.dtype))
            old.detach().copy_(share * new + (1 - share) * old)
    return result


def _batch_norm(*args: Any, **kwargs: Any) -> Any:
    if (result := batch_norm_of_selection(*args, **kwargs)) is NotImplemented:
        return _batch_norm_with_run_time_momentum(*args, **kwargs)
    return result


def _where(condition: Any, *args: Any, **kwargs: Any) -> Any:
    """Accept a uint8 mask, as eager mode does with a warning. Fake tensors reject it."""
    is_bytes = isinstance(condition, Tensor) and condition.dtype == torch.uint8
    if not is_bytes or not (args or kwargs):
        return NotImplemented
    return scalar_arguments.call(torch.where, (condition.bool(), *args), kwargs)


_FUNCTIONS_AND_METHODS: dict[str, Callable[..., Any]] = {
    "allclose": _all_close,
    "equal": _equal,
    "select": _select,
    "narrow": _narrow,
    "split": _split,
    "unsafe_split": _split,
}
OVERRIDES: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: _truth,
    Tensor.item: _item,
    torch_operators.is_all_true: torch.all,
    F.one_hot: _one_hot,
    F.batch_norm: _batch_norm,
    torch.where: _where,
    Tensor.where: lambda input, condition, other: _where(condition, input, other),
    **{getattr(x, name): f for name, f in _FUNCTIONS_AND_METHODS.items() for x in (torch, Tensor)},
    **LAYERS,
    **PACKING,
    **ON_SELECTIONS,
}

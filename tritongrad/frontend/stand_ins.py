"""What capture runs in the place of a torch function that would read a tensor on the host, hide a
loop, or fail on fake tensors. A stand-in returns NotImplemented to leave the call to torch."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend import positions
from tritongrad.frontend.recurrent_layers import LAYERS
from tritongrad.frontend.staging.numbers import Number


def _truth(x: Tensor) -> Any:
    if x.numel() != 1:
        return NotImplemented
    if isinstance(truth := Number.of(x, bool), Number):
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.distributions.distribution" in callers:
            cause = "a distribution checks its arguments' values, and compiled code cannot raise"
            raise CaptureError(cause, "Give it validate_args=False.")
        raise CaptureError(
            "Python needs a tensor's truth here: in an `assert`, a generator, or with no source",
            "Use an `if` in a function from a file or notebook, or tritongrad.cond.",
        )
    return bool(truth)


def _item(x: Tensor) -> Any:
    return Number.of(x) if x.numel() == 1 else NotImplemented


def _all_close(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    return Number.of(torch.isclose(input.detach(), other.detach(), *args, **kwargs).all())


def _equal(input: Tensor, other: Tensor) -> Any:
    return Number.of((input == other).all()) if input.shape == other.shape else False


def _select(input: Tensor, dim: int, index: Any) -> Any:
    if not positions.is_position(index):
        return NotImplemented
    return positions.select(input, range(input.ndim)[dim], index)


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if type(start) is not Number:
        return NotImplemented
    return positions.window(input, range(input.ndim)[dim], slice(start, start + length))


def _split(input: Tensor, split_size: Any, dim: int = 0) -> Any:
    """An empty axis is one piece, which torch 2.11 fails to work out for a fake tensor."""
    is_empty = input.ndim and type(length := input.size(dim)) is int and length == 0
    is_even = type(split_size) is int and split_size > 0
    return input.split([0], dim) if is_empty and is_even else NotImplemented


_FUNCTIONS_AND_METHODS: dict[str, Callable[..., Any]] = {
    "allclose": _all_close,
    "equal": _equal,
    "select": _select,
    "narrow": _narrow,
    "split": _split,
    "unsafe_split": _split,
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: _truth,
    Tensor.item: _item,
    **{getattr(x, name): f for name, f in _FUNCTIONS_AND_METHODS.items() for x in (torch, Tensor)},
    **LAYERS,
}

"""Run-time numbers among the arguments of a torch call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.staging import numbers
from tritongrad.frontend.staging.numbers import Number
from tritongrad.torch_internals import pytree

# Their last argument is a number that torch would read on the host.
_FILLS = torch.full, torch.full_like, Tensor.new_full
_LITERALS = torch.tensor, torch.as_tensor, torch.scalar_tensor, Tensor.new_tensor
# For these a number is an axis, but a tensor is an operand.
_EXTREMES = torch.max, torch.min, Tensor.max, Tensor.min


def call(func: Any, args: Any, kwargs: Any) -> Any:
    leaves = pytree.tree_leaves((args, kwargs))
    found = [x for x in leaves if isinstance(x, Number)]
    if not found:
        return func(*args, **kwargs)
    if func in _EXTREMES:
        found[0].needed()
    if func in _FILLS or func in _LITERALS:
        # Python's own numbers in their place give the result's type.
        weak = pytree.tree_map_only(Number, lambda x: numbers.widest(x)(), (args, kwargs))
        like = func(*weak[0], **weak[1])
        items = found if func in _FILLS else pytree.tree_leaves(args[-1])
        filled = torch.stack([Number.held(x).tensor(like.dtype) for x in items]).to(like.device)
        return filled.expand(like.numel()).reshape(like.shape).clone()
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    args, kwargs = pytree.tree_map_only(
        Number, lambda x: numbers.beside(x, tensors), (args, kwargs)
    )
    return func(*args, **kwargs)

"""Ops whose shapes depend on values, in the one case where there are no values.

    torch.tensor([]).unique()       an empty tensor, although `unique` is otherwise refused

Libraries often pass an option that was not given through such ops, as an empty tensor.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.compat.torch.torch_operators import OpOverload, schema
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.ir import extern

_DEPENDS_ON_VALUES = torch.Tag.dynamic_output_shape


def is_empty(x: Tensor) -> bool:
    return all(type(size) is int for size in x.shape) and 0 in x.shape


def listed(x: Tensor) -> Any:
    """`x.tolist()`, for an empty `x`."""
    return np.empty(x.shape).tolist()


def result_of(func: OpOverload, args: Any, kwargs: Any) -> Any:
    """The fake result of such a call, if its operands and results are all empty. Otherwise None."""
    operands = extern.tensors([*args, *kwargs.values()]) if _DEPENDS_ON_VALUES in func.tags else ()
    if not operands or not all(map(is_empty, operands)) or schema(func).is_mutable:
        return None
    if any(x.requires_grad for x in operands):  # it would get None, where eager gives it a gradient
        return None
    with torch_modes.without_modes():
        given, keywords = pytree.tree_map_only(Tensor, _empty_like("cpu"), (args, kwargs))
        real = func(*given, **keywords)
    if not all(map(is_empty, extern.tensors(real))):
        return None
    return pytree.tree_map_only(Tensor, _empty_like(operands[0].device), real)


def _empty_like(device: Any) -> Any:
    return lambda x: torch.empty(x.shape, dtype=x.dtype, device=device)

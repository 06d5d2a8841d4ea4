"""Finds the shapes of a call's results where torch's own rule asks about a selection's size.

Many of those rules ask only whether a tensor is empty. So the call is tried at two constant sizes:

    logsumexp(f32[%n, 8], 1)        f32[101, 8] gives f32[101], and f32[103, 8] gives f32[103]

Each size of a result must then be the same both times, or else be the size that was tried.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_operators import OpOverload, schema
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.compat.torch.torch_symbols import is_known_true
from tritongrad.frontend.selections.making import is_selected
from tritongrad.frontend.trace.sizes import Sizes

_TRIED = 101, 103


def results(func: OpOverload, args: Any, kwargs: Any, sizes: Sizes) -> Any:
    """New fake tensors for what `func` returns, or None if their shapes cannot be told."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    shapes = (sizes.dim(n) for x in tensors for n in x.shape)
    selected = {size for size in shapes if is_selected([size])}
    if len(selected) != 1 or func.is_view or schema(func).is_mutable:
        return None
    (size,) = selected

    def at(tried: int) -> tuple[list[Any], Any]:
        def stand_in(x: Tensor) -> Tensor:
            return x.new_empty([tried if sizes.dim(n) == size else n for n in x.shape])

        given, keywords = pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
        return pytree.tree_flatten(func(*given, **keywords))

    (first, structure), (second, _) = map(at, _TRIED)
    found = []
    for a, b in zip(first, second, strict=True):
        if not isinstance(a, Tensor) or a.ndim != b.ndim:
            return None
        shape = []
        for m, n in zip(a.shape, b.shape, strict=True):
            is_size = is_known_true(m == _TRIED[0]) and is_known_true(n == _TRIED[1])
            if not is_size and not is_known_true(m == n):
                return None
            shape.append(sizes.size(size) if is_size else m)
        found.append(torch.empty(shape, dtype=a.dtype, device=a.device))
    return structure.unflatten(found)

"""From the tensors that a compiled function computes to the Python value that the call returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad.frontend.capture import Captured
from tritongrad.frontend.outputs import Existing, Returned, Unwrapped, View


def rebuild(
    captured: Captured, inputs: Sequence[Tensor], objects: Sequence[Any], results: list[Tensor]
) -> Any:
    """This also replays what the call assigns to attributes and items."""
    for leaf in captured.leaves:
        if isinstance(leaf, Returned) and isinstance(leaf.view, View) and not leaf.is_input:
            results[leaf.position] = _with_strides(results[leaf.position], leaf.view.base_strides)
    leaves = [
        objects[leaf.position] if isinstance(leaf, Existing) else _fetch(leaf, inputs, results)
        for leaf in captured.leaves
    ]
    return captured.structure.unflatten(leaves)


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _fetch(leaf: Any, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
    if isinstance(leaf, Unwrapped):
        return leaf.make(*(_fetch(part, inputs, results) for part in leaf.parts))
    if not isinstance(leaf, Returned):
        return leaf
    x = (inputs if leaf.is_input else results)[leaf.position]
    x = _view(x, leaf.view) if leaf.view else x
    return x if x.device == leaf.device else x.to(leaf.device)


def _view(base: Tensor, view: View | tuple[int, ...]) -> Tensor:
    if not isinstance(view, View):
        return base.permute(view)
    base = base.detach() if view.is_detached else base
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)

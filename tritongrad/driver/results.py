"""From the tensors that a compiled function computes to the Python value that the call returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.outputs import Existing, Measured, Returned, Unwrapped, View


def picker(captured: Captured) -> Callable[[Sequence[Tensor]], Any] | None:
    """A quicker `Results.rebuild`, if the call returns only computed tensors, in a flat tuple or
    alone.
    """
    tree, plain = captured.structure, Returned(False, 0, None, captured.device)
    leaves = [x for x in captured.leaves if type(x) is Returned and x._replace(position=0) == plain]
    if not isinstance(tree, pytree.TreeSpec) or len(leaves) < len(captured.leaves):
        return None
    is_flat_tuple = tree.type is tuple and tree.num_nodes - 1 == len(leaves) == tree.num_children
    if tree.is_leaf() or (is_flat_tuple and len(leaves) > 1):
        return operator.itemgetter(*(leaf.position for leaf in leaves))
    return None


class Results:
    """The values of one call, from which each leaf of its result is fetched."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        objects: Sequence[Any],
        sizes: Sequence[int],
        tensors: list[Tensor],
    ) -> None:
        self.inputs, self.objects, self.sizes, self.tensors = inputs, objects, sizes, tensors

    def rebuild(self, captured: Captured) -> Any:
        """The call's result. This also replays its assignments to attributes and items."""
        return captured.structure.unflatten([*map(self.fetch, captured.leaves)])

    def fetch(self, leaf: Any) -> Any:
        if isinstance(leaf, Returned):
            x = self.view(leaf) if leaf.view else self.base(leaf)
            return x if x.device == leaf.device else x.to(leaf.device)
        if isinstance(leaf, Unwrapped):
            return leaf.make(*map(self.fetch, leaf.parts))
        if isinstance(leaf, Existing | Measured):
            return (self.objects if isinstance(leaf, Existing) else self.sizes)[leaf.position]
        return leaf

    def base(self, leaf: Returned) -> Tensor:
        if leaf.is_input:
            return self.inputs[leaf.position]
        x = self.tensors[leaf.position]
        if leaf.base_strides and x.stride() != (strides := (*map(self.fetch, leaf.base_strides),)):
            x = self.tensors[leaf.position] = x.new_empty_strided(x.shape, strides).copy_(x)
        return x

    def view(self, leaf: Returned) -> Tensor:
        base, view = self.base(leaf), leaf.view
        if not isinstance(view, View):
            return base.permute(view or ())
        base = base.detach() if view.is_detached else base
        shape, strides = ([*map(self.fetch, sizes)] for sizes in (view.shape, view.strides))
        offset = base.storage_offset() + self.fetch(view.offset)
        if view.is_unrecorded:
            with torch.no_grad():
                return base.as_strided(shape, strides, offset)
        return base.as_strided(shape, strides, offset)

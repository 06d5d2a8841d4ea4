"""Plain lists of tensors that a staged loop reads by its counter.

    for t in range(n):              rows = torch.stack(frames)
        h = f(h, frames[t])         for t in range(n):
                                        h = f(h, rows[t])

A loop that runs once over the weights of a few layers is left to unroll, which copies nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.python.values import abstract_values, lists
from tritongrad.frontend.python.values.abstract_values import Conflict
from tritongrad.frontend.python.values.tables import SHORT
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.snapshot import read_tree
from tritongrad.frontend.trace.tracer import active

_MOST_LAYERS = 15


def are_layers(items: Sequence[Any], index: Any) -> bool:
    """Whether the loop that `index` counts is short, or runs once over a list of weights."""
    tracer = active()
    if not isinstance(index, SymbolicScalar) or not index.sites:
        return type(index) is int
    counts = [tracer.staging.loops.get(site) for site in index.sites]
    if not all(type(count) is int and count <= len(items) for count in counts):
        return False
    return holds_weights(items) or len(items) <= SHORT


def holds_weights(items: Sequence[Any]) -> bool:
    tracer = active()
    leaves = (x for x in pytree.tree_leaves(items) if isinstance(x, Tensor))
    given = {id(x): x for x in map(tracer.original, leaves) if not tracer.is_traced(x)}
    is_parameter = any(isinstance(x, torch.nn.Parameter) for x in given.values())
    return len(given) > 2 and (is_parameter or len(items) <= _MOST_LAYERS)


def is_sequence(items: Sequence[Any]) -> bool:
    """Whether a loop over `items` themselves is worth staging."""
    if type(items) not in (list, tuple) or len(items) <= _MOST_LAYERS:
        return False
    if any(x is None for x in items):
        return False
    return common_kind(items) is not None and not holds_weights(items)


def common_kind(items: Sequence[Any]) -> Any:
    """The abstract value of the `items` that are not None, or None if they cannot be stacked."""
    read_tree(items)
    present = [x for x in {id(x): x for x in items}.values() if x is not None]
    if not present or not any(isinstance(x, Tensor) for x in pytree.tree_leaves(present)):
        return None
    try:
        return functools.reduce(abstract_values.join, map(lists.kind_of, present))
    except Conflict:
        return None


def stacked(items: Sequence[Any], index: Any) -> lists.ListSegment | None:
    """`items` as one segment, or None if the loop that `index` counts should be unrolled."""
    if are_layers(items, index) or (abstract := common_kind(items)) is None:
        return None
    return lists.with_gaps(items, abstract, index.sites)

"""One tensor that a staged loop makes longer with `cat`. See histories/growing_tensors.py.

A loop's first trace only gives a guess that a tensor grows: it is part of a `cat`, and its name
ends with another shape. The next trace, with a placeholder in its place, shows whether it does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.control.growth.of_lists import Growth, Part
from tritongrad.frontend.python.control.lvalues import Changes, Lvalue
from tritongrad.frontend.python.histories import growing_tensors
from tritongrad.frontend.python.histories.past import Layout, OwningLoop
from tritongrad.frontend.python.values import abstract_values
from tritongrad.frontend.trace.tracer import active, type_of


def guesses(lvalue: Lvalue, changes: Changes) -> dict[Part, Layout]:
    """The tensors in `lvalue` that seem to grow, given the `changes` of a first trace."""
    if not active().staging.extensions or changes.reach(lvalue.before):
        return {}
    olds, structure = pytree.tree_flatten(lvalue.before)
    news, new_structure = pytree.tree_flatten(value := changes.assigned[lvalue])
    if isinstance(value, abstract_values.Poison):
        news = [value] * len(olds)
    elif new_structure != structure:
        return {}
    found = {}
    for i, (old, new) in enumerate(zip(olds, news, strict=True)):
        how = growing_tensors.extension_of(old) if isinstance(old, Tensor) else None
        if how and _has_another_type(old, new):
            item, count = growing_tensors.row_type(old, how.axis), how.new_rows
            found[Part(lvalue, i)] = Layout(how.at_front, count, count, item, axis=how.axis)
    return found


def _has_another_type(old: Tensor, new: Any) -> bool:
    if not isinstance(new, Tensor) or growing_tensors.rows_of(new):
        return new is not old
    tracer = active()
    with tracer.paused():
        return type_of(tracer.fake(old)) != type_of(tracer.fake(new))


def leaf_at(part: Part, value: Any) -> Any:
    """The tensor that `part` names in `value`, if that has the same structure as before."""
    leaves, structure = pytree.tree_flatten(value)
    is_alike = structure == pytree.tree_structure(part.lvalue.before)
    return leaves[part.position] if is_alike and part.position < len(leaves) else None


def set_leaf(part: Part, tensor: Tensor) -> None:
    leaves, structure = pytree.tree_flatten(part.lvalue.get())
    leaves[part.position] = tensor
    part.lvalue.set(structure.unflatten(leaves))


class TensorGrowth(Growth):
    def __init__(self, part: Part, loop: OwningLoop, layout: Layout) -> None:
        super().__init__(part, loop)
        self.part, self.layout, self.axis = part, layout, layout.axis
        self.first, self.is_recorded = leaf_at(part, part.lvalue.before), False

    def first_entries(self) -> list[Any]:
        return []  # they are made outside the loop's body, by `start`

    def start(self) -> list[Tensor]:
        outer, self.is_recorded = growing_tensors.rows_of(self.first), torch.is_grad_enabled()
        is_detached = not (outer or self.is_recorded) and self.first.requires_grad
        differs = outer and (outer.axis, outer.is_recorded) != (self.axis, self.is_recorded)
        if is_detached or differs:
            cause = f"the first `cat` to `{self.part.label}` is unlike the later ones"
            emit.refuse(cause, "Keep to one axis, and detach it before `no_grad`.", self.sites)
        self.before = growing_tensors.split(self.first, self.axis)
        return super().start()

    def set(self, entries: Sequence[Any]) -> None:
        tensor = growing_tensors.joined(entries, self.first, self.axis, self.is_recorded)
        set_leaf(self.part, tensor)

    def contents(self, changes: Changes) -> Sequence[Any] | None:
        value = changes.assigned.get(self.part.lvalue, self.part.lvalue.before)
        rows = growing_tensors.rows_of(leaf_at(self.part, value))
        return rows and rows.entries

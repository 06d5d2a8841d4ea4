"""What a printed tensor says about its autograd history.

    tensor([0.5, 0.7], grad_fn=<TanhBackward0>)

The host gets only a tensor's values. So capture notes the label, and the host gives the values a
history of that name. No gradient flows through it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.trace.tracer import Tracer, has_made_up_history
from tritongrad.ir import Loop, Op, Value
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait

_PLAIN_VIEW = "AliasBackward0"


@dataclass(eq=False)
class Label:
    name: str | None  # of its `grad_fn`, or None for a leaf
    is_parameter: bool = False
    value: Value | None = None  # unless it is a leaf
    is_phi: bool = False  # whether a loop or a branch has passed it on
    is_void: bool = False  # whether it has turned out to need no gradient

    def attached(self, x: Tensor) -> Tensor:
        if self.is_void:
            return x
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone()
            if self.name:
                result: Tensor = _function(self.name).apply(x.requires_grad_())
                type(result.grad_fn).__name__ = self.name
                return result
            return torch.nn.Parameter(x) if self.is_parameter else x.requires_grad_()


@functools.cache
def _function(name: str) -> Any:
    forward = staticmethod(lambda ctx, x: x.clone())
    return type(name, (torch.autograd.Function,), {"forward": forward})


def as_row(tracer: Tracer, x: Tensor) -> Tensor:
    """Note that eager code gets `x` by iterating over a tensor, and return it."""
    tracer.events.rows.add(id(x))
    return x


def of(tracer: Tracer, fake: Tensor, value: Value) -> Label | None:
    """The label of `fake`, which holds `value`, or None if it has none."""
    x = tracer.original(fake)
    if x is not fake and tracer.storage(fake).has_new_history:
        x = fake
    if not x.requires_grad:
        return None
    if x.grad_fn is None:
        return Label(None, isinstance(x, torch.nn.Parameter))
    name = type(x.grad_fn).__name__
    if name == _PLAIN_VIEW:  # capture makes a row at a run-time index in this way
        name = "UnbindBackward0" if id(fake) in tracer.events.rows else "SelectBackward0"
    return Label(name, value=value, is_phi=has_made_up_history(x))


def settle(tracer: Tracer, ops: Sequence[Op], labels: Sequence[Label]) -> None:
    """Correct the labels, now that the whole function is known.

    While a loop is traced, each of its carries is taken to require grad.
    """
    leaves = [x.param for x in tracer.inputs.values() if x.fake.requires_grad]
    if labels and not tracer.new_leaves:
        reached = {*leaves, *dataflow.dependents(ops, leaves, gradient_edges)}
        for label in labels:
            label.is_void = label.value is not None and label.value not in reached
    _name_phis(tracer, ops, [x for x in labels if x.is_phi and not x.is_void])


def _name_phis(tracer: Tracer, ops: Sequence[Op], unnamed: Sequence[Label]) -> None:
    """Give each label of a phi the name of the op that computes it in the loop or the branch."""
    if not unnamed:
        return
    sources: dict[Value, list[Value]] = {}
    for op in walk(ops):
        for carry in op.carries if isinstance(op, Loop) else ():
            sources[carry.current] = sources[carry.final] = [carry.next, carry.init]
        for i, result in enumerate(op.results if has_trait(op, Trait.YIELDS) else ()):
            sources[result] = [region.results[i] for region in op.regions]
    made = (x for x in tracer.tensors() if x.grad_fn and not has_made_up_history(x))
    names = {tracer.storage(x).value: type(x.grad_fn).__name__ for x in made if tracer.is_base(x)}
    for label in unnamed:
        pending = [label.value] if label.value else []
        for value in pending:
            if value in names:
                label.name = names[value]
                break
            pending += (x for x in sources.get(value, ()) if x not in pending)

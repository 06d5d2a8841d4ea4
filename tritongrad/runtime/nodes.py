"""A call that has run, as nodes of torch's autograd graph. `wiring.py` says which nodes.

Every call with a gradient comes through here, so the usual way through each function is short.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.runtime import batches, saving
from tritongrad.runtime.arguments import measured, plain
from tritongrad.runtime.wiring import Part, Wiring

if TYPE_CHECKING:
    from tritongrad.runtime.differentiable import Backward, Differentiable
    from tritongrad.runtime.revisions import Watch

NODE_ATTRIBUTES = frozenset({"call", "part", "saved"})  # those that `TritongradFunction` sets


class Call:
    """What the nodes of one call share."""

    __slots__ = ("handed_on", "inputs", "owner", "parts", "sizes", "watch", "wiring")

    def __init__(
        self, owner: Differentiable, wiring: Wiring, inputs: Sequence[Any], watch: Watch | None
    ) -> None:
        self.watch = watch
        self.owner, self.wiring, self.parts = owner, wiring, wiring.parts(inputs)
        dropped = wiring.dropped and set(wiring.dropped) - owner.second_order
        self.inputs: list[saving.Held] | None = saving.hold(inputs, dropped)
        positions = owner.forward.parameters.sizes
        self.sizes = positions and [inputs[i] for i in positions]
        # By pass of backward and node: the gradients that another node has computed for it.
        self.handed_on: dict[tuple[int, Part], dict[int, Tensor]] = {}

    def shape(self, position: int) -> tuple[int, ...]:
        """That of an input."""
        return self.owner.forward.parameters.shape(position, self.sizes)


def record(
    owner: Differentiable,
    wiring: Wiring,
    inputs: Sequence[Any],
    results: list[Any],
    watch: Watch | None,
) -> list[Tensor]:
    """The function's own results, with their history. `results` are all that forward gave."""
    outputs, residuals = results[: owner.count], results[len(owner.tracked) :]
    for j in wiring.unreached:  # on another run it would require grad
        outputs[j] = _join(outputs[j].detach().requires_grad_())
    if not wiring.tracked:
        return outputs
    call = Call(owner, wiring, inputs, watch)
    saving.protect(
        residuals, owner.borrowed, wiring.dropped and [inputs[i] for i in wiring.dropped]
    )
    if len(call.parts) == 1:
        part = call.parts[0]
        values = [outputs[j] for j in part.results]
        _apply((call, part, values, residuals), *[inputs[i] for i in part.inputs])
        return outputs  # autograd gives the history to the very tensors that forward returns
    found = defaultdict(list)
    for part in call.parts:
        values = [outputs[j] if part.is_whole else outputs[j].detach() for j in part.results]
        saved = residuals if part.is_whole else _needed_by(part, owner, residuals)
        _apply((call, part, values, saved), *[inputs[i] for i in part.inputs])
        for j, y in zip(part.results, values, strict=True):
            found[j].append(y)
    for j, ys in found.items():
        outputs[j] = ys[0] if len(ys) == 1 else _join(*ys)
    return outputs


def _needed_by(part: Part, owner: Differentiable, residuals: Sequence[Any]) -> list[Any]:
    """A node may long outlive the others of its call, and must not keep their tapes."""
    used = owner.backward_of(part.results, part.inputs).executable.parameters.used
    return [x if k in used else None for k, x in enumerate(residuals)]


class _Joined(torch.autograd.Function):
    """One result of several nodes. Each of them gets its gradient."""

    @staticmethod
    def forward(ctx: Any, *same: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return same[0].detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return cotangents * len(ctx.needs_input_grad)


class TritongradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: tuple[Call, Part, Any, Any], *edges: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.part, outputs, residuals = made
        ctx.materialize_grads = False
        ctx.saved = saving.Saved(ctx, residuals, made[0].owner.exact)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, part = ctx.call, ctx.part
        gradients = None
        if call.handed_on:
            gradients = call.handed_on.pop((torch_internals.backward_pass(), part), None)
        if gradients is None:
            gradients = _pull_back(ctx, call, part, cotangents)
            if len(call.parts) > 1 and part.is_whole:
                _hand_on(call, gradients)
        return None, *map(gradients.get, part.inputs)


_apply, _join = map(torch_internals.native_apply, (TritongradFunction, _Joined))


def _hand_on(call: Call, gradients: dict[int, Tensor]) -> None:
    """Spare the other nodes their backward. One that runs first, or alone, does its own."""
    if (number := torch_internals.backward_pass()) < 0:
        return
    for part in call.parts[:-1]:
        call.handed_on[number, part] = {i: gradients[i] for i in part.inputs if i in gradients}
        torch_internals.after_backward(functools.partial(call.handed_on.pop, (number, part), None))


def _pull_back(ctx: Any, call: Call, part: Part, cotangents: Sequence[Any]) -> dict[int, Tensor]:
    """The gradients, by input, of the results at which a cotangent has arrived."""
    owner = call.owner
    arrived = tuple([part.results[n] for n, g in enumerate(cotangents) if g is not None])
    if not arrived:
        return {}
    if watch := call.watch:
        watch.refuse_attributes(vars(ctx))
        if (label := watch.change()) is not None:
            return watch.revised(call, part, cotangents, label)
    backward = owner.backward_of(arrived, None if part.is_whole else part.inputs)
    seeds = [g for g in cotangents if g is not None]
    if len(backward.seeded) < len(seeds):
        seeds = [seeds[n] for n in backward.seeded]
    residuals = ctx.saved.unpack(ctx, backward, call)
    gradients = dict(zip(backward.computed, _run(call, backward, residuals, seeds), strict=False))
    for i in backward.zero:
        dtype = owner.function.params[i].dtype
        gradients[i] = torch.zeros(call.shape(i), dtype=dtype, device=owner.compiler.device)
        gradients[i] = gradients[i].to_sparse(1) if i in owner.sparse else gradients[i]
    if len(arrived) < len(call.wiring.tracked):  # the others may reach more
        reached = functools.reduce(operator.or_, [call.wiring.masks[j] for j in arrived])
        gradients = {i: g for i, g in gradients.items() if reached >> i & 1}
    if watch and torch.is_grad_enabled():
        watch.insist(gradients.values(), watch.change)
    if not torch_internals.backward_retains_graph():
        ctx.saved.free(residuals, backward)
        if part.is_whole and backward.spared is None:
            call.inputs = None
    return gradients


def _run(
    call: Call, backward: Backward, residuals: list[Any], seeds: Sequence[Tensor]
) -> Sequence[Tensor]:
    owner = call.owner
    if batches.is_among(seeds):
        return batches.one_by_one(functools.partial(_run, call, backward, residuals), seeds)
    is_transformed = torch_internals.under_transform()
    if not is_transformed and not torch.is_grad_enabled():
        return owner.assemble(backward, [*residuals, *seeds], call.shape)
    if not backward.computed:
        return []
    assert owner.linearized
    seeds = [*map(plain, seeds)]
    sizes = measured(seeds, owner.linearized.open_axes(backward.function))
    args = [*saving.unchanged(call.inputs), *sizes, *seeds]
    if is_transformed:  # such as a vmap over cotangents
        device = owner.compiler.device
        args = [torch.full((), x, device=device) if isinstance(x, int) else x for x in args]
        return owner.transformable(backward.function)(args)
    tracked = (i for i, x in enumerate(args) if getattr(x, "requires_grad", False))
    again = owner.higher_order(backward.function, tuple(tracked))
    return again(again.forward.parameters.conformed(args))

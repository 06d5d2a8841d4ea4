"""A call that has run, as nodes of torch's autograd graph. `wiring.py` says which nodes.

Every call with a gradient comes through here, so the usual way through each function is short.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tritongrad import source, torch_internals
from tritongrad.runtime import batches, saving
from tritongrad.runtime.arguments import measured, plain
from tritongrad.runtime.wiring import Part, Wiring

if TYPE_CHECKING:
    from tritongrad.runtime.differentiable import Backward, Differentiable
    from tritongrad.runtime.revisions import Watch

NODE_ATTRIBUTES = frozenset({"call", "part", "histories", "saved"})  # set by `TritongradFunction`


class Call:
    """What the nodes of one call share."""

    __slots__ = (
        "fed",
        "handed_on",
        "histories",
        "inputs",
        "owner",
        "parts",
        "sizes",
        "watch",
        "wiring",
    )

    def __init__(
        self, owner: Differentiable, wiring: Wiring, inputs: Sequence[Any], watch: Watch | None
    ) -> None:
        self.owner, self.wiring, self.watch = owner, wiring, watch
        self.parts = wiring.parts(inputs)
        self.inputs: list[saving.Held] | None = None
        # A node that has only some of the results keeps the history of its own inputs, as the
        # others may outlive it. These are weak references to those.
        self.histories: dict[int, weakref.ref[Tensor]] = {}
        self.fed: Sequence[weakref.ref[Tensor]] = ()  # the results in `owner.feeding`
        positions = owner.forward.parameters.sizes
        self.sizes = positions and [inputs[i] for i in positions]
        # By pass of backward and node: the gradients that another node has computed for it.
        self.handed_on: dict[tuple[int, Part], dict[int, Tensor]] = {}

    def held(self) -> list[saving.Held] | None:
        """The inputs, each with its history if that is still there."""
        held = self.inputs and [*self.inputs]
        for i, history in self.histories.items():
            if held and (x := history()) is not None:
                held[i] = x, *held[i][1:]
        return held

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
    for j, i in wiring.unchanged:
        outputs[j] = inputs[i]
    if not wiring.tracked:
        return outputs
    call = Call(owner, wiring, inputs, watch)
    parts, dropped = call.parts, wiring.dropped
    for part in parts:
        if not part.is_whole:
            dropped = [*dropped, *part.inputs]
    if dropped and owner.second_order:
        dropped = [i for i in dropped if i not in owner.second_order]
    call.inputs = saving.hold(inputs, residuals, dropped)
    if owner.borrowed:
        saving.copy_borrowed(residuals, owner.borrowed)
    if len(parts) == 1:
        (part,) = parts
        values = [*map(outputs.__getitem__, part.results)]
        # Autograd gives the history to the very tensors that forward returns.
        _apply((call, part, values, residuals, ()), *map(inputs.__getitem__, part.inputs))
    else:
        _record_several(call, inputs, outputs, residuals)
    if owner.feeding:
        call.fed = [weakref.ref(outputs[j]) for j in owner.feeding]
    return outputs


def _record_several(
    call: Call, inputs: Sequence[Any], outputs: list[Tensor], residuals: list[Any]
) -> None:
    found = defaultdict(list)
    for part in call.parts:
        values, saved, histories = [*map(outputs.__getitem__, part.results)], residuals, []
        if not part.is_whole:
            values, saved = [*map(Tensor.detach, values)], _needed_by(part, call.owner, residuals)
            for i in part.inputs:
                histories.append(x := saving.with_history(inputs[i]))
                call.histories[i] = weakref.ref(x)
        _apply((call, part, values, saved, histories), *map(inputs.__getitem__, part.inputs))
        for j, y in zip(part.results, values, strict=True):
            found[j].append(y)
    for j, ys in found.items():
        outputs[j] = ys[0] if len(ys) == 1 else _join(*ys)


def _needed_by(part: Part, owner: Differentiable, residuals: Sequence[Any]) -> list[Any]:
    """A node may long outlive the others of its call, and must not keep their tapes."""
    used = owner.backward_of(part.results, part.inputs).executable.parameters.used
    return [x if k in used else None for k, x in enumerate(residuals)]


class _Joined(torch.autograd.Function):
    """One result of several nodes. Each of them gets its gradient."""

    @staticmethod
    def forward(ctx: Any, *same: Tensor) -> Tensor:
        ctx.materialize_grads = False
        return same[0].detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return cotangents * len(ctx.needs_input_grad)


class TritongradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: tuple[Any, ...], *edges: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.part, outputs, residuals, ctx.histories = made
        ctx.materialize_grads = False
        ctx.saved = saving.Saved(ctx, residuals, made[0].owner.exact)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # as compiled autograd does
            return _untraced_backward(ctx, *cotangents)
        call, part = ctx.call, ctx.part
        if len(call.parts) == 1:
            gradients = _pull_back(ctx, call, part, cotangents)
        else:
            gradients = _pull_back_one_of_several(ctx, call, part, cotangents)
        return None, *map(gradients.get, part.inputs)


_untraced_backward = torch_internals.outside_dynamo(TritongradFunction.backward)
_apply, _join = map(torch_internals.native_apply, (TritongradFunction, _Joined))


def _pull_back_one_of_several(
    ctx: Any, call: Call, part: Part, cotangents: Sequence[Any]
) -> dict[int, Tensor]:
    """The whole node spares the others their backward. One that runs first, or alone, does it."""
    number = torch_internals.backward_pass()
    if (gradients := call.handed_on.pop((number, part), None)) is None:
        gradients = _pull_back(ctx, call, part, cotangents)
    if not torch_internals.backward_retains_graph():
        ctx.histories = ()
    for other in call.parts[:-1] if part.is_whole and number >= 0 else ():
        call.handed_on[number, other] = {i: gradients[i] for i in other.inputs if i in gradients}
        torch_internals.after_backward(functools.partial(call.handed_on.pop, (number, other), None))
    return gradients


def _pull_back(ctx: Any, call: Call, part: Part, cotangents: Sequence[Any]) -> dict[int, Tensor]:
    """The gradients, by input, of the results at which a cotangent has arrived."""
    owner = call.owner
    arrived, seeds = part.results, [g for g in cotangents if g is not None]
    if not seeds:
        return {}
    if len(seeds) < len(arrived):
        arrived = tuple([j for j, g in zip(arrived, cotangents, strict=True) if g is not None])
    if call.fed:
        _warn_of_hooks(call, arrived)
    if watch := call.watch:
        if len(vars(ctx)) > len(NODE_ATTRIBUTES):
            watch.refuse_attributes(vars(ctx))
        if (label := watch.change()) is not None:
            return watch.revised(call, part, cotangents, label)
    backward = owner.backward_of(arrived, None if part.is_whole else part.inputs)
    if len(backward.seeded) < len(seeds):
        seeds = [seeds[n] for n in backward.seeded]
    residuals = ctx.saved.unpack(ctx, backward, call)
    gradients = dict(zip(backward.computed, _run(call, backward, residuals, seeds), strict=False))
    for i in backward.zero:
        dtype = owner.function.params[i].dtype
        gradients[i] = torch.zeros(call.shape(i), dtype=dtype, device=owner.compiler.device)
        gradients[i] = gradients[i].to_sparse(1) if i in owner.sparse else gradients[i]
    if len(arrived) < len(call.wiring.tracked) or not call.wiring.sends_all:
        gradients = call.wiring.only_reached(gradients, arrived)
    if watch and torch.is_grad_enabled():
        watch.insist(gradients.values(), watch.change)
    if not torch_internals.backward_retains_graph():
        ctx.saved.free(residuals, backward)
        if part.is_whole and backward.spared is None:
            call.inputs = None
    return gradients


def _warn_of_hooks(call: Call, arrived: Sequence[int]) -> None:
    for (j, others), result in zip(call.owner.feeding.items(), call.fed, strict=True):
        y = result()
        is_watched = y is not None and torch_internals.has_gradient_hooks(y)
        if is_watched and j in call.wiring.tracked and not others.isdisjoint(arrived):
            op = call.owner.function.results[j].op
            location = op.location if op else None
            cause = (
                "this result has a hook or retain_grad(), which does not see the gradient of the "
                "other results that the compiled call computes from it"
            )
            remedy = "Compute those outside the compiled function."
            warnings.warn(source.describe(location, cause, remedy), stacklevel=1)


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
    args = [*saving.unchanged(call.held()), *sizes, *seeds]
    if is_transformed:  # such as a vmap over cotangents
        device = owner.compiler.device
        args = [torch.full((), x, device=device) if isinstance(x, int) else x for x in args]
        return owner.transformable(backward.function)(args)
    tracked = (i for i, x in enumerate(args) if getattr(x, "requires_grad", False))
    again = owner.higher_order(backward.function, tuple(tracked))
    return again(again.forward.parameters.conformed(args))

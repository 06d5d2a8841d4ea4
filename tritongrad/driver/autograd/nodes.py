"""Runs a forward, and records the call as nodes of torch's autograd graph, which run backward.

Usually a call is one node. `wiring.py` says when it is several. Every call with a gradient comes
through here, so the usual path through each function is kept short.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch import torch_autograd, torch_dynamo, torch_transforms
from tritongrad.driver.arguments import measured, plain
from tritongrad.driver.autograd import batches, saving
from tritongrad.driver.autograd.differentiable import Backward, Differentiable
from tritongrad.driver.autograd.wiring import NodeSpec, Wiring

NODE_ATTRIBUTES = frozenset({"call", "node", "histories", "saved"})  # set by `TritongradFunction`


class Monitor(Protocol):
    """Notices if a custom backward would read other values than it was traced with.

    `revisions.py` implements it, for the calls that have a custom backward.
    """

    def change(self) -> str | None: ...

    def reject_attributes(self, members: Mapping[str, Any]) -> None: ...

    def raise_after_change(
        self, tensors: Iterable[Tensor], change: Callable[[], str | None]
    ) -> None: ...

    def revised(
        self, call: RecordedCall, node: NodeSpec, cotangents: Sequence[Any], label: str
    ) -> dict[int, Tensor]: ...


class RecordedCall:
    """What the nodes of one call share."""

    __slots__ = (
        "histories",
        "inputs",
        "intermediates",
        "monitor",
        "nodes",
        "owner",
        "shared_gradients",
        "sizes",
        "wiring",
    )

    def __init__(
        self, owner: Differentiable, wiring: Wiring, inputs: Sequence[Any], monitor: Monitor | None
    ) -> None:
        self.owner, self.wiring, self.monitor = owner, wiring, monitor
        self.nodes = wiring.nodes(inputs)
        self.inputs: list[saving.HeldInput] | None = None
        # A node with only some of the results may die before the others, so it alone holds the
        # autograd history of its inputs. These are weak references to those inputs, by position.
        self.histories: dict[int, weakref.ref[Tensor]] = {}
        # The results that other results are computed from.
        self.intermediates: Sequence[weakref.ref[Tensor]] = ()
        positions = owner.forward.parameters.sizes
        self.sizes = positions and [inputs[i] for i in positions]
        # The gradients that one node has computed for another, by backward pass and receiving node.
        self.shared_gradients: dict[tuple[int, NodeSpec], dict[int, Tensor]] = {}

    def held(self) -> list[saving.HeldInput] | None:
        """The call's inputs, each with its autograd history if that is still alive."""
        held = self.inputs and [*self.inputs]
        for i, history in self.histories.items():
            if held and (x := history()) is not None:
                held[i] = x, *held[i][1:]
        return held

    def shape(self, position: int) -> tuple[int, ...]:
        """The shape of one input."""
        return self.owner.forward.parameters.shape(position, self.sizes)


def is_computed_from(node: Any, number: int, x: Tensor) -> bool:
    """Whether `node` is a compiled call's, which computed that output from its other result `x`."""
    call = getattr(node, "call", None)
    if not isinstance(call, RecordedCall):
        return False
    pairs = zip(call.owner.result_dependences.values(), call.intermediates, strict=False)
    return any(result() is x and node.node.results[number] in others for others, result in pairs)


def run_and_record(
    owner: Differentiable, inputs: Sequence[Any], monitor: Monitor | None = None
) -> list[Tensor]:
    """Run forward, and return the function's results with their autograd history."""
    if not owner.wrt:  # autograd has nothing to follow
        return owner.forward(inputs, owner.result_count)
    was_enabled = torch.is_grad_enabled()
    try:
        torch_autograd.SET_GRAD_ENABLED(False)  # a `with` would take ten times as long
        results = owner.forward(inputs, owner.result_count)
        if not owner.linearized:
            return results[: owner.result_count]
        wiring = owner.wirings.static
        if not wiring:
            wiring = owner.wirings.select(inputs, results[owner.result_count : len(owner.tracked)])
        torch_autograd.SET_GRAD_ENABLED(True)  # the function may turn gradients on itself
        return _record(owner, wiring, inputs, results, monitor)
    finally:
        torch_autograd.SET_GRAD_ENABLED(was_enabled)


def _record(
    owner: Differentiable,
    wiring: Wiring,
    inputs: Sequence[Any],
    results: list[Any],
    monitor: Monitor | None,
) -> list[Tensor]:
    """Give the function's own results their autograd history. `results` are all of forward's."""
    outputs, residuals = results[: owner.result_count], results[len(owner.tracked) :]
    for j, i in wiring.unchanged:
        outputs[j] = inputs[i]
    if not wiring.tracked:
        return outputs
    call = RecordedCall(owner, wiring, inputs, monitor)
    nodes, dropped = call.nodes, wiring.dropped
    for node in nodes:
        if not node.has_all_results:
            dropped = [*dropped, *node.inputs]
    if dropped and owner.read_by_custom_backward:
        dropped = [i for i in dropped if i not in owner.read_by_custom_backward]
    call.inputs = saving.hold(inputs, residuals, dropped)
    if owner.volatile_residuals:
        saving.copy_volatile(residuals, owner.volatile_residuals)
    if owner.copies_results:
        saving.copy_results(residuals, owner.result_residuals)
    if len(nodes) == 1:
        (node,) = nodes
        values = [*map(outputs.__getitem__, node.results)]
        # Autograd gives the history to the very tensors that forward returns.
        _apply((call, node, values, residuals, ()), *map(inputs.__getitem__, node.inputs))
    else:
        _record_several(call, inputs, outputs, residuals)
    if owner.result_dependences:
        call.intermediates = [weakref.ref(outputs[j]) for j in owner.result_dependences]
    return outputs


def _record_several(
    call: RecordedCall, inputs: Sequence[Any], outputs: list[Tensor], residuals: list[Any]
) -> None:
    found = defaultdict(list)
    for node in call.nodes:
        values, saved, histories = [*map(outputs.__getitem__, node.results)], residuals, []
        if not node.has_all_results:
            values, saved = [*map(Tensor.detach, values)], _needed_by(node, call.owner, residuals)
            for i in node.inputs:
                histories.append(x := saving.with_history(inputs[i]))
                call.histories[i] = weakref.ref(x)
        _apply((call, node, values, saved, histories), *map(inputs.__getitem__, node.inputs))
        for j, y in zip(node.results, values, strict=True):
            found[j].append(y)
    for j, ys in found.items():
        outputs[j] = ys[0] if len(ys) == 1 else _join(*ys)


def _needed_by(node: NodeSpec, owner: Differentiable, residuals: Sequence[Any]) -> list[Any]:
    """The residuals that `node` reads. It may outlive the other nodes, so it keeps no more."""
    used = owner.backward_of(node.results, node.inputs).executable.parameters.used
    return [x if k in used else None for k, x in enumerate(residuals)]


class _Joined(torch.autograd.Function):
    """Merges the copies of one result that several nodes return. Each node gets its gradient."""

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
        ctx.call, ctx.node, outputs, residuals, ctx.histories = made
        ctx.materialize_grads = False
        ctx.saved = saving.SavedResiduals(ctx, residuals, made[0].owner)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # as compiled autograd does
            return _untraced_backward(ctx, *cotangents)
        call, node = ctx.call, ctx.node
        if len(call.nodes) == 1:
            gradients = _pull_back(ctx, call, node, cotangents)
        else:
            gradients = _pull_back_one_of_several(ctx, call, node, cotangents)
        return None, *map(gradients.get, node.inputs)


_untraced_backward = torch_dynamo.outside_dynamo(TritongradFunction.backward)
_apply, _join = map(torch_autograd.native_apply, (TritongradFunction, _Joined))


def _pull_back_one_of_several(
    ctx: Any, call: RecordedCall, node: NodeSpec, cotangents: Sequence[Any]
) -> dict[int, Tensor]:
    """Backward, for a call with several nodes.

    The node with all the results usually runs first, and computes the others' gradients too. A node
    that runs before it, or without it, computes its own.
    """
    number = torch_autograd.backward_pass_id()
    if (gradients := call.shared_gradients.pop((number, node), None)) is None:
        gradients = _pull_back(ctx, call, node, cotangents)
    if not torch_autograd.backward_retains_graph():
        ctx.histories = ()
    for other in call.nodes[:-1] if node.has_all_results and number >= 0 else ():
        call.shared_gradients[number, other] = {
            i: gradients[i] for i in other.inputs if i in gradients
        }
        torch_autograd.after_backward(
            functools.partial(call.shared_gradients.pop, (number, other), None)
        )
    return gradients


def _pull_back(
    ctx: Any, call: RecordedCall, node: NodeSpec, cotangents: Sequence[Any]
) -> dict[int, Tensor]:
    """Run backward from the results that have a cotangent. Returns gradients by input position."""
    owner = call.owner
    given, seeds = node.results, [g for g in cotangents if g is not None]
    if not seeds:
        return {}
    if len(seeds) < len(given):
        given = tuple([j for j, g in zip(given, cotangents, strict=True) if g is not None])
    if call.intermediates:
        _warn_of_hooks(call, given)
    if monitor := call.monitor:
        if len(vars(ctx)) > len(NODE_ATTRIBUTES):
            monitor.reject_attributes(vars(ctx))
        if (label := monitor.change()) is not None:
            return monitor.revised(call, node, cotangents, label)
    backward = owner.backward_of(given, None if node.has_all_results else node.inputs)
    if len(backward.seeded) < len(seeds):
        seeds = [seeds[n] for n in backward.seeded]
    residuals = ctx.saved.unpack(ctx, backward, owner, call.inputs)
    gradients = dict(zip(backward.computed, _run(call, backward, residuals, seeds), strict=False))
    for i in backward.zero:
        dtype = owner.function.params[i].dtype
        gradients[i] = torch.zeros(call.shape(i), dtype=dtype, device=owner.compiler.device)
        gradients[i] = gradients[i].to_sparse(1) if i in owner.sparse else gradients[i]
    if len(given) < len(call.wiring.tracked) or not call.wiring.sends_all:
        gradients = call.wiring.only_reached(gradients, given)
    if monitor and torch.is_grad_enabled():
        monitor.raise_after_change(gradients.values(), monitor.change)
    if not torch_autograd.backward_retains_graph():
        ctx.saved.free(residuals, backward)
        if node.has_all_results and backward.kept is None:
            call.inputs = None
    return gradients


def _warn_of_hooks(call: RecordedCall, given: Sequence[int]) -> None:
    """Warn if a hook on one result misses the gradient that other results send through it."""
    dependences = call.owner.result_dependences.items()
    for (j, others), result in zip(dependences, call.intermediates, strict=True):
        y = result()
        is_watched = y is not None and torch_autograd.has_gradient_hooks(y)
        if is_watched and j in call.wiring.tracked and not others.isdisjoint(given):
            op = call.owner.function.results[j].op
            location = op.location if op else None
            cause = (
                "this result has a hook or retain_grad(), which does not see the gradient of the "
                "other results that the compiled call computes from it"
            )
            remedy = "Compute those outside the compiled function."
            warnings.warn(source.describe(location, cause, remedy), stacklevel=1)


def _run(
    call: RecordedCall, backward: Backward, residuals: list[Any], seeds: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Run `backward`. For `create_graph=True` or a transform, run a differentiable form of it."""
    owner = call.owner
    if batches.any_batched(seeds):
        return batches.one_by_one(functools.partial(_run, call, backward, residuals), seeds)
    is_transformed = torch_transforms.under_transform()
    if not is_transformed and not torch.is_grad_enabled():
        return owner.assemble(backward, [*residuals, *seeds], call.shape)
    if not backward.computed:
        return []
    assert owner.linearized
    seeds = [*map(plain, seeds)]
    sizes = measured(seeds, owner.linearized.data_dependent_axes(backward.function))
    args = [*saving.unchanged(call.held()), *sizes, *seeds]
    if is_transformed:  # such as a vmap over cotangents
        device = owner.compiler.device
        args = [torch.full((), x, device=device) if isinstance(x, int) else x for x in args]
        return owner.transformable(backward.function)(args)
    tracked = (i for i, x in enumerate(args) if getattr(x, "requires_grad", False))
    again = owner.higher_order(backward.function, tuple(tracked))
    return run_and_record(again, again.forward.parameters.conformed(args))

"""Capture of `tritongrad.gradients`, as a `gradients` op.

The op only records the request. The pass `expand_gradients` later replaces it by the code that
computes the gradients.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Loop, Op, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import DEFAULT_GROUP, Request, gradient_edges
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.types import is_differentiable


def capture(
    tracer: Tracer,
    ys: Sequence[Tensor],
    seeds: Sequence[Tensor],
    xs: Sequence[Tensor],
    stops: Sequence[Tensor],
    group: int,
    weights_first: bool,
) -> list[Tensor | None]:
    if tracer.custom_functions and not all(x.requires_grad for x in xs):
        cause = "an autograd.Function's backward is known only for inputs that require grad"
        raise CaptureError(cause, "Call .requires_grad_() on xs before computing ys.")

    wrt, ends = named_values(tracer, xs), named_values(tracer, stops)
    request = Request([tracer.alias(y).read() for y in ys], [*map(tracer.read, seeds)], wrt, ends)
    return answer(tracer, request, [x.device for x in xs], group, weights_first)


def named_values(tracer: Tracer, tensors: Iterable[Tensor]) -> list[Value]:
    """The values by which a request names `tensors`."""
    aliases = [*map(tracer.alias, tensors)]
    if any(alias.is_stale for alias in aliases):
        cause = "gradients cannot name a view of a tensor that has since been written in place"
        raise CaptureError(cause, "Take the view after the write.")
    return [alias.read() for alias in aliases]


def answer(
    tracer: Tracer,
    request: Request,
    devices: Sequence[torch.device],
    group: int = DEFAULT_GROUP,
    weights_first: bool = True,
) -> list[Tensor | None]:
    """Emit `request`, and return each gradient, or None. They have a history if grad mode is on."""
    reached = request.reached()
    found = [i for i, x in enumerate(request.wrt) if x in reached and is_differentiable(x.dtype)]
    results: list[Tensor | None] = [None] * len(devices)
    if found:
        values = request._replace(wrt=[request.wrt[i] for i in found]).emit(group, weights_first)
        for i, value in zip(found, values, strict=True):
            results[i] = tracer.wrap(as_recorded(value), devices[i])
    return results


def as_recorded(value: Value) -> Value:
    """`value` as the result of an op: under `no_grad`, no gradient flows back through it."""
    return value if torch.is_grad_enabled() else build.stop_gradient(value, reverse_only=True)


def refuse_across_iterations(ops: Sequence[Op]) -> None:
    """Refuse a request in a loop whose answer would need the loop's earlier iterations.

    That is so when it asks for the gradient by an outer tensor on which the carries or xs depend.
    """
    for loop in (op for op in walk(ops) if isinstance(op, Loop)):
        for op in (op for op in walk(loop.body.ops) if op.name == "gradients"):
            request = Request.of(op)
            varying = dataflow.dependents(ops, set(request.wrt) - defined_in(loop), gradient_edges)
            if varying & request.reached() & set(loop.body.params) - set(request.stops):
                raise CaptureError(
                    "in a loop, gradients cannot follow an outer tensor through the carries or xs",
                    "Pass the carries as stop_grads, or ask for the gradient after the loop.",
                    op.location,
                )

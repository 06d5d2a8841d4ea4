"""Captures `torch.autograd.grad` as a `gradients` op.

    Python                                      IR
    (g,) = torch.autograd.grad(y, x)            %one = constant 1
                                                %d = gradients %y, %one, %x
                                                %g = stop_gradient %d       unless `create_graph`

The op follows the IR's edges from `y` back to the value of `x`. `hidden_paths.py` checks at the end
of capture that eager's graph has no others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.inner_gradients import effects, hidden_paths
from tritongrad.frontend.phis import questions
from tritongrad.frontend.regions import gradient_requests
from tritongrad.frontend.trace.aliasing import before_unrecorded_writes
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Value
from tritongrad.ir.analysis.derivatives import Request


def grad(
    tracer: Tracer,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,  # no graph is ever freed, so `retain_graph` changes nothing
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, with the arguments as a function mode gets them."""
    if is_grads_batched:
        raise CaptureError("is_grads_batched=True cannot be compiled", "Loop over the batch.")
    with torch.set_grad_enabled(create_graph):
        seeds = [*map(tracer.read, _seeds(outputs, grad_outputs))]
        _require_history(outputs, inputs)
        wrt = [before_unrecorded_writes(x) for x in _values_to_ask_by(tracer, inputs)]
        request = Request([tracer.alias(y).read() for y in outputs], seeds, wrt)
        hidden_paths.note(tracer, request)
        reached = request.reached()
        if not allow_unused and not reached.issuperset(wrt):
            _raise_unused(tracer, request, reached)
        if allow_unused and not materialize_grads:
            hidden_paths.require_known_use(tracer, request)
        found = gradient_requests.answer(tracer, request, [x.device for x in inputs])
        return tuple(
            torch.zeros_like(x) if g is None and materialize_grads else g
            for x, g in zip(inputs, found, strict=True)
        )


def _seeds(outputs: Sequence[Tensor], given: Any) -> list[Tensor]:
    """The cotangent of each output. The errors are those that torch raises."""
    given = [given] if isinstance(given, Tensor) else given or [None] * len(outputs)
    if len(given) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(given)} gradients")
    seeds = []
    for i, (y, seed) in enumerate(zip(outputs, given, strict=True)):
        if seed is None and y.requires_grad and (y.numel() != 1 or y.is_complex()):
            kind = "real scalar" if y.numel() == 1 else "scalar"
            raise RuntimeError(f"grad can be implicitly created only for {kind} outputs")
        if seed is not None and seed.shape != y.shape:
            raise RuntimeError(
                f"Mismatch in shape: grad_output[{i}] has a shape of {seed.shape} "
                f"and output[{i}] has a shape of {y.shape}."
            )
        seeds.append(torch.ones_like(y) if seed is None else seed.to(y.dtype))
    return seeds


def _require_history(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for i, y in enumerate(outputs):
        if not y.requires_grad:
            raise RuntimeError(
                f"element {i} of tensors does not require grad and does not have a grad_fn"
            )
    if not all(x.requires_grad for x in inputs):
        raise RuntimeError("One of the differentiated Tensors does not require grad")


def _values_to_ask_by(tracer: Tracer, inputs: Iterable[Tensor]) -> list[Value]:
    for origin in (origin for x in inputs for origin in questions.origins(tracer, x)[0]):
        sites = tracer.phis.items.get(id(origin), tracer.autograd.pieces.get(id(origin)))
        if sites is not None:
            cause = "a gradient is taken by an item of a list that a compiled loop builds or reads"
            refuse(cause, "Take it by a clone of the item, before computing from that.", sites)
    return gradient_requests.named_values(tracer, inputs)


def _raise_unused(tracer: Tracer, request: Request, reached: set[Value]) -> NoReturn:
    """Raise eager's error, unless eager may know a path that the IR does not show yet."""
    position, x = next((i, x) for i, x in enumerate(request.wrt) if x not in reached)
    if phis := [tracer.phis.by_value[v] for v in (x, *reached) if v in tracer.phis.by_value]:
        refuse(
            "this gradient has no path but through an earlier iteration, a loop or a branch",
            "Take it by a tensor that the outputs are computed from, or pass allow_unused=True.",
            questions.to_unroll(phis),
        )
    if question := effects.history_question(tracer, x, reached, None):
        with tracer.paused():
            question.check([traced.real for traced in tracer.inputs.values()])
    raise RuntimeError(
        f"The differentiated Tensor at index {position} appears to not have been used in the "
        "graph. Set allow_unused=True if this is the desired behavior."
    )

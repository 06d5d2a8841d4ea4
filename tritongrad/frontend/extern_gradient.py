"""The gradient of an `extern`: torch's own rule for that one operator, traced into IR.

It is traced only when asked for, so the rule's own externs can be differentiated in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.dispatch import DispatchCapture
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Function, Op, Value, build, extern, flow
from tritongrad.ir.extern import Pullback

# Autograd's engine needs a real GPU even for fake CUDA tensors.
_CPU = torch.device("cpu")


class _BackwardCapture(DispatchCapture):
    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Autograd detaches the outputs that it saves. That must not cut a higher derivative.
        is_detach = func is torch.ops.aten.detach.default
        return super().dispatch(torch.ops.aten.alias.default if is_detach else func, args, kwargs)


def pullback(op: Op, active: Sequence[int]) -> list[Pullback]:
    tracer = Tracer()
    tracer.pinned_location, tracer.sizes.least = op.location, 2
    operands = [Value(x.type) for x in op.operands]
    results = [Value(x.type) for x in op.results]
    with (
        torch_internals.without_modes(),
        torch_internals.without_autocast(),
        torch_internals.quiet_fake_tensors(),
        torch.inference_mode(False),
        # Packing runs under no_grad, which would cut the saved value from higher derivatives.
        torch_internals.own_autograd(pack=torch.enable_grad()(Tensor.detach)),
        tracer.activate(),
        _BackwardCapture(tracer),
        build.block() as ops,
    ):
        with torch.no_grad():
            xs = [tracer.wrap(x, _CPU) for x in operands]
        wrt = [xs[i].requires_grad_() for i in active]
        try:
            with torch.enable_grad():
                traced = list(_trace(tracer, op, xs, wrt, results))
        except RuntimeError as error:
            cause = f"torch's gradient of {op.attrs['target']} cannot be traced"
            raise CaptureError(
                cause, "Detach its inputs, or call it outside.", op.location
            ) from error
    pullbacks = []
    for output, cotangent, found in traced:
        if gradients := {i: g for i, g in zip(active, found, strict=True) if g}:
            needed = flow.producers(ops, gradients.values())  # not the call: its results are given
            function = Function([*operands, *results, cotangent], needed, [*gradients.values()])
            pullbacks.append(Pullback(function, list(gradients), output))
    return pullbacks


def _trace(
    tracer: Tracer, op: Op, xs: list[Tensor], wrt: list[Tensor], results: list[Value]
) -> Iterator[tuple[int, Value, list[Value | None]]]:
    """For each differentiable result: its position, a cotangent, and the gradients of that."""
    args, kwargs = extern.arguments(op, xs, _CPU)
    ys = extern.tensors(extern.operator(op)(*args, **kwargs))
    for y, result in zip(ys, results, strict=True):
        if tracer.alias(y).is_view:
            tracer.bind(y, result)
        else:  # also reaches the alias of `y` that autograd saved
            tracer.alias(y).storage.value = result
    for i, y in enumerate(ys):
        if y.requires_grad:
            seed = tracer.wrap(cotangent := Value(results[i].type), _CPU)
            found = torch.autograd.grad(y, wrt, seed, create_graph=True, allow_unused=True)
            yield i, cotangent, [None if g is None else tracer.read(g) for g in found]

"""The gradient of an `extern`: torch's own rule for that one operator, traced into IR.

It is traced only when asked for, so the rule's own externs can be differentiated in turn.
It is traced on the program's device, because an operator's side results and its backward operators
can differ from one device to another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import blame, torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.dispatch import DispatchCapture
from tritongrad.frontend.lowering import FORMULAS
from tritongrad.frontend.lowering.attention import FusedAttention
from tritongrad.frontend.tracer import Tracer, type_of
from tritongrad.ir import Function, Op, Value, build, extern, flow
from tritongrad.ir.extern import Pullback

_CPU = torch.device("cpu")


class _BackwardCapture(DispatchCapture):
    def __init__(self, tracer: Tracer, seed: Value | None) -> None:
        super().__init__(tracer)
        self.seed = seed

    def extern_seed(self) -> Value:
        """The gradient of a random operator must see the same draws as the operator did."""
        return self.seed or super().extern_seed()

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Autograd detaches the outputs that it saves. That must not cut a higher derivative.
        is_detach = func is torch.ops.aten.detach.default
        return super().dispatch(torch.ops.aten.alias.default if is_detach else func, args, kwargs)


def pullback(op: Op, active: Sequence[int], device: torch.device = _CPU) -> list[Pullback]:
    if op.attrs["target"] in FORMULAS:  # the same on any device, but it needs autograd's engine
        return _pullback(op, active, _CPU)
    try:
        return _pullback(op, active, device)
    except CaptureError:
        if device.type != "cuda" or torch.cuda.is_available():
            raise
    # Torch runs an operator that has no fake kernel, which takes a GPU. Without one the program is
    # only being planned, and the CPU's gradient will do for that.
    return _pullback(op, active, _CPU)


def _pullback(op: Op, active: Sequence[int], device: torch.device) -> list[Pullback]:
    tracer = Tracer()
    tracer.custom_functions.add(FusedAttention)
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
        _BackwardCapture(tracer, operands[-1] if "seed" in op.attrs else None),
        build.block() as ops,
    ):
        with torch.no_grad():
            xs = [tracer.wrap(x, device) for x in operands]
        wrt = [xs[i].requires_grad_() for i in active]
        try:
            with torch.enable_grad():
                traced = list(_trace(tracer, op, xs, wrt, results, device))
        except RuntimeError as error:
            if blame.is_ours(error):
                raise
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
    tracer: Tracer,
    op: Op,
    xs: list[Tensor],
    wrt: list[Tensor],
    results: list[Value],
    device: torch.device,
) -> Iterator[tuple[int, Value, list[Value | None]]]:
    """For each differentiable result: its position, a cotangent, and the gradients of that."""
    args, kwargs = extern.arguments(op, xs, device)
    target = op.attrs["target"]
    ys = extern.tensors((FORMULAS.get(target) or extern.operator(op))(*args, **kwargs))
    if [*map(type_of, ys)] != [x.type for x in results]:
        raise RuntimeError(f"{target} gives other results on {device}, where the function runs")
    for y, result in zip(ys, results, strict=True):
        if tracer.alias(y).is_view:
            tracer.bind(y, result)
        else:  # also reaches the alias of `y` that autograd saved
            tracer.alias(y).storage.value = result
    for i, y in enumerate(ys):
        if y.requires_grad:
            seed = tracer.wrap(cotangent := Value(results[i].type), device)
            found: Sequence[Tensor | None]
            if device == _CPU:
                found = torch.autograd.grad(y, wrt, seed, create_graph=True, allow_unused=True)
            else:
                found = torch_internals.gradients_of_one_node(y, wrt, seed)
            yield i, cotangent, [None if g is None else tracer.read(g) for g in found]

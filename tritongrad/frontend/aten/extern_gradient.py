"""Gets the gradient of an `extern` by tracing torch's own backward for that one operator.

    extern:     %y = extern aten.convolution(%x, %w)
    pullback:   (%x, %w, %y, %dy) -> extern aten.convolution_backward(%dy, %x, %w)

A pullback is traced only when autodiff asks for it, so the externs in it can be differentiated in
turn, to any order. It is traced on the program's device, because an operator's side results and its
backward operators can differ between devices.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import blame
from tritongrad.compat.torch import torch_autograd, torch_fakes, torch_modes
from tritongrad.errors import CaptureError
from tritongrad.frontend.aten import cudnn_layers
from tritongrad.frontend.aten.dispatch import DispatchCapture
from tritongrad.frontend.aten.rules import FORMULAS
from tritongrad.frontend.aten.rules.attention import FusedAttention
from tritongrad.frontend.aten.rules.cells import Cell
from tritongrad.frontend.trace.tracer import Tracer, type_of
from tritongrad.ir import Function, Op, Value, build, extern
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.extern import Pullback
from tritongrad.ir.types import PREDICATE

_CPU = torch.device("cpu")


class _BackwardCapture(DispatchCapture):
    """Captures the operator and its backward as autograd runs them."""

    def __init__(self, tracer: Tracer, seed: Value | None) -> None:
        super().__init__(tracer)
        self.seed = seed

    def extern_seed(self) -> Value:
        """The gradient of a random operator must see the same draws as the operator did."""
        return self.seed or super().extern_seed()

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch_autograd.is_anomaly_check(func):
            return self.tracer.wrap(build.constant(False, PREDICATE), _CPU)
        # Autograd detaches the outputs that it saves. That must not cut a higher derivative.
        is_detach = func is torch.ops.aten.detach.default
        return super().dispatch(torch.ops.aten.alias.default if is_detach else func, args, kwargs)


def pullback(op: Op, active: Sequence[int], device: torch.device = _CPU) -> list[Pullback]:
    """For each differentiable result of `op`, a function from its cotangent to the gradients.

    `active` are the positions of the operands that need a gradient.
    """
    if op.attrs["target"] in cudnn_layers.TARGETS:
        return [cudnn_layers.pullback(op, active, functools.partial(_emit_cell, op))]
    # A formula is the same on any device, and needs autograd's CPU engine.
    if op.attrs["target"] in FORMULAS:
        return _pullback(op, active, _CPU)
    try:
        return _pullback(op, active, device)
    except CaptureError:
        if device.type != "cuda" or torch.cuda.is_available():
            raise
    # An operator with no fake kernel is run for real, which needs a GPU. Without one the program
    # can only be inspected, not run, and the CPU's gradient is good enough for that.
    return _pullback(op, active, _CPU)


@contextlib.contextmanager
def _tracing(op: Op) -> Iterator[Tracer]:
    """Torch calls in the block, on tensors that the tracer wraps, emit IR."""
    tracer = Tracer()
    tracer.custom_functions.add(FusedAttention)
    tracer.pinned_location, tracer.sizes.min_data_dependent = op.location, 2
    with (
        torch_modes.without_modes(),
        torch_modes.without_autocast(),
        torch_fakes.quiet_fake_tensors(),
        torch.inference_mode(False),
        # Packing runs under no_grad, which would cut the saved value from higher derivatives.
        torch_autograd.own_autograd(pack=torch.enable_grad()(Tensor.detach)),
        tracer.activate(),
    ):
        yield tracer


def _emit_cell(op: Op, cell: Cell, x: Value, h: Value, state: Sequence[Value]) -> list[Value]:
    with _tracing(op) as tracer, DispatchCapture(tracer), torch.enable_grad():
        first, second, *others = (tracer.wrap(value, _CPU) for value in (x, h, *state))
        return [*map(tracer.read, cell(first, second, others))]


def _pullback(op: Op, active: Sequence[int], device: torch.device) -> list[Pullback]:
    operands = [Value(x.type) for x in op.operands]
    results = [Value(x.type) for x in op.results]
    with (
        _tracing(op) as tracer,
        _BackwardCapture(tracer, operands[-1] if extern.is_random(op) else None),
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
            # this leaves out the forward call, whose results are parameters
            needed = dataflow.producers(ops, gradients.values())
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
    """Yield, for each differentiable result: its position, a cotangent, and the gradients."""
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
                found = torch_autograd.gradients_of_one_node(y, wrt, seed)
            yield i, cotangent, [None if g is None else tracer.read(g) for g in found]

"""`gradients`: derivatives as values, in the middle of a function."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_dynamo import outside_dynamo
from tritongrad.errors import InputError, OptionError
from tritongrad.frontend.regions import gradient_requests
from tritongrad.frontend.regions.structure_checks import describe
from tritongrad.frontend.trace.tracer import current
from tritongrad.options import rejects_unknown_options

Tensors = Tensor | Sequence[Tensor]


@outside_dynamo
@rejects_unknown_options
def gradients(
    ys: Tensors,
    xs: Tensors,
    grad_ys: Tensor | Sequence[Tensor | None] | None = None,
    *,
    stop_grads: Tensors = (),
    group_aggregations: int = 8,
    custom_matmul_grad: bool = True,
) -> list[Tensor | None]:
    """The gradient of the sum of `ys` by each of `xs`, or None where no `y` depends on it.

    The results can be differentiated again.

    Args:
        xs: inputs or intermediate values. Run eagerly, they must require grad.
        grad_ys: a weight for each of `ys`. None stands for ones.
        stop_grads: values that no gradient flows through.
        group_aggregations: how many contributions to one gradient are summed at a time, 1 to 8.
        custom_matmul_grad: compute a matmul's weight gradient before its input's.
    """
    if type(group_aggregations) is not int or not 1 <= group_aggregations <= 8:
        raise OptionError(
            f"group_aggregations is {group_aggregations!r}", "Pass an int from 1 to 8."
        )
    outputs, inputs, stops = (
        _tensors("ys", ys),
        _tensors("xs", xs),
        _tensors("stop_grads", stop_grads),
    )
    seeds = _seeds(outputs, grad_ys)
    if tracer := current():
        with tracer.at_user_line():
            return gradient_requests.capture(
                tracer, outputs, seeds, inputs, stops, group_aggregations, custom_matmul_grad
            )
    return _eager(outputs, seeds, inputs, stops)


def _tensors(name: str, given: Any) -> list[Tensor]:
    tensors = list(given) if isinstance(given, Sequence) else [given]
    for item in tensors:
        if not isinstance(item, Tensor):
            raise InputError(
                f"gradients got {describe(item)} in {name}", "Pass a tensor, or a list of them."
            )
    return tensors


def _seeds(ys: Sequence[Tensor], grad_ys: Any) -> list[Tensor]:
    grad_ys = [None] * len(ys) if grad_ys is None else grad_ys
    given = grad_ys if isinstance(grad_ys, Sequence) else [grad_ys]
    if len(given) != len(ys):
        raise InputError(
            f"gradients got {len(given)} grad_ys for {len(ys)} ys", "Pass one for each, or None."
        )
    for i, (y, seed) in enumerate(zip(ys, given, strict=True)):
        if seed is not None and (not isinstance(seed, Tensor) or seed.shape != y.shape):
            cause = f"gradients got {describe(seed)} as grad_ys[{i}], but ys[{i}] is {describe(y)}"
            raise InputError(cause, "Give both one shape.")
    return [
        torch.ones_like(y) if seed is None else seed.to(y.dtype)
        for y, seed in zip(ys, given, strict=True)
    ]


def _eager(
    ys: Sequence[Tensor], seeds: Sequence[Tensor], xs: Sequence[Tensor], stops: Sequence[Tensor]
) -> list[Tensor | None]:
    for i, x in enumerate(xs):
        if x.is_floating_point() and not x.requires_grad:
            cause = f"gradients runs eagerly here, and xs[{i}] does not require grad"
            raise InputError(cause, "Call .requires_grad_() on it before computing ys.")
    live, wrt = [i for i, y in enumerate(ys) if y.requires_grad], [x for x in xs if x.requires_grad]
    if not live or not wrt:
        return [None] * len(xs)
    with contextlib.ExitStack() as hooks:
        for stop in stops:
            if stop.grad_fn:
                hooks.enter_context(
                    stop.grad_fn.register_prehook(functools.partial(_drop, stop.output_nr))
                )
        found = iter(
            torch.autograd.grad(
                [ys[i] for i in live],
                wrt,
                [seeds[i] for i in live],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
    return [next(found) if x.requires_grad else None for x in xs]


def _drop(position: int, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if i == position else gradient for i, gradient in enumerate(incoming))

"""Captures a `torch.autograd.Function`, with its own backward.

y = Clip.apply(x)           %value = ...forward's ops...
                            %y = custom_gradient %value, %x { (%y, %dy) ...backward's ops... }
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_patches
from tritongrad.compat.torch.torch_autograd import FunctionBase
from tritongrad.frontend.custom_gradients.backward_reads import Recorder
from tritongrad.frontend.custom_gradients.custom_backward import (
    PROBE,
    Application,
    Context,
    backward_of,
    call_program,
    nesting,
)
from tritongrad.frontend.events import recording as events
from tritongrad.frontend.python.objects import attributes
from tritongrad.frontend.trace.tracer import Tracer, current
from tritongrad.ir import Value, build
from tritongrad.ir.types import is_differentiable


def intercepted() -> contextlib.AbstractContextManager[None]:
    """Capture each `autograd.Function` that this thread applies inside the block."""
    return torch_patches.apply_diverted(_captured_forward)


def _captured_forward(cls: Any, is_grad_enabled: bool) -> Callable[..., Any] | None:
    if (tracer := current()) and tracer.is_recording:
        return functools.partial(_forward, tracer, cls, is_grad_enabled)
    return None


def _forward(tracer: Tracer, cls: Any, is_grad_enabled: bool, *args: Any) -> Any:
    """Runs in the place of `cls.forward`. Its results already carry the custom gradient."""
    tracer.custom_functions.add(cls)
    for name in ("forward", "setup_context", "jvp"):
        attributes.lookup(cls, name)  # for the guards
    takes_context = cls.setup_context is FunctionBase.setup_context
    ctx = Context()
    with tracer.at_user_line(), torch.set_grad_enabled(is_grad_enabled):
        outputs = _capture(tracer, cls, ctx, args[takes_context:])
    if takes_context and ctx.dirty_tensors:
        args[0].mark_dirty(*ctx.dirty_tensors)
    return outputs


def _among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _capture(tracer: Tracer, cls: Any, ctx: Context, args: Sequence[Any]) -> Any:
    ctx.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    inputs = {i: tracer.read(x) for i, x in enumerate(args) if ctx.needs_input_grad[i]}
    with torch.no_grad():
        if cls.setup_context is FunctionBase.setup_context:
            returned = call_program(tracer, cls.forward, ctx, *args)
        else:
            returned = call_program(tracer, cls.forward, *args)
            call_program(tracer, cls.setup_context, ctx, tuple(args), returned)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    tracked = [
        i
        for i, y in enumerate(outputs)
        if isinstance(y, Tensor)
        and is_differentiable(y.dtype)
        and not _among(y, ctx.non_differentiable)
    ]
    if not inputs or not tracked or not torch.is_grad_enabled():
        return returned

    rule = backward_of(cls)
    applied = Application(tracer, cls.__name__, rule, ctx, inputs, tuple(outputs), tracked)
    values = [tracer.read(outputs[i]) for i in tracked]
    values += [build.zeros(PROBE) for _ in range(applied.probe_count)]
    # A nested `apply` is recorded as part of the outer one.
    recorder: Recorder | None = None if nesting() else tracer.backward_reads
    with events.allowed(tracer, False):
        with recorder.recording(applied, cls) if recorder else contextlib.nullcontext() as site:
            regions = [applied.backward()]
        needs_tangents = tracer.tracks_all or tracer.autograd.forward_levels
        if needs_tangents and cls.jvp is not FunctionBase.jvp:
            regions.append(applied.jvp(cls.jvp, args))
    operands = [*values, *inputs.values()]
    results = build.emit("custom_gradient", operands, applied.result_types, applied.attrs, regions)
    if recorder and site:
        recorder.sites[results[0]] = site, applied
    for i, result in applied.differentiable_outputs(results).items():
        if _among(outputs[i], ctx.dirty_tensors):
            tracer.write(outputs[i], result)
        else:
            outputs[i] = tracer.wrap(result, outputs[i].device)
    _note_reads(applied, outputs, results)
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _note_reads(applied: Application, outputs: Sequence[Any], results: Sequence[Value]) -> None:
    """Record what backward reads. It was traced on the current values, so later writes matter."""
    tracer, saved = applied.tracer, applied.saved
    renamed = {
        tracer.storage(applied.outputs[i]): tracer.storage(outputs[i]) for i in applied.tracked
    }
    for storage in saved | applied.read:
        tracer.saved.note_read(renamed.get(storage, storage), results, storage in saved)

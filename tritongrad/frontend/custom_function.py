"""A `torch.autograd.Function` keeps its own backward, as the region of a `custom_gradient`."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.custom_backward import (
    PROBE,
    Application,
    Context,
    backward_of,
    call_program,
    nesting,
)
from tritongrad.frontend.staging import attributes
from tritongrad.frontend.tracer import Tracer, current
from tritongrad.ir import Value, build
from tritongrad.ir.types import is_differentiable
from tritongrad.torch_internals import NODE_CLASS_ATTRIBUTE, FunctionBase, FunctionMeta

_patching = threading.RLock()


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    """Catch every `apply`, by the two attributes that it looks up on the class.

    `apply` itself is native code, and users bind it early: `spike = Spike.apply`.
    """
    with _patching, contextlib.ExitStack() as stack:
        if "__getattribute__" not in vars(FunctionMeta):
            FunctionMeta.__getattribute__ = _lookup  # type: ignore[method-assign]
            stack.callback(delattr, FunctionMeta, "__getattribute__")
        yield


def _lookup(cls: Any, name: str) -> Any:
    found, tracer = type.__getattribute__(cls, name), current()
    if tracer and tracer.is_recording:
        if name == NODE_CLASS_ATTRIBUTE:  # the first, while grad mode is still the caller's
            tracer.applying = cls, torch.is_grad_enabled()
        elif name == "forward" and tracer.applying and tracer.applying[0] is cls:
            (_, is_grad_enabled), tracer.applying = tracer.applying, None
            return functools.partial(_forward, tracer, cls, is_grad_enabled)
    return found


def _forward(tracer: Tracer, cls: Any, is_grad_enabled: bool, *args: Any) -> Any:
    """Stands in for `cls.forward`. What it returns carries the custom gradient already."""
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
    recorder = None if nesting() else tracer.backward_reads  # else it is part of the outer one
    with recorder.recording(applied, cls) if recorder else contextlib.nullcontext() as site:
        regions = [applied.backward()]
    if tracer.tracks_all and cls.jvp is not FunctionBase.jvp:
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
    """Backward has been traced with the values of now, so a later write must not reach them."""
    tracer, saved = applied.tracer, applied.saved
    renamed = {
        tracer.storage(applied.outputs[i]): tracer.storage(outputs[i]) for i in applied.tracked
    }
    for storage in saved | applied.read:
        tracer.saved.note_read(renamed.get(storage, storage), results, storage in saved)

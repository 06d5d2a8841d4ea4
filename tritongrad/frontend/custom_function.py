"""A `torch.autograd.Function` keeps its own backward, as the region of a `custom_gradient`."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.python_state import Snapshot
from tritongrad.frontend.tracer import Tracer, current, type_of
from tritongrad.ir import Op, Region, Value, build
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
    takes_context = cls.setup_context is FunctionBase.setup_context
    ctx = _Context()
    with tracer.at_user_line(), torch.set_grad_enabled(is_grad_enabled):
        outputs = _capture(tracer, cls, ctx, args[takes_context:])
    if takes_context and ctx.dirty_tensors:
        args[0].mark_dirty(*ctx.dirty_tensors)
    return outputs


class _Context(torch.autograd.function.FunctionCtx):
    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    saved_tensors: tuple[Tensor | None, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()


def _among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _capture(tracer: Tracer, cls: Any, ctx: _Context, args: Sequence[Any]) -> Any:
    ctx.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    inputs = {i: tracer.read(x) for i, x in enumerate(args) if ctx.needs_input_grad[i]}
    with torch.no_grad():
        if cls.setup_context is FunctionBase.setup_context:
            returned = tracer.callee(cls.forward)(ctx, *args)
        else:
            returned = tracer.callee(cls.forward)(*args)
            cls.setup_context(ctx, tuple(args), returned)
    if not inputs or not torch.is_grad_enabled():
        return returned

    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    tracked = [
        i
        for i, y in enumerate(outputs)
        if isinstance(y, Tensor)
        and is_differentiable(y.dtype)
        and not _among(y, ctx.non_differentiable)
    ]
    values = [tracer.read(outputs[i]) for i in tracked]
    rule = cls.backward if cls.vjp is FunctionBase.vjp else cls.vjp
    trace = functools.partial(_trace_backward, tracer, cls, ctx, rule, inputs, outputs, tracked)
    backward = None
    if not rule.__code__.co_qualname.startswith("once_differentiable"):
        with contextlib.suppress(RuntimeError):  # `out=`, say, is allowed only under no_grad
            backward = trace()
    with torch.no_grad():
        backward = backward or trace()
    types = [value.type for value in values]
    regions = [backward]
    if tracer.tracks_all and cls.jvp is not FunctionBase.jvp:
        regions.append(_trace_jvp(tracer, cls, ctx, args, inputs, outputs, tracked))
    operands = [*values, *inputs.values()]
    results = build.emit("custom_gradient", operands, types, {"function": cls.__name__}, regions)
    for i, result in zip(tracked, results, strict=True):
        if _among(outputs[i], ctx.dirty_tensors):
            tracer.write(outputs[i], result)
        else:
            outputs[i] = tracer.wrap(result, outputs[i].device)
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _trace_backward(
    tracer: Tracer,
    cls: Any,
    ctx: _Context,
    rule: Callable[..., Any],
    inputs: dict[int, Value],
    outputs: list[Any],
    tracked: list[int],
) -> Region:
    results, cotangents = ({i: Value(type_of(outputs[i])) for i in tracked} for _ in range(2))
    ops: list[Op] = []
    with tracer.region(ops) as scope:
        _restore(tracer, ctx, ctx.to_save, outputs, results)
        incoming = [
            tracer.wrap(cotangents.get(i) or build.zeros(type_of(y)), y.device)
            if isinstance(y, Tensor)
            else None
            for i, y in enumerate(outputs)
        ]
        before = Snapshot([("", rule), *vars(ctx).items()])
        returned = tracer.callee(rule)(ctx, *incoming)
        before.refuse_changes(f"{cls.__name__}.backward")
        returned = returned if isinstance(returned, tuple) else (returned,)
        expected = len(ctx.needs_input_grad)
        if len(returned) < expected or any(extra is not None for extra in returned[expected:]):
            counts = f"{len(returned)} gradients for {expected} inputs"
            cause = f"{cls.__name__}.backward returned {counts}"
            raise CaptureError(cause, "Return one for each input of forward, or None.")
        gradients = [_fit(tracer, cls, returned[i], x) for i, x in inputs.items()]
        if not torch.is_grad_enabled():
            reason = f"the backward of {cls.__name__} cannot be differentiated again"
            sources = [*cotangents.values(), *inputs.values()]
            gradients = [_refusing(gradient, sources, reason) for gradient in gradients]
    if scope.before:
        cause = f"{cls.__name__}.backward writes in place to a tensor that it did not make"
        raise CaptureError(cause, "Clone the tensor first.")
    return Region([*results.values(), *cotangents.values()], ops, gradients)


def _trace_jvp(
    tracer: Tracer,
    cls: Any,
    ctx: _Context,
    args: Sequence[Any],
    inputs: dict[int, Value],
    outputs: list[Any],
    tracked: list[int],
) -> Region:
    results = {i: Value(type_of(outputs[i])) for i in tracked}
    tangents = {i: Value(x.type) for i, x in inputs.items()}
    ops: list[Op] = []
    with tracer.region(ops):
        _restore(tracer, ctx, ctx.saved_for_forward, outputs, results)
        incoming = [
            tracer.wrap(tangents[i], x.device) if i in tangents else None
            for i, x in enumerate(args)
        ]
        returned = tracer.callee(cls.jvp)(ctx, *incoming)
        returned = returned if isinstance(returned, tuple) else (returned,)
        found = [_fit(tracer, cls, returned[i], result) for i, result in results.items()]
    return Region([*results.values(), *tangents.values()], ops, found)


def _restore(
    tracer: Tracer,
    ctx: _Context,
    saved: Sequence[Any],
    outputs: list[Any],
    results: dict[int, Value],
) -> None:
    """A saved output is differentiated again by the custom rule, so it is the op's own result."""
    own = {id(outputs[i]): tracer.wrap(x, outputs[i].device) for i, x in results.items()}
    ctx.saved_tensors = tuple(own.get(id(x), x) for x in saved)


def _refusing(gradient: Value, sources: Sequence[Value], reason: str) -> Value:
    """`gradient`, marked so that a derivative by any of `sources` is an error and not zero."""
    unknown = build.region(lambda *_: [build.zeros(x.type) for x in sources], [gradient.type] * 2)
    return build.emit(
        "custom_gradient", [gradient, *sources], [gradient.type], {"refuse": reason}, [unknown]
    )[0]


def _fit(tracer: Tracer, cls: Any, gradient: Tensor | None, x: Value) -> Value:
    """Bring a gradient to its input's type, as autograd does."""
    if gradient is None:
        return build.zeros(x.type)
    try:
        return tracer.read(gradient.sum_to_size(tracer.sizes.shape(x.shape)).to(x.dtype))
    except RuntimeError:
        cause = f"{cls.__name__}.backward returned {type_of(gradient)} for an input of {x.type}"
        raise CaptureError(cause, "Return a gradient of the input's shape.") from None

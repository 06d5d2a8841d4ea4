"""Traces the `backward` and `jvp` of a `torch.autograd.Function`, as autograd would call them.

Autograd calls `backward` outside autocast, and with gradients off unless it is to be differentiated
again. With `set_materialize_grads(False)` it passes None for an output that got no gradient. Only
the backward pass knows which those are, so each output has a *probe*, whose gradient is 1 if the
output has one:

    y, z, p, q = custom_gradient(...) { (..., dy, dz, dp, dq) -> cond(dp != 0) { ... } { ... } }
    y = custom_gradient(y; y, p) { g -> g, 1 }
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad import blame, source
from tritongrad.compat.torch import torch_autograd, torch_errors
from tritongrad.compat.torch.torch_autograd import FunctionBase
from tritongrad.compat.torch.torch_modes import without_autocast
from tritongrad.errors import CaptureError
from tritongrad.frontend.python.objects import attributes
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.trace import long_backwards
from tritongrad.frontend.trace.aliasing import Storage, unrecorded_write
from tritongrad.frontend.trace.tracer import Tracer, type_of
from tritongrad.ir import Op, Region, TensorType, Value, build
from tritongrad.ir.check_errors import ERRORS
from tritongrad.ir.nodes import walk

PROBE = TensorType(torch.float32)
_MOST_PROBES = 4  # backward is traced for each set of outputs that may have a gradient
_MOST_NESTED = 4  # a backward may apply its own Function, and so on without end

Gradients = Sequence[Value | None]


class Context(torch.autograd.function.FunctionCtx):
    """The `ctx` that the user's methods get during capture."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    saved_tensors: tuple[Tensor | None, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()

    @staticmethod
    def of(members: Mapping[str, Any]) -> Context:
        vars(ctx := Context()).update(members)
        return ctx

    def __reduce__(self) -> NoReturn:
        """Refuse to copy a `ctx` out of the call: changing the copy would not affect backward."""
        cause = "the function returns or stores the `ctx` of an autograd.Function"
        raise CaptureError(cause, "Share another object with backward, and keep that in `ctx`.")


class _BackwardRaises(CaptureError):
    """The user's backward has raised this error's `__cause__`."""


def raised_by_backward(error: CaptureError) -> BaseException | None:
    return error.__cause__ if isinstance(error, _BackwardRaises) else None


def call_program(tracer: Tracer, fn: Callable[..., Any], *args: Any) -> Any:
    """Call the user's `fn`. blame.py knows this frame, and blames the program for its errors."""
    return tracer.callee(fn)(*args)


def backward_of(cls: Any) -> Any:
    for name in ("backward", "vjp"):
        attributes.lookup(cls, name)  # for the guards
    return cls.backward if cls.vjp is FunctionBase.vjp else cls.vjp


def probed(y: Value, probe: Value) -> Value:
    """`y`, wrapped so that `probe` gets the gradient 1 whenever `y` gets a gradient."""
    region = build.region(lambda _, g: [g, build.constant(1.0, PROBE)], [y.type] * 2)
    return build.emit("custom_gradient", [y, y, probe], [y.type], regions=[region])[0]


@dataclass
class Application:
    """One `apply`, whose forward has run."""

    tracer: Tracer
    name: str  # of the class
    rule: Callable[..., Any]  # its backward
    ctx: Context
    inputs: Mapping[int, Value]  # those that need a gradient, by position
    outputs: Sequence[Any]
    tracked: Sequence[int]  # the outputs that are differentiable
    # What tracing `backward` has shown:
    read: set[Storage] = field(default_factory=set)  # the outer memory that it reads
    snapshots: list[Snapshot] = field(default_factory=list)  # of Python's state
    # the inputs for which it returns a gradient
    given_gradient: set[int] = field(default_factory=set)

    @property
    def probe_count(self) -> int:
        return 0 if self.ctx.materialize_grads or len(self.tracked) < 2 else len(self.tracked)

    @property
    def result_types(self) -> list[TensorType]:
        return [type_of(self.outputs[i]) for i in self.tracked] + [PROBE] * self.probe_count

    @property
    def saved(self) -> set[Storage]:
        """The memory whose version autograd checks."""
        return {self.tracer.storage(x) for x in self.ctx.to_save if x is not None}

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of the `custom_gradient` op, once `backward` has been traced."""
        ignored = tuple(n for n, i in enumerate(self.inputs) if i not in self.given_gradient)
        return {"function": self.name} | ({"ignored": ignored} if ignored else {})

    def differentiable_outputs(self, results: Sequence[Value]) -> dict[int, Value]:
        """The value of each differentiable output, by its position, given the op's `results`."""
        values, probes = results[: len(self.tracked)], results[len(self.tracked) :]
        return dict(
            zip(self.tracked, map(probed, values, probes) if probes else values, strict=True)
        )

    def backward(self) -> Region:
        if self.probe_count > _MOST_PROBES:
            cause = f"{self._name} may get None for any of {self.probe_count} outputs"
            raise CaptureError(cause, "Leave out ctx.set_materialize_grads(False).")
        count = len(self.result_types)

        def body(*params: Value) -> Sequence[Value]:
            results, cotangents = self.differentiable_outputs(params[:count]), params[count:]
            given = dict(zip(self.tracked, cotangents, strict=False))
            probes = dict(zip(self.tracked, cotangents[len(given) :], strict=False))
            return self._branch_on_probes(results, given, probes)

        with without_autocast():
            return build.region(body, self.result_types * 2)

    def jvp(self, rule: Callable[..., Any], args: Sequence[Any]) -> Region:
        tracer, ops = self.tracer, list[Op]()
        results = [*map(Value, self.result_types)]
        tangents = {i: Value(x.type) for i, x in self.inputs.items()}
        with tracer.region(ops):
            ctx = self._context(self.ctx.saved_for_forward, self.differentiable_outputs(results))
            incoming = [
                tracer.wrap(tangents[i], x.device) if i in tangents else None
                for i, x in enumerate(args)
            ]
            returned = call_program(tracer, rule, ctx, *incoming)
            returned = returned if isinstance(returned, tuple) else (returned,)
            picked = [returned[i] for i in self.tracked] + [None] * self.probe_count
            types = self.result_types
            found = _dense([*map(self._fit, picked, types)], types)
        return Region([*results, *tangents.values()], ops, found)

    @property
    def _name(self) -> str:
        return f"{self.name}.backward"

    def _branch_on_probes(
        self, results: dict[int, Value], cotangents: dict[int, Value], probes: dict[int, Value]
    ) -> Sequence[Value]:
        """Trace `backward` for each set of outputs that may have a gradient, under `cond`s."""
        if probes:
            (i, probe), *rest = probes.items()
            without = {j: g for j, g in cotangents.items() if j != i}
            return build.cond(
                build.equal(probe, 0),
                build.region(lambda: self._branch_on_probes(results, without, dict(rest))),
                build.region(lambda: self._branch_on_probes(results, cotangents, dict(rest))),
            )
        gradients: Gradients = [None] * len(self.inputs)
        try:
            gradients = self._gradients(results, cotangents) if cotangents else gradients
        except _BackwardRaises as error:
            if len(cotangents) == len(self.tracked):
                raise
            never = build.constant(False, TensorType(torch.bool))
            with build.at(error.location):
                kind = ERRORS.get(type(error.__cause__).__name__, RuntimeError)
                build.check(never, kind, f"{self._name} cannot take None for an unused output")
        self.given_gradient.update(i for i, g in zip(self.inputs, gradients, strict=True) if g)
        return _dense(gradients, [x.type for x in self.inputs.values()])

    def _gradients(self, results: dict[int, Value], cotangents: dict[int, Value]) -> Gradients:
        """Trace `backward` with grad mode off and on, since it may behave differently in each.

        The gradients take their values from the first trace, and their derivatives from the second.
        """
        with torch.no_grad():
            plain = self._trace(results, cotangents)
        if not (recorded := self._trace_recorded(results, cotangents)):
            build.insert(*plain.ops)
            reason = f"the backward of {self.name} cannot be differentiated again"
            sources = [*cotangents.values(), *self.inputs.values()]
            return [g and _refusing(g, sources, reason) for g in plain.gradients]
        build.insert(*recorded.ops)
        if plain.outline() == recorded.outline():
            return recorded.gradients
        build.insert(*plain.ops)  # the two traces differ
        pairs = zip(recorded.gradients, plain.gradients, strict=True)
        return [unrecorded_write(old, new) if old and new else new for old, new in pairs]

    def _trace_recorded(
        self, results: dict[int, Value], cotangents: dict[int, Value]
    ) -> _BackwardTrace | None:
        """Trace as under `create_graph=True`. None if that is not allowed, as with `out=`."""
        tracer, refusal = self.tracer, self.tracer.refusal
        if torch_autograd.is_once_differentiable(self.rule) or nesting() > _MOST_NESTED:
            return None
        try:
            with torch.enable_grad():
                return self._trace(results, cotangents)
        except CaptureError as error:
            if blame.is_ours(error):
                raise
            tracer.refusal = refusal
            tracer.downgrade(f"{self._name} has no derivative, as with gradients on {error.cause}")
            return None

    def _trace(self, results: dict[int, Value], cotangents: dict[int, Value]) -> _BackwardTrace:
        tracer, ops = self.tracer, list[Op]()
        with tracer.region(ops) as scope:
            ctx = self._context(self.ctx.to_save, results)
            incoming = [self._cotangent(y, cotangents.get(i)) for i, y in enumerate(self.outputs)]
            returned = self._call(ctx, incoming)
            expected = len(ctx.needs_input_grad)
            if len(returned) < expected or any(extra is not None for extra in returned[expected:]):
                cause = f"{self._name} returned {len(returned)} gradients for {expected} inputs"
                raise CaptureError(cause, "Return one for each input of forward, or None.")
            gradients = [self._fit(returned[i], x.type) for i, x in self.inputs.items()]
        if scope.before:
            cause = f"{self._name} writes in place to a tensor that it did not make"
            raise CaptureError(cause, "Clone the tensor first.")
        self.read.update(storage for storage in scope.touched if storage.scope.is_open)
        return _BackwardTrace(ops, gradients)

    def _call(self, ctx: Context, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
        held = ((f"ctx.{name}", value) for name, value in vars(ctx).items())
        self.snapshots.append(before := Snapshot([("", self.rule), *held]))
        try:
            with before.recording(), long_backwards.limited():
                returned = call_program(self.tracer, self.rule, ctx, *incoming)
        except Exception as error:
            before.undo_changes()
            if isinstance(error, CaptureError) or blame.is_ours(error):
                raise
            # Wrap the error, or a handler around `apply` could catch it, which eagerly it cannot.
            cause = f"{self._name} raises {blame.cause_of(error)}"
            remedy = "If it is never to run, apply the function under torch.no_grad()."
            raise _BackwardRaises(cause, remedy, source.location_in(error)) from error
        before.refuse_changes(self._name)
        return returned if isinstance(returned, tuple) else (returned,)

    def _context(self, saved: Sequence[Any], results: dict[int, Value]) -> Context:
        """A copy of `ctx` whose saved outputs are the op's `results`.

        So a second derivative through a saved output uses the custom rule again, as it does
        eagerly.
        """
        ctx, outputs = Context.of(vars(self.ctx)), self.outputs
        own = {id(outputs[i]): self.tracer.wrap(x, outputs[i].device) for i, x in results.items()}
        ctx.saved_tensors = tuple(own.get(id(x), x) for x in saved)
        return ctx

    def _cotangent(self, output: Any, value: Value | None) -> Tensor | None:
        if not isinstance(output, Tensor) or not (value or self.ctx.materialize_grads):
            return None
        return self.tracer.wrap(value or build.zeros(type_of(output)), output.device)

    def _fit(self, gradient: Any, type: TensorType) -> Value | None:
        """Bring a gradient to its input's type, as autograd does."""
        if gradient is None:
            return None
        found: Any = f"a {gradient.__class__.__name__}"
        if isinstance(gradient, Tensor):
            try:
                shape = self.tracer.sizes.shape(type.shape)
                return self.tracer.read(gradient.sum_to_size(shape).to(type.dtype))
            except RuntimeError as error:
                if not torch_errors.is_not_broadcastable(error):
                    raise
                found = type_of(gradient)
        cause = f"{self._name} returned {found} for an input of {type}"
        raise CaptureError(cause, "Return a gradient of the input's shape.")


@dataclass
class _BackwardTrace:
    ops: list[Op]
    gradients: Gradients

    def outline(self) -> list[Any]:
        """A comparable form of the trace that ignores gradient markers and random call sites."""
        numbers: dict[Value, Any] = {}
        steps: list[Any] = []
        for op in walk(self.ops):
            operands = [
                numbers.get(x, x if x.constant is None else x.constant) for x in op.operands
            ]
            if op.name in ("stop_gradient", "custom_gradient"):
                numbers.update(zip(op.results, operands, strict=False))
            elif op.name != "constant":
                steps.append((op.name, op.attrs, None if op.name == "hash" else operands))
                defined = [*op.results, *(x for region in op.regions for x in region.params)]
                numbers.update((x, (len(steps), i)) for i, x in enumerate(defined))
        return [*steps, *(g and numbers.get(g, g.constant or g) for g in self.gradients)]


def _dense(gradients: Gradients, types: Sequence[TensorType]) -> list[Value]:
    return [g or build.zeros(type) for g, type in zip(gradients, types, strict=True)]


def nesting() -> int:
    """How many custom backwards are being traced, one inside another."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return sum(frame.f_code is Application.backward.__code__ for frame in frames)


def _refusing(gradient: Value, sources: Sequence[Value], reason: str) -> Value:
    """`gradient`, marked so that a derivative by any of `sources` is an error and not zero."""
    unknown = build.region(lambda *_: [build.zeros(x.type) for x in sources], [gradient.type] * 2)
    return build.emit(
        "custom_gradient", [gradient, *sources], [gradient.type], {"refuse": reason}, [unknown]
    )[0]

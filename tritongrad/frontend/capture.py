"""The frontend's entry point: run one call on fake tensors, and return it as IR.

    def f(x, cell):                     func @f(%x: f32[3], %cell_w: f32[3]) {
        return {"y": x * cell.w}            %y = mul %x, %cell_w : f32[3]
                                            return %y
                                        }

Beside the IR, a `Captured` says which real tensors are its inputs, and how to rebuild the Python
result and repeat the call's writes.
"""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_events import audible
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch import torch_errors, torch_modes, torch_symbols
from tritongrad.errors import CaptureError
from tritongrad.frontend import counters
from tritongrad.frontend.checks import pruning
from tritongrad.frontend.custom_gradients.backward_reads import BackwardReads, Recorder
from tritongrad.frontend.draw_order import DrawOrder, DrawPlan
from tritongrad.frontend.events import recording as events
from tritongrad.frontend.events.completion import Events, without_events
from tritongrad.frontend.inner_gradients import accumulation, effects, hidden_paths
from tritongrad.frontend.intercept import missing_gpu, squeezes
from tritongrad.frontend.intercept.interception import recording, unsupported_transform
from tritongrad.frontend.outputs import Outputs, Returned
from tritongrad.frontend.phis import questions
from tritongrad.frontend.python.calls import generators
from tritongrad.frontend.python.values import copies
from tritongrad.frontend.regions.gradient_requests import refuse_across_iterations
from tritongrad.frontend.retries import Varying, until_captured
from tritongrad.frontend.scalars import varying_numbers
from tritongrad.frontend.selections.padding import pad_selections
from tritongrad.frontend.state.host_values import HostValues
from tritongrad.frontend.state.paths import ARGUMENTS
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.trace import modes, size_equations
from tritongrad.frontend.trace.decisions import Decisions, SizeDecision
from tritongrad.frontend.trace.input_shapes import InputShapes, Measure
from tritongrad.frontend.trace.long_backwards import TooLong
from tritongrad.frontend.trace.records import CallContext, Downgrades
from tritongrad.frontend.trace.sizes import depends_on_data
from tritongrad.frontend.trace.torch_settings import GlobalState
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.frontend.trace.unrolled_loops import UnrolledLoop
from tritongrad.ir import Function, Location, build
from tritongrad.tuning import Tuning


@dataclass(frozen=True)
class Captured:
    """One captured call."""

    # It takes the symbolic sizes, the inputs and, if it is random, a seed. It returns the result's
    # tensors, then those that tell of its `events`, and the new value of each input in `written`.
    function: Function
    inputs: Sequence[Tensor]
    is_random: bool
    device: torch.device
    leaves: Sequence[Returned | Any]
    structure: Any  # rebuilds the result from its leaves, and replays writes to Python objects
    objects: Sequence[int]  # for each `Existing` leaf, the position of its path in the snapshot
    written: Sequence[int]  # the inputs that the call writes in place
    unrecorded: Sequence[int]  # the inputs whose autograd history a write does not change
    new_leaves: Sequence[int]  # the inputs that it calls requires_grad_() on
    autograd: effects.AutogradEffects | None  # of its other calls to autograd
    literals: Sequence[int]  # the inputs that it makes with `torch.tensor`, which never change
    host_made: Sequence[int]  # the inputs that the guard makes, from Python's numbers
    draws: DrawPlan | None  # from Python's and NumPy's generators
    is_transformed: bool  # whether it runs under torch.func or forward-mode autograd
    symbolic: Sequence[int]  # the inputs whose shapes may vary
    measure: Measure | None  # computes the `Measured` leaves, then the symbolic sizes
    size_count: int
    unrolled_loops: Mapping[Location, UnrolledLoop]
    downgrades: Sequence[tuple[Location | None, str]]  # other lines that do not get the best code
    sizes: SizeDecision
    handlers: Sequence[pruning.Handler]  # of the errors that `function` may raise
    backward_reads: BackwardReads | None  # of its custom backwards, if it has any
    events: Events | None  # the errors that it may raise and the lines that it may print
    deferred: bool = False  # whether it leaves out a branch, and refuses the calls that take it

    @property
    def unrolled(self) -> list[tuple[Location, str]]:
        """Each loop that was unrolled, and why."""
        return [(location, loop.cause) for location, loop in self.unrolled_loops.items()]


def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
    checkpoint: str | int,
    is_transformed: bool = False,
    varying: Varying | None = None,
    tuning: Tuning | None = None,
    may_break: bool = False,
) -> Captured:
    """Capture `fn(*args, **kwargs)`. `state` is a snapshot of `fn` and its arguments.

    The call's changes to Python objects are undone, whether or not capture succeeds.
    """
    global_state, varying = GlobalState(), varying or Varying({})
    host = HostValues(state.reads, varying.numbers)

    def new_tracer(shapes: InputShapes, decisions: Decisions) -> Tracer:
        call = CallContext(state, next(source.user_frames(), None), may_break)
        return Tracer(
            checkpoint, is_transformed, shapes, global_state, decisions, call, tuning, host
        )

    def attempt(tracer: Tracer) -> tuple[Captured, Downgrades]:
        with global_state.preserved(), missing_gpu.imitated(state):
            captured = contextvars.copy_context().run(
                audible, _attempt, tracer, fn, args, kwargs, state
            )
        return captured, tracer.downgrades

    try:
        captured, downgrades = until_captured(new_tracer, attempt, varying)
    except TooLong as signal:
        raise signal.args[0].with_traceback(signal.__traceback__) from None
    downgrades.warn_of_mismatches()
    return captured


def _attempt(
    tracer: Tracer,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
) -> Captured:
    is_grad_enabled = torch.is_grad_enabled()
    tracer.backward_reads = backward_reads = Recorder()
    try:
        with (
            torch_modes.without_modes(),
            torch.inference_mode(False),
            torch.set_grad_enabled(is_grad_enabled),
            build.block(tracer.root.ops) as ops,
            recording(tracer),
        ):
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, Tensor):
                    tracer.fake(argument)
            with state.recording(), modes.preserved(tracer, "the function"):
                counters.install(tracer)
                result = _call_with_events(tracer, fn, *_with_placeholders(args, kwargs, state))
            tracer.sizes.check()  # native code may have swallowed a `StartOver`
            copies.refuse_changes()
            events.refuse_stale_reads(tracer)
            backward_reads.refuse_changes(ops)
            tracer.name_variables()
            tracer.scalars.counters = counters.settle(tracer, state)
            draws = DrawOrder(tracer, ops)
            with torch.enable_grad(), torch_modes.without_overrides():
                outputs = Outputs(tracer, result, state)
                squeezes.note_results(tracer, outputs.values)
                draw_plan = draws.plan(outputs.objects, outputs.unwrapped)
                questions.ask_again(tracer)
                accumulation.check(tracer, outputs.tensors)
                autograd = effects.summary(tracer, hidden_paths.check(tracer), outputs.values)
            device = _device(
                [x.real.device for x in tracer.inputs.values()]
                + [x.device for x in outputs.leaves if isinstance(x, Returned)]
            )
            if not tracer.refusal:
                body, handlers, renamed = pruning.finalize(ops, outputs.values, device)
                body = pad_selections(body, renamed) if tracer.selections.sizes else body
            if not tracer.shapes.keep_symbolic:
                tracer.sizes.specialize_cell_widths(ops)
        if tracer.refusal:
            raise tracer.refusal
        state.refuse_changes("the function")
    except torch_symbols.UNDECIDABLE as error:
        raise depends_on_data("what torch does here", source.location_in(error)) from None
    except RuntimeError as error:
        if not torch_errors.is_transform_under_hooks(error):  # ours, from `recording`
            raise
        raise unsupported_transform(source.location_in(error)) from None
    finally:
        state.undo_changes()

    refuse_across_iterations(ops)
    inputs = list(tracer.inputs.values())
    leaves = [x.param for x in inputs if x.fake.requires_grad or x.real.requires_grad]
    tracer.saved.refuse_overwritten(ops, outputs.values, leaves)
    for real, _, param in inputs:
        param.name = _identifier(label) if (label := state.label_of(real)) else param.name
    sizes, reals = tracer.sizes.params, [x.real for x in inputs]
    params = [*sizes.values(), *(x.param for x in inputs), *filter(None, [tracer.seed])]
    symbolic = [i for i, x in enumerate(reals) if id(x) in tracer.shapes.axes]
    names = [state.label_of(x) or "a tensor" for x in reals]
    name = getattr(fn, "__name__", type(fn).__name__)
    function = Function(params, body.ops, body.results, _identifier(name))
    if symbolic:
        size_equations.reconcile(tracer.sizes, function)
    position = len(function.results) - len(outputs.written)
    function, found_events = without_events(
        tracer, ops, function, position, outputs.objects, renamed
    )
    late_reads = backward_reads.summary(tracer, outputs.objects, renamed)
    return Captured(
        function,
        reals,
        tracer.seed is not None,
        device,
        outputs.leaves,
        outputs.structure,
        outputs.objects,
        outputs.written,
        outputs.unrecorded,
        [i for i, x in enumerate(inputs) if any(x.fake is leaf for leaf in tracer.new_leaves)],
        autograd,
        [i for i, x in enumerate(reals) if id(x) in tracer.literals],
        [i for i, x in enumerate(reals) if id(x) in tracer.host.tensors],
        draw_plan,
        tracer.tracks_all,
        symbolic,
        tracer.shapes.measure(reals, names, [*outputs.sizes, *sizes]) if symbolic else None,
        len(sizes),
        tracer.downgrades.unrolled,
        list(tracer.downgrades.others | tracer.shapes.downgrades | tracer.host.downgrades),
        tracer.decisions.sizes,
        handlers,
        late_reads,
        found_events,
        deferred=bool(tracer.decisions.deferred),
    )


def _call_with_events(
    tracer: Tracer, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """An error that the function is sure to raise must wait for the events that come before it."""
    handled, tracer.events.root = sys.exception(), frame_at(0)
    with events.allowed(tracer, True):
        try:
            with generators.closing(tracer):
                return call_program(tracer, fn, args, kwargs)
        except Exception as error:
            has_events = tracer.events.found or tracer.events.has_placeholders
            if not has_events or not events.is_deliberate(error, handled):
                raise
            events.raise_later(error)
            return None


def _with_placeholders(
    args: Sequence[Any], kwargs: Mapping[str, Any], state: Snapshot
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as the program gets them. They are the last roots of the snapshot."""
    given = [*args, *kwargs.values()]
    roots = [x for x in state.reads.roots if x.parent is ARGUMENTS]
    for i, path in zip(reversed(range(len(given))), reversed(roots), strict=False):
        if path.value is given[i]:
            given[i] = varying_numbers.at(path)
    return given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))


def call_program(
    tracer: Tracer, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call the user's `fn`. blame.py knows this frame, and blames the program for its errors."""
    return tracer.callee(fn)(*args, **kwargs)


def _identifier(label: str) -> str:
    words = "".join(c if c.isalnum() else " " for c in label.removeprefix("self")).split()
    return "_".join(words[-3:])


def _device(devices: Sequence[torch.device]) -> torch.device:
    """Where the program runs. CPU tensors that eager accepts beside others are moved there."""
    others = list(dict.fromkeys(device for device in devices if device.type != "cpu"))
    if len(others) > 1:
        cause = f"the function uses tensors on both {others[0]} and {others[1]}"
        raise CaptureError(cause, "Compile the part on each device separately.")
    return others[0] if others else torch.device("cpu")

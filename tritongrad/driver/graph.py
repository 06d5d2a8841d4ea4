"""One captured call, ready to run.

The compiled function is pure. Around it, a graph prepares the arguments, makes the call's in-place
writes, and rebuilds the Python value that the call returns.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.driver.arguments import argument_kind
from tritongrad.driver.autograd import nodes
from tritongrad.driver.autograd.composable import Composable
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.autograd.revisions import ReadMonitor, Revisions
from tritongrad.driver.drawing import with_draws
from tritongrad.driver.event_runner import EventRunner
from tritongrad.driver.guards import overlap
from tritongrad.driver.results import Results, picker
from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.ir import extern
from tritongrad.ir.host import ArgumentKind
from tritongrad.ir.nodes import walk
from tritongrad.runtime import transfers


class Graph:
    def __init__(self, captured: Captured, compiled: Differentiable | Composable) -> None:
        """`compiled` is made from `captured.function`."""
        self.compiled = compiled
        self.target = compiled.compiler.target  # with the thresholds that autotuning started from
        self._run: Callable[[Sequence[Any]], list[Tensor]] = (
            compiled
            if isinstance(compiled, Composable)
            else functools.partial(nodes.run_and_record, compiled)
        )
        # Whether a call with other sizes may need other programs: see `Executable.program`.
        self.has_size_limits = False
        # A guard fetches this many tensors, and then the Python objects that the result refers to.
        self.input_count = len(captured.inputs)
        # Kernels are made for their arguments' strides, so those must not vary with the sizes.
        self.made_contiguous = [
            i for i in captured.symbolic if not captured.inputs[i].is_contiguous()
        ]
        self.spans_devices = any(x.device != captured.device for x in captured.inputs)
        self.literals: dict[int, Tensor] = {}  # on the program's device, once it is loaded
        # A random extern takes its seed on the host. If the seed were drawn on the device, the host
        # would have to wait for it.
        self.seeds_on_host = (
            compiled.compiler.target.is_asynchronous
            and not captured.is_transformed
            and any(map(extern.is_random, walk(captured.function.ops)))
        )
        self.revisions = captured.backward_reads and Revisions(captured, captured.backward_reads)
        self._events = captured.events and EventRunner(captured, compiled.compiler)
        self._pick = picker(captured)
        has_gradient = isinstance(self.compiled, Differentiable) and any(self.compiled.tracked)
        self._turns_grad_on = has_gradient and not torch.is_grad_enabled()
        # Without the inputs, or the first batch would stay alive.
        self.captured = dataclasses.replace(captured, inputs=(), backward_reads=None)

    def check_aliasing(self, inputs: Sequence[Tensor]) -> None:
        """Raise if the inputs share memory or history in a way that matters. No guard sees that."""
        if self.captured.autograd:
            self.captured.autograd.check(inputs, nodes.is_computed_from)
        for i in self.captured.written:
            if any(j != i and overlap(inputs[i], inputs[j]) for j in range(self.input_count)):
                raise CaptureError(
                    "the function writes in place to a tensor that overlaps another of its inputs",
                    "Pass a clone of one of them.",
                )

    def leave_errors_to_python(self) -> None:
        """The caller repeats a call that fails, so such a call must not print its lines."""
        if self._events:
            self._events.leaves_errors_to_python = True

    def move_literals(self, inputs: Sequence[Tensor]) -> None:
        """Copy the tensors that the function makes with `torch.tensor` to its device, once."""
        with torch.inference_mode(False):
            self.literals = {i: inputs[i].to(self.captured.device) for i in self.captured.literals}

    def signature(self, inputs: Sequence[Tensor]) -> tuple[list[ArgumentKind], list[int]]:
        """The kinds of all the function's arguments, and the symbolic sizes that it takes first."""
        captured, args = self.captured, self._arguments(inputs[: self.input_count])[1]
        for i, x in enumerate(args):
            if isinstance(x, Tensor) and x.device != captured.device:  # it gets a copy
                args[i] = torch.empty_like(x, device="meta")
        kinds = [*map(argument_kind, args)]
        if captured.is_random:
            kinds.append("int" if self.seeds_on_host else "dense")
        return kinds, args[: captured.size_count]

    def trial_arguments(self, inputs: Sequence[Tensor]) -> list[Any]:
        """The function's arguments for these inputs, with a seed that no generator has drawn."""
        device, (_, args) = self.captured.device, self._arguments(inputs[: self.input_count])
        args = [x if isinstance(x, int) else transfers.moved(x.detach(), device) for x in args]
        if self.captured.is_random:
            args.append(
                1 if self.seeds_on_host else torch.ones((), dtype=torch.int64, device=device)
            )
        return args

    def _arguments(self, inputs: Sequence[Tensor]) -> tuple[Sequence[int], list[Any]]:
        """The measured sizes, and all of the function's arguments but its seed."""
        captured, args = self.captured, list(inputs)
        for i in captured.written:
            if torch.is_grad_enabled():  # backward may need the value that is about to go
                args[i] = args[i].clone()
        for i in captured.autograd.detached if captured.autograd else ():
            args[i] = args[i].clone()  # autograd cannot save a tensor that is detached later
        for i in self.made_contiguous:
            args[i] = args[i].contiguous()
        sizes: Any = captured.measure(inputs) if captured.measure else ()
        return sizes, [*sizes[len(sizes) - captured.size_count :], *args]

    def _write(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Copy the last `results` into the inputs that the function writes in place."""
        written = self.captured.written
        for position, i in enumerate(written, -len(written)):
            x = inputs[i]
            keeps_history = i in self.captured.unrecorded or (x.requires_grad and x.is_leaf)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not keeps_history):
                x.copy_(results[position])

    def __call__(self, fetched: Sequence[Any], has_drawn: bool = False) -> Any:
        """Run the call. `fetched` is what the guard returned."""
        if self._turns_grad_on and not torch.is_grad_enabled():
            with torch.enable_grad():  # for its writes and views too
                return self(fetched)
        if self.captured.draws and not has_drawn:
            proceed = functools.partial(self, has_drawn=True)
            return with_draws(self.captured, fetched, self.input_count, proceed)
        captured, inputs = self.captured, fetched[: self.input_count]
        for i in captured.new_leaves:
            inputs[i].requires_grad_()
        sizes, args = self._arguments(inputs)
        if self.spans_devices:
            for i in range(self.input_count):
                x = self.literals.get(i, args[captured.size_count + i])
                args[captured.size_count + i] = transfers.moved(x, captured.device)
        if captured.is_random:
            draw = transfers.seed_on_host if self.seeds_on_host else transfers.seed_on_device
            args.append(draw(captured.device))
        monitor = ReadMonitor(self.revisions, fetched) if self.revisions else None
        run = functools.partial(monitor.run, self.compiled) if monitor else self._run
        results = (
            self._events.run(run, args, fetched[self.input_count :]) if self._events else run(args)
        )
        if captured.written:
            self._write(inputs, results)
        if captured.autograd:
            captured.autograd.apply(inputs, results := list(results))
        if monitor and monitor.kept:
            monitor.start()
        if self._pick:
            return self._pick(results)
        return Results(inputs, fetched[self.input_count :], sizes, results).rebuild(captured)

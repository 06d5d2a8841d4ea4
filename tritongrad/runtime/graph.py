"""One captured call, ready to run: the compiled function, plus its writes and returned views."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.ir.nodes import walk
from tritongrad.passes.lower.plan import ArgumentKind
from tritongrad.runtime import transfers
from tritongrad.runtime.arguments import argument_kind
from tritongrad.runtime.composable import Composable
from tritongrad.runtime.differentiable import Differentiable
from tritongrad.runtime.executable import Compiler
from tritongrad.runtime.guards import overlap
from tritongrad.runtime.results import Results, picker
from tritongrad.runtime.revisions import Revisions, Watch


def _volatile(captured: Captured) -> list[int]:
    """The arguments that the caller may write to before backward. An optimizer steps later."""
    private = {*captured.literals, *captured.written}
    if captured.backward_reads:  # a custom backward must see such a write
        private.update(captured.backward_reads.kept)
    return [
        captured.size_count + i
        for i, x in enumerate(captured.inputs)
        if i not in private and not (x.requires_grad and x.is_leaf)
    ]


class Graph:
    def __init__(self, captured: Captured, compiler: Compiler) -> None:
        tracked = [x.requires_grad or i in captured.marked for i, x in enumerate(captured.inputs)]
        wrt = [captured.size_count + i for i, is_tracked in enumerate(tracked) if is_tracked]
        self.compiled: Differentiable | Composable
        if captured.is_transformed:
            self.compiled = Composable(captured.function, compiler, is_users=True)
        else:
            self.compiled = Differentiable(captured.function, wrt, compiler, _volatile(captured))
        self.count = len(captured.inputs)  # of the tensors, which its `objects` follow
        # Kernels are made for their arguments' strides, so those must not vary with the sizes.
        self.packed = [i for i in captured.symbolic if not captured.inputs[i].is_contiguous()]
        self.spans_devices = any(x.device != captured.device for x in captured.inputs)
        self.literals: dict[int, Tensor] = {}  # on the program's device, once it is loaded
        # Torch seeds a random extern on the host, which should not have to wait for that seed.
        self.seeds_on_host = (
            compiler.target.startswith("triton")
            and not captured.is_transformed
            and any("seed" in op.attrs for op in walk(captured.function.ops))
        )
        self.revisions = captured.backward_reads and Revisions(captured, captured.backward_reads)
        self._pick = picker(captured)
        has_gradient = isinstance(self.compiled, Differentiable) and any(self.compiled.tracked)
        self._turns_grad_on = has_gradient and not torch.is_grad_enabled()
        # Do not keep the first batch.
        self.captured = dataclasses.replace(captured, inputs=(), backward_reads=None)

    def check_aliasing(self, inputs: Sequence[Tensor]) -> None:
        for i in self.captured.written:
            if any(j != i and overlap(inputs[i], inputs[j]) for j in range(self.count)):
                raise CaptureError(
                    "the function writes in place to a tensor that overlaps another of its inputs",
                    "Pass a clone of one of them.",
                )

    def load(self, inputs: Sequence[Tensor]) -> None:
        """Build forward's kernels now, so that a failure comes before the call has any effect."""
        with torch.inference_mode(False):
            self.literals = {i: inputs[i].to(self.captured.device) for i in self.captured.literals}
        if isinstance(self.compiled, Differentiable):
            self.compiled.forward.load(*self.signature(inputs)[1])

    def signature(self, inputs: Sequence[Tensor]) -> tuple[list[int], list[ArgumentKind]]:
        """The symbolic sizes that the function takes, and the kinds of all its arguments."""
        args = self._arguments(inputs)[1]
        kinds = [*map(argument_kind, args)]
        if self.captured.is_random:
            kinds.append("int" if self.seeds_on_host else "dense")
        return args[: self.captured.size_count], kinds

    def _arguments(self, inputs: Sequence[Tensor]) -> tuple[Sequence[int], list[Any]]:
        """The measured sizes, and all of the function's arguments but its seed."""
        captured, args = self.captured, list(inputs)
        for i in captured.written:
            if torch.is_grad_enabled():  # backward may need the value that is about to go
                args[i] = args[i].clone()
        for i in self.packed:
            args[i] = args[i].contiguous()
        sizes: Any = captured.measure(inputs) if captured.measure else ()
        return sizes, [*sizes[len(sizes) - captured.size_count :], *args]

    def _write(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        written = self.captured.written
        for position, i in enumerate(written, -len(written)):
            x = inputs[i]
            keeps_history = i in self.captured.unrecorded or (x.requires_grad and x.is_leaf)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not keeps_history):
                x.copy_(results[position])

    def __call__(self, fetched: Sequence[Any]) -> Any:
        if self._turns_grad_on and not torch.is_grad_enabled():
            with torch.enable_grad():  # for its writes and views too
                return self(fetched)
        captured, inputs = self.captured, fetched[: self.count]
        for i in captured.marked:
            inputs[i].requires_grad_()
        sizes, args = self._arguments(inputs)
        if self.spans_devices:
            for i in range(self.count):
                x = self.literals.get(i, args[captured.size_count + i])
                args[captured.size_count + i] = transfers.moved(x, captured.device)
        if captured.is_random:
            draw = transfers.seed_on_host if self.seeds_on_host else transfers.seed_on_device
            args.append(draw(captured.device))
        watch = Watch(self.revisions, fetched) if self.revisions else None
        results = watch.run(self.compiled, args) if watch else self.compiled(args)
        if captured.written:
            self._write(inputs, results)
        if watch and watch.kept:
            watch.start()
        if self._pick:
            return self._pick(results)
        return Results(inputs, fetched[self.count :], sizes, results).rebuild(captured)

"""Each place where a call makes the host wait for the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.outputs import Returned, Unwrapped
from tritongrad.ir import Location, Value, host, kernel
from tritongrad.ir.host import Layout
from tritongrad.runtime.program import CompiledProgram


class Wait(NamedTuple):
    what: str
    location: Location | None
    in_host_loop: bool
    direction: str  # "forward" or "backward"


def reads(program: host.Program, direction: str) -> Iterator[Wait]:
    """The waits in which the host program needs a value from the device."""
    for s, in_loop in host.walk(program.body):
        match s:
            case host.TapedLaunch():
                yield Wait("the trip count", _while_in(s.kernel), in_loop, direction)
            case host.While():
                yield Wait("the condition", s.location, True, direction)
            case host.If(Layout()):
                yield Wait("the condition", s.location, in_loop, direction)
            case host.Read():
                yield Wait(s.what, _origin(s.value), in_loop, direction)


def besides_reads(
    differentiable: Differentiable,
    programs: Mapping[str, CompiledProgram],
    transfers: Iterable[Wait],
) -> Iterator[Wait]:
    """The other waits of a call on a GPU. `transfers` is from `of_transfers`."""
    for direction, program in programs.items():
        for s, in_loop in host.walk(program.lowered.body):
            # Ctrl-C can stop a kernel only while the host watches it.
            if isinstance(s, host.Launch) and s.kernel.stop_flag:
                yield Wait("the end of the while", _while_in(s.kernel), in_loop, direction)
    flags = programs["forward"].lowered.results[
        differentiable.result_count : len(differentiable.tracked)
    ]
    if any(isinstance(x, Layout) for x in flags):
        yield Wait("which inputs get a gradient", None, False, "forward")
    yield from transfers
    if "backward" in programs and differentiable.sparse:
        yield Wait("the rows of a sparse gradient", None, False, "backward")


def of_transfers(captured: Captured) -> Iterator[Wait]:
    """The waits in which results of a program on a GPU go back to the host."""
    results, device = captured.function.results, captured.device

    def of_leaf(leaf: Any) -> Iterator[Wait]:
        if isinstance(leaf, Unwrapped) and leaf.make is Tensor.item:
            yield of_result("a Python number", results[leaf.parts[0].position])
        elif isinstance(leaf, Unwrapped):
            for part in leaf.parts:
                yield from of_leaf(part)
        elif isinstance(leaf, Returned) and not leaf.is_input and leaf.device != device:
            yield of_result("a result on the CPU", results[leaf.position])

    def of_result(what: str, value: Value) -> Wait:
        return Wait(what, _origin(value), False, "forward")

    if layout := captured.events and captured.events.layout:
        if any(entry.width for entry in layout.entries):
            yield Wait("the lines to show", layout.location, False, "forward")
        elif layout.failures is not None:
            yield Wait("whether a check has failed", layout.location, False, "forward")
    for leaf in captured.leaves:
        yield from of_leaf(leaf)
    for position, i in enumerate(captured.written, -len(captured.written)):
        if captured.inputs[i].device != device:
            yield of_result("a write to a CPU tensor", results[position])
    for x in captured.inputs:
        if x.device != device and x.requires_grad:
            yield Wait("the gradient of a CPU tensor", None, False, "backward")


def _while_in(source: kernel.Kernel) -> Location | None:
    loops = (s for s in kernel.walk(source.body) if isinstance(s, kernel.Repeat))
    return next((s.location for s in loops if not s.length), None)


def _origin(value: Value) -> Location | None:
    return value.op.location if value.op else None

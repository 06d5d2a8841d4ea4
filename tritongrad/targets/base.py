"""The four steps that every target takes, from optimised tensor IR to a Python callable.

    lower      tensor IR          -> a host program and its kernels
    emit       that host program  -> source code
    compile    source code        -> machine code
    load       machine code       -> a function of the program's arguments

The first two make a `CompiledProgram`, and are all that `explain` needs. While `check` rejects one
of its kernels, they are repeated with another plan.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import torch

from tritongrad.errors import CaptureError
from tritongrad.ir import Function, host
from tritongrad.ir.ops import Stage
from tritongrad.mode import Mode
from tritongrad.passes.lower.lowering import lower
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.lower.scheduling.plan import Rejection
from tritongrad.passes.lower.scheduling.straight_line import NoPlanLeft
from tritongrad.passes.manager import PassManager
from tritongrad.runtime.program import CompiledProgram, Signature, Sources
from tritongrad.tuning import Tuning

Run = Callable[..., list[Any]]  # from a program's arguments to its results
Check = Callable[[host.Program], Iterable[Rejection]]


class Target(abc.ABC):
    name: str  # as `explain` shows it: "triton:sm_90", "cpu" or "reference"
    has_kernels: ClassVar[bool]
    is_asynchronous: ClassVar[bool] = False  # whether a call returns before its kernels have run
    kernel_suffix: ClassVar[str] = ""  # of the files that a dump writes kernels to

    def __init__(self, device: torch.device, tuning: Tuning, mode: Mode = Mode.DEFAULT) -> None:
        self.device, self.tuning, self.mode = device, tuning, mode

    @abc.abstractmethod
    def lower(
        self, function: Function, signature: Signature, passes: PassManager, check: Check
    ) -> host.Program:
        """Run the passes that depend on the machine. The result has got past `check`."""

    @abc.abstractmethod
    def emit(self, program: host.Program) -> Sources:
        """Print a lowered program."""

    def check(self, program: CompiledProgram) -> Iterable[Rejection]:
        """The kernels that should not run, in order. The caller stops at the first that it acts on,
        so the kernels after that one need not be compiled."""
        return ()

    @abc.abstractmethod
    def compile(self, programs: Sequence[CompiledProgram]) -> list[Any]:
        """Make the machine code of each program, in a form that only `load` needs to know.

        It takes a call's forward and backward together, so that they can be built in parallel.
        It raises `Replan` if they must be lowered again.
        """

    @abc.abstractmethod
    def load(self, program: CompiledProgram, binary: Any) -> Run:
        """`binary` is what `compile` gave for `program`."""

    def with_tuning(self, tuning: Tuning) -> Self:
        other = copy.copy(self)
        other.tuning = tuning
        return other

    @property
    def can_be_timed(self) -> bool:
        """False in an interpreter, whose times say nothing about a kernel."""
        return False

    def fingerprint(self) -> str:
        """All that the time of a program depends on here: hardware, compiler and settings."""
        return self.name

    def dense_copy(self, x: torch.Tensor) -> torch.Tensor:
        """A contiguous copy, in memory from the allocator that this target's programs use."""
        return x.clone(memory_format=torch.contiguous_format)


class KernelTarget(Target):
    """A target that generates kernels for a machine."""

    has_kernels = True
    machine: Machine

    def with_tuning(self, tuning: Tuning) -> Self:
        other = super().with_tuning(tuning)
        other.machine = dataclasses.replace(self.machine, tuning=tuning)
        return other

    def lower(
        self, function: Function, signature: Signature, passes: PassManager, check: Check
    ) -> host.Program:
        kinds, _, read, may_not_end, ranks = signature
        function = passes.legalize(function, self.machine)
        after = functools.partial(passes.after, stage=Stage.LOWERED)
        try:
            return lower(function, kinds, self.machine, after, may_not_end, read, check, ranks)
        except NoPlanLeft as error:
            remedy = "Move this line out of the compiled function, and please report it."
            raise CaptureError(str(error), remedy, error.location) from None

"""One call, compiled forward and backward for one target, and never run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tritongrad import targets
from tritongrad.driver import call_to_programs
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.autotuning.autotuner import known_outcome
from tritongrad.driver.autotuning.outcomes import Outcome
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.dump import Dump
from tritongrad.driver.partial.sites import has_dependent_results
from tritongrad.driver.program_store import Compiler
from tritongrad.frontend.trace.unrolled_loops import UnrolledLoop
from tritongrad.inspection import waits
from tritongrad.ir import Location
from tritongrad.ir.host import ArgumentKind
from tritongrad.ir.nodes import walk


class Notes(NamedTuple):
    """What capture has to say that the IR does not show."""

    unrolled: Mapping[Location, UnrolledLoop]
    downgrades: Sequence[tuple[Location | None, str]]
    waits: Sequence[waits.Wait]
    autotuning: Outcome | None = None  # under a mode that autotunes
    has_dependent_results: bool = False  # see driver/partial/sites.py


class Compilation:
    """The programs of one call, and the IR after each pass. It holds none of the call's tensors."""

    def __init__(
        self,
        differentiable: Differentiable,
        kinds: Sequence[ArgumentKind],
        sizes: Sequence[int],
        notes: Notes,
    ) -> None:
        """`kinds` and `sizes` are from `Graph.signature`."""
        self.differentiable, self.target = differentiable, differentiable.compiler.target
        self.kinds, self.sizes, self.notes = kinds, sizes, notes
        stored = call_to_programs.usual_programs(differentiable, kinds, sizes)
        self.programs = {direction: x.program for direction, x in stored.items()}

    @classmethod
    def of_call(
        cls, compiled: CompiledFunction, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Compilation:
        with compiling():
            captured, target = compiled.preview(args, kwargs)
            dump = Dump.from_environment(captured.function.name) or Dump()
            tuned = known_outcome(captured, target) if target.mode.autotunes else None
            graph = (tuned or Outcome()).winner.graph(captured, target, dump)
            assert isinstance(graph.compiled, Differentiable)
            transfers = [*waits.of_transfers(captured)]
            notes = Notes(
                captured.unrolled_loops,
                captured.downgrades,
                transfers,
                tuned,
                has_dependent_results(graph),
            )
            return cls(graph.compiled, *graph.signature(captured.inputs), notes)

    def retarget(self, option: str) -> Compilation:
        """The same capture for another target. Its externs stay those of the call's own device."""
        function, own_device = self.differentiable.function, self.differentiable.compiler.device
        device = torch.device("cpu") if option == "cpu" else own_device
        with compiling():
            target = targets.choose(option, device, self.target.tuning, self.target.mode)
            compiler = Compiler(function, target, own_device, Dump())
            other = Differentiable(function, self.differentiable.wrt, compiler)
            return Compilation(other, self.kinds, self.sizes, self.notes._replace(autotuning=None))

    @property
    def stages(self) -> dict[str, str]:
        """The text of the tensor IR after each pass, in order."""
        dump = self.differentiable.compiler.dump
        assert dump
        return {x.removesuffix(".ir"): text for x, text in dump.texts.items() if x.endswith(".ir")}

    @cached_property
    def locations(self) -> list[Location]:
        """Every line of the user's that an op, or an unrolled loop, came from."""
        functions = [self.differentiable.function, *(x.function for x in self.programs.values())]
        found = [op.location for x in functions for op in walk(x.ops) if op.location]
        noted = [*self.notes.unrolled]
        return list(dict.fromkeys([*found, *noted]))

    def other_waits(self) -> list[waits.Wait]:
        """The waits for the device that are no host reads. A C kernel has ended when it returns."""
        if not self.target.is_asynchronous:
            return []
        return [*waits.besides_reads(self.differentiable, self.programs, self.notes.waits)]

"""The fields of a report, read from a call's compiled programs."""

from __future__ import annotations

from typing import NamedTuple

from tritongrad.inspection import memory, waits
from tritongrad.inspection.compilation import Compilation
from tritongrad.ir import Location, Op, host
from tritongrad.ir.nodes import walk
from tritongrad.passes.lower.machine.model import count_programs


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]  # an estimate, where a size is known only at run time
    in_host_loop: bool
    source: str
    direction: str  # "forward" or "backward"


class Schedule(NamedTuple):
    kind: str  # "scan", "while" or "cond"
    location: Location | None
    schedule: str  # "resident", "single", "cooperative" or "stepped"
    reason: str
    direction: str


class Rejected(NamedTuple):
    kind: str  # "scan", "while" or "cond", or "fused" for a straight-line kernel
    location: Location | None
    plan: str
    reason: str
    direction: str


class Findings:
    """`Report` adds the ways to show them: the summary and the page."""

    def __init__(self, compilation: Compilation) -> None:
        programs = compilation.programs
        lowered = {direction: x.lowered for direction, x in programs.items()}
        steps = [
            (direction, *step)
            for direction, program in lowered.items()
            for step in host.walk(program.body)
        ]
        if compilation.target.has_kernels:
            calls = [s.op for _, s, _ in steps if isinstance(s, host.Call)]
        else:
            ops = (op for x in programs.values() for op in walk(x.function.ops))
            calls = [op for op in ops if op.name in ("dot", "extern")]

        self._compilation = compilation
        self._externs = [op for op in calls if not _is_library(op)]
        self._reads = [
            x for direction, program in lowered.items() for x in waits.reads(program, direction)
        ]
        self._other_waits = compilation.other_waits()
        self.name = compilation.differentiable.function.name
        self.target = compilation.target.name
        self.stages = compilation.stages  # the IR after each pass, in order
        self.host = {
            direction: x.sources.host for direction, x in programs.items() if x.sources.host
        }
        self.launches = [
            Launch(
                s.kernel.name,
                (count_programs(s.kernel.grid),),
                in_loop,
                programs[direction].sources.kernels[s.kernel.name],
                direction,
            )
            for direction, s, in_loop in steps
            if isinstance(s, host.Launch | host.TapedLaunch)
        ]
        self.kernels = {launch.name: launch.source for launch in self.launches}
        self.schedules = [
            Schedule(s.kind, s.location, s.schedule, s.reason, direction)
            for direction, program in lowered.items()
            for s in program.schedules
        ]
        self.rejected = [
            Rejected(*x, way) for way, program in lowered.items() for x in program.rejected
        ]
        self.breaks: list[tuple[Location | None, str]] = []
        self.unrolled = [(at, str(loop)) for at, loop in compilation.notes.unrolled.items()]
        self.downgrades = list(compilation.notes.downgrades)
        tuned = compilation.notes.autotuning
        self.tried = list(tuned.tried) if tuned else []
        self.library_calls = [_operator_name(op) for op in calls if _is_library(op)]
        self.externs = [*map(_operator_name, self._externs)]
        self.host_reads = len(self._reads)
        self.waits = [*self._reads, *self._other_waits]
        linearized = compilation.differentiable.linearized
        self.saved = memory.saved(linearized, compilation.sizes) if linearized else []
        self.recomputed = memory.recomputed(linearized) if linearized else []
        self.saved_bytes = sum(x.nbytes for x in self.saved)


def _operator_name(op: Op) -> str:
    return "aten.matmul" if op.name == "dot" else str(op.attrs["target"])


def _is_library(op: Op) -> bool:
    return op.name == "dot" or "convolution" in op.attrs["target"]

"""What `explain` returns."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from tritongrad.inspection import memory, page, summary, waits
from tritongrad.inspection.compilation import Compilation
from tritongrad.ir import Location, Op, host
from tritongrad.ir.nodes import walk
from tritongrad.passes.lower.architecture import count_programs


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]  # an estimate, where a size is known only at run time
    in_host_loop: bool
    source: str
    direction: str  # "forward" or "backward"


class Schedule(NamedTuple):
    kind: str  # "scan", "while" or "cond"
    location: Location | None
    schedule: str  # "resident", "single" or "stepped"
    reason: str
    direction: str


class Report:
    """What one call, forward plus backward, would run. `str(report)` is a summary."""

    def __init__(self, compilation: Compilation) -> None:
        compiler, programs = compilation.compiler, compilation.programs
        sources = {way: compiler.sources(program) for way, program in programs.items()}
        steps = [(way, *step) for way, x in programs.items() for step in host.walk(x.body)]
        calls = [s.op for _, s, _ in steps if isinstance(s, host.Call)]
        if not programs:
            ops = (op for x in compilation.executables.values() for op in walk(x.function.ops))
            calls = [op for op in ops if op.name in ("dot", "extern")]

        self._compilation = compilation
        self._externs = [op for op in calls if not _is_library(op)]
        self._reads = [x for way, program in programs.items() for x in waits.reads(program, way)]
        self._other_waits = [*waits.besides_reads(compilation)]
        self.name = compilation.differentiable.function.name
        self.target = compiler.target
        self.stages = compilation.stages  # the IR after each pass, in order
        self.host = {way: text for way, (text, _) in sources.items()}
        self.launches = [
            Launch(
                s.kernel.name,
                (count_programs(s.kernel.grid),),
                in_loop,
                sources[way][1][s.kernel.name],
                way,
            )
            for way, s, in_loop in steps
            if isinstance(s, host.Launch | host.TapedLaunch)
        ]
        self.kernels = {launch.name: launch.source for launch in self.launches}
        self._native_loops = {
            way: [text for name, text in texts.items() if name not in self.kernels]
            for way, (_, texts) in sources.items()
        }
        self.schedules = [
            Schedule(s.kind, s.location, s.schedule, s.reason, way)
            for way, program in programs.items()
            for s in program.schedules
        ]
        self.unrolled = list(compilation.notes.unrolled)
        self.downgrades = list(compilation.notes.downgrades)
        self.library_calls = [_target(op) for op in calls if _is_library(op)]
        self.externs = [*map(_target, self._externs)]
        self.host_reads = len(self._reads)
        self.waits = [*self._reads, *self._other_waits]
        linearized = compilation.differentiable.linearized
        self.saved = memory.saved(linearized, compilation.sizes) if linearized else []
        self.recomputed = memory.recomputed(linearized) if linearized else []
        self.saved_bytes = sum(x.nbytes for x in self.saved)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It shows the call both for a GPU and for this CPU.

        This compiles each Triton kernel to PTX, which needs no GPU.
        """
        own = self.target.partition(":")[0]
        others = [Report(self._compilation.retarget(x)) for x in ("triton", "cpu") if x != own]
        # With no C compiler, "cpu" is the reference target again.
        reports = [self, *(x for x in others if x.target != "reference")]
        Path(path).write_text(page.render(reports), encoding="utf-8")

    def __repr__(self) -> str:
        return summary.Summary(self).text()

    def _repr_html_(self) -> str:
        return page.render_summary(self)


def _target(op: Op) -> str:
    return str(op.attrs.get("target", "aten.matmul"))


def _is_library(op: Op) -> bool:
    return op.name == "dot" or "convolution" in op.attrs["target"]

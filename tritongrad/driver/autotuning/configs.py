"""The ways to compile one call. Each differs from the default in some thresholds and some plans."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tritongrad.driver import call_to_programs
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.dump import Dump
from tritongrad.driver.graph import Graph
from tritongrad.frontend.capture import Captured
from tritongrad.targets import Target
from tritongrad.tuning import Tuning, other_values

# These bound the time of compiling, a call's memory or its errors, or stand for a user's option.
_NOT_VARIED = (
    *("runs_parallel_in_time", "cpu_saves_results"),
    *("chunk_mismatch_ulps", "max_chunk_mismatch", "max_chunk_amplification"),
    *("autotune_", "compile_seconds", "lines_per_time_limit", "max_timeouts", "max_kernel_ops"),
    *("max_view_chain", "max_stacked_bytes", "gpu_max_graph_bytes", "gpu_kept_graph_shapes"),
)


class Config(NamedTuple):
    thresholds: Mapping[str, Any] = {}  # the fields of `Tuning` that it changes
    # For "forward" and "backward": how many of its plans each loop passes over. See `PlanSearch`.
    ranks: Mapping[str, Sequence[int]] = {}

    def with_threshold(self, name: str, value: Any) -> Config:
        return self._replace(thresholds={**self.thresholds, name: value})

    def with_rank(self, direction: str, loop: int, rank: int) -> Config:
        ranks = [*self.ranks.get(direction, ())]
        ranks += [0] * (loop + 1 - len(ranks))
        ranks[loop] = rank
        return self._replace(ranks={**self.ranks, direction: ranks})

    def graph(self, captured: Captured, target: Target, dump: Dump | None = None) -> Graph:
        """`call_to_programs.build_graph`, in this way."""
        tuned = target
        if self.thresholds:
            tuned = target.with_tuning(dataclasses.replace(target.tuning, **self.thresholds))
        graph = call_to_programs.build_graph(captured, tuned, dump)
        graph.target = target
        if self.ranks:
            assert isinstance(graph.compiled, Differentiable)
            graph.compiled.forward.ranks = tuple(self.ranks.get("forward", ()))
            if backward := graph.compiled.usual_backward():
                backward.executable.ranks = tuple(self.ranks.get("backward", ()))
        return graph


def other_thresholds(tuning: Tuning, read: set[str]) -> list[tuple[str, Any]]:
    """The changes to try in those fields that were `read`. Those of one machine come first."""
    names = [x.name for x in dataclasses.fields(tuning) if x.name in read]
    names.sort(key=lambda name: not name.startswith(("gpu_", "cpu_", "c_")))
    varied = (name for name in names if not name.startswith(_NOT_VARIED))
    return [(name, x) for name in varied for x in other_values(getattr(tuning, name))]

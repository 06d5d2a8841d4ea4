"""How the values of a loop are cut into the blocks that the programs of its kernel own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tritongrad.ir import Value
from tritongrad.passes.lower.analysis.axes import AxisClass, AxisClasses, GridMap
from tritongrad.passes.lower.machine.model import Grid


@dataclass(frozen=True)
class Tiling:
    classes: AxisClasses
    axes: Mapping[AxisClass, int]  # the independent classes, and the grid axis of each
    per_point: int  # the lanes of the loop's widest value, at each point of the grid
    grid: Grid
    streamed: int | None  # see LoopTiles
    limits: Mapping[Value, int]  # an upper bound for each symbolic size that a program holds whole

    def of(self, value: Value) -> GridMap:
        """The grid axis of each of the value's axes that has one."""
        return {i: self.axes[c] for i, c in enumerate(self.classes.of(value)) if c in self.axes}

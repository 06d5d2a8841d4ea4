"""The second plan of a straight-line kernel: the same ops, in small tiles.

Small tiles need little shared memory and few registers, and take other paths through a compiler.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from tritongrad.ir import Location, host
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.lower.scheduling.plan import Defect, Rejection

_TILE_SIZES = (
    *("fused_tile_lanes", "span_block", "cpu_tile_lanes"),
    *("gpu_min_span_block", "gpu_min_fused_lanes", "gpu_max_fused_lanes"),
)


class NoPlanLeft(Exception):
    """A kernel is rejected, and there is no other way to compute its results."""

    def __init__(self, rejection: Rejection, location: Location | None) -> None:
        super().__init__(f"the kernel {rejection.kernel} cannot be used, as {rejection.reason}")
        self.location = location


class TileFallbacks:
    """Which straight-line kernels of a function have been rejected, by name."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._locations: dict[str, Location | None] = {}
        self._rejected: dict[str, host.Rejected] = {}

    @property
    def rejected(self) -> list[host.Rejected]:
        return [*self._rejected.values()]

    def forget(self) -> None:
        """For when a loop changes its plan. Kernels are numbered in order, so names change."""
        self._locations.clear()
        self._rejected.clear()

    def machine_for(self, kernel: str, location: Location | None) -> Machine:
        """The machine to build this kernel for: the real one, or one tuned for small tiles."""
        self._locations[kernel] = location
        if kernel not in self._rejected:
            return self._machine
        tuning = self._machine.tuning
        lanes = tuning.fallback_tile_lanes
        small: dict[str, Any] = {x: min(getattr(tuning, x), lanes) for x in _TILE_SIZES}
        return dataclasses.replace(self._machine, tuning=dataclasses.replace(tuning, **small))

    def reject(self, rejection: Rejection) -> bool:
        """Whether the kernel has another plan. Raises if it has none, and cannot run as it is."""
        name, location = rejection.kernel, self._locations.get(rejection.kernel)
        if name in self._locations and name not in self._rejected:
            plan = f"{name} with its usual tiles"
            self._rejected[name] = host.Rejected("fused", location, plan, rejection.reason)
            return True
        if rejection.defect is not Defect.SLOW:
            raise NoPlanLeft(rejection, location)
        return False

"""Lists the jobs of the three stages of `make gpu-tune`. It imports no torch.

1. Plan and compile each program with the defaults, and note which fields its planning reads.
2. Do so again with other values of each such field, one at a time. That is a *variant*.
3. Load each program's distinct variants into one worker, and then check and time each alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.gpu_report import Row
from harness.gpu_scheduler import Job

# What is timed of a program, beside its variants. The second timing of the default shows the noise.
DEFAULT, AGAIN, CUSTOM = "default", "default again", "custom kernels"
_GIGABYTES = 3  # for a program's arguments and results


def way(change: Mapping[str, Any]) -> str:
    """The name of a variant, such as "gpu_few_warps=8"."""
    return ", ".join(f"{field}={value}" for field, value in change.items()) or DEFAULT


def plans(results: Sequence[Row]) -> dict[str, list[Row]]:
    """By program, the results of the first two stages that are "ok". The default's is first."""
    found: dict[str, list[Row]] = {}
    for row in results:
        if row["kind"] == "plan" and row["status"] == "ok":
            found.setdefault(row["name"], []).append(row)
    return found


def distinct(rows: Sequence[Row]) -> dict[str, Row]:
    """By digest, the first of one program's plans that gave each code."""
    found: dict[str, Row] = {}
    for row in rows:
        found.setdefault(row["digest"], row)
    return found


@dataclass(frozen=True)
class Sweep:
    device: str
    size: str
    labels: Sequence[str]
    custom: Sequence[str]  # the labels that faster_kernels has
    fields: Mapping[str, Mapping[str, Any]]  # each has the "values" to try
    constants: Sequence[str]  # of the model. With none, the model's other data is left out too.

    def _job(self, kind: str, label: str, name: str, *args: Any, **options: Any) -> Job:
        module = "tune_planning" if kind in ("plan", "estimate") else "tune_timing"
        function, args = f"harness.{module}.{kind}", (self.device, label, self.size, *args)
        return Job((kind, label, name), function, args, _GIGABYTES, **options)

    def defaults(self, _: Sequence[Row]) -> list[Job]:
        return [self._job("plan", label, DEFAULT, {}) for label in self.labels]

    def variants(self, results: Sequence[Row]) -> list[Job]:
        """Field by field, so that a run which is cut short has every program of those it did."""
        return [
            self._job("plan", label, way({field: value}), {field: value})
            for field, about in self.fields.items()
            for value in about["values"]
            for label, (default, *_) in plans(results).items()
            if field in default["reads"]
        ]

    def timing(self, results: Sequence[Row]) -> list[Job]:
        """The most telling first, in case time runs out."""
        changes = {
            label: [row["change"] for row in distinct(rows).values()]
            for label, rows in plans(results).items()
        }

        def turn(kind: str, label: str, name: str, *args: Any) -> Job:
            return self._job(kind, label, name, *args, alone=True, after=("load", label, ""))

        order = [*self.fields]
        variants = [(label, x) for label, found in changes.items() for x in found if x]
        variants.sort(key=lambda variant: order.index(*variant[1]))
        raced = [*itertools.product(changes, [DEFAULT])]
        raced += [(label, CUSTOM) for label in changes if label in self.custom]
        modelled = raced if self.constants else []
        return [
            *(self._job("load", label, "", found) for label, found in changes.items()),
            *(self._job("estimate", label, name, name == CUSTOM) for label, name in modelled),
            *(turn("time", label, name, None if name == CUSTOM else {}) for label, name in raced),
            *self._constants(),
            *(turn("time", label, AGAIN, {}) for label in changes),
            *(turn("time", label, way(change), change) for label, change in variants),
            # A process that has been profiled may launch more slowly, so these come last.
            *(turn("profile", x, name, None if name == CUSTOM else {}) for x, name in modelled),
        ]

    def _constants(self) -> Iterator[Job]:
        for name in self.constants:
            function = "harness.tune_constants.measure"
            yield Job(("constant", name, ""), function, (self.device, name), alone=True)

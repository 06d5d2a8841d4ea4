"""What gpu_check.py and gpu_tune.py both do around their jobs. It imports no torch."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import gpu_report
from harness.gpu_scheduler import Job, Result, Scheduler

_ROOT = Path(__file__).resolve().parents[2]
_MEMORY_SHARE = 0.65  # for running jobs; the rest is for each worker's context, and idle workers


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help='"cuda" if there is a GPU, and else "cpu"')
    parser.add_argument("--seconds", default=460, type=float, help="the time allowed, in all")
    parser.add_argument("--workers", type=int, help="one for each core by default")
    parser.add_argument("--output", default=Path("build/bench"), type=Path)


def fresh_files(folder: Path, stem: str, suffixes: Sequence[str]) -> list[Path]:
    """The paths of a run's results, with those of an earlier run removed."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{stem}.{suffix}" for suffix in suffixes]
    for stale in paths:
        stale.unlink(missing_ok=True)
    return paths


def survey(function: str, args: tuple[Any, ...], scheduler: Scheduler) -> Result:
    """Set up what workers inherit, and run the first job. Even asking for a GPU can hang."""
    sys.path[1:1] = [str(_ROOT), str(_ROOT / "tests")]
    for threads in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(threads, "1")  # the workers fill the cores between them
    [(_, found)] = scheduler.run([Job(("survey", "", ""), function, args)])
    if found["status"] != "ok":
        reason = found.get("detail", found["status"])
        sys.exit(f"The run could not start: {reason}. See {scheduler.log}.")
    return found


def capacity(machine: Mapping[str, Any], workers: int | None) -> tuple[int, float]:
    """How many jobs may run at once, and the gigabytes that they may take together."""
    return workers or machine["cores"], _MEMORY_SHARE * machine.get("gigabytes", math.inf)


def _save(data: dict[str, Any], path: Path) -> None:
    """The file is whole at every moment, however the run ends."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(data, indent=1) + "\n")
    partial.replace(path)


def record(scheduler: Scheduler, jobs: Sequence[Job], data: dict[str, Any], path: Path) -> None:
    """Run `jobs`, and add each result to `data` and to its file as it comes."""
    rows = {
        job.key: dict(zip(("kind", "name", "way"), job.key, strict=True), status="not run")
        for job in jobs
    }
    data.setdefault("results", []).extend(rows.values())
    _save(data, path)
    for job, result in scheduler.run(jobs):
        rows[job.key] |= result
        _save(data, path)
        print(gpu_report.line(rows[job.key]), flush=True)

"""Check every program and case against eager on a GPU, and then time the benchmark programs beside
their peers. It runs from a checkout, on the installed torch and Triton. See docs/gpu-check.md."""

from __future__ import annotations

import argparse
import datetime
import json
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import gpu_report
from harness.gpu_scheduler import Job, Scheduler

ROOT = Path(__file__).resolve().parent.parent
_MEMORY_SHARE = 0.65  # for running jobs; the rest is for each worker's context, and idle workers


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
    data["results"] = [*rows.values()]
    _save(data, path)
    for job, result in scheduler.run(jobs):
        rows[job.key] |= result
        _save(data, path)
        print(gpu_report.line(rows[job.key]), flush=True)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs, cases and probes to run")
    parser.add_argument("--device", help='"cuda" if there is a GPU, and else "cpu"')
    parser.add_argument(
        "--size", choices=["tiny", "cpu", "gpu"], help='the full size: "gpu", or with none "tiny"'
    )
    parser.add_argument("--skip", nargs="*", default=[], choices=gpu_report.COMPILERS)
    parser.add_argument("--seconds", default=460, type=float, help="the time allowed, in all")
    parser.add_argument("--workers", type=int, help="one for each core by default")
    parser.add_argument("--output", default=Path("build/bench"), type=Path)
    return parser.parse_args()


def main() -> None:
    options = _options()
    deadline = time.monotonic() + options.seconds
    sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]
    for threads in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(threads, "1")  # the workers fill the cores between them
    options.output.mkdir(parents=True, exist_ok=True)
    path, page, chart, log = (
        options.output / f"gpu-check.{suffix}" for suffix in ("json", "md", "svg", "log")
    )
    for stale in (path, page, chart, log):
        stale.unlink(missing_ok=True)

    peers = [peer for peer in gpu_report.COMPILERS if peer not in options.skip]
    asked = options.device, options.size, options.names, peers
    survey = Job(("survey", "", ""), "harness.gpu_plan.survey", asked)
    [(_, found)] = Scheduler(log, deadline, options.seconds).run([survey])
    if found["status"] != "ok":
        sys.exit(f"The check could not start: {found.get('detail', found['status'])}. See {log}.")

    machine = found["machine"]
    data = {"machine": machine, "size": found["size"], "date": datetime.date.today().isoformat()}
    print(gpu_report.title(data), flush=True)
    workers = options.workers or machine["cores"]
    gigabytes = _MEMORY_SHARE * machine.get("gigabytes", math.inf)
    scheduler = Scheduler(log, deadline, options.seconds / 3, workers, gigabytes)
    record(scheduler, found["jobs"], data, path)

    page.write_text(gpu_report.markdown(data))
    if machine["gpu"]:
        chart.write_text(gpu_report.chart(data))
    print(f"\n{page.read_text()}")
    if failures := gpu_report.failures(data):
        sys.exit(f"{len(failures)} of tritongrad's jobs did not pass. See {path} and {log}.")


if __name__ == "__main__":
    main()

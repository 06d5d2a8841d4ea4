"""Check every program and case against eager on a GPU, and then time the benchmark programs beside
their peers. It runs from a checkout, on the installed torch and Triton. See docs/gpu-check.md."""

from __future__ import annotations

import argparse
import datetime
import sys
import time

from harness import gpu_report, gpu_runs
from harness.gpu_scheduler import Scheduler


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs, cases and probes to run")
    parser.add_argument(
        "--size", choices=["tiny", "cpu", "gpu"], help='the full size: "gpu", or with none "tiny"'
    )
    parser.add_argument("--skip", nargs="*", default=[], choices=gpu_report.COMPILERS)
    gpu_runs.add_options(parser)
    return parser.parse_args()


def main() -> None:
    options = _options()
    deadline = time.monotonic() + options.seconds
    suffixes = "json", "md", "svg", "log"
    path, page, chart, log = gpu_runs.fresh_files(options.output, "gpu-check", suffixes)

    peers = [peer for peer in gpu_report.COMPILERS if peer not in options.skip]
    asked = options.device, options.size, options.names, peers
    alone = Scheduler(log, deadline, options.seconds)
    found = gpu_runs.survey("harness.gpu_plan.survey", asked, alone)

    machine = found["machine"]
    data = {"machine": machine, "size": found["size"], "date": datetime.date.today().isoformat()}
    print(gpu_report.title(data), flush=True)
    capacity = gpu_runs.capacity(machine, options.workers)
    scheduler = Scheduler(log, deadline, options.seconds / 3, *capacity)
    gpu_runs.record(scheduler, found["jobs"], data, path)

    page.write_text(gpu_report.markdown(data))
    if machine["gpu"]:
        chart.write_text(gpu_report.chart(data))
    print(f"\n{page.read_text()}")
    if failures := gpu_report.failures(data):
        sys.exit(f"{len(failures)} of tritongrad's jobs did not pass. See {path} and {log}.")


if __name__ == "__main__":
    main()

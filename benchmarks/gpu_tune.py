"""Time other values of the tuning record's fields on a GPU, and set the model beside the times.
It runs from a checkout, on the installed torch and Triton. See docs/gpu-tune.md."""

from __future__ import annotations

import argparse
import datetime
import sys
import time

from harness import gpu_report, gpu_runs, tune_plan, tune_report
from harness.gpu_scheduler import Scheduler


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", help="the programs, labelled as in catalog.py")
    parser.add_argument("--fields", nargs="+", default=[], help="vary only these")
    parser.add_argument("--no-model", action="store_true", help="leave out the model's data")
    gpu_runs.add_options(parser)
    return parser.parse_args()


def main() -> None:
    options, start = _options(), time.monotonic()
    path, page, log = gpu_runs.fresh_files(options.output, "gpu-tune", ("json", "md", "log"))
    asked = options.device, options.labels, options.fields
    alone = Scheduler(log, start + options.seconds, options.seconds)
    found = gpu_runs.survey("harness.tune_planning.survey", asked, alone)

    data = {key: found[key] for key in ("machine", "size", "fields", "constants")}
    data |= {"date": datetime.date.today().isoformat(), "results": []}
    print(gpu_report.title(data), flush=True)
    sweep = tune_plan.Sweep(
        *(found[key] for key in ("device", "size", "labels", "custom", "fields")),
        constants=[] if options.no_model else [*found["constants"]],
    )
    capacity = gpu_runs.capacity(data["machine"], options.workers)
    # Each stage's jobs follow from the results before it. It ends by this share of the time.
    for stage, share in [(sweep.defaults, 0.25), (sweep.variants, 0.5), (sweep.timing, 1)]:
        deadline = start + share * options.seconds
        scheduler = Scheduler(log, deadline, options.seconds / 4, *capacity)
        gpu_runs.record(scheduler, stage(data["results"]), data, path)

    page.write_text(tune_report.markdown(data))
    print(f"\n{page.read_text()}")
    if failures := tune_report.failures(data):
        sys.exit(f"{len(failures)} jobs did not pass. See {path} and {log}.")


if __name__ == "__main__":
    main()

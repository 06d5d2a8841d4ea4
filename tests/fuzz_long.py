"""Compare random programs with eager PyTorch, until enough different ones agree on each target.

Each program that fails is left in build/fuzz, and makes this exit with 1.
"""

import argparse
import collections
import gc
import hashlib
import json
import multiprocessing
import os
import random
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import hypothesis
import torch
from fuzz import differential, write_module
from hypothesis import HealthCheck, Phase, strategies

COUNTS = {"reference": 4000, "cpu": 500, "triton": 500}
FOLDER = Path("build/fuzz")
LEDGER = FOLDER / "outcomes.json"
BATCH = 25  # programs
ROUND = 30  # batches for each worker


def start_worker():
    torch.set_num_threads(1)
    gc.freeze()  # or else each full collection goes through all of torch's objects
    gc.set_threshold(500_000)


def run_batch(target, count, seed, options):
    """Each program's outcome, by its name. A failure ends the batch."""
    outcomes, paths = {}, []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,  # the first is always the simplest
        deadline=None,
        database=None,
        phases=[Phase.generate] + [Phase.shrink] * options.shrink,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(strategies.randoms(use_true_random=False).map(write_module))
    def agrees(source):
        name = hashlib.sha256(source.encode()).hexdigest()[:12]
        paths.append(FOLDER / f"{target}_{seed}_{name}.py")
        paths[-1].write_text(source)
        if name not in outcomes:
            try:
                differential.check(paths[-1], target)
                outcomes[name] = "agree"
            except differential.Unsuitable:
                outcomes[name] = "unsuitable"

    try:
        agrees()
    except Exception:
        failed = paths[-1]
        print(f"{failed} fails on {target}:\n{traceback.format_exc(-6)}", flush=True)
        outcomes[failed.stem], paths = "FAIL", [path for path in paths if path != failed]
    for path in set(paths):
        path.unlink()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for target, count in COUNTS.items():
        parser.add_argument(f"--{target}", type=int, default=count, metavar=f"N={count}")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", action="store_true", help="make each failing program small")
    parser.add_argument("--again", type=Path, metavar="FILE", help="check only this kept program")
    parser.add_argument("--resume", action="store_true", help="count on from the last run")
    options = parser.parse_args()
    if options.again:
        target = options.again.name.partition("_")[0]
        return differential.check(options.again, target)

    print(f"seed {options.seed}", flush=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    seeds = random.Random(options.seed)
    seen = json.loads(LEDGER.read_text()) if options.resume else {}  # name: (target, outcome)

    def tally(target):
        return collections.Counter(outcome for on, outcome in seen.values() if on == target)

    def missing(target):
        return getattr(options, target) - tally(target)["agree"] - tally(target)["FAIL"]

    # New workers for each round bound the memory. `max_tasks_per_child` hangs on Python 3.11.
    spawning = multiprocessing.get_context("spawn")
    while turns := range(0, max(map(missing, COUNTS)), BATCH):
        targets = [target for turn in turns for target in COUNTS if turn < missing(target)]
        with ProcessPoolExecutor(options.jobs, spawning, start_worker) as pool:
            batches = {
                pool.submit(run_batch, target, BATCH, seeds.getrandbits(32), options): target
                for target in targets[: ROUND * options.jobs]
            }
            for batch in as_completed(batches):
                seen = {name: (batches[batch], x) for name, x in batch.result().items()} | seen
                LEDGER.write_text(json.dumps(seen))
                print("; ".join(f"{t}: {dict(tally(t))}" for t in COUNTS), flush=True)
    sys.exit(any(tally(target)["FAIL"] for target in COUNTS))


if __name__ == "__main__":
    main()

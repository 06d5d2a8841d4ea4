"""Execute the compiled kernels of random programs as PTX, until enough agree with eager PyTorch.

A program is a function of its seed. Each outcome is added to a ledger in the output folder as it
comes, and a later run goes on from there. A program that fails is kept beside the ledger, and makes
this exit with 1.
"""

import argparse
import atexit
import collections
import gc
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import triton
from fuzz import (
    differential,
    gated_cells,
    kernels,
    large_state_loops,
    programs,
    recurrences,
    unguarded,
)
from triton.backends.nvidia.compiler import CUDABackend

import tritongrad
from support import kernel_audit
from tritongrad.targets.rejections import are_checks_on

ARCHITECTURES = "sm_90", "sm_80"
GENERAL_SHARE = 0.1  # of programs come from the general generator, whose loops are often stepped
CELL_SHARE = 0.06  # are recurrent cells that get a cooperative kernel
CHUNKED_EVERY = 17  # one program in so many has a large state, and runs in chunks of steps
INDEXING_EVERY = 9  # one program in so many has lookups, a table, and loops of varying length
REPLAYED_EVERY = 11  # one program in so many has its loops replayed as CUDA graphs
RECURRENCE_SHARE = 0.06  # are loops that run parallel in time
CPU_SECONDS = 120  # for one program. After that its compiler counts as hung.


def write_program(seed, folder):
    draw = random.Random(seed)
    if seed % CHUNKED_EVERY == CHUNKED_EVERY - 1:
        text = large_state_loops.write_module(draw)
    elif seed % INDEXING_EVERY == INDEXING_EVERY - 1:
        text = kernels.write_module(draw, kernels.IndexingWriter)
    elif (lot := draw.random()) < GENERAL_SHARE:
        text = programs.write_module(draw, is_wide=True)
    elif lot < GENERAL_SHARE + RECURRENCE_SHARE:
        text = recurrences.write_module(draw)
    else:
        text = (gated_cells if lot > 1 - CELL_SHARE else kernels).write_module(draw)
    (path := folder / f"{ARCHITECTURES[seed % 2]}_{seed}.py").write_text(text)
    return path


def check(path):
    """The outcome, and whether a kernel held a loop."""
    arch, _, seed = path.stem.rpartition("_")
    is_replayed = seed.isdecimal() and int(seed) % REPLAYED_EVERY == REPLAYED_EVERY - 1
    try:
        run = differential.check_replayed if is_replayed else differential.check_kernels
        launches = run(path, arch)
    except differential.Unsuitable:
        return {"outcome": "unsuitable"}
    except RuntimeError as error:
        if "PassManager::run failed" not in str(error) or are_checks_on():
            raise
        # Triton has raised. A user's call finds that out first, and takes the loop's next plan.
        with mock.patch.dict(os.environ, TRITONGRAD_CHECK_KERNELS="1"):
            outcome = check(path)["outcome"]
        return {"outcome": f"{outcome}, once a plan that Triton fails on is rejected"}
    has_loop = any("_scan_" in x.name or "_while_" in x.name for x in launches)
    return {"outcome": "agree" if launches else "no kernel", "loop": has_loop}


def check_apart(path, pipe):
    """In a process of its own, since Triton's compiler can crash or hang."""
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    torch.set_num_threads(1)  # a fork loses torch's pool, and autograd's threads race to remake it
    with open(path.with_suffix(".log"), "w") as log, tempfile.TemporaryDirectory() as cache:
        os.dup2(log.fileno(), sys.stderr.fileno())
        triton.knobs.cache.dir = os.environ["TRITONGRAD_CACHE_DIR"] = cache
        try:
            pipe.send(check(path))
        except Exception as error:
            traceback.print_exc()
            detail = " ".join(f"{type(error).__name__}: {error}".split())
            pipe.send({"outcome": "FAIL", "detail": detail[:200]})


def outcomes(seeds, options):
    """Each program's record as it ends. It takes a seed only when a job is free."""
    context, running = multiprocessing.get_context("fork"), {}
    while True:
        for seed in itertools.islice(seeds, options.jobs - len(running)):
            path, (ours, theirs) = write_program(seed, options.output), context.Pipe(duplex=False)
            (child := context.Process(target=check_apart, args=(path, theirs))).start()
            theirs.close()
            running[ours] = child, seed, path, time.monotonic()
        if not running:
            return
        for pipe in wait(running):
            child, seed, path, start = running.pop(pipe)
            child.join()
            crash = {"outcome": "FAIL", "detail": f"the process ended with {child.exitcode}"}
            record = crash if child.exitcode else pipe.recv()
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
            if record["outcome"] != "FAIL":
                path.unlink()
                path.with_suffix(".log").unlink()
            seconds = round(time.monotonic() - start, 1)
            yield {"seed": seed, "program": digest, "seconds": seconds, **record}


def warm_up(xs):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ x).softmax(1)
    return h


def prepare(options):
    """Each child then starts with torch and Triton warmed up."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # A process that has run a backward pass has threads, and cannot be forked.
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        triton.knobs.cache.dir = folder
        if not options.ptxas:  # its empty binaries must stay out of Triton's usual cache
            CUDABackend.make_cubin = lambda *args: b""
        with kernel_audit.executing():
            tritongrad.compile(warm_up, target="triton")(torch.ones(3, 16, 16))
    gc.freeze()
    atexit.register(gc.unfreeze)  # or else Triton reports its objects as leaks
    gc.set_threshold(500_000)


def main():
    os.environ.setdefault("TRITONGRAD_CHECK_KERNELS", "0")  # the executor compiles each kernel
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="of programs that must agree")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--ptxas", action="store_true", help="also see that the PTX assembles")
    parser.add_argument(
        "--without", choices=unguarded.WORKAROUNDS, help="stop at the first failure"
    )
    parser.add_argument("--again", type=Path, nargs="+", metavar="FILE", help="check only these")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz_ptx"))
    options = parser.parse_args()
    if options.again:
        for path in options.again:
            print(path, check(path), flush=True)
        return
    options.output /= f"triton-{triton.__version__}" + f"-without-{options.without}" * bool(
        options.without
    )
    options.output.mkdir(parents=True, exist_ok=True)
    (ledger := options.output / "ledger.jsonl").touch()
    records = [json.loads(line) for line in ledger.read_text().splitlines()]
    prepare(options)
    if options.without:
        unguarded.without(options.without).start()

    def tally():
        distinct = {x["program"]: x for x in records}.values()
        loops = sum(x.get("loop", False) for x in distinct)
        return collections.Counter(
            [x["outcome"] for x in distinct] + ["with a loop kernel"] * loops
        )

    def is_wanted(_):
        return tally()["agree"] < options.count and not (options.without and tally()["FAIL"])

    done = {x["seed"] for x in records}
    seeds = (seed for seed in itertools.count(options.seed) if seed not in done)
    for record in outcomes(itertools.takewhile(is_wanted, seeds), options):
        records.append(record)
        with ledger.open("a") as file:
            print(json.dumps(record), file=file)
        if record["outcome"] == "FAIL" or len(records) % 25 == 0:
            print(record if record["outcome"] == "FAIL" else dict(tally()), flush=True)
    print(f"{ledger}: {dict(tally())}")
    sys.exit(bool(tally()["FAIL"]))


if __name__ == "__main__":
    main()

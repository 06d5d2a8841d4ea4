"""Train small random Python programs eagerly and compiled, until enough of them have agreed.

A program is a function of its seed. Each outcome is added to a ledger in the output folder as it
comes, and a later run goes on from there. A program that fails is kept beside the ledger, and makes
this exit with 1. So does a run in which most programs do not compile with their loops.
Several processes may share the folder and the count, if their first seeds are far apart.
"""

import argparse
import gc
import itertools
import linecache
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from fuzz import shrinking
from fuzz.differential import Unsuitable
from fuzz.ledger import Ledger, digest
from fuzz.python import worlds
from fuzz.python.programs import write_script

C_EVERY = 100  # one program in so many is compiled to C
CPU_SECONDS = 60  # for one program. After that it counts as hung.
AGREEMENTS = "loop", "downgraded", "no loop", "unrolled", "partly", "eager", "raises"


class Hung(BaseException):
    pass


def write_program(seed, folder, has_break=False):
    target = "cpu" if seed % C_EVERY == C_EVERY - 1 else "reference"
    script = write_script(random.Random(seed), has_break=has_break)
    (path := folder / f"{target}_{seed}.py").write_text(script)
    return path


def check(path, seconds=CPU_SECONDS, is_loud=False):
    def stop(*_):
        raise Hung

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return worlds.check(path, path.name.partition("_")[0])
    except worlds.KnownLimit as limit:
        return {"outcome": "known limit", "detail": str(limit)}
    except Unsuitable:
        return {"outcome": "unsuitable"}
    except (Exception, Hung) as error:
        if is_loud:
            traceback.print_exc()
        kind = error.kind if isinstance(error, worlds.Difference) else type(error).__name__
        return {"outcome": "FAIL", "kind": kind, "detail": str(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        linecache.cache.pop(str(path), None)


def shrink(path):
    """Writes beside `path` a small program that fails in the same way."""
    kind, numbers = check(path).get("kind"), itertools.count()
    with tempfile.TemporaryDirectory() as folder:

        def still_fails(source):
            (smaller := Path(folder, f"{path.stem}_{next(numbers)}.py")).write_text(source)
            return check(smaller, CPU_SECONDS / 10).get("kind") == kind

        source = shrinking.shrink(path.read_text(), still_fails) if kind else path.read_text()
    (small := path.with_stem(f"{path.stem}_small")).write_text(source)
    return small


def run(options):
    for seed in Ledger(options.output).new_seeds(options.seed):
        ledger = Ledger(options.output)  # other processes may have added to it
        if sum(map(ledger.tally().__getitem__, [*AGREEMENTS, "FAIL"])) >= options.count:
            break
        path, start = write_program(seed, options.output, options.breaks), time.process_time()
        record = {"seed": seed, "program": digest(path), **check(path)}
        ledger.add(record | {"seconds": round(time.process_time() - start, 2)})
        if record["outcome"] == "FAIL":
            print(f"{shrink(path) if options.shrink else path}: {record['kind']}", flush=True)
        else:
            path.unlink()
        if len(ledger.records) % 100 == 0:
            print(dict(ledger.tally()), flush=True)
    tally = ledger.tally()
    print(f"{ledger.path}: {dict(tally)}")
    kept = tally["partly"] if options.breaks else tally["loop"] + tally["downgraded"]
    return bool(tally["FAIL"]) or 2 * kept < sum(tally[x] for x in AGREEMENTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="of programs that eager can judge")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--shrink", action="store_true", help="make each failing program small")
    parser.add_argument("--breaks", action="store_true", help="give each program a graph break")
    parser.add_argument("--again", type=Path, nargs="+", metavar="FILE", help="check only these")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz_python"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # or else each full collection goes through all of torch's objects
    gc.set_threshold(100_000)
    if not options.again:
        sys.exit(run(options))
    outcomes = []
    for path in map(shrink, options.again) if options.shrink else options.again:
        outcomes.append(check(path, is_loud=True))
        print(path, outcomes[-1], flush=True)
    sys.exit(any(x["outcome"] == "FAIL" for x in outcomes))


if __name__ == "__main__":
    main()

"""A training step of each library's program, beside eager: the table of docs/libraries.md."""

import argparse
import importlib.metadata
import os
import sys
import tempfile
import time
import warnings
from unittest import mock

import torch
from cpu_peers import race
from peers import table

import tritongrad
from wild import libraries, outcomes

# For each program of libraries.py: its length, its batch and its width.
SIZES = {
    "torchdiffeq_rk4": (100, 64, 32),
    "torchdiffeq_dopri5": (100, 64, 32),
    "torchdiffeq_adjoint": (100, 64, 32),
    "crf_nll": (128, 32, 20),
    "pot_sinkhorn": (256, 4, 8),
    "snntorch_leaky": (100, 64, 128),
    "snntorch_hidden": (100, 64, 128),
    "norse_lif": (100, 64, 128),
    "spikingjelly_lif": (100, 64, 128),
    "spikingjelly_plif_steps": (100, 64, 128),
    "torch_kf": (200, 16, 8),
    "ncps_cfc": (200, 32, 64),
    "mambapy_sequential": (256, 4, 64),
    "xlstm_slstm": (128, 16, 32),
    "hf_mamba": (256, 2, 32),
    "hf_rwkv": (256, 2, 32),
    "hf_delta_rule": (256, 2, 64),
    "lstm_packed": (120, 32, 64),
    "torchrl_gae": (500, 64, 8),
}


def training_step(program, args):
    def step():
        results = program(*args)
        results = results if isinstance(results, tuple | list) else [results]
        sum(y.sum() for y in results if y.requires_grad).backward()

    return step


def row(name):
    build = getattr(libraries, f"wild_{name}")
    (eager, args), (twin, _) = build(), build()
    compiled = tritongrad.compile(twin)
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = outcomes.call(compiled, args, outcomes.named_parameters(twin), 0)
    first_call = time.perf_counter() - start
    wanted = outcomes.call(eager, args, outcomes.named_parameters(eager), 0)
    if difference := outcomes.difference(found, wanted):
        raise SystemExit(f"{name}: {difference}")
    is_whole = not any(x.category is tritongrad.FallbackWarning for x in caught)
    steps = {"eager": training_step(eager, args), "ours": training_step(compiled, args)}
    seconds = race(steps)
    return [
        f"`{name}`",
        ", ".join(map(str, SIZES[name])),
        "whole" if is_whole else "its loops",
        f"{first_call:.1f}",
        *(f"{x * 1e3:.1f}" for x in seconds.values()),
        f"{seconds['eager'] / seconds['ours']:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(SIZES)}")
    rows = []
    for name in parser.parse_args().names or SIZES:
        sizes = dict(zip("TBH", SIZES[name], strict=True))
        with tempfile.TemporaryDirectory() as cache, mock.patch.multiple(libraries, **sizes):
            os.environ["TRITONGRAD_CACHE_DIR"] = cache  # so that the first call compiles
            rows.append(row(name))
        print(*rows[-1], file=sys.stderr)
    header = ["Program", "Sizes", "Compiled", "First call, s", "Eager, ms", "Ours, ms", "Speed-up"]
    print(table(header, rows))
    print(f"\ntorch {importlib.metadata.version('torch')}, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()

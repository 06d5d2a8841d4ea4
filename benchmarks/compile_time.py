"""How the time to compile, forward and backward, grows with the number of ops.

    python benchmarks/compile_time.py [--target cpu] [--ops 1000 10000] [program ...]

Times are of the processor, and include the C compiler's. For Triton they end at its source.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

import tritongrad

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.samples import long_programs


def seconds(program, ops, target):
    x = torch.randn(4, 8, requires_grad=True)
    compiled = tritongrad.compile(program, target=target, fullgraph=True)
    start = sum(os.times()[:4])
    if target == "triton":
        tritongrad.explain(compiled, x, ops)
    else:
        compiled(x, ops).sum().backward()
    return sum(os.times()[:4]) - start


def main():
    programs = {program.__name__: program for program in long_programs.ALL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=programs, metavar="program")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--ops", nargs=2, type=int, default=[1000, 10_000])
    options = parser.parse_args()
    few, many = options.ops
    seconds(long_programs.chain, 2, options.target)  # imports
    print(f"| Program | {few:,} ops (s) | {many:,} ops (s) | Ratio |\n|---|---|---|---|")
    for name in options.names:
        short, long = (seconds(programs[name], ops, options.target) for ops in options.ops)
        print(f"| `{name}` | {short:.1f} | {long:.1f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITONGRAD_CACHE_DIR"] = empty
        main()

"""Write the IR, kernels and host code of the benchmark programs and their variants to a folder.

A refactoring must leave that folder unchanged:

    python benchmarks/generated_code.py before
    ...
    python benchmarks/generated_code.py after
    diff -r before after

Each program is compiled for an sm_90 GPU and for this CPU, at its full size. Nothing is run, and no
GPU is needed.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import tritongrad
from tritongrad.ir import host, kernel

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support import workloads  # noqa: E402

NAMES = [*workloads.NAMES, *workloads.VARIANTS]


def reports(name: str) -> Iterator[tuple[str, tritongrad.Report]]:
    """The report for each target, by the name of its folder."""
    yield "triton", workloads.plan(name).report
    if name in workloads.NAMES and name not in workloads.WHILES:
        yield "triton_bfloat16", workloads.plan(name, dtype=torch.bfloat16).report
    fn, args = workloads.make(name, "cpu" if "cpu" in workloads.sizes(name) else "gpu")
    yield "cpu", tritongrad.explain(tritongrad.compile(fn, target="cpu", fullgraph=True), *args)


def files(report: tritongrad.Report) -> dict[str, str]:
    """The text of each stage of one compilation, by the name of its file."""
    suffix = ".c" if report.target == "cpu" else ".py"
    texts = {f"{stage}.ir": text for stage, text in report.stages.items()}
    texts |= {f"{direction}.host.py": text for direction, text in report.host.items()}
    texts |= {name + suffix: text for name, text in report.kernels.items()}
    for direction, program in report._compilation.programs.items():
        texts[f"{direction}.hostir"] = host.to_text(program.lowered)
        texts |= {f"{x.name}.kernelir": kernel.to_text(x) for x in program.lowered.kernels}
        loops = program.sources.host_loops.values()
        texts |= {f"{direction}.host_loop_{i}.c": text for i, text in enumerate(loops)}
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("names", nargs="*", metavar="name", help="the programs; all by default")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"no program is called {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty, so old files could pass for new ones")
    os.environ.setdefault("TRITONGRAD_CHECK_KERNELS", "0")  # compiling them all takes minutes
    torch.set_num_threads(2)  # the CPU's grids depend on it
    for name in arguments.names or NAMES:
        for target, report in reports(name):
            (folder := arguments.folder / name / target).mkdir(parents=True)
            for file, text in files(report).items():
                # The IR cites source files, whose paths differ from one checkout to the next.
                (folder / file).write_text(text.replace(f"{ROOT}/", ""), encoding="utf-8")


if __name__ == "__main__":
    main()

"""The tables of docs/gpu-speed.md: what is counted and estimated of the benchmarks' Triton kernels.

It needs no GPU. It fails if an estimate misses its target, or a kernel does not fit its GPU.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import estimate
import estimate_tables
import torch
import triton
from peers import table

import tritongrad
from tritongrad.passes.lower.machine import resources

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import kernel_audit, workloads

ARCHITECTURES = "sm_80", "sm_90", "gfx942"
PAGE = Path(__file__).parents[1] / "docs" / "gpu-speed.md"


def _bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def _calls(plan: workloads.Plan) -> str:
    per_step = sum(launch.in_host_loop for launch in plan.report.launches)
    return f"{per_step} a step + {plan.calls - per_step}" if per_step else str(plan.calls)


def calls(names: Sequence[str], faults: list[str]) -> Iterator[str]:
    rows = []
    for name in names:
        fn, args = workloads.make(name, "tiny")
        ours = tritongrad.compile(fn, target="triton", fullgraph=True)
        audit = workloads.audit_step(ours, args, kernel_audit.interpreting)
        eager, plan = workloads.audit_step(*workloads.make(name, "cpu")), workloads.plan(name)
        saved = _bytes(plan.report.saved_bytes)
        if name in workloads.WHILES:
            saved += " per iteration"
        rows.append(
            [
                f"`{name}`",
                *(str(audit.calls), _calls(plan), f"{eager.calls:,}"),
                *(str(audit.syncs), str(plan.report.host_reads), f"{eager.syncs:,}"),
                f"{audit.bytes_moved / workloads.least_bytes(fn, args):.2f}",
                saved,
                ", ".join(str(launch.grid[0]) for launch in plan.loops),
            ]
        )
    header = "Calls, tiny", "gpu", "eager", "Host reads, tiny", "gpu", "eager"
    yield table(["Program", *header, "Bytes over least", "Saved", "Programs"], rows)
    if "selective_scan" in names:
        taped, segments = (
            workloads.plan("selective_scan", checkpoint=x) for x in ("state", "sqrt")
        )
        saved, whole = (_bytes(x.report.saved_bytes) for x in (segments, taped))
        yield (
            f'With `checkpoint="state"`, `selective_scan` saves {whole}. With `"sqrt"` it saves'
            f" {saved}, in {len(segments.loops)} loop kernels and {segments.calls} calls."
        )


def resources_used(names: Sequence[str], faults: list[str]) -> Iterator[str]:
    rows = []
    for name in names:
        for dtype in (torch.float32, torch.bfloat16)[: 1 if name in workloads.WHILES else 2]:
            plans = {x: workloads.plan(name, dtype=dtype, arch=x) for x in ARCHITECTURES}
            binaries = {arch: plan.compile(arch) for arch, plan in plans.items()}
            faults += [f"{dtype} {name}: {x}" for arch in plans for x in plans[arch].faults(arch)]
            kernels, own = plans["sm_90"].kernels, binaries["sm_90"]
            registers, spills = zip(*(x.registers_and_stack for x in own), strict=True)
            estimate = max(resources.registers(x.body, 32 * x.warps) for x in kernels)
            is_modelled = not any(x.is_by_thread for x in kernels)  # see threads/fitting.py
            rows.append(
                [
                    f"`{name}`",
                    str(dtype).removeprefix("torch."),
                    *(f"{max(x.shared_bytes for x in found):,}" for found in binaries.values()),
                    f"{max(resources.shared_bytes(x.body) for x in kernels):,}",
                    *(str(max(registers)), str(estimate) if is_modelled else "", str(max(spills))),
                    "yes" if any(x.tensor_cores for x in own) else "",
                ]
            )
    first, *others = ARCHITECTURES
    model = "sm_90, model", "Registers", "model", "Spilled bytes", "Tensor cores"
    yield table(["Program", "Type", f"Shared bytes, {first}", *others, *model], rows)


# Each part's function and labels. The function yields paragraphs, and adds to a list of faults.
PARTS = {
    "estimates": (estimate_tables.against_targets, [*estimate.TARGETS]),
    "loops": (estimate_tables.loops, [*estimate.TARGETS]),
    "others": (estimate_tables.others, estimate.OTHERS),
    "calls": (calls, workloads.NAMES),
    "resources": (resources_used, workloads.NAMES),
}


def with_part(page: str, name: str, text: str) -> str:
    """`page`, with `text` between the marks of the part called `name`."""
    head, rest = page.split(mark := f"<!-- table: {name} -->\n")
    return f"{head}{mark}\n{text}\n\n{rest[rest.index('<!-- end -->') :]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these programs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS], help="only these")
    parser.add_argument("--page", action="store_true", help="put the tables into the manual too")
    asked = parser.parse_args()
    known = {x.partition(":")[0] for _, labels in PARTS.values() for x in labels}
    if unknown := set(asked.names) - known:
        parser.error(f"no table has a program called {', '.join(sorted(unknown))}")
    if asked.page and asked.names:
        parser.error("the manual's tables have every program, so --page takes no names")
    versions = f"With torch {torch.__version__.partition('+')[0]} and Triton {triton.__version__}:"
    faults: list[str] = []
    for name in asked.parts:
        part, labels = PARTS[name]
        if chosen := [x for x in labels if not asked.names or x.partition(":")[0] in asked.names]:
            text = "\n\n".join([versions, *part(chosen, faults)])
            print(text, end="\n\n", flush=True)
            if asked.page:
                PAGE.write_text(with_part(PAGE.read_text(), name, text))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

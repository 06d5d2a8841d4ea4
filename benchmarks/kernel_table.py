"""What the Triton kernels of the benchmark programs are, measured with no GPU: the tables of
docs/gpu.md. It fails if a kernel does not fit its GPU."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import triton
from peers import table

import tritongrad
from tritongrad.passes.lower.machine import resources

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import kernel_audit, workloads

ARCHITECTURES = "sm_80", "sm_90", "gfx942"


def _bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def _calls(plan: workloads.Plan) -> str:
    per_step = sum(launch.in_host_loop for launch in plan.report.launches)
    return f"{per_step} a step + {plan.calls - per_step}" if per_step else str(plan.calls)


def counts(names: Sequence[str]) -> Iterator[str]:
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
    calls = "Calls, tiny", "gpu", "eager", "Host reads, tiny", "gpu", "eager"
    yield table(["Program", *calls, "Bytes over least", "Saved", "Programs"], rows)
    if "selective_scan" in names:
        taped, segments = (
            workloads.plan("selective_scan", checkpoint=x) for x in ("state", "sqrt")
        )
        saved, whole = (_bytes(x.report.saved_bytes) for x in (segments, taped))
        yield (
            f'With `checkpoint="sqrt"`, `selective_scan` saves {saved} in place of {whole}, in'
            f" {len(segments.loops)} loop kernels and {segments.calls} calls."
        )


def compiled(names: Sequence[str]) -> Iterator[str]:
    rows, faults = [], []
    for name in names:
        for dtype in (torch.float32, torch.bfloat16)[: 1 if name in workloads.WHILES else 2]:
            plans = {x: workloads.plan(name, dtype=dtype, arch=x) for x in ARCHITECTURES}
            binaries = {arch: plan.compile(arch) for arch, plan in plans.items()}
            faults += [f"{dtype} {name}: {x}" for arch in plans for x in plans[arch].faults(arch)]
            kernels, own = plans["sm_90"].kernels, binaries["sm_90"]
            registers, spills = zip(*(x.registers_and_stack for x in own), strict=True)
            estimate = max(resources.registers(x.body, 32 * x.warps) for x in kernels)
            rows.append(
                [
                    f"`{name}`",
                    str(dtype).removeprefix("torch."),
                    *(f"{max(x.shared_bytes for x in found):,}" for found in binaries.values()),
                    f"{max(resources.shared_bytes(x.body) for x in kernels):,}",
                    *(str(max(registers)), str(estimate), str(max(spills))),
                    "yes" if any(x.tensor_cores for x in own) else "",
                ]
            )
    first, *others = ARCHITECTURES
    model = "sm_90, model", "Registers", "model", "Spilled bytes", "Tensor cores"
    yield table(["Program", "Type", f"Shared bytes, {first}", *others, *model], rows)
    if faults:
        sys.exit("\n".join(faults))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=workloads.NAMES, help="programs to measure")
    names = parser.parse_args().names
    print(f"torch {torch.__version__}, Triton {triton.__version__}\n")
    for part in (counts, compiled):
        for text in part(names):
            print(text, end="\n\n", flush=True)


if __name__ == "__main__":
    main()

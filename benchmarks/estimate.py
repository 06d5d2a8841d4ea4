"""An H100's time for forward plus backward, estimated with no GPU. It fails if a target is missed.

catalog.py explains the labels. Every time is an estimate, and docs/gpu-speed.md states its error.
"Device" is the time if the host never holds the GPU up, as in a CUDA graph, and is what is held to
the target. "Python" has every call made from Python, even those that a mode replays as a graph.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from catalog import Size, Workload
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import h100
from harness.gpu_report import PUBLISHED
from tritongrad.compat.triton import triton_faults
from tritongrad.driver.autograd.wiring import Wirings
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.runtime.launch import Launcher
from tritongrad.tuning import Tuning

# Milliseconds on the model's scale, with Triton 3.7 or later.
TARGETS = {
    "lstm": 1.4,
    "lstm:bf16": 1.8,
    "norm_gru": 2.0,
    "token_rnn": 0.4,
    "crf": 0.32,
    "spiking": 1.15,
    "selective_scan": 1.1,
    "linear_attention": 2.6,
    "long_gate": 0.2,
    "adaptive_ode": 1.1,
    "sinkhorn": 0.45,
    "wave": 5.0,
    "wave:reduce-overhead": 5.0,
    "gated_norm": 0.6,
    "wide_lstm:reduce-overhead": 16.0,
    "wide_lstm:bf16:reduce-overhead": 8.0,
}
# These have no targets. They show whether a gain holds for other cells and other widths.
OTHERS = [
    *(f"{cell}:512x32x{width}" for cell in ("lstm", "gru") for width in (24, 48, 96, 100)),
    *(f"padded_rnn:512x32x{width}" for width in (24, 48, 100)),
    *("gru:512x32x48:bf16", "joined_gru:512x32x48", "norm_gru:512x32x48", "headed_lstm:512x8x4x24"),
    *("min_gru:4096x4x48", "token_rnn:512x32x96x1000", "crf:512x32x24", "hmm", "rwkv:4096x2x96"),
    *PUBLISHED,
]
# No data is computed, so a `while` is given its trips: those at the "cpu" size, scaled by the end
# time. Any other is given 100.
WHILE_TRIPS = {"adaptive_ode": 1650, "sinkhorn": 70}


def of_call(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    while_trips: int = 100,
    tuning: Tuning | None = None,
    **options: Any,
) -> h100.Timeline:
    """Forward, and backward if there is one. Only the shapes and types of `examples` matter.
    `options` are those of `tritongrad.compile`."""
    chosen = Options(target="triton:sm_90", fullgraph=True, **options)
    compiled = CompiledFunction(fn, chosen, tuning)
    args = untouched(examples, "cpu")
    wanted = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]

    def step() -> None:
        if live := [y for y in tree_leaves(compiled(*args)) if y.requires_grad]:
            torch.autograd.grad(live, wanted, [*map(torch.empty_like, live)], allow_unused=True)

    with (
        mock.patch.dict(os.environ, triton_faults.environment()),  # as the kernels are compiled
        mock.patch.object(Launcher, "read", _read),
        # Values would say which inputs get a gradient. With none, all that may get one do.
        mock.patch.object(Wirings, "select", lambda wirings, *_: wirings.widest),
    ):
        return h100.record(step, while_trips)


def _read(_: Launcher, counts: Tensor) -> list[int]:
    """The model sees a read by `item`, and answers it with the trips. It does not see `tolist`."""
    return [int(counts[0, 0].item())] * len(counts)


def untouched(examples: Sequence[Any], device: str) -> list[Any]:
    """Arguments like these, with no values. On a CPU, memory that is never touched is free."""

    def like(x: Tensor) -> Tensor:
        return torch.empty_like(x, device=device, requires_grad=x.requires_grad)

    return tree_map_only(Tensor, like, [*examples])


def of_benchmark(label: str, size: Size = "gpu", **options: Any) -> h100.Timeline:
    work = Workload.named(label)
    trips = WHILE_TRIPS.get(work.name, 100)
    return of_call(work.fn, work.arguments(size), trips, **{**work.options, **options})


def misses(milliseconds: Mapping[str, float]) -> list[str]:
    """A sentence for each label whose time on the device is over its target."""
    return [
        f"{label} is estimated at {time:.3g} ms, and its target is {TARGETS[label]:g}."
        for label, time in milliseconds.items()
        if time > TARGETS.get(label, time)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", help="by default, all that have a target")
    parser.add_argument("--others", action="store_true", help="the cells that have no target")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the kernels")
    parser.add_argument("--save", type=Path, help="write the device's times to this file")
    parser.add_argument("--against", type=Path, help="give the gain over a file from --save")
    asked = parser.parse_args()
    labels = [*asked.labels, *OTHERS * asked.others] or [*TARGETS]
    try:
        for label in labels:
            Workload.named(label)
        before = json.loads(asked.against.read_text()) if asked.against else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    def show(label: str, *cells: object) -> None:
        print(f"{label:<32}", *(f"{x:>9}" for x in cells), flush=True)

    show("Estimates, ms", "Calls", "Python", "Device", "Target", "Gain" if before else "")
    times = {}
    for label in labels:
        found = of_benchmark(label)
        time = times[label] = found.device_microseconds / 1e3
        gain = f"{before[label] / time:.2f}" if label in before else ""
        both = f"{found.microseconds / 1e3:.3f}", f"{time:.3f}"
        show(label, len(found), *both, TARGETS.get(label, ""), gain)
        if asked.verbose:
            print(found)
        if asked.save:
            asked.save.write_text(json.dumps(times, indent=1) + "\n")
    sys.exit("\n".join(misses(times)) or None)


if __name__ == "__main__":
    main()

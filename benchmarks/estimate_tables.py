"""The tables that come from the model of an H100. kernel_table.py prints them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import estimate
import torch
from catalog import Workload
from peers import table

import faster_kernels
import h100
from h100.constants import BYTES_PER_US, FLOPS_PER_US

_timeline = functools.cache(estimate.of_benchmark)
_MAIN_SHARE = 0.05  # of a program's time. Lesser kernels are not listed.


def _cell(gates: int, matrices: int = 2) -> Callable[..., int]:
    return lambda t, b, h, *_: 3 * matrices * 2 * t * b * h * gates * h


# Forward plus backward, from the sizes. Where none is given, the roofline counts bytes alone.
_FLOPS: dict[str, Callable[..., float]] = {
    "lstm": _cell(4),
    "wide_lstm": _cell(4),
    "norm_gru": _cell(3),
    "token_rnn": _cell(1, matrices=1),
    "selective_scan": lambda t, b, d, n: 3 * 6 * t * b * d * n,
    "linear_attention": lambda t, heads, d: 3 * 5 * t * heads * d * d,
    "crf": lambda t, b, k: 3 * 4 * t * b * k * k,
    "wave": lambda t, n: 3 * 10 * t * n * n,
    "adaptive_ode": lambda n, _: 3 * 25 * estimate.WHILE_TRIPS["adaptive_ode"] * n,
    "sinkhorn": lambda n, _: 3 * 8 * estimate.WHILE_TRIPS["sinkhorn"] * n * n,
}
# These return as much as their first argument. The others' outputs are too small to matter.
_STACKS = (
    "lstm",
    "wide_lstm",
    "norm_gru",
    "spiking",
    "selective_scan",
    "linear_attention",
    "long_gate",
)


def _roofline(label: str) -> float:
    """In microseconds. It moves the arguments twice, and the output, its gradient and the
    arguments' gradients once, or else does the least arithmetic."""
    work = Workload.named(label)
    args = work.arguments()
    moved = sum(x.nbytes * (2 + x.requires_grad) for x in args if torch.is_tensor(x))
    if work.name in _STACKS:
        moved += 2 * args[0].nbytes
    flops = _FLOPS[work.name](*work.sizes["gpu"]) if work.name in _FLOPS else 0
    return max(moved / BYTES_PER_US, flops / FLOPS_PER_US[work.dtype.itemsize])


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1e3:.3g}"


def against_targets(labels: Sequence[str], faults: list[str]) -> Iterator[str]:
    rows = []
    for label in labels:
        found, custom = _timeline(label), ""
        if label in faster_kernels.SMALL:
            custom = _ms(faster_kernels.estimated(label).device_microseconds)
        faults += (missed := estimate.misses({label: found.device_microseconds / 1e3}))
        rows.append(
            [
                *(f"`{label}`", _ms(found.device_microseconds)),
                f"{estimate.TARGETS[label]:g}{', missed' if missed else ''}",
                *(custom, _ms(_roofline(label)), _ms(found.microseconds), f"{len(found):,}"),
            ]
        )
    header = (
        "Estimated, ms",
        "Target",
        "Custom kernels",
        "Roofline",
        "From Python",
        "Calls, counted",
    )
    yield table(["Program", *header], rows)


def _main_kernels(found: h100.Timeline) -> Iterator[h100.Estimate]:
    for kernel in found.kernels:
        spent = sum(x.microseconds for x in found if x.kernel is kernel)
        if spent >= _MAIN_SHARE * found.device_microseconds:
            yield kernel


def loops(labels: Sequence[str], faults: list[str]) -> Iterator[str]:
    rows = [
        [
            *(f"`{label}`" if not place else "", f"`{x.name}`", f"{x.programs:,} x {x.warps}"),
            *(str(x.registers), f"{x.trips:,}", f"{x.instructions:,.0f}"),
            *(f"{round(count, 1):g}" for count in (x.barriers, x.shuffles, x.waits)),
            f"{x.cycles:,.0f}",
        ]
        for label in labels
        for place, x in enumerate(_main_kernels(_timeline(label)))
    ]
    counted = "Programs x warps", "Registers", "Iterations", "Instructions", "Barriers", "Shuffles"
    yield table(["Program", "Kernel", *counted, "Waits, estimated", "Cycles, estimated"], rows)


def others(labels: Sequence[str], faults: list[str]) -> Iterator[str]:
    rows = [
        [f"`{x}`", _ms(_timeline(x).device_microseconds), str(len(_timeline(x)))] for x in labels
    ]
    yield table(["Program", "Estimated, ms", "Calls, counted"], rows)

"""Chooses which thread holds which elements of a program's block of the state.

Triton gives a tile's last axes to the threads, and keeps its first axes in each thread's registers.
So each axis of the state is split in two, and a block of [32 channels, 16 modes] on 128 threads

    becomes       a tile of [8 steps, 4 modes, 32 channels, 4 modes]

A sum over the modes then adds four terms in one thread, and needs two shuffles for the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tritongrad.passes.lower.machine.gpu import Gpu

# A sum across warps, as a number of shuffles: Triton stores, loads and waits twice over.
_WARP_CROSSING = 8


class Sum(NamedTuple):
    """A reduction of the state, or of a value like it."""

    axes: Collection[Hashable]
    is_serial: bool  # whether it is part of a recurrence, and so done for one step at a time


class Split(NamedTuple):
    """How one axis of a program's block is held."""

    registers: int  # neighbouring positions that one thread holds
    threads: int


def shuffles(threads: Sequence[int], summed: Collection[int], warp_size: int) -> float:
    """What it costs, in shuffles, to sum one value along some of these axes of threads."""
    total = 0.0
    for position in summed:
        in_warp = min(threads[position], max(warp_size // math.prod(threads[position + 1 :]), 1))
        total += math.log2(in_warp) + _WARP_CROSSING * (in_warp < threads[position])
    return total


def choose_layout(
    blocks: Mapping[Hashable, int], sums: Sequence[Sum], warps: int, gpu: Gpu
) -> dict[Hashable, Split]:
    """The split of each axis that makes `sums` cheapest. Neighbouring threads differ on the last.

    Of two layouts that cost the same, it takes the one that is more like the state's in memory.
    """

    def cost(layout: Mapping[Hashable, Split]) -> float:
        threads = [split.threads for split in layout.values()]
        total: float = sum(split.registers for split in layout.values())  # the inputs to read
        for axes, is_serial in sums:
            values = math.prod(x.registers for axis, x in layout.items() if axis not in axes)
            summed = [position for position, axis in enumerate(layout) if axis in axes]
            each = shuffles(threads, summed, gpu.facts.warp_size)
            # Each step waits for a serial sum. Any other may be transposed instead.
            total += values * (each if is_serial else min(each, gpu.tuning.gpu_transpose_shuffles))
        return total

    return min(_layouts(blocks, warps * gpu.facts.warp_size), key=cost)


def _layouts(blocks: Mapping[Hashable, int], threads: int) -> Iterator[dict[Hashable, Split]]:
    held = math.prod(blocks.values()) // threads
    for order in itertools.permutations(blocks):
        most = (min(blocks[axis], held) for axis in order)
        for counts in itertools.product(*([2**i for i in range(n.bit_length())] for n in most)):
            if math.prod(counts) == held:
                yield {a: Split(n, blocks[a] // n) for a, n in zip(order, counts, strict=True)}

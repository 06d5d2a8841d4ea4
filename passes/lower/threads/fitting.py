"""Chooses the number of threads for a kernel that is rewritten by thread, if any number will do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tritongrad.ir import kernel
from tritongrad.ir.kernel import Axis, Kernel, Let, Load, Statement, Store, Tile
from tritongrad.passes.lower.machine import resources
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import DoesNotFit, power_of_two
from tritongrad.passes.lower.threads.by_thread import by_thread
from tritongrad.passes.lower.threads.forms import Forms, Threads, axes_of

_OTHER_REGISTERS = 40  # vectors, addresses and counters


def fitted(source: Kernel, gpu: Gpu) -> Kernel:
    """`source`, rewritten by thread. Raises `DoesNotFit` if that does not suit it."""
    shapes = [[axis.block for axis in axes] for axes in _shapes(source.body, (Let, Load, Store))]
    loops = [s for s in kernel.walk(source.body) if isinstance(s, kernel.Repeat)]
    if any(len(shape) > 2 for shape in shapes) or any(resources.lets(source.body, "dot")):
        raise DoesNotFit("one row of it is more than vectors and the matrices that they meet")
    if any(len(axes) > 1 for axes in _shapes(loops, (Load, Store))):
        raise DoesNotFit("it moves a matrix to or from memory on each iteration")
    # Short of room, ptxas computes a matrix a few terms at a time. It spills if the loop also sums
    # one over its iterations, and a later plan can take that sum out of the loop.
    carries_matrix = any(len(x.current.axes) > 1 for loop in loops for x in loop.state)
    excess = {}
    for threads in _choices(shapes, gpu):
        held, working = _registers(loops, Forms(source.body, threads))
        room = gpu.thread_registers(threads.count) - _OTHER_REGISTERS - held
        if room >= (working if carries_matrix else 0):
            excess[threads] = max(working - room, 0)
    if not excess:
        raise DoesNotFit("its matrices do not fit in one program's registers")
    return by_thread(source, min(excess, key=excess.__getitem__))


def _shapes(
    body: Sequence[Statement], kinds: tuple[type[Let | Load | Store], ...]
) -> Iterator[Sequence[Axis]]:
    return (axes_of(s) for s in kernel.walk(body) if isinstance(s, kinds))


def _choices(shapes: Sequence[Sequence[int]], gpu: Gpu) -> list[Threads]:
    """Best first. All neighbours repeat the work on vectors, so more warps than a multiprocessor
    issues at once are worth having only for their registers."""
    tuning, size = gpu.tuning, gpu.facts.warp_size
    longest, largest = (max(1, *(f(x or [1]) for x in shapes)) for f in (max, math.prod))
    few = min(largest // tuning.gpu_thread_terms, tuning.gpu_few_warps * size)
    usual = min(power_of_two(max(few, longest, size)), gpu.most_threads)
    roomiest = gpu.facts.registers // power_of_two(gpu.thread_registers(size))
    return [Threads(n, size) for n in (usual, roomiest) if n >= longest]


def _registers(loops: Sequence[kernel.Repeat], forms: Forms) -> tuple[int, int]:
    """The registers of one thread for the matrices that a loop keeps throughout, and for the
    largest that it computes. `resources.registers` would count all that Triton never forms."""
    held = working = 0

    def words(x: Tile, is_carried: bool = False) -> list[int]:
        pairs = (pair for form in forms.of(x) for pair in zip(x.axes, form, strict=True))
        terms = (
            axis.block // split.sharers if is_carried else split.used_terms(axis)
            for axis, split in pairs
            if split
        )
        is_matrix = len(x.axes) == 2 and x.dtype.is_floating_point
        return [n * max(x.dtype.itemsize // 4, 1) for n in terms] if is_matrix else []

    for loop in loops:
        made = {x.variable: x for s in kernel.walk([loop]) for x in kernel.defines(s)}
        read = {x.variable: x for s in kernel.walk(loop.body) for x in kernel.reads(s)}
        constant = sum(n for x in read.values() if x.variable not in made for n in words(x))
        held = max(held, constant + sum(n for x in loop.state for n in words(x.current, True)))
        working = max([working, *(n for x in made.values() for n in words(x))])
    return held, working

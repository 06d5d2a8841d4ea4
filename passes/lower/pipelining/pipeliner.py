"""Keeps a GPU's counted loops from waiting for memory, and from being mostly bookkeeping.

    for t in n:                          for t in n, unrolled 8 times, in 3 stages:
      x = load xs(t)                       x = load xs(t)
      h = if load keeps(t):    becomes     h = select (load keeps(t)), h, x
        yield h
      else:
        yield x

Where Triton loads ahead, each iteration has two barriers. With few programs nothing else runs
meanwhile, so a short body is unrolled, and its copies share those.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import dims, kernel
from tritongrad.ir.kernel import Kernel, Load, Repeat, Statement, Store, Tile
from tritongrad.passes.lower.kernels.cleanup import remove_dead_statements
from tritongrad.passes.lower.machine import resources
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import count_programs, power_of_two
from tritongrad.passes.lower.pipelining import loading_ahead, work
from tritongrad.passes.lower.pipelining.selects import branches_to_selects


def pipeline_loops(source: Kernel, gpu: Gpu) -> None:
    """Changes the kernel in place. A cooperative one is built as it runs."""
    loops = [s for s in kernel.walk(source.body) if isinstance(s, Repeat) and s.length]
    if loops and not gpu.facts.is_amd and not source.cooperation:
        _Pipeliner(source, loops, gpu).run()
        kernel.verify(source)


class _Pipeliner:
    def __init__(self, source: Kernel, loops: Sequence[Repeat], gpu: Gpu) -> None:
        self.source, self.loops, self.gpu, self.tuning = source, loops, gpu, gpu.tuning

    @property
    def threads(self) -> int:
        return self.source.warps * self.gpu.facts.warp_size

    def are_lone(self, warps: int) -> bool:
        """Whether no warp of the grid takes turns with another, at so many warps a program."""
        most, programs = self.tuning.gpu_lone_warps, count_programs(self.source.grid)
        return programs * warps <= most * self.gpu.facts.multiprocessors

    def run(self) -> None:
        source, loops = self.source, self.loops
        for loop in loops:
            branches_to_selects(loop.body, self.threads, self.tuning)
        if all(work.is_elementwise(s) or isinstance(s, Repeat) for s in kernel.walk(source.body)):
            while self.gains_by_more_warps():
                source.warps *= 2
        self.block(source.body)
        source.body[:] = remove_dead_statements(source.body)
        for loop in loops:
            loading_ahead.ask_triton(loop, source, self.gpu)
        if self.are_lone(source.warps) and any(loop.unrolled > 1 for loop in loops):
            # To leave room for more warps, the assembler would not overlap the copies.
            warps = max(source.warps, self.tuning.gpu_lone_warps)
            source.registers = self.gpu.thread_registers(warps * self.gpu.facts.warp_size)

    def gains_by_more_warps(self) -> bool:
        """A thread's elements take turns. But with too few, Triton no longer loads them ahead."""
        warps, threads = 2 * self.source.warps, self.threads

        def left(threads: int) -> int:
            return sum(len(loading_ahead.left_by_triton(loop, threads)) for loop in self.loops)

        has_room = warps <= self.tuning.gpu_lone_warps and self.are_lone(warps)
        has_work = resources.largest_tile(self.source.body) > threads
        return has_room and has_work and left(2 * threads) == left(threads)

    def block(self, body: list[Statement]) -> None:
        statements = []
        for s in body:
            for inner in kernel.blocks(s):
                self.block(inner)
            if isinstance(s, Repeat) and s.length:
                statements += self.loop(s, s.length)
            statements.append(s)
        body[:] = statements

    def loop(self, loop: Repeat, length: Tile) -> list[Statement]:
        """Returns the statements to put before it."""
        tuning, carried = self.tuning, loading_ahead.left_by_triton(loop, self.threads)
        spare = max(self.gpu.spare_registers(self.source), tuning.gpu_min_loaded_registers)
        room = min(spare, tuning.gpu_max_loaded_registers)
        registers = loading_ahead.registers_for(carried, self.threads)
        if registers > room:
            carried = []
        is_long = self.trips(length) >= tuning.gpu_min_unrolled_trips
        if is_long and (carried or self.are_lone(self.source.warps)):
            most = room // registers if carried else tuning.gpu_max_unrolled
            loop.unrolled = self.copies(loop.body, min(most, tuning.gpu_max_unrolled))
        return loading_ahead.carry_in_registers(loop, carried) if carried else []

    def copies(self, body: Sequence[Statement], most: int) -> int:
        """How many times to unroll: a power of two. A reduction has barriers in every copy."""
        if not body or not all(map(work.is_elementwise, body)):
            return 1
        tuning, accesses = self.tuning, sum(isinstance(s, Load | Store) for s in body)
        most = min(
            most,
            tuning.gpu_max_unrolled_work // work.instructions(body, self.threads, tuning),
            tuning.gpu_max_unrolled_accesses // accesses if accesses else 1,
        )
        return max(power_of_two(most + 1) // 2, 1)

    def trips(self, length: Tile) -> int:
        """An estimate. Zero if the kernel computes it: unrolling takes seconds to compile."""
        if length.variable in self.source.scalars:
            return dims.estimate(self.source.scalars[length.variable])
        constants = resources.lets(self.source.body, "constant")
        known = (int(s.attrs["value"]) for s in constants if s.result == length)
        return next(known, 0)

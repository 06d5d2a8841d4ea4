"""The counts and the estimated time of one launch of a kernel."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from h100 import constants as c
from h100.sass import Instruction, disassemble, path_through
from h100.triton_ir import Source, read_source
from h100.warp_walk import walk

Span = tuple[int, int]  # the first and the last instruction


@dataclass(frozen=True)
class Estimate:
    name: str
    programs: int
    warps: int
    waves: int
    registers: int
    spilled: int  # bytes of stack for each thread
    trips: int  # of the source's longest loop, times those of the loops around it
    # What one warp does in the whole launch, divided by `trips`:
    instructions: float
    barriers: float
    shuffles: float
    waits: float  # whole DRAM latencies waited for
    cycles: float
    grid_barriers: float
    opcodes: Counter[str]  # such as "BRA" or "LDG"; here, only what is inside a loop counts
    bytes: int  # to and from DRAM, in the whole launch
    bounds: dict[str, float]  # microseconds, by what bounds them

    @property
    def microseconds(self) -> float:
        return max(self.bounds.values())

    def __str__(self) -> str:
        spills = f", spills {self.spilled} B" if self.spilled else ""
        grid = f" {self.grid_barriers:.3g} grid bar," if self.grid_barriers else ""
        return (
            f"{self.name}: {self.programs} x {self.warps} warps, {self.waves} wave(s),"
            f" {self.registers} registers{spills}; {self.trips} x ({self.instructions:.0f} instr,"
            f" {self.barriers:.3g} bar,{grid} {self.shuffles:.3g} shfl, {self.waits:.2f} waits,"
            f" {self.cycles:.0f} cycles); {self.bytes / 1e6:.1f} MB;"
            f" {self.microseconds:.1f} us by {max(self.bounds, key=self.bounds.get)}"
        )


def _main_end(code: Sequence[Instruction]) -> int:
    """Slow paths come after it."""
    last = max(i for i, x in enumerate(code) if x.opcode == "EXIT")
    leaves = (i for i, x in enumerate(code) if x.opcode in ("EXIT", "BRA") and not x.guard)
    return next(i + 1 for i in leaves if i >= last)


def _find_loops(code: Sequence[Instruction], source: Source) -> dict[int, Span]:
    """By their lines. Of the loops made from one line, the longest is the real one, and the others
    are its remainders."""
    jumps = {x.target: i for i, x in enumerate(code) if x.target is not None and x.target < i}
    spans = sorted(jumps.items(), key=lambda x: x[1] - x[0])
    loops = {code[b].line: (a, b) for a, b in spans if code[b].line in source.trips}
    unnamed = [(a, b) for a, b in spans if code[b].line not in source.trips]
    for line in sorted(source.trips.keys() - loops.keys()):  # a rotated loop has its test inside it
        free = [span for span in unnamed if span not in loops.values()]
        if holding := [(a, b) for a, b in free if any(x.line == line for x in code[a:b])]:
            loops[line] = holding[-1]
    return loops


@dataclass
class _Pass:
    """What one warp does from one instruction to another, with every trip of the loops between."""

    # Opcodes, the cycles that each unit is held, instructions ("issue"), grid barriers ("spins"),
    # and the time as it is ("cycles") and if every load hit in L1 ("cached").
    totals: Counter[str]
    in_loops: Counter[str]  # the part of that which those loops do
    trips: int = 1  # the most that any nest of them makes


@dataclass
class _Kernel:
    code: Sequence[Instruction]
    source: Source
    loops: dict[int, Span]
    warps: int
    latency: dict[int, int]  # of the load on each line

    def run(self, first: int, last: int, is_loop: bool) -> _Pass:
        found = _Pass(self._once(first, last, is_loop), Counter())
        inside = {line: (a, b) for line, (a, b) in self.loops.items() if first <= a and b < last}
        for line, (a, b) in inside.items():
            if any(start <= a and b < end for start, end in inside.values()):
                continue
            if self._is_spin(line):
                wait = c.GRID_BARRIER - c.DRAM
                found.totals.update(cycles=wait, cached=wait, spins=1)
                continue
            passes, inner = self._passes(line), self.run(a, b, True)
            found.totals.update({key: n * max(passes - 1, 0) for key, n in inner.totals.items()})
            found.in_loops.update({key: n * passes for key, n in inner.totals.items()})
            found.trips = max(found.trips, inner.trips * self.source.trips[line])
        return found

    def _once(self, first: int, last: int, is_loop: bool) -> Counter[str]:
        """The totals if each inner loop makes one pass."""
        path = list(path_through(self.code, first, last))
        totals: Any = Counter(x.opcode for x in path) + Counter(issue=len(path))
        for unit, held in (x.use for x in path if x.use[0]):
            totals[unit] += held * (c.SCHEDULERS if unit == "memory" else 1)
        half = min(max(8000 // len(path), 6), 48) if is_loop else 0  # as many to fill the pipeline
        # This is for a load to which the compiler gave another line.
        usual = max(c.DRAM, c.L2, key=[*self.latency.values()].count)
        loads = {"cycles": lambda line: self.latency.get(line, usual), "cached": lambda _: c.L1}
        for key, load in loads.items():
            ends = walk(path, self.warps, max(2 * half, 1), load)
            totals[key] = (ends[-1] - ends[half - 1]) / half if half else ends[0]
        return totals

    def _is_spin(self, line: int) -> bool:
        body = self.code[slice(*self.loops[line])]
        stores = self.source.thread_bytes[line]["tt.store"]
        return any(".STRONG" in x.name for x in body) and len(body) < 40 and not stores

    def _passes(self, line: int) -> float:
        """A loop that the compilers unrolled moves more bytes in a pass than its source does."""
        own, body = self.source.thread_bytes[line], self.code[slice(*self.loops[line])]
        op, opcodes = ("tt.store", ("STG",)) if own["tt.store"] else ("tt.load", ("LDG", "LDGSTS"))
        moved = sum(x.width for x in body if x.opcode in opcodes)
        unrolled = max(moved // own[op], 1) if own[op] and not own["nested"] else 1
        return self.source.trips[line] / unrolled


def _resident(warps: int, registers: int, shared_bytes: int) -> int:
    """How many programs one multiprocessor holds at once."""
    by_registers = c.SM_REGISTERS // (256 * warps * math.ceil(registers / 8))
    by_memory = c.SM_SHARED_BYTES // (shared_bytes + 1024)
    return max(min(by_registers, by_memory, c.SM_WARPS // warps, c.SM_PROGRAMS), 1)


def _estimate(binary: Any, programs: int, arguments: dict[str, Any], while_trips: int) -> Estimate:
    """`binary` is what `triton.compile` made. `arguments` are its tensors and numbers, by name."""
    warps, ttir = binary.metadata.num_warps, binary.asm["ttir"]
    parameters = re.findall(r"(%[\w.]+): ", ttir.partition("tt.func")[2].partition("\n")[0])
    given = dict(zip(parameters, arguments.values(), strict=True))
    sizes = {name: x.untyped_storage().nbytes() for name, x in given.items() if torch.is_tensor(x)}
    source = read_source(ttir, given | {x: x for x in sizes}, programs, 32 * warps, while_trips)
    in_l2 = {x for x, n in sizes.items() if n <= c.SMALL_BUFFER or source.moved[x] >= 2 * n}
    latency = {line: c.L2 if x in in_l2 else c.DRAM for line, x in source.loads.items()}

    code, registers, stack = disassemble(binary.asm["cubin"])
    end = _main_end(code)
    loops = _find_loops(code[:end], source)
    if lost := [line for line, trips in source.trips.items() if trips > 128 and line not in loops]:
        raise NotImplementedError(f"{binary.name}: the machine code has no loop for line {lost[0]}")
    whole = _Kernel(code, source, loops, warps, latency).run(0, end, False)
    totals, trips = whole.totals, whole.trips

    per_sm = math.ceil(programs / c.SMS)
    waves = math.ceil(per_sm / _resident(warps, registers, binary.metadata.shared))
    busy = max(totals[unit] for unit in ("issue", *(unit for unit, _ in c.UNITS.values())))
    in_dram = {x: n for x, n in source.moved.items() if x not in in_l2}
    moved = sum(min(n * programs, sizes.get(x, math.inf)) for x, n in in_dram.items())
    by_one_sm = per_sm * source.moved.total() / c.SM_BYTES_PER_CYCLE / c.CYCLES_PER_US
    return Estimate(
        *(binary.name, programs, warps, waves, registers, stack, trips),
        instructions=totals["issue"] / trips,
        barriers=totals["BAR"] / trips,
        shuffles=totals["SHFL"] / trips,
        waits=(totals["cycles"] - totals["cached"]) / (c.DRAM - c.L1) / trips,
        cycles=totals["cycles"] / trips,
        grid_barriers=totals["spins"] / trips,
        opcodes=Counter({x: n / trips for x, n in whole.in_loops.items() if x.isupper()}),
        bytes=moved,
        bounds={
            "latency": waves * totals["cycles"] / c.CYCLES_PER_US,
            "issue": busy * math.ceil(per_sm * warps / c.SCHEDULERS) / c.CYCLES_PER_US,
            "traffic": max(moved / c.BYTES_PER_US, by_one_sm),
            "programs": programs / c.PROGRAMS_PER_US,
        },
    )


def launch(
    kernel: Any, programs: int, *args: Any, while_trips: int = 100, **options: Any
) -> Estimate:
    """The estimate for `kernel[(programs,)](*args, **options)`. Meta tensors will do."""
    named = dict(zip(kernel.arg_names, args, strict=False))
    named |= {name: options.pop(name) for name in kernel.arg_names[len(args) :]}
    signature, constants, aligned = {}, {}, {}
    for position, (parameter, (name, x)) in enumerate(
        zip(kernel.params, named.items(), strict=True)
    ):
        is_free = parameter.do_not_specialize
        if parameter.is_constexpr or (type(x) is int and x == 1 and not is_free):
            signature[name], constants[name] = "constexpr", x
            continue
        signature[name] = triton.runtime.jit.mangle_type(x)
        start = x.storage_offset() * x.element_size() if torch.is_tensor(x) else x
        if type(start) is int and start % 16 == 0 and not is_free:
            aligned[position,] = [["tt.divisibility", 16]]
    binary = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", 90, 32), options
    )
    return _estimate(
        binary, programs, {k: x for k, x in named.items() if k not in constants}, while_trips
    )

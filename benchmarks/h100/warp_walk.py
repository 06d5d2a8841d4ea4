"""Walks one warp through machine code, and says when each pass ends."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from h100.constants import LATENCY, LOADS, OPERANDS_READ, OTHER_LATENCY, SCHEDULERS, TAKEN_BRANCH
from h100.sass import Instruction


def walk(
    path: Sequence[Instruction], warps: int, passes: int, load: Callable[[int], int]
) -> list[int]:
    """The cycle at which each pass ends. `load` gives the latency of a load on some line."""
    mates = math.ceil(warps / SCHEDULERS)
    pending: dict[int, list[int]] = defaultdict(list)  # when each scoreboard's counts come back
    free: dict[str, int] = defaultdict(int)
    now = copied = multiplied = 0
    ends = []
    for _ in range(passes):
        for x in path:
            for board in range(6) if x.waits else ():
                if x.waits >> board & 1:
                    now = max([now, *pending.pop(board, ())])
            opcode, (unit, cycles) = x.opcode, x.use
            start = now
            if unit:
                start = max(now, free[unit])
                held = max(cycles * warps, 4 * mates) if unit == "memory" else cycles * mates
                free[unit] = start + held
                is_queued = unit in ("memory", "special") or opcode == "HGMMA"
                now = max(now, start - 4 * held * is_queued)  # a queue holds four
                start += (held - cycles) * is_queued  # the last warp's turn
            done = start + (load(x.line) if opcode in LOADS else LATENCY.get(opcode, OTHER_LATENCY))
            if opcode == "LDGSTS":
                copied, done = max(copied, done), start + OTHER_LATENCY
            elif opcode == "LDGDEPBAR":
                done = max(copied, done)
            elif opcode == "HGMMA":
                multiplied = done + cycles
            elif x.name.startswith("WARPGROUP.DEPBAR"):
                now = max(now, multiplied)
            elif opcode == "DEPBAR":
                counts, allowed = pending[int(x.operands[0][2:])], int(x.operands[1], 16)
                while len(counts) > allowed:
                    now = max(now, counts.pop(0))
            elif opcode == "BAR":
                now = max(now, free["memory"]) + 12 + 2 * warps - x.stall
            elif opcode == "BRA" and not x.guard:
                now += TAKEN_BRANCH
            for board, time in ((x.writes, done), (x.reads, start + OPERANDS_READ)):
                if board < 6:
                    pending[board].append(time)
            now += max(x.stall, mates)
        ends.append(now)
    return ends

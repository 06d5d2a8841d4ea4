"""Estimates of the registers and the shared memory that Triton's compiler will give a kernel.

`make bench-kernels` prints them beside what the compiler reports.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from tritongrad.ir import kernel
from tritongrad.ir.dims import cdiv
from tritongrad.ir.kernel import Statement, Tile, Variable

_OTHER_REGISTERS = 32  # addresses, counters, and the temporaries of arithmetic
_DOT_REGISTERS = 16  # fragments of operands
_LAYOUT_CHANGES = 8192  # bytes for reductions, and for moving a tile between layouts


def lets(body: Sequence[Statement], *ops: str) -> Iterator[kernel.Let]:
    return (s for s in kernel.walk(body) if isinstance(s, kernel.Let) and s.op in ops)


def largest_tile(body: Sequence[Statement]) -> int:
    sizes = [1]
    for s in kernel.walk(body):
        if isinstance(s, kernel.Let | kernel.Load):
            sizes.append(s.result.size)
        elif isinstance(s, kernel.Store):
            sizes.append(Tile(s.value.variable, s.address.axes).size)
    return max(sizes)


def _weights(body: Sequence[Statement]) -> dict[Variable, int]:
    """The bytes of each dot operand that is made outside the dot's loop. Those stay on chip."""
    found: dict[Variable, int] = {}
    for loop in kernel.walk(body):
        if isinstance(loop, kernel.Repeat):
            inside = {x.variable for s in kernel.walk([loop]) for x in kernel.defines(s)}
            operands = (x for dot in lets(loop.body, "dot") for x in dot.operands)
            found |= {x.variable: x.nbytes for x in operands if x.variable not in inside}
    return found


def loaded_per_iteration(loop: kernel.Repeat) -> int:
    """The bytes that all copies of the loop's body load."""
    return loop.unrolled * sum(s.result.nbytes for s in loop.body if isinstance(s, kernel.Load))


def shared_bytes(body: Sequence[Statement]) -> int:
    """The shared memory of one program. Weights occupy it throughout. The other operands of dots
    reuse one another's room, as do the prefetch buffers of different loops.
    """
    weights = _weights(body)
    dots = list(lets(body, "dot"))
    passing = {x.variable: x.nbytes for d in dots for x in d.operands if x.variable not in weights}
    loops = [s for s in kernel.walk(body) if isinstance(s, kernel.Repeat)]
    streams = {x for loop in loops if loop.stages > 1 for x in _loaded(loop)}
    reused = sorted(size for x, size in passing.items() if x not in streams)[-4:]
    buffers = max(
        (loop.stages * loaded_per_iteration(loop) for loop in loops if loop.stages > 1), default=0
    )
    changes = min(max(4 * largest_tile(body), _LAYOUT_CHANGES), 2 * _LAYOUT_CHANGES)
    return sum(weights.values()) + sum(reused) + buffers + changes


def _loaded(loop: kernel.Repeat) -> set[Variable]:
    loads = {s.result.variable for s in loop.body if isinstance(s, kernel.Load)}
    turned = (s for s in lets(loop.body, "expand") if s.operands[0].variable in loads)
    return loads | {s.result.variable for s in turned}


def registers(body: Sequence[Statement], threads: int) -> int:
    """The registers of one thread. The compiler orders arithmetic as it likes, so this counts only
    the tiles that are live across a reduction, a dot, or the end of an iteration.
    """
    on_chip = _weights(body)
    peak = 0

    def words(tiles: Iterable[Tile]) -> dict[Variable, int]:
        return {
            x.variable: cdiv(x.size, threads) * (2 if x.dtype.itemsize == 8 else 1)
            for x in tiles
            if x.axes and x.dtype.itemsize > 1 and x.variable not in on_chip
        }

    def visit(block: Sequence[Statement], live: dict[Variable, int]) -> dict[Variable, int]:
        """The registers of each tile that is live before `block`, given those `live` after it.

        It changes `live` in place, as a copy for each statement would take quadratic time.
        """
        nonlocal peak
        peak = max(peak, sum(live.values()))
        for s in reversed(block):
            if isinstance(s, kernel.Let) and s.op in ("reduce", "dot"):
                live |= words(s.operands if s.op == "reduce" else [])
                peak = max(peak, sum(live.values()))
            for x in kernel.defines(s):
                live.pop(x.variable, None)
            if isinstance(s, kernel.Repeat):
                made = {x.variable for t in kernel.walk([s]) for x in kernel.defines(t)}
                reads = (x for t in kernel.walk(s.body) for x in kernel.reads(t))
                live |= words(x for x in reads if x.variable not in made)
                visit(s.body, live | words(state.next for state in s.state))
                live |= words(state.init for state in s.state)
            elif isinstance(s, kernel.Branch):
                pairs = zip(s.bodies, s.yields, strict=True)
                starts = [visit(branch, live | words(ys)) for branch, ys in pairs]
                live = {x: size for start in starts for x, size in start.items()}
            else:
                live |= words(kernel.reads(s))
        return live

    visit(body, {})
    operands = (_DOT_REGISTERS if any(lets(body, "dot")) else 0) + _columns_held(body, threads)
    return peak * 5 // 4 + _OTHER_REGISTERS + operands


def _columns_held(body: Sequence[Statement], threads: int) -> int:
    """The registers that hold weights. With no tensor cores, a thread reads one whole column of the
    weights for each column of its own. In a `while`, Triton keeps those in registers.
    """
    weights, held = _weights(body), dict[Variable, int]()
    whiles = [s for s in kernel.walk(body) if isinstance(s, kernel.Repeat) and s.length is None]
    for dot in lets(whiles, "dot"):
        if dot.operands[0].dtype == torch.float32 and dot.attrs["precision"] == "ieee":
            columns = min(math.isqrt(max(dot.result.size // threads, 1)), 4)
            depth = dot.operands[0].axes[-1].block
            held |= {x.variable: columns * depth for x in dot.operands if x.variable in weights}
    return sum(held.values())

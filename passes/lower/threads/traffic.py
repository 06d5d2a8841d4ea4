"""The barriers and shuffles that a kernel by thread needs, if Triton lays it out as intended.

The target compares them with those in the compiled code. More mean that this version of Triton has
moved some tile between threads, and the loop then takes its next plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import kernel
from tritongrad.ir.dims import cdiv
from tritongrad.ir.kernel import Kernel, Let, Statement
from tritongrad.ir.kernel.ops import reduced_axis
from tritongrad.passes.lower.machine import resources

# Triton guards each use of shared memory by a barrier on either side. So it does an assertion.
_BARRIERS_AROUND = 2


class Traffic(NamedTuple):
    barriers: int
    shuffles: int


def _words(let: Let) -> int:
    return cdiv(let.result.dtype.itemsize, 4)


def intended_traffic(source: Kernel, warp_size: int) -> Traffic:
    """The most that the code of the kernel's loops should hold."""
    constants = {s.result: s.attrs["value"] for s in resources.lets(source.body, "constant")}

    def of_block(body: Sequence[Statement]) -> Traffic:
        each = [Traffic(0, 0), *map(of_statement, body)]
        return Traffic(*map(sum, zip(*each, strict=True)))

    def of_statement(s: Statement) -> Traffic:
        match s:
            case Let(op="take") if source.warps == 1:  # Triton then shuffles each register
                held, wanted = (cdiv(x.size, warp_size) for x in s.operands)
                return Traffic(_BARRIERS_AROUND, held * wanted * _words(s))
            case Let(op="take" | "may_go_on") | kernel.Assert() | kernel.Barrier():
                return Traffic(_BARRIERS_AROUND, 0)
            case Let(op="reduce") if s.operands[0].size <= source.warps * warp_size:
                steps = reduced_axis(s).block.bit_length() - 1  # a larger tile's is in registers
                return Traffic(0, steps * _words(s))
            case kernel.Repeat():  # an inner loop may be unrolled, or have an iteration peeled
                barriers, shuffles = of_loop(s)
                copies = max(constants.get(s.length, 0) if s.length else 0, 2)
                return Traffic(barriers * copies, shuffles * copies)
        return of_block([inner for block in kernel.blocks(s) for inner in block])

    def of_loop(loop: kernel.Repeat) -> Traffic:
        """Loads that are issued ahead go through shared memory."""
        barriers, shuffles = of_block(loop.body)
        return Traffic(barriers + _BARRIERS_AROUND * (loop.stages > 1), shuffles)

    loops = [of_loop(s) for s in source.body if isinstance(s, kernel.Repeat)]
    return Traffic(*map(max, zip(Traffic(0, 0), *loops, strict=True)))

"""Orders a GPU kernel's statements so that they need fewer registers.

Backward recomputes forward's values first, and reads them last. In between they would hold
registers across every reduction and dot. So where `x` is needed at the end anyway,

    gate = sigmoid(x)                   total = dot(g, w)
    total = dot(g, w)       becomes     gate = sigmoid(x)
    d = total * gate * x                d = total * gate * x
"""

from __future__ import annotations

import bisect
from collections import defaultdict

from tritongrad.ir import kernel
from tritongrad.ir.kernel import Statement, Variable


def delay_arithmetic(body: list[Statement]) -> None:
    """Move arithmetic down to its first use, wherever its operands cost no more to keep."""
    for statement in body:
        for block in kernel.blocks(statement):
            delay_arithmetic(block)
    stops = [i for i, s in enumerate(body) if _is_stop(s)]
    local = {s.result.variable for s in body if isinstance(s, kernel.Let | kernel.Load)}
    uses: dict[Variable, list[int]] = defaultdict(list)
    places = list(range(len(body)))
    for i, s in reversed(list(enumerate(body))):
        if isinstance(s, kernel.Let) and s.operands and not _is_stop(s):
            first = min(uses[s.result.variable], default=i)
            kept = {
                x
                for x in s.operands
                if x.variable in local and max(uses[x.variable], default=i) < first
            }
            passes_a_stop = bisect.bisect_left(stops, first) > bisect.bisect_left(stops, i)
            if (
                passes_a_stop
                and sum(x.size for x in kept if x.size >= s.result.size) <= s.result.size
            ):
                places[i] = first
        for inner in kernel.walk([s]):
            for tile in kernel.reads(inner):
                uses[tile.variable].append(places[i])
    body[:] = [body[i] for i in sorted(range(len(body)), key=places.__getitem__)]


def _is_stop(s: Statement) -> bool:
    """Whether Triton's compiler keeps other arithmetic on its own side of `s`."""
    return isinstance(s, kernel.Let) and s.op in ("reduce", "dot")

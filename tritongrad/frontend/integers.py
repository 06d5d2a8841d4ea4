"""Python's integers have no limit, and the program's have 64 bits. This keeps them from wrapping.

count += 1                  cannot overflow in any time that a call could take, so it is left
state * a & 0xFFFFFFFF      may wrap, since only its low bits are read
t * t                       cannot overflow if the loop is short enough, so that is guarded
factorial *= t              overflows on a trip that capture can foresee: the loop is unrolled
total += labels[t].item()   is checked when the program runs
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from tritongrad.frontend import checks
from tritongrad.frontend.foresight import foresee
from tritongrad.frontend.tracer import active
from tritongrad.ir import Loop, Op, Region, Value, build, flow
from tritongrad.ir.errors import NumberLimitError
from tritongrad.ir.nodes import walk
from tritongrad.ir.ranges import MOST, limits

_INT64 = limits(torch.int64)
_SIZE_BOUNDS = MOST, 2**31, 2**20, 2**15  # a size's first four powers fit below these
_KEEP_LOW_BITS = "add", "sub", "mul", "neg", "and", "or", "xor"  # from the operands' low bits alone


def doubtful(body: Region, live: Collection[Value | Op]) -> set[Op]:
    """The ops of Python's arithmetic that have to be checked when the program runs."""
    tracer = active()
    exact = _read_whole(body, live) if tracer.staging.integers else ()
    values = [x for x in tracer.staging.integers if x in exact]
    found = {MOST: _unproved(body, values, MOST)}
    if found[MOST] and tracer.sizes.params:
        found |= {most: _unproved(body, values, most) for most in _SIZE_BOUNDS[1:]}
    most = min(found, key=lambda most: len(found[most]))
    for size in checks.input_sizes().values() if most < MOST else ():
        if abs(tracer.sizes.example(size)) < most:
            _guard_below(size if size.node.expr.is_nonnegative else abs(size), most)
    doubted = {x.op for x in found[most] if x.op}
    if doubted:
        _unroll_if_certain(body, doubted)
    return doubted


def check_overflow(result: Value) -> None:
    assert result.op
    rough = build.apply(result.op.name, *(build.cast(x, torch.float64) for x in result.op.operands))
    check_against(rough, result)


def check_against(rough: Value, result: Value) -> None:
    """`rough` is the same done in float64. A result that has wrapped is 2**64 away from that."""
    gap = build.apply("abs", rough - build.cast(result, torch.float64))
    build.check(gap < 2.0**62, NumberLimitError, "a Python integer does not fit in 64 bits")


def _read_whole(body: Region, live: Collection[Value | Op]) -> set[Value]:
    """The values of which more than the low 64 bits matter."""
    seeds, edges = list(body.results), list[tuple[Value, Value]]()
    for op in (op for op in walk(body.ops) if op in live):
        if op.name == "and" and any(x.constant and x.constant > 0 for x in op.operands):
            continue
        if op.name in (*_KEEP_LOW_BITS, "cond", "scan", "while", "recompute"):
            edges += [(target, source) for source, target in flow.data_edges(op)]
        else:
            seeds += op.operands
    return flow.reachable(edges, seeds)


def _unproved(body: Region, values: Sequence[Value], most: int) -> set[Value]:
    ranges = checks.known_ranges(most)
    for loop in (op for op in walk(body.ops) if isinstance(op, Loop)):
        ranges.enter(loop)
    return {x for x in values if not ranges.unwrapped(x).lies_in(_INT64)}


def _unroll_if_certain(body: Region, doubted: set[Op]) -> None:
    """Python's own integers are exact, so they take over where this call is sure to overflow."""
    tracer, limited = active(), set[Loop]()
    for op, ranges, loops in foresee(body.ops, doubted):
        found, sites = ranges.unwrapped(op.result), tracer.staging.integers[op.result]
        if not found.is_point:
            continue
        if not found.lies_in(_INT64):
            cause = "a Python integer outgrows 64 bits here"
            checks.refuse(cause, "Make it a float, or compute it outside.", sites, op.location)
        for loop in set(loops) - limited if sites else ():  # a longer call has to be foreseen too
            limited.add(loop)
            for size in (n for x, n in checks.input_sizes().items() if x in loop.sizes):
                _guard_below(size, tracer.sizes.example(size) + 1)
                what = "a longer loop is compiled again, since a Python integer may overflow"
                tracer.staging.downgrades[op.location, what] = None


def _guard_below(size: torch.SymInt, bound: int) -> None:
    bool(size < bound)  # torch guards every comparison that it is asked to decide
    active().sizes.check()

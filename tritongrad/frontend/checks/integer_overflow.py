"""Keeps Python's integers from wrapping. They are unbounded, but compiled code has 64 bits.

Each `+`, `-` and `*` on symbolic integers gets the cheapest treatment that is safe:

    count += 1                  nothing: no call could run long enough to overflow
    state * a & 0xFFFFFFFF      nothing: it may wrap, but only its low bits are used
    t * t                       a guard that the loop is short enough for it to fit
    factorial *= t              the loop is unrolled, since this call is sure to overflow
    total += labels[t].item()   a check when the program runs
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from tritongrad.compat.torch.torch_symbols import expression_of
from tritongrad.frontend.checks import emit
from tritongrad.frontend.checks.known_scalars import executions
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.ranges import MOST, limits
from tritongrad.ir.errors import NumberLimitError
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait

_INT64 = limits(torch.int64)
_SIZE_BOUNDS = MOST, 2**31, 2**20, 2**15  # below these, a size's 1st, 2nd, 3rd and 4th power fit


def may_overflow(body: Region, live: Collection[Value | Op]) -> set[Op]:
    """The ops of Python's integer arithmetic in `body` that need a run-time check.

    This adds guards on the sizes where that avoids checks, and refuses an overflow that is certain.
    """
    tracer = active()
    exact = _needed_exactly(body, live) if tracer.checks.python_integers else ()
    values = [x for x in tracer.checks.python_integers if x in exact]
    found = {MOST: _unproved(body, values, MOST)}
    if found[MOST] and tracer.sizes.params:
        found |= {most: _unproved(body, values, most) for most in _SIZE_BOUNDS[1:]}
    most = min(found, key=lambda most: len(found[most]))
    for size in emit.input_sizes().values() if most < MOST else ():
        if abs(tracer.sizes.example(size)) < most:
            _guard_below(size if expression_of(size).is_nonnegative else abs(size), most)
    unproved = {x.op for x in found[most] if x.op}
    if unproved:
        _unroll_if_certain(body, unproved)
    return unproved


def check_overflow(result: Value) -> None:
    """Emit a check that the op which made `result` has not wrapped."""
    assert result.op
    approximate = build.apply(
        result.op.name, *(build.cast(x, torch.float64) for x in result.op.operands)
    )
    check_against(approximate, result)


def check_against(approximate: Value, result: Value) -> None:
    """Emit a check that `result` has not wrapped, given the same computation in float64.

    A result that has wrapped is at least 2**64 away from that, far more than any rounding error.
    """
    gap = build.apply("abs", approximate - build.cast(result, torch.float64))
    build.check(gap < 2.0**62, NumberLimitError, "a Python integer does not fit in 64 bits")


def _needed_exactly(body: Region, live: Collection[Value | Op]) -> set[Value]:
    """The values whose true value matters, and not only its low 64 bits."""
    seeds, edges = list(body.results), list[tuple[Value, Value]]()
    for op in (op for op in walk(body.ops) if op in live):
        if op.name == "and" and any(x.constant and x.constant > 0 for x in op.operands):
            continue
        if has_trait(op, Trait.MODULAR, Trait.CONTROL_FLOW, Trait.YIELDS):
            edges += [(target, source) for source, target in dataflow.data_edges(op)]
        else:
            seeds += op.operands
    return dataflow.reachable(edges, seeds)


def _unproved(body: Region, values: Sequence[Value], most: int) -> set[Value]:
    """The `values` that range analysis cannot show to fit, even with sizes below `most`."""
    ranges = emit.known_ranges(most)
    for loop in (op for op in walk(body.ops) if isinstance(op, Loop)):
        ranges.enter(loop)
    return {x for x in values if not ranges.unwrapped(x).lies_in(_INT64)}


def _unroll_if_certain(body: Region, unproved: set[Op]) -> None:
    """Refuse if this call is sure to overflow. The loop is then unrolled, and Python
    computes it."""
    tracer, limited = active(), set[Loop]()
    for op, ranges, loops in executions(body.ops, unproved):
        found, sites = ranges.unwrapped(op.result), tracer.checks.python_integers[op.result]
        if not found.is_point:
            continue
        if not found.lies_in(_INT64):
            cause = "a Python integer outgrows 64 bits here"
            emit.refuse(cause, "Use a float, or compute it before the call.", sites, op.location)
        for loop in set(loops) - limited if sites else ():  # a longer call must be examined again
            limited.add(loop)
            for size in (n for x, n in emit.input_sizes().items() if x in loop.sizes):
                _guard_below(size, tracer.sizes.example(size) + 1)
                what = "a longer loop is compiled again, since a Python integer may overflow"
                tracer.downgrades.others[op.location, what] = None


def _guard_below(size: torch.SymInt, bound: int) -> None:
    bool(size < bound)  # torch guards every comparison that it is asked to decide
    active().sizes.check()

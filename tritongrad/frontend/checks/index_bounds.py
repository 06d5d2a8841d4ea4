"""Compares run-time integers as polynomials in the loops' indices and the inputs' sizes.

for t in range(n):
    if t >= 2:
        y = ys[t - 2]       here `t - 2` is known not to be negative
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Value, build
from tritongrad.ir.recursion import deep

_MOST_MASKED = 1024


@deep
def polynomial(value: Value) -> Dim:
    """An integer in terms of the values that are not sums or products."""
    if op := value.made_by("add", "sub", "mul"):
        a, b = map(polynomial, op.operands)
        return a * b if op.name == "mul" else a + b if op.name == "add" else a - b
    if op := value.made_by("neg"):
        return polynomial(op.operands[0]) * -1
    return build.as_dim(value)


def least(form: Dim) -> Any:
    """A lower bound on `form` in the region that is being traced."""
    if isinstance(form, int):
        return form
    ranges, conditions = emit.known_ranges(), active().staging.conditions
    facts = (fact for condition in conditions for fact in _never_negative(*condition))
    return max(ranges.of_dim(form - fact).low for fact in (0, *facts))


def most(form: Dim) -> Any:
    return -least(form * -1)


def limit(value: Value) -> Any:
    """A bound on a trip count that the host knows, if there is a modest one. Otherwise None."""
    form, tracer = polynomial(value), active()
    if 0 < (bound := most(form)) <= _MOST_MASKED:
        return bound
    outer = (n for n in tracer.staging.loops.values() if isinstance(n, torch.SymInt))
    return next((n for n in outer if most(form - tracer.sizes.dim(n)) <= 0), None)


def _never_negative(condition: Value, holds: bool) -> Iterator[Dim]:
    """The polynomials that are at least zero, if the flag `condition` equals `holds`."""
    op = condition.op
    if op and op.name in ("not", "and" if holds else "or"):
        for operand in op.operands:
            yield from _never_negative(operand, holds != (op.name == "not"))
    if not op or not op.operands or op.operands[0].dtype != torch.int64 or op.operands[0].rank:
        return
    if op.name in ("lt", "le"):
        gap = polynomial(op.operands[1]) - polynomial(op.operands[0]) - int(op.name == "lt")
        yield gap if holds else gap * -1 - 1
    elif op.name in ("eq", "ne", "cast"):  # a cast to bool compares with zero
        first, *second = map(polynomial, op.operands)
        for gap in (first - sum(second), sum(second) - first):
            if holds == (op.name == "eq"):
                yield gap
            elif emit.known_ranges().of_dim(gap).low >= 0:
                yield gap - 1

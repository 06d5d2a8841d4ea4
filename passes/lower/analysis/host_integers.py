"""Finds the numbers that the host can compute for itself, with no wait for the device.

    half = quot(n, 2);  go = lt(t, half)      becomes the Python      go = t < quot(n, 2)

if `n` is a size and `t` is the counter of a host loop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir import Dim, Function, Loop, Size, Value, build, dims
from tritongrad.ir.host import OPERATORS, Apply, Define, Expression
from tritongrad.ir.nodes import walk
from tritongrad.ir.recursion import deep

_CASTS = {torch.int64: "int", torch.float64: "float", torch.bool: "bool"}  # Python's own types


class Recipe(NamedTuple):
    """How the host computes one number."""

    needs: Sequence[Value]  # sizes, which the host must have first
    steps: Sequence[Define]


class HostNumbers:
    """The scalars that follow by arithmetic from sizes, from the function's parameters that are
    Python `integers`, and from the counters of host loops."""

    def __init__(self, function: Function, integers: Collection[Value]) -> None:
        ops = list(walk(function.ops))
        sizes = {size for op in ops for size in op.sizes}
        self._known = {*sizes, *integers, *(op.index for op in ops if isinstance(op, Loop))}
        self._expression_of: Callable[[Value], Expression | None] = functools.cache(
            deep(self._one_op)
        )
        # The sizes that the host computes. It must read the others from the device.
        self.sizes = {x for x in sizes if self._expression_of(x) is not None}

    def can_compute(self, value: Value) -> bool:
        return value in self._known or self._expression_of(value) is not None

    def recipe(self, value: Value) -> Recipe:
        if value in self._known and value not in self.sizes:
            return Recipe([value], [])
        needs, steps, stack = dict[Value, None](), dict[Value, Define](), [value]
        while stack:
            expression = self._expression_of(x := stack[-1])
            assert expression is not None
            needs |= dict.fromkeys(y for y in sizes_in(expression) if y in self._known)
            if missing := [y for y in sizes_in(expression) if y not in needs and y not in steps]:
                stack += missing
            else:
                steps[stack.pop()] = Define(x, expression)
        return Recipe([*needs], [*steps.values()])

    def _one_op(self, value: Value) -> Expression | None:
        """`value` in terms of its op's operands, or None if the host cannot compute it."""
        if not value.op or value.rank or value.dtype not in _CASTS:
            return None
        if value.made_by("size"):
            return build.as_dim(value)
        if (number := value.constant) is not None:
            return number if math.isfinite(number) else None
        name = _CASTS[value.dtype] if value.op.name == "cast" else value.op.name
        if name not in OPERATORS or (name in ("rem", "not") and not _is_as_in_python(value)):
            return None
        if not all(map(self.can_compute, value.op.operands)):
            return None
        return Apply(
            name, [Size.of(x) if x.constant is None else x.constant for x in value.op.operands]
        )


def _is_as_in_python(value: Value) -> bool:
    """The host has `rem` only for integers, and `not` only for booleans."""
    return value.dtype == (torch.int64 if value.made_by("rem") else torch.bool)


def blocks_in(grid: Sequence[tuple[Dim, int]]) -> Expression:
    """How many programs a grid has."""
    total: Expression = 1
    for extent, block in grid:
        count = (
            dims.cdiv(extent, block) if isinstance(extent, int) else Apply("cdiv", [extent, block])
        )
        if isinstance(total, int) and isinstance(count, int):
            total *= count
        else:
            total = count if total == 1 else Apply("mul", [total, count])
    return total


def sizes_in(expression: Expression) -> list[Value]:
    """The variables that `expression` reads."""
    if isinstance(expression, Apply):
        return [x for operand in expression.operands for x in sizes_in(operand)]
    return [] if isinstance(expression, float) else list(dims.symbols(expression))

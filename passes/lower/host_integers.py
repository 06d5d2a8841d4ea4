"""Sizes that the host can work out for itself, with no read from the device."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import torch

from tritongrad.ir import Dim, Function, Size, Value, build, dims
from tritongrad.ir.host import OPERATORS, Apply, Expression
from tritongrad.ir.nodes import walk
from tritongrad.ir.recursion import deep


def host_expressions(function: Function, integers: Collection[Value]) -> dict[Value, Expression]:
    """The sizes that are arithmetic on `integers` and on other sizes."""
    sizes = {size for op in walk(function.ops) for size in op.sizes}

    @functools.cache
    @deep
    def of(value: Value, is_root: bool = False) -> Expression | None:
        if not is_root and (value in sizes or value in integers):
            return Size.of(value)
        if value.made_by("size", "constant") and value.dtype == torch.int64:
            return build.as_dim(value)
        if not value.op or value.rank or value.dtype not in (torch.int64, torch.float64):
            return None
        name = value.op.name
        if name == "cast":
            name = "float" if value.dtype.is_floating_point else "int"
        operands = [of(x) for x in value.op.operands] if name in OPERATORS else [None]
        known = [x for x in operands if x is not None]
        return Apply(name, known) if len(known) == len(operands) else None

    return {x: found for x in sizes if (found := of(x, is_root=True)) is not None}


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
    if isinstance(expression, Apply):
        return [x for operand in expression.operands for x in sizes_in(operand)]
    return list(dims.symbols(expression))

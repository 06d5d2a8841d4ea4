"""Find the ops that take some items of a list that a loop has built, and which iterations.

    ys = scan { ... };  y = gather ys, 3        takes the item of iteration 3
    ys = scan { ... };  zs = slice ys[4:]       takes those of the iterations from 4 on

Eagerly the other items are separate tensors, which the gradient of these does not reach. That is
not so if the program calls `torch.stack` itself. But then there is another op between the loop and
the indexing, so it is not found here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Dim, Loop, Op, Value
from tritongrad.ir.nodes import walk


class Selection(NamedTuple):
    result: Value
    # The start and the end of a range, where an end of None is the end of the loop.
    # None stands for the last iteration alone.
    iterations: tuple[Dim, Dim | None] | None


def find_selections(ops: Sequence[Op]) -> dict[Value, list[Selection]]:
    """For each stacked output, the selections whose iterations are known before the loop starts."""
    selections = defaultdict(list)
    for op in walk(ops):
        stack = op.operands[0] if op.name in ("gather", "slice") else None
        if stack and isinstance(loop := stack.op, Loop) and (selection := _selection(op, loop)):
            selections[stack].append(selection)
    return selections


def _selection(op: Op, loop: Loop) -> Selection | None:
    start: Dim
    if op.name == "slice" and op.attrs["axis"] == 0 and op.attrs["step"] == 1:
        start, count = op.attrs["start"], op.result.shape[0]
    elif op.name == "gather" and (index := _constant_index(op)) is not None:
        start, count = index if index >= 0 else loop.trips + index, 1
    else:
        return None
    end = None if start + count == loop.trips else start + count
    if end is None and count == 1 and not loop.reverse:
        return Selection(op.result, None)
    # A bound must be a constant distance from the loop's start or, in a scan, from its end.
    origins = [0] if loop.count else [0, loop.trips]
    bounds = [start] if end is None else [start, end]
    is_known = all(any(isinstance(x - origin, int) for origin in origins) for x in bounds)
    return Selection(op.result, (start, end)) if is_known else None


def _constant_index(gather: Op) -> int | None:
    """The index that the program wrote, before capture wrapped a negative one and checked it."""
    _, index, *others = gather.operands
    if check := index.made_by("check_index"):
        index = check.operands[0]
    if (wrap := index.made_by("select")) and (test := wrap.operands[0].made_by("lt")):
        index = test.operands[0] if test.operands[0] is wrap.operands[2] else index
    return index.constant if type(index.constant) is int and not (others or index.rank) else None

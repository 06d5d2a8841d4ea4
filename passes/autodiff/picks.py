"""Finds the ops that take some items of a list that a loop has built, and which trips made those.

    ys = scan { ... }; y = gather ys, 3     picks trip 3
    ys = scan { ... }; zs = slice ys[4:]    picks the trips from 4 on

Eagerly the other items are separate tensors, which no gradient of these reaches. A stack that the
program itself makes is a further op, so indexing that is no pick.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Dim, Loop, Op, Value
from tritongrad.ir.nodes import walk


class Pick(NamedTuple):
    result: Value
    trips: tuple[Dim, Dim | None] | None  # the first and the end, if any. None is the last alone.


def find_picks(ops: Sequence[Op]) -> dict[Value, list[Pick]]:
    """By the stacked output. Only those whose trips are known before the loop starts."""
    picks = defaultdict(list)
    for op in walk(ops):
        rows = op.operands[0] if op.name in ("gather", "slice") else None
        if rows and isinstance(loop := rows.op, Loop) and (pick := _pick(op, loop)):
            picks[rows].append(pick)
    return picks


def _pick(op: Op, loop: Loop) -> Pick | None:
    start: Dim
    if op.name == "slice" and op.attrs["axis"] == 0 and op.attrs["step"] == 1:
        start, count = op.attrs["start"], op.result.shape[0]
    elif op.name == "gather" and (index := _constant_index(op)) is not None:
        start, count = index if index >= 0 else loop.trips + index, 1
    else:
        return None
    end = None if start + count == loop.trips else start + count
    if end is None and count == 1 and not loop.reverse:
        return Pick(op.result, None)
    origins = [0] if loop.count else [0, loop.trips]  # a `while` does not know where it will end
    bounds = [start] if end is None else [start, end]
    is_known = all(any(isinstance(x - origin, int) for origin in origins) for x in bounds)
    return Pick(op.result, (start, end)) if is_known else None


def _constant_index(gather: Op) -> int | None:
    """As the program wrote it, before it was wrapped round and checked."""
    _, index, *others = gather.operands
    if check := index.made_by("check_index"):
        index = check.operands[0]
    if (wrap := index.made_by("select")) and (test := wrap.operands[0].made_by("lt")):
        index = test.operands[0] if test.operands[0] is wrap.operands[2] else index
    return index.constant if type(index.constant) is int and not (others or index.rank) else None

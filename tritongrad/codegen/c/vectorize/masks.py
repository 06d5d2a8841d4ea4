"""Finds the masks that a nest's innermost loop can do without.

    for j in 0..128:                                  for j in 0..96:     load x(j)
      load x(j) mask(j < 100)          becomes        for j in 96..112:   load x(j) mask(j < 100)
                                                      for j in 112..128:  0

A mask that follows from the position along the loop is evaluated, and cuts the loop into segments.
One that is the same all along the loop is guessed, and a test before the loop checks the guess.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tritongrad.codegen.c.vectorize.definitions import Definitions
from tritongrad.codegen.c.vectorize.grouping import FusedGroup
from tritongrad.codegen.c.vectorize.instructions import is_op, reads
from tritongrad.codegen.c.vectorize.loop_nests import Segment
from tritongrad.ir.kernel import Axis, Let, Load, Store, Tile

_MAX_DEPTH = 8  # of the expressions that are evaluated
_EXACT_TYPES = torch.bool, torch.int32
_EVALUATORS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
    "add": lambda a, b: np.add(a, b, dtype=np.int64).astype(np.int32),
    "mul": lambda a, b: np.multiply(a, b, dtype=np.int64).astype(np.int32),
}


def segments(group: FusedGroup, axis: Axis, lanes: int, definitions: Definitions) -> list[Segment]:
    """The vectors along `axis`, cut wherever a mask changes."""

    def position(tile: Tile) -> Any:
        return np.arange(axis.block) if tile.axes == (axis,) else None

    count = axis.block // lanes
    conditions = (x for x in group.tiles_read(definitions) if x.dtype == torch.bool)
    values = {x: _evaluate(x, position, definitions) for x in conditions}
    masks = {x: v.reshape(count, -1) for x, v in values.items() if np.ndim(v)}
    known_in_each = (
        {x: bool(v[i, 0]) for x, v in masks.items() if v[i].all() or not v[i].any()}
        for i in range(count)
    )
    return [Segment(len([*same]), known) for known, same in itertools.groupby(known_in_each)]


def expected_values(
    group: FusedGroup, axis: Axis, programs: int, definitions: Definitions
) -> dict[Tile, bool]:
    """The conditions that do not vary along `axis`, and the value that each usually has.

    That is its value in the middle of the middle program's tile, or True if it depends on data.
    """

    def middle(tile: Tile) -> int:
        return (tile.size if tile.axes else programs) // 2

    conditions: list[Tile] = []
    for s in group.with_inlined(definitions):
        if isinstance(s, Load | Store):
            conditions += s.address.masks
        elif is_op(s, "select"):
            conditions.append(reads(s)[0])
    own = {s.result.variable for s in group.instructions if isinstance(s, Let | Load)}
    known_before = (
        x
        for x in conditions
        if axis not in x.axes and own.isdisjoint(y.variable for y in definitions.sources([x]))
    )
    values = {x: _evaluate(x, middle, definitions) for x in known_before}
    return {x: value is None or bool(value) for x, value in values.items()}


def _evaluate(
    tile: Tile, position: Callable[[Tile], Any], definitions: Definitions, depth: int = _MAX_DEPTH
) -> Any:
    """The value of `tile`, or None if that does not follow from the `position` of each `arange`
    and of the program."""
    let = definitions.of.get(tile.variable)
    if not isinstance(let, Let) or tile.dtype not in _EXACT_TYPES or not depth:
        return None
    if let.op in ("arange", "program_id", "constant"):
        return let.attrs["value"] if let.op == "constant" else position(tile)
    if let.op not in _EVALUATORS or (tile.axes and tile.variable not in definitions.inlined):
        return None
    xs = [_evaluate(x, position, definitions, depth - 1) for x in reads(definitions.renamed(tile))]
    return None if any(x is None for x in xs) else _EVALUATORS[let.op](*xs)

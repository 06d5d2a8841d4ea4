"""Finds the masks that a nest's innermost loop can do without.

Those that follow from the position along it are worked out, and cut it into runs. Those that are
the same all along it are guessed, and a test in front of the loop checks the guess.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from tritongrad.codegen.c import steps
from tritongrad.codegen.c.definitions import Definitions
from tritongrad.codegen.c.nests import Nest
from tritongrad.ir.kernel import Axis, Let, Load, Store, Tile
from tritongrad.ir.ops import COMPARISONS

_DEPTH = 8  # of the expressions that are followed
_EXACT_TYPES = torch.bool, torch.int32
_EVALUATORS = {
    **{name: getattr(operator, name) for name in COMPARISONS},
    "add": lambda a, b: np.add(a, b, dtype=np.int64).astype(np.int32),
    "mul": lambda a, b: np.multiply(a, b, dtype=np.int64).astype(np.int32),
}


class Run(NamedTuple):
    known: Mapping[Tile, bool]
    vectors: int


def runs(nest: Nest, axis: Axis, lanes: int, definitions: Definitions) -> list[Run]:
    """The vectors along `axis`, cut where a mask changes."""

    def position(tile: Tile) -> Any:
        return np.arange(axis.block) if tile.axes == (axis,) else None

    count = axis.block // lanes
    tiles = definitions.sources([x for step in nest.steps for x in steps.reads(step)])
    values = {x: _evaluate(x, position, definitions) for x in tiles if x.dtype == torch.bool}
    masks = {x: v.reshape(count, -1) for x, v in values.items() if np.ndim(v)}
    decided = (
        {x: bool(v[i, 0]) for x, v in masks.items() if v[i].all() or not v[i].any()}
        for i in range(count)
    )
    return [Run(known, len([*same])) for known, same in itertools.groupby(decided)]


def guesses(nest: Nest, axis: Axis, programs: int, definitions: Definitions) -> dict[Tile, bool]:
    """The conditions that lack `axis`, as the middle program has them in the middle of its tile.
    What depends on data is taken to hold."""

    def middle(tile: Tile) -> int:
        return (tile.size if tile.axes else programs) // 2

    found: list[Tile] = []
    for step in nest.with_inlined(definitions):
        if isinstance(step, Load | Store):
            found += step.address.masks
        elif steps.is_op(step, "select"):
            found += steps.reads(step)[:1]
    own = {step.result.variable for step in nest.steps if isinstance(step, Let | Load)}
    uniform = (
        x
        for x in found
        if axis not in x.axes and own.isdisjoint(y.variable for y in definitions.sources([x]))
    )
    values = {x: _evaluate(x, middle, definitions) for x in uniform}
    return {x: value is None or bool(value) for x, value in values.items()}


def _evaluate(
    tile: Tile, position: Callable[[Tile], Any], definitions: Definitions, depth: int = _DEPTH
) -> Any:
    """Its value, if that follows from the `position` of each lane and program."""
    step = definitions.of.get(tile.variable)
    if not isinstance(step, Let) or tile.dtype not in _EXACT_TYPES or not depth:
        return None
    if step.op in ("arange", "program_id", "constant"):
        return step.attrs["value"] if step.op == "constant" else position(tile)
    if step.op not in _EVALUATORS or (tile.axes and tile.variable not in definitions.inlined):
        return None
    xs = [
        _evaluate(x, position, definitions, depth - 1)
        for x in steps.reads(definitions.renamed(tile))
    ]
    return None if any(x is None for x in xs) else _EVALUATORS[step.op](*xs)

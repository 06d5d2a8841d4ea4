"""Lets a string that is formatted from run-time values leave a branch.

    line = f"step {t}"
    if loss < best:                         %best_if_new = cond %is_better ...
        line += f", new best {loss:.3f}"    `line` is the text that the host picks by %is_better

The values in each arm's text become results of the `cond`, and the host formats only one of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tritongrad.frontend.events import recipes, texts
from tritongrad.frontend.events.recipes import Hole, Recipe
from tritongrad.frontend.events.texts import Text
from tritongrad.frontend.python.values import choices
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active


def can_merge(values: Sequence[Any]) -> bool:
    strings = (s for x in values for s in (x.alternatives if choices.among(x) else [x]))
    return Text in map(type, values) and all(type(x) in (str, Text) for x in strings)


def as_text(x: Any) -> Any:
    return texts.picked(x.flags, x.alternatives) if choices.among(x) else x


def parts(text: Any) -> tuple[Any, ...]:
    """The tensors and numbers that `text` shows. Call this in the arm that it comes from."""
    holes = recipes.source_of(text).holes() if type(text) is Text else ()
    with torch.no_grad():
        return tuple(active().wrap(x.value, x.device) if x.device else x.number for x in holes)


def merged(condition: SymbolicScalar, values: Sequence[Any], results: Sequence[Any]) -> Any:
    """The text after the branch. `results` has the `parts` of each arm, from the `cond`."""
    if_true, if_false = (
        Text(_with_holes(recipes.source_of(x), iter(new))) if type(x) is Text else x
        for x, new in zip(values, results, strict=True)
    )
    return texts.picked([condition, True], [if_true, if_false])


def _with_holes(recipe: Recipe, results: Iterator[Any]) -> Recipe:
    def moved(leaf: Any) -> Any:
        if type(leaf) is not Hole:
            return _with_holes(leaf, results) if type(leaf) is Recipe else leaf
        if leaf.device:
            return dataclasses.replace(leaf, value=active().alias(next(results)).read())
        return dataclasses.replace(leaf, value=SymbolicScalar.lift(next(results)).value)

    return recipe._replace(leaves=[*map(moved, recipe.leaves)])

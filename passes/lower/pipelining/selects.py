"""Turns a small branch that stores nothing into selects.

    y = if p:                             a = load table(i) mask(p)
      a = load table(i)                   b = mul a, x
      yield mul a, x         becomes      y = select p, b, x
    else:
      yield x

Nothing moves across a branch, so it keeps an unrolled loop's iterations from overlapping. Both
sides now always run. Their loads are masked, since only the condition may keep one in bounds,
and their checks pass unless their side is the chosen one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from tritongrad.ir.kernel import Assert, Branch, Let, Load, Statement, Tile, Variable
from tritongrad.passes.lower.pipelining import work
from tritongrad.tuning import Tuning


def branches_to_selects(body: list[Statement], threads: int, tuning: Tuning) -> None:
    """Changes `body` in place, and the bodies of the branches that stay."""
    flat: list[Statement] = []
    for s in body:
        if isinstance(s, Branch):
            for side in s.bodies:
                branches_to_selects(side, threads, tuning)
            is_small = work.instructions([s], threads, tuning) <= tuning.gpu_max_selected_work
            if is_small and all(_can_always_run(x) for side in s.bodies for x in side):
                flat += _as_selects(s)
                continue
        flat.append(s)
    body[:] = flat


def _can_always_run(s: Statement) -> bool:
    """The condition may be what keeps an integer's divisor from being zero."""
    if isinstance(s, Let):
        divides = s.op in ("quot", "rem") and not s.result.dtype.is_floating_point
        return work.is_elementwise(s) and not divides
    return isinstance(s, Load | Assert)


def _as_selects(branch: Branch) -> Iterator[Statement]:
    location, is_true, is_false = branch.location, branch.condition, Tile(Variable(torch.bool))
    true = Tile(Variable(torch.bool))
    yield Let(is_false, "not", [is_true], {}, location)
    yield Let(true, "constant", [], {"value": True}, location)
    for side, is_taken in zip(branch.bodies, (is_true, is_false), strict=True):
        for s in side:
            if isinstance(s, Load):
                masks = (*s.address.masks, is_taken)
                yield dataclasses.replace(s, address=s.address._replace(masks=masks))
            elif isinstance(s, Assert):
                holds = Tile(Variable(torch.bool), s.condition.axes)
                yield Let(holds, "select", [is_taken, s.condition, true], {}, s.location)
                yield dataclasses.replace(s, condition=holds)
            else:
                yield s
    for result, if_true, if_false in zip(branch.results, *branch.yields, strict=True):
        yield Let(result, "select", [is_true, if_true, if_false], {}, location)

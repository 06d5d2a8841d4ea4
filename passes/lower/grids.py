"""The grid of a straight-line kernel, what it costs, and so which reductions to split."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from tritongrad.ir import Op, Value, build, dims
from tritongrad.ir.host import Layout
from tritongrad.passes.lower import layouts, partials
from tritongrad.passes.lower.architecture import Architecture, Grid, count_programs
from tritongrad.passes.lower.fusion import Step, put_off

_KINDS_TRIED = 12


class Geometry(NamedTuple):
    grid: Grid
    # An axis, and how many of its blocks each program takes in turn, adding up its `partial`s.
    serial: tuple[int, int] | None = None

    @property
    def programs(self) -> Grid:
        """The grid, in the blocks that are one program's."""
        axis, turns = self.serial or (None, 1)
        return {a: (n, block * (turns if a == axis else 1)) for a, (n, block) in self.grid.items()}


def geometry(step: Step, known: Mapping[Value, Layout], architecture: Architecture) -> Geometry:
    assert step.shape is not None
    extents = {axis: step.shape[axis] for axis in step.grid}
    per_point = step.peak // step.programs(step.grid)
    reductions = [op for op in step.ops if op.name == "reduce"]
    across = _read_across(step, known) if per_point == 1 else None
    if across is not None:
        grid = architecture.transposing_grid(extents, across)
    else:
        sums_columns = any(op.operands[0].rank - 1 not in op.attrs["axes"] for op in reductions)
        grid = architecture.fused_grid(extents, per_point, sums_columns)
    sums = [op for op in step.ops if op.name == "partial"]
    axes = set(grid).intersection(*(_summed_axes(op, step) for op in sums))
    if not sums or not axes:
        return Geometry(grid)
    held = [_held(op, step, grid, architecture) for op in sums]
    if max(held) > architecture.fused_tile_limit // 2:
        return Geometry(grid)
    width = max(dims.estimate(dims.product(op.result.shape[1:])) for op in sums)
    turns = architecture.turns(grid, min(axes), width)
    return Geometry(grid, (min(axes), turns) if turns > 1 else None)


def _read_across(step: Step, known: Mapping[Value, Layout]) -> int | None:
    """A grid axis, other than the last, along which a whole input is contiguous."""
    for value, axes in step.loads.items():
        strides = (known.get(value) or layouts.dense(value)).strides
        for axis, to in axes.items():
            is_whole = step.grid.issubset(axes.values())
            if is_whole and strides[axis] == 1 and to in step.grid and to != max(step.grid):
                return to
    return None


def _summed_axes(op: Op, step: Step) -> set[int]:
    return {to for axis, to in step.stores[op.result].items() if axis in op.attrs["axes"]}


def _held(op: Op, step: Step, grid: Grid, architecture: Architecture) -> float:
    """The lanes that a running total of a `partial` needs."""
    lanes, axes = 1, step.stores[op.result]
    for axis, size in enumerate(op.operands[0].shape):
        if axes.get(axis) in grid:
            lanes *= grid[axes[axis]][1]
        elif axis not in op.attrs["axes"]:
            if not isinstance(size, int):
                return math.inf
            lanes *= architecture.padded(size)
    return lanes


def cost(step: Step, known: Mapping[Value, Layout], architecture: Architecture) -> float:
    if step.shape is None:
        return 0
    grid = geometry(step, known, architecture).programs
    moved = sum(dims.estimate(x.type.nbytes) for x in step.loads if not x.made_by("partial"))
    for x in step.stores:
        if op := x.made_by("partial"):  # it is written, and read again
            parts = count_programs([grid[a] for a in _summed_axes(op, step) if a in grid])
            moved += 2 * parts * dims.estimate(dims.product(x.shape[1:])) * x.dtype.itemsize
        else:
            moved += dims.estimate(x.type.nbytes)
    return architecture.kernel_cost(moved, count_programs(list(grid.values())))


def fuse_splitting(
    ops: Sequence[Op],
    fuse: Callable[[Sequence[Op]], list[Step]],
    can_wait: Callable[[Op], bool],
    known: Mapping[Value, Layout],
    architecture: Architecture,
) -> list[Step]:
    """Fuse `ops`, with each kind of reduction in two stages if that is cheaper."""
    kinds: dict[Hashable, list[Op]] = defaultdict(list)
    for op in ops:
        if op.name == "reduce" and not op.operands[0].made_by("partial"):
            has_few_results = dims.estimate(op.result.type.numel) < architecture.parallelism
            if partials.sums_rows(op) or has_few_results:
                kinds[partials.kind_of(op)].append(op)

    def total(steps: Sequence[Step]) -> float:
        return sum(cost(step, known, architecture) for step in steps)

    steps, chosen = fuse(ops), set[Op]()
    by_size = sorted(
        kinds.values(), key=lambda same: -dims.estimate(same[0].operands[0].type.numel)
    )
    for same in by_size[:_KINDS_TRIED]:
        trial = fuse(_split(ops, chosen.union(same), can_wait))
        if total(trial) < total(steps):
            steps, chosen = trial, chosen.union(same)
    # The trials took over the reductions' results, so give them back to the ops that won.
    return fuse(_split(ops, chosen, can_wait)) if kinds else steps


def _split(ops: Sequence[Op], chosen: set[Op], can_wait: Callable[[Op], bool]) -> list[Op]:
    seconds = set()
    with build.block() as new:
        for op in ops:
            if op not in chosen:
                build.insert(op.claim())
                continue
            with build.block():  # the kernel that computes the parts says how many there are
                parts = partials.new_parts()
            with build.at(op.location):
                total = partials.in_two_stages(op, op.operands[0], parts)
                seconds.add(new[-1])
                build.insert(Op("cast", [total], op.results, {}, (), op.location))
    return put_off(new, seconds, can_wait)

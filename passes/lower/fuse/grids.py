"""Chooses the grid of a straight-line kernel, and from its cost, which reductions to split.

A column sum of [100000, 8] could have only 8 programs, so it is cheaper in two kernels:

    y = sum(x, axis=0)       becomes       p = partial(x) : [n, 8]      n programs, for n row blocks
                                           y = sum(p, axis=0)
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from tritongrad.ir import Op, Value, build, dims
from tritongrad.ir.host import Layout
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.analysis.axes import INLINED
from tritongrad.passes.lower.fuse import split_reductions
from tritongrad.passes.lower.fuse.fusion import Group, delay
from tritongrad.passes.lower.machine.model import Grid, Machine, count_programs


class Geometry(NamedTuple):
    grid: Grid
    # An axis, and how many of its blocks each program goes through, adding up its `partial`s.
    serial: tuple[int, int] | None = None

    @property
    def programs(self) -> Grid:
        """The grid with each block enlarged to all that one program goes through."""
        axis, count = self.serial or (None, 1)
        return {a: (n, block * (count if a == axis else 1)) for a, (n, block) in self.grid.items()}


def geometry(group: Group, layout_of: Mapping[Value, Layout], machine: Machine) -> Geometry:
    assert group.shape is not None
    extents = {axis: group.shape[axis] for axis in group.grid}
    per_point = group.peak // group.points(group.grid)
    reductions = [op for op in group.ops if op.name == "reduce"]
    across = _read_across(group, layout_of) if per_point == 1 else None
    if across is not None:
        grid = machine.transposing_grid(extents, across)
    elif per_point == 1 and not reductions and _is_stencil(group, machine):
        grid = machine.stencil_grid(extents)
    else:
        sums_columns = any(op.operands[0].rank - 1 not in op.attrs["axes"] for op in reductions)
        grid = machine.fused_grid(extents, per_point, sums_columns)
    sums = [op for op in group.ops if op.name == "partial"]
    axes = set(grid).intersection(*(_summed_axes(op, group) for op in sums))
    if not sums or not axes:
        return Geometry(grid)
    held = [_total_lanes(op, group, grid, machine) for op in sums]
    if max(held) > machine.tuning.fused_tile_lanes // 2:
        return Geometry(grid)
    width = max(dims.estimate(dims.product(op.result.shape[1:])) for op in sums)
    blocks = machine.blocks_per_partial_sum(grid, min(axes), width)
    return Geometry(grid, (min(axes), blocks) if blocks > 1 else None)


def _is_stencil(group: Group, machine: Machine) -> bool:
    """Whether the group reads a slice that lacks only the borders of its tensor."""

    def is_shifted(x: Value) -> bool:
        while (view := x.made_by(*INLINED)) and view.operands:
            x = view.operands[0]
            if view.name == "slice":
                kept = view.result.shape[view.attrs["axis"]]
                lost = x.shape[view.attrs["axis"]] - kept
                if isinstance(lost, int) and lost <= borders and lost < dims.estimate(kept):
                    return True
        return False

    borders = 2 * machine.tuning.max_stencil_border
    return any(is_shifted(x) for op in group.ops for x in op.operands)


def _read_across(group: Group, layout_of: Mapping[Value, Layout]) -> int | None:
    """A grid axis, other than the last, along which a full-sized input is contiguous."""
    for value, axes in group.loads.items():
        strides = (layout_of.get(value) or layouts.dense(value)).strides
        for axis, to in axes.items():
            is_whole = group.grid.issubset(axes.values())
            if is_whole and strides[axis] == 1 and to in group.grid and to != max(group.grid):
                return to
    return None


def _summed_axes(op: Op, group: Group) -> set[int]:
    """The axes of the group that a `partial` reduces."""
    return {to for axis, to in group.stores[op.result].items() if axis in op.attrs["axes"]}


def _total_lanes(op: Op, group: Group, grid: Grid, machine: Machine) -> float:
    """The lanes that a running total of a `partial` needs."""
    lanes, axes = 1, group.stores[op.result]
    for axis, size in enumerate(op.operands[0].shape):
        if axes.get(axis) in grid:
            lanes *= grid[axes[axis]][1]
        elif axis not in op.attrs["axes"]:
            if not isinstance(size, int):
                return math.inf
            lanes *= machine.padded(size)
    return lanes


def cost(group: Group, layout_of: Mapping[Value, Layout], machine: Machine) -> float:
    """An estimate of a straight-line kernel's time. Other groups count for nothing."""
    if group.shape is None:
        return 0
    grid = geometry(group, layout_of, machine).programs
    moved = sum(dims.estimate(x.type.nbytes) for x in group.loads if not x.made_by("partial"))
    for x in group.stores:
        if op := x.made_by("partial"):  # it is written, and read again
            parts = count_programs([grid[a] for a in _summed_axes(op, group) if a in grid])
            moved += 2 * parts * dims.estimate(dims.product(x.shape[1:])) * x.dtype.itemsize
        else:
            moved += dims.estimate(x.type.nbytes)
    return machine.kernel_cost(moved, count_programs(list(grid.values())))


def fuse_splitting(
    ops: Sequence[Op],
    fuse: Callable[[Sequence[Op]], list[Group]],
    can_wait: Callable[[Op], bool],
    layout_of: Mapping[Value, Layout],
    machine: Machine,
) -> list[Group]:
    """Fuse `ops`, and split each kind of reduction in two stages where that is cheaper."""
    kinds: dict[Hashable, list[Op]] = defaultdict(list)
    for op in ops:
        if op.name == "reduce" and not op.operands[0].made_by("partial"):
            has_few_results = dims.estimate(op.result.type.numel) < machine.few_results
            if split_reductions.sums_rows(op) or has_few_results:
                kinds[split_reductions.kind_of(op)].append(op)

    def total(groups: Sequence[Group]) -> float:
        return sum(cost(group, layout_of, machine) for group in groups)

    groups, chosen = fuse(ops), set[Op]()
    least = total(groups) if kinds else 0
    by_size = sorted(
        kinds.values(), key=lambda same: -dims.estimate(same[0].operands[0].type.numel)
    )
    for same in by_size[: machine.tuning.reduction_kinds_tried]:
        trial = fuse(_split(ops, chosen.union(same), can_wait, Op.trial))
        if (cost_of_trial := total(trial)) < least:
            least, chosen = cost_of_trial, chosen.union(same)
    return fuse(_split(ops, chosen, can_wait, Op.replace)) if chosen else groups


def _split(
    ops: Sequence[Op], chosen: set[Op], can_wait: Callable[[Op], bool], replace: Callable[..., Op]
) -> list[Op]:
    """`ops` with the `chosen` reductions split, and their second stages as late as they can be."""
    second_stages = set()
    with build.block() as new:
        for op in ops:
            if op not in chosen:
                build.insert(op)
                continue
            with build.block():  # the kernel that computes the parts says how many there are
                parts = split_reductions.new_parts()
            with build.at(op.location):
                total = split_reductions.in_two_stages(op, op.operands[0], parts)
                second_stages.add(new[-1])
                build.insert(replace(op, name="cast", operands=[total], attrs={}))
    return delay(new, second_stages, can_wait)

"""Groups the ops of one block into kernels.

Ops are placed from last to first. Each joins its earliest consumer's kernel if it can, else that of
a sibling, else it starts a kernel in front of all the others. So no cycle can form.

A kernel can compute any element of an elementwise op, so joining is never wrong, only sometimes
slow. A reduction, or a value that must be stored, should be computed by one program only. It takes
from the grid the axes that it lacks, and may join if no program then has more work than one had
before. That rule compares ratios, so the kernels do not change with the length of a sequence.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tritongrad.ir import Op, Shape, Value, dims
from tritongrad.passes.lower.axes import INLINED, links

GridMap = dict[int, int]  # from the axes of a value to those of its kernel's grid

_MAX_OPS = 256
_MAX_REEVALUATIONS = 4  # a value read at more shifts or slices than this is stored instead
_SIBLINGS_TRIED = 16


@dataclass(eq=False)
class Step:
    """A kernel's worth of ops or, with no `shape`, one op for the host or for a loop kernel."""

    position: int  # counted from the end
    ops: list[Op]  # from last to first
    shape: Shape | None = None  # the grid is some of these axes
    grid: set[int] = field(default_factory=set)
    stores: dict[Value, GridMap] = field(default_factory=dict)
    peak: int = 1  # elements in its largest store or reduction

    def programs(self, grid: set[int]) -> int:
        return max(math.prod(dims.estimate((self.shape or ())[axis]) for axis in grid), 1)


class _Use(NamedTuple):
    step: Step
    axes: GridMap | None  # None if it needs the value in memory
    path: tuple[Op, ...]  # the ops on the way that shift or select positions


def iteration_space(op: Op) -> Value:
    """The value over whose elements the op's work is spread."""
    return op.operands[1] if op.name == "scatter" else op.result


def fuse(ops: Sequence[Op], results: Sequence[Value], runs_on: Callable[[Op], str]) -> list[Step]:
    """`runs_on` is "host" for a call, "own" for a loop with its own kernel, "here" for an op that
    must not be put off until later, and else "fused"."""
    fuser = _Fuser()
    exit = Step(-1, [])
    for result in results:
        fuser.use(result, _Use(exit, None, ()))
    for op in reversed(ops):
        if op.name not in INLINED:
            fuser.place(op, runs_on(op))
    return fuser.steps[::-1]


def _work(op: Op) -> int:
    work = iteration_space(op).type.numel
    if op.name in ("reduce", "dot"):
        work = op.operands[0].type.numel * (op.result.shape[-1] if op.name == "dot" else 1)
    return dims.estimate(work)


class _Fuser:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.uses: dict[Value, list[_Use]] = defaultdict(list)

    def use(self, value: Value, use: _Use) -> None:
        op = value.made_by(*INLINED)
        if op is None:
            self.uses[value].append(use)
        else:
            self.use_operands(op, use)

    def use_operands(self, op: Op, use: _Use) -> None:
        for size in op.sizes:
            self.use(size, _Use(use.step, None, ()))
        for position, x in enumerate(op.operands):
            if use.axes is None or (op.name == "scatter" and position == 0):
                self.use(x, _Use(use.step, None, ()))
                continue
            linked = {a: a for a in range(x.rank)} if op.name == "scatter" else links(op, position)
            axes = {source: use.axes[axis] for source, axis in linked.items() if axis in use.axes}
            moves = op.name in ("slice", "flip", "concat", "gather")
            self.use(x, _Use(use.step, axes, (*use.path, op) if moves else use.path))

    def place(self, op: Op, runs_on: str) -> None:
        if runs_on in ("host", "own"):
            step = self.start(op)
            step.stores = {result: {} for result in op.results if self.uses[result]}
            for x in op.reads:
                is_inlined = runs_on == "own" and x not in op.sizes
                self.use(x, _Use(step, {} if is_inlined else None, ()))
            return
        uses = self.uses[op.result]
        if not uses:  # it fed only a value with no elements
            return
        first = max((use.step for use in uses), key=lambda step: step.position)
        if runs_on == "fused" and self.join_consumer(op, first, uses):
            return
        shape = iteration_space(op).shape
        axes = {axis: axis for axis in range(len(shape))}
        earlier = self.steps[first.position + 1 :][-_SIBLINGS_TRIED:]
        siblings = (s for s in reversed(earlier) if s.shape == shape and runs_on == "fused")
        step = next((s for s in siblings if self.admit(s, op, axes)), None) or self.start(op, shape)
        step.stores[op.result] = axes
        self.use_operands(op, _Use(step, axes, ()))

    def start(self, op: Op, shape: Shape | None = None) -> Step:
        step = Step(len(self.steps), [op], shape)
        if shape is not None:
            step.grid, step.peak = {a for a, size in enumerate(shape) if size != 1}, _work(op)
        self.steps.append(step)
        return step

    def join_consumer(self, op: Op, step: Step, uses: list[_Use]) -> bool:
        inside = [use for use in uses if use.step is step]
        maps = [use.axes for use in inside if use.axes is not None]
        paths = list(dict.fromkeys(use.path for use in inside))
        if len(maps) < len(inside) or len(paths) > _MAX_REEVALUATIONS or len(step.ops) >= _MAX_OPS:
            return False
        axes = dict(set.intersection(*(set(axes.items()) for axes in maps)))
        is_stored = len(inside) < len(uses)
        if is_stored or op.name in ("reduce", "dot"):
            if step.shape is None or not self.admit(step, op, axes):
                return False
        else:
            step.ops.append(op)
        if is_stored:
            step.stores[op.result] = axes
        for path in paths:
            self.use_operands(op, _Use(step, axes, path))
        return True

    def admit(self, step: Step, op: Op, axes: GridMap) -> bool:
        """Add an op that only one program should compute, unless that would cost parallelism."""
        grid, peak = step.grid & set(axes.values()), max(step.peak, _work(op))
        alone = _work(op) / max(dims.estimate(op.result.type.numel), 1)
        allowed = max(step.peak / step.programs(step.grid), alone)
        if peak / step.programs(grid) > allowed or len(step.ops) >= _MAX_OPS:
            return False
        step.grid, step.peak = grid, peak
        step.ops.append(op)
        return True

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
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tritongrad.ir import Dim, Op, Shape, Value, dims
from tritongrad.ir.ops import ELEMENTWISE, can_fault
from tritongrad.passes.lower.axes import INLINED, MAX_PIECES, GridMap, links

_MAX_OPS = 256
_MAX_REEVALUATIONS = 4  # a value read at more shifts or slices than this is stored instead,
_MAX_REDONE_OPS = 64  # unless it comes so directly from memory that all of them take this few
_SIBLINGS_TRIED = 16
_SPREAD = "scatter", "partial", "check"  # over the elements of an operand


@dataclass(eq=False)
class Step:
    """A kernel's worth of ops or, with no `shape`, one op for the host or for a loop kernel."""

    position: int  # counted from the end
    ops: list[Op]  # from last to first
    shape: Shape | None = None  # the grid is some of these axes
    grid: set[int] = field(default_factory=set)
    stores: dict[Value, GridMap] = field(default_factory=dict)  # that of its iteration space
    checks: dict[Op, GridMap] = field(default_factory=dict)  # that of its condition
    loads: dict[Value, GridMap] = field(default_factory=dict)
    peak: int = 1  # elements in its largest store or reduction

    def programs(self, grid: set[int]) -> int:
        return max(math.prod(dims.estimate((self.shape or ())[axis]) for axis in grid), 1)


class _Use(NamedTuple):
    step: Step
    axes: GridMap | None  # None if it needs the value in memory
    path: tuple[Hashable, ...]  # the ops on the way that shift or select positions


def iteration_space(op: Op) -> Value:
    """The value over whose elements the op's work is spread."""
    return op.operands[op.name == "scatter"] if op.name in _SPREAD else op.result


def fuse(
    ops: Sequence[Op], results: Sequence[Value], runs_on: Callable[[Op], str], slack: int
) -> list[Step]:
    """`runs_on` is "host" for a call, "own" for a loop with its own kernel, "here" for an op that
    must not be put off until later, and else "fused". Up to `slack` elements of work for a program
    are cheaper than another launch."""
    fuser = _Fuser(ops, runs_on, slack)
    exit = Step(-1, [])
    for result in results:
        fuser.use(result, _Use(exit, None, ()))
    for op in reversed(ops):
        if op.name not in INLINED:
            fuser.place(op, runs_on(op))
    members = {step: set(step.ops) for step in (exit, *fuser.steps)}
    for value, uses in fuser.uses.items():
        for step, axes, _ in uses:
            if axes is not None and value.op not in members[step]:
                step.loads[value] = axes
    return fuser.steps[::-1]


def put_off(ops: Sequence[Op], seeds: set[Op], can_wait: Callable[[Op], bool]) -> list[Op]:
    """`ops`, with `seeds` and what reads them as late as they can be: the rest can then fuse."""
    ordered: list[Op] = []
    waiting: list[Op] = []
    values: set[Value] = set()
    for op in ops:
        depends = not values.isdisjoint(_sources(op))
        if op in seeds or (depends and can_wait(op)):
            waiting.append(op)
            values.update(_results(op))
            continue
        if depends or not can_wait(op):
            ordered += waiting
            waiting, values = [], set()
        ordered.append(op)
    return ordered + waiting


def _sources(op: Op) -> Iterator[Value]:
    """What `op` reads, looking through views: those have no place in a block."""
    for x in op.reads:
        view = x.made_by(*INLINED)
        yield from _sources(view) if view else [x]


def _results(op: Op) -> Sequence[Value]:
    """An op that the host runs has a stand-in, with no results of its own."""
    results: Sequence[Value] = op.attrs["op"].results if op.name == "host" else op.results
    return results


def _work(op: Op) -> int:
    work = iteration_space(op).type.numel
    if op.name in ("reduce", "dot"):
        work = op.operands[0].type.numel * (op.result.shape[-1] if op.name == "dot" else 1)
    return dims.estimate(work)


def _covering(size: Dim, other: Dim) -> Dim | None:
    """An extent of a grid that suits both, such as a stencil's field and its interior."""
    if isinstance(size, int) and isinstance(other, int) and 8 * abs(size - other) <= size:
        return max(size, other)
    return size if size == other else None


def _bytes(value: Value) -> int:
    return dims.estimate(value.type.nbytes)


class _Cone(NamedTuple):
    """How an elementwise value follows from values that are in memory in any case."""

    ops: frozenset[Op]
    leaves: frozenset[Value]


def _cones(ops: Sequence[Op], runs_on: Callable[[Op], str]) -> dict[Value, _Cone | None]:
    """None for a value that takes more than a few ops, or a reduction."""
    cones: dict[Value, _Cone | None] = {}

    def of(x: Value) -> _Cone | None:
        if view := x.made_by(*INLINED):
            return of(view.operands[0]) if view.operands else _Cone(frozenset(), frozenset())
        return cones.get(x, _Cone(frozenset(), frozenset([x])))

    for op in ops:
        if op.name in (*INLINED, "check") or runs_on(op) != "fused":
            continue
        parts = [cone for cone in map(of, op.operands) if cone]
        cones[op.result] = None
        if op.name in ELEMENTWISE and len(parts) == len(op.operands):
            members = frozenset([op]).union(*(part.ops for part in parts))
            if len(members) <= _MAX_REDONE_OPS // 8:
                cones[op.result] = _Cone(members, frozenset().union(*(p.leaves for p in parts)))
    return cones


class _Fuser:
    def __init__(self, ops: Sequence[Op], runs_on: Callable[[Op], str], slack: int) -> None:
        self.steps: list[Step] = []
        self.uses: dict[Value, list[_Use]] = defaultdict(list)
        self.cones, self.slack = _cones(ops, runs_on), slack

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
            is_spread = op.name in _SPREAD
            linked = {a: a for a in range(x.rank)} if is_spread else links(op, position)
            axes = {source: use.axes[axis] for source, axis in linked.items() if axis in use.axes}
            moves = op.name in ("slice", "flip", "concat", "gather")
            move = (op, position) if _shifts_each_part(op, x) else op
            self.use(x, _Use(use.step, axes, (*use.path, move) if moves else use.path))

    def place(self, op: Op, runs_on: str) -> None:
        if runs_on in ("host", "own"):
            step = self.start(op)
            step.stores = {result: {} for result in op.results if self.uses[result]}
            for x in op.reads:
                is_inlined = runs_on == "own" and x not in op.sizes
                self.use(x, _Use(step, {} if is_inlined else None, ()))
            return
        if op.name == "check":  # it comes no later than the next op that may raise, or never end
            faults = (step.position for step in reversed(self.steps) if _can_fault(step))
            step, axes = self.beside_sibling(op, self.steps[next(faults, 0) :])
            step.checks[op] = axes
            return
        uses = self.uses[op.result]
        if not uses:  # it fed only a value with no elements
            return
        if runs_on == "fused" and self.repeat_in_each(op, uses):
            return
        first = max((use.step for use in uses), key=lambda step: step.position)
        if runs_on == "fused" and op.name != "partial" and self.join_consumer(op, first, uses):
            return
        earlier = self.steps[first.position + 1 :] if runs_on == "fused" else []
        step, axes = self.beside_sibling(op, earlier)
        step.stores[op.result] = axes

    def beside_sibling(self, op: Op, steps: Sequence[Step]) -> tuple[Step, GridMap]:
        """Put `op` into one of `steps` whose grid suits it, or else into a step of its own."""
        shape, tried = iteration_space(op).shape, steps[-_SIBLINGS_TRIED:]
        for step in sorted(tried, key=lambda step: (step.shape != shape, -step.position)):
            if step.shape is not None and op.name == "check" and not shape:
                step.ops.append(op)  # every program tests it
                axes = {}
                break
            if step.shape is not None and (step.shape == shape or self.slack):
                pairs = enumerate(zip(shape, step.shape, strict=False))
                joint = {axis: n for axis, pair in pairs if (n := _covering(*pair)) is not None}
                axes = {axis: axis for axis in joint}
                if self.admit(step, op, axes):
                    step.shape = tuple(joint.get(a, size) for a, size in enumerate(step.shape))
                    break
        else:
            step, axes = self.start(op, shape), {axis: axis for axis in range(len(shape))}
        self.use_operands(op, _Use(step, axes, ()))
        return step, axes

    def start(self, op: Op, shape: Shape | None = None) -> Step:
        step = Step(len(self.steps), [op], shape)
        if shape is not None:
            step.grid, step.peak = {a for a, size in enumerate(shape) if size != 1}, _work(op)
        self.steps.append(step)
        return step

    def repeat_in_each(self, op: Op, uses: list[_Use]) -> bool:
        """Compute a cheap value wherever it is read, if storing it would save no bytes."""
        cone = self.cones.get(op.result)
        if cone is None or any(use.axes is None for use in uses):
            return False
        places = {(use.step, use.path): use for use in uses}
        steps = dict.fromkeys(use.step for use in uses)
        loaded = sum(map(_bytes, cone.leaves)) * (len(steps) - 1)
        if loaded > _bytes(op.result) * len(steps) or len(places) * len(cone.ops) > _MAX_REDONE_OPS:
            return False
        if any(len(step.ops) >= _MAX_OPS for step in steps):
            return False
        for step in steps:
            step.ops.append(op)
            axes = _common([use for use in uses if use.step is step])
            for place, path in places:
                if place is step:
                    self.use_operands(op, _Use(step, axes, path))
        return True

    def join_consumer(self, op: Op, step: Step, uses: list[_Use]) -> bool:
        inside = [use for use in uses if use.step is step]
        paths = list(dict.fromkeys(use.path for use in inside))
        needs_memory = any(use.axes is None for use in inside)
        if needs_memory or len(paths) > _MAX_REEVALUATIONS or len(step.ops) >= _MAX_OPS:
            return False
        axes, is_stored = _common(inside), len(inside) < len(uses)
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
        alone = _work(op) / max(dims.estimate(iteration_space(op).type.numel), 1)
        allowed = max(step.peak / step.programs(step.grid), alone, self.slack)
        if peak / step.programs(grid) > allowed or len(step.ops) >= _MAX_OPS:
            return False
        step.grid, step.peak = grid, peak
        step.ops.append(op)
        return True


def _can_fault(step: Step) -> bool:
    return any(can_fault(op.attrs["op"] if op.name == "host" else op) for op in step.ops)


def _shifts_each_part(op: Op, part: Value) -> bool:
    """Whether a concatenation reads `part` at positions that none of its other parts share."""
    is_long = op.name == "concat" and len(op.operands) > MAX_PIECES
    return is_long and part.shape[op.attrs["axis"]] != 1


def _common(uses: Sequence[_Use]) -> GridMap:
    """The axes on which all of `uses` agree."""
    return dict(set.intersection(*(set((use.axes or {}).items()) for use in uses)))

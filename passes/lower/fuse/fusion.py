"""Groups the ops of one block into kernels.

    e = exp(x)
    s = sum(e, axis=1)          becomes      kernel 1, a program for some rows:  e, s, y
    y = e / s                                the host:                           z
    z = dot(y, w)

Ops are placed from last to first. Each joins the kernel of its earliest consumer if it can, or else
that of an unrelated op with a suitable grid, or else it starts a kernel in front of all the others.
So no cycle can form among the kernels.

A kernel can compute any element of an elementwise op, so fusing one is never wrong, only sometimes
slow. But a reduction, or a value that is stored, should be computed by one program only. Fusing it
makes the kernel less parallel: a row sum of [B, N] lets the kernel split over B only. So it is
fused only if the work of each program does not grow. That rule compares ratios, so the kernels do
not change with the length of a sequence.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tritongrad.ir import Dim, Op, Shape, Value, dims
from tritongrad.ir.ops import Trait, axis_links, can_fault, has_trait
from tritongrad.passes.lower.analysis.axes import INLINED, GridMap
from tritongrad.tuning import Tuning


class Placement(enum.Enum):
    """What fusion may do with an op."""

    FUSIBLE = enum.auto()  # it may be computed in any kernel that reads it
    PINNED = enum.auto()  # it starts a kernel, which others may join: it must not run any later
    LOOP_KERNEL = enum.auto()  # a loop or branch that is one kernel, which its producers may join
    HOST = enum.auto()  # the host runs it, and needs its operands in memory


@dataclass(eq=False)
class Group:
    """The ops of one straight-line kernel.

    If `shape` is None, the first op is one that the host runs, or a loop that is one kernel.
    """

    position: int  # among the groups, counted from the end
    ops: list[Op]  # from last to first
    shape: Shape | None = None
    grid: set[int] = field(default_factory=set)  # the axes of `shape` that programs may divide
    # Each of these maps the axes of a value, or of an op's iteration space, to those of `shape`.
    stores: dict[Value, GridMap] = field(default_factory=dict)
    checks: dict[Op, GridMap] = field(default_factory=dict)
    loads: dict[Value, GridMap] = field(default_factory=dict)
    peak: int = 1  # the elements in its largest store or reduction

    def recount_peak(self) -> None:
        """A loop's kernel says only once it is built how many partial results it leaves."""
        self.peak = min(self.peak, max(map(_work, self.ops)))

    def points(self, grid: set[int]) -> int:
        """The most programs that a grid over these axes could have."""
        return max(math.prod(dims.estimate((self.shape or ())[axis]) for axis in grid), 1)


class _Use(NamedTuple):
    """One read of a value by a group."""

    group: Group
    axes: GridMap | None  # None if the group needs the value in memory
    # The ops on the way that shift or select positions. Each path evaluates the value anew.
    path: tuple[Hashable, ...]


def fuse(
    ops: Sequence[Op],
    results: Sequence[Value],
    placement: Callable[[Op], Placement],
    tuning: Tuning,
    launch_elements: int,
) -> list[Group]:
    """The groups of `ops`, in the order in which they run. They leave `results` in memory.

    A program may be given up to `launch_elements` of work if that saves a launch.
    """
    fuser = _Fuser(ops, placement, tuning, launch_elements)
    exit = Group(-1, [])
    for result in results:
        fuser.use(result, _Use(exit, None, ()))
    for op in reversed(ops):
        if op.name not in INLINED:
            fuser.place(op, placement(op))
    computed = {
        group: {x for op in group.ops for x in op.results} for group in (exit, *fuser.groups)
    }
    for value, uses in fuser.uses.items():
        for group, axes, _ in uses:
            if axes is not None and value not in computed[group]:
                group.loads[value] = axes
    return fuser.groups[::-1]


def delay(ops: Sequence[Op], delayed: set[Op], can_wait: Callable[[Op], bool]) -> list[Op]:
    """Reorder `ops` so that the `delayed` ones, and their readers, come as late as they can.

    They then do not stand between other ops that could share a kernel.
    """
    ordered: list[Op] = []
    waiting: list[Op] = []
    waiting_values: set[Value] = set()
    for op in ops:
        depends = not waiting_values.isdisjoint(_reads_through_views(op))
        if op in delayed or (depends and can_wait(op)):
            waiting.append(op)
            waiting_values.update(_real_op(op).results)
            continue
        if depends or not can_wait(op):
            ordered += waiting
            waiting, waiting_values = [], set()
        ordered.append(op)
    return ordered + waiting


def _reads_through_views(op: Op) -> Iterator[Value]:
    """Views are not among the ops of a block, since each is computed wherever it is read."""
    for x in op.reads:
        view = x.made_by(*INLINED)
        yield from _reads_through_views(view) if view else [x]


def _real_op(op: Op) -> Op:
    """An op that the host runs is shown to fusion as a `host` placeholder, with no results."""
    real: Op = op.attrs["op"] if op.name == "host" else op
    return real


def _iterated_operand(op: Op) -> Value | None:
    """The operand over whose elements the op's work is spread, if it is not over its result's."""
    position = {"scatter": 1, "partial": 0, "check": 0}.get(op.name)
    return None if position is None else op.operands[position]


def _iteration_space(op: Op) -> Value:
    return _iterated_operand(op) or op.result


def _work(op: Op) -> int:
    """About how many elementary operations the op takes."""
    if op.name == "dot":
        return dims.estimate(op.operands[0].type.numel * op.result.shape[-1])
    space = op.operands[0] if op.name == "reduce" else _iteration_space(op)
    return dims.estimate(space.type.numel)


def _covering(size: Dim, other: Dim, gap: float) -> Dim | None:
    """An extent of a grid that suits both sizes, such as a stencil's field and its interior."""
    if isinstance(size, int) and isinstance(other, int) and abs(size - other) <= gap * size:
        return max(size, other)
    return size if size == other else None


def _bytes(value: Value) -> int:
    return dims.estimate(value.type.nbytes)


class _Expression(NamedTuple):
    """A few elementwise ops that compute a value from `leaves`, which are in memory in any case."""

    ops: frozenset[Op]
    leaves: frozenset[Value]


def _small_expressions(
    ops: Sequence[Op], placement: Callable[[Op], Placement], most_ops: int
) -> dict[Value, _Expression | None]:
    """For the result of each fusible op. None if it takes more than `most_ops`, or a reduction."""
    found: dict[Value, _Expression | None] = {}

    def of(x: Value) -> _Expression | None:
        if view := x.made_by(*INLINED):
            return of(view.operands[0]) if view.operands else _Expression(frozenset(), frozenset())
        return found.get(x, _Expression(frozenset(), frozenset([x])))

    for op in ops:
        if op.name in INLINED or op.name == "check" or placement(op) is not Placement.FUSIBLE:
            continue
        parts = [part for part in map(of, op.operands) if part]
        found[op.result] = None
        if has_trait(op, Trait.ELEMENTWISE) and len(parts) == len(op.operands):
            members = frozenset([op]).union(*(part.ops for part in parts))
            if len(members) <= most_ops:
                leaves = frozenset[Value]().union(*(part.leaves for part in parts))
                found[op.result] = _Expression(members, leaves)
    return found


class _Fuser:
    def __init__(
        self,
        ops: Sequence[Op],
        placement: Callable[[Op], Placement],
        tuning: Tuning,
        launch_elements: int,
    ) -> None:
        self.tuning, self.launch_elements = tuning, launch_elements
        self.groups: list[Group] = []  # from last to first
        self.uses: dict[Value, list[_Use]] = defaultdict(list)
        self.expressions = _small_expressions(ops, placement, tuning.max_expression_ops)

    def use(self, value: Value, use: _Use) -> None:
        if view := value.made_by(*INLINED):
            self.use_operands(view, use)
        else:
            self.uses[value].append(use)

    def use_operands(self, op: Op, use: _Use) -> None:
        """Record the reads that computing `op` for `use` leads to."""
        in_memory = _Use(use.group, None, ())
        for size in op.sizes:
            self.use(size, in_memory)
        for position, x in enumerate(op.operands):
            if use.axes is None or (op.name == "scatter" and position == 0):
                self.use(x, in_memory)
                continue
            same = {axis: axis for axis in range(x.rank)}
            linked = same if _iterated_operand(op) else axis_links(op, position)
            axes = {source: use.axes[axis] for source, axis in linked.items() if axis in use.axes}
            path = use.path
            if has_trait(op, Trait.SHIFTS):
                path = (*path, (op, position) if _shifts_each_part(op, x, self.tuning) else op)
            self.use(x, _Use(use.group, axes, path))

    def place(self, op: Op, placement: Placement) -> None:
        """Give `op` its group. All of its readers have theirs."""
        if placement in (Placement.HOST, Placement.LOOP_KERNEL):
            group = self.start(op)
            group.stores = {result: {} for result in op.results if self.uses[result]}
            for x in op.reads:
                can_fuse = placement is Placement.LOOP_KERNEL and x not in op.sizes
                self.use(x, _Use(group, {} if can_fuse else None, ()))
            return
        if op.name == "check":  # it runs no later than the next op that may raise, or never end
            faulting = (group.position for group in reversed(self.groups) if _can_fault(group))
            group, axes = self.join_sibling(op, self.groups[next(faulting, 0) :])
            group.checks[op] = axes
            return
        uses = self.uses[op.result]
        if not uses:  # its only reader has no elements
            return
        siblings: Sequence[Group] = []
        if placement is Placement.FUSIBLE:
            if self.recompute_in_each(op, uses):
                return
            first = max((use.group for use in uses), key=lambda group: group.position)
            if op.name != "partial" and self.join_consumer(op, first, uses):
                return
            siblings = self.groups[first.position + 1 :]
        group, axes = self.join_sibling(op, siblings)
        group.stores[op.result] = axes

    def join_sibling(self, op: Op, groups: Sequence[Group]) -> tuple[Group, GridMap]:
        """Put `op` into one of `groups` whose grid suits it, or else into a group of its own."""
        shape, tried = _iteration_space(op).shape, groups[-self.tuning.siblings_tried :]
        for group in sorted(tried, key=lambda group: (group.shape != shape, -group.position)):
            if group.shape is not None and op.name == "check" and not shape:
                group.ops.append(op)  # every program tests the scalar
                axes = {}
                break
            if group.shape is not None and (group.shape == shape or self.launch_elements):
                pairs = enumerate(zip(shape, group.shape, strict=False))
                extents = {a: _covering(*pair, self.tuning.max_extent_gap) for a, pair in pairs}
                joint = {axis: n for axis, n in extents.items() if n is not None}
                axes = {axis: axis for axis in joint}
                if self.admit(group, op, axes):
                    group.shape = tuple(joint.get(a, size) for a, size in enumerate(group.shape))
                    break
        else:
            group, axes = self.start(op, shape), {axis: axis for axis in range(len(shape))}
        self.use_operands(op, _Use(group, axes, ()))
        return group, axes

    def start(self, op: Op, shape: Shape | None = None) -> Group:
        group = Group(len(self.groups), [op], shape)
        if shape is not None:
            group.grid, group.peak = {a for a, size in enumerate(shape) if size != 1}, _work(op)
        self.groups.append(group)
        return group

    def is_full(self, group: Group) -> bool:
        return len(group.ops) >= self.tuning.max_fused_ops

    def recompute_in_each(self, op: Op, uses: list[_Use]) -> bool:
        """Compute a cheap value wherever it is read, if storing it would save no bytes."""
        expression = self.expressions.get(op.result)
        if expression is None or any(use.axes is None for use in uses):
            return False
        evaluations = dict.fromkeys((use.group, use.path) for use in uses)
        groups = dict.fromkeys(use.group for use in uses)
        extra_loads = sum(map(_bytes, expression.leaves)) * (len(groups) - 1)
        if (
            extra_loads > _bytes(op.result) * len(groups)
            or len(evaluations) * len(expression.ops) > self.tuning.max_recomputed_ops
            or any(map(self.is_full, groups))
        ):
            return False
        for group in groups:
            group.ops.append(op)
            axes = _common_axes([use for use in uses if use.group is group])
            for reader, path in evaluations:
                if reader is group:
                    self.use_operands(op, _Use(group, axes, path))
        return True

    def join_consumer(self, op: Op, group: Group, uses: list[_Use]) -> bool:
        """Compute `op` in `group`, its first reader, which also stores it for any later ones."""
        inside = [use for use in uses if use.group is group]
        paths = list(dict.fromkeys(use.path for use in inside))
        needs_memory = any(use.axes is None for use in inside)
        if needs_memory or len(paths) > self.tuning.max_reevaluations or self.is_full(group):
            return False
        axes, is_stored = _common_axes(inside), len(inside) < len(uses)
        if is_stored or op.name in ("reduce", "dot"):
            if group.shape is None or not self.admit(group, op, axes):
                return False
        else:
            group.ops.append(op)
        if is_stored:
            group.stores[op.result] = axes
        for path in paths:
            self.use_operands(op, _Use(group, axes, path))
        return True

    def admit(self, group: Group, op: Op, axes: GridMap) -> bool:
        """Add an op that only one program should compute, unless that would cost parallelism.

        The grid loses the axes that the op lacks.
        """
        grid, peak = group.grid & set(axes.values()), max(group.peak, _work(op))
        alone = _work(op) / max(dims.estimate(_iteration_space(op).type.numel), 1)
        allowed = max(group.peak / group.points(group.grid), alone, self.launch_elements)
        if peak / group.points(grid) > allowed or self.is_full(group):
            return False
        group.grid, group.peak = grid, peak
        group.ops.append(op)
        return True


def _can_fault(group: Group) -> bool:
    return any(can_fault(_real_op(op)) for op in group.ops)


def _shifts_each_part(op: Op, part: Value, tuning: Tuning) -> bool:
    """Whether a concatenation reads `part` at positions that none of its other parts share."""
    is_long = op.name == "concat" and len(op.operands) > tuning.max_axis_pieces
    return is_long and part.shape[op.attrs["axis"]] != 1


def _common_axes(uses: Sequence[_Use]) -> GridMap:
    """The axes on which all of `uses` agree."""
    return dict(set.intersection(*(set((use.axes or {}).items()) for use in uses)))

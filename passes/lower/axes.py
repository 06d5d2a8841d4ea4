"""Which axes of different values are really one axis."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from networkx.utils import UnionFind

from tritongrad.ir import Dim, Loop, Op, Value, dims, flow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import ELEMENTWISE, GENERATORS, VIEWS

AxisClass: TypeAlias = tuple[Value, int]
GridMap: TypeAlias = dict[int, int]  # from the axes of a value to those of its kernel's grid

# These are never stored: a kernel turns them into index arithmetic and literals.
INLINED = VIEWS | GENERATORS
MAX_PIECES = 8
_MAX_EDGE = 4  # the width of a stencil's border


def counted_axis(index: Value) -> int | None:
    """The axis along which `index` counts 0, 1, 2, ..., if that is all it does."""
    op = index.made_by("broadcast")
    source = op.operands[0] if op else index
    if not source.made_by("iota"):
        return None
    return op.attrs["axes"][0] if op else 0


def links(op: Op, position: int) -> dict[int, int]:
    """Maps an operand's axes to the result's, where position i is read only for position i."""
    x, attrs = op.operands[position], op.attrs
    same = {axis: axis for axis in range(x.rank)}
    if op.name in ELEMENTWISE or op.name in ("copy", "fence", "check"):
        return same
    rank = op.result.rank
    match op.name:
        case "broadcast":
            return dict(enumerate(attrs["axes"]))
        case "transpose":
            return {source: axis for axis, source in enumerate(attrs["order"])}
        case "reshape":
            groups = dims.reshape_groups(x.shape, op.result.shape)
            return {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1}
        case "slice" | "flip" | "concat":
            return {axis: axis for axis in same if axis != attrs["axis"]}
        case "reduce":
            return {source: axis for axis, source in enumerate(sorted(same.keys() - attrs["axes"]))}
        case "dot":
            return {axis: axis for axis in same if axis != rank - 1 - position}
        case "scatter":
            trailing = range(len(op.operands) - 2, rank) if position < 2 else ()
            return {axis + x.rank - rank: axis for axis in trailing}
        case "gather" if position == 0:
            indices = op.operands[1:]
            found = {axis: axis + rank - x.rank for axis in range(len(indices), x.rank)}
            for axis, index in enumerate(indices):
                along = counted_axis(index)
                if along is not None and index.shape[along] == x.shape[axis]:
                    found[axis] = along
            return found
    return same  # an index of a gather


class AxisClasses:
    """The axes of the values that one kernel computes, joined where they move together.

    A class is coupled if some op reads across it. One that is not can be cut into blocks, and each
    block given to a program of its own.
    """

    def __init__(self, ops: Sequence[Op]) -> None:
        self._classes = UnionFind()
        self._read_across: list[AxisClass] = []
        self._cut_at: list[tuple[AxisClass, set[int]]] = []
        self._edges_at: list[tuple[AxisClass, set[int]]] = []
        # Not the values in memory: those can be read at any position, by any program.
        self.computed: dict[Value, None] = {}
        self._visit(ops)
        self.coupled = set(map(self._classes.__getitem__, self._read_across))
        for value in self.computed:
            own = self.of(value)
            self.coupled.update(c for c in own if own.count(c) > 1)
        self._cuts: dict[AxisClass, set[int]] = defaultdict(set)
        dots = (op for op in walk(ops) if op.name == "dot")
        contracted = {self.of(dot.operands[0])[-1] for dot in dots}
        stencils = {self._classes[axis] for axis, _ in self._edges_at} - contracted
        for axis, cuts in (*self._cut_at, *self._edges_at):
            is_kept = self._classes[axis] not in stencils  # which read across cuts in any case
            self._cuts[self._classes[axis]] |= cuts if is_kept else set()

    def of(self, value: Value) -> list[AxisClass]:
        return [self._classes[value, axis] for axis in range(value.rank)]

    def pieces(self, value: Value, axis: int) -> list[tuple[int, Dim]]:
        """The (start, size) of the tiles that an axis is best held as.

        Triton cannot slice a tile, so what is chunked or concatenated is several tiles throughout.
        """
        size, cuts = value.shape[axis], self._cuts.get(self._classes[value, axis])
        if not cuts or not isinstance(size, int) or len(cuts | {0, size}) > MAX_PIECES + 1:
            return [(0, size)]
        return [(start, end - start) for start, end in itertools.pairwise(sorted(cuts | {0, size}))]

    @property
    def joined(self) -> set[AxisClass]:
        """The classes that are chunked or concatenated."""
        return set(self._cuts)

    def _visit(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if isinstance(op, Loop):
                self._visit_loop(op)
            elif op.name == "cond":
                for branch in op.regions:
                    self._visit(branch.ops)
                for source, result in flow.data_edges(op):
                    self._join(source, result, {axis: axis for axis in range(source.rank)})
            elif op.name == "partial":
                self._visit_partial(op)
            elif op.name == "check":
                self.computed[op.operands[0]] = None
            elif op.name not in INLINED or any(x in self.computed for x in op.operands):
                for position, x in enumerate(op.operands):
                    self._join(x, op.result, links(op, position))
                self._note_cuts(op)

    def _visit_partial(self, op: Op) -> None:
        """It reads across no axis: each program reduces only its own block."""
        (x,), result = op.operands, op.result
        self.computed.update(dict.fromkeys([x, result]))
        kept = (axis for axis in range(x.rank) if axis not in op.attrs["axes"])
        for axis, source in enumerate(kept, start=1):
            self._classes.union((x, source), (result, axis))
        self._read_across.append((result, 0))

    def _visit_loop(self, loop: Loop) -> None:
        for whole, item in loop.xs:
            if whole in self.computed:
                self._join(whole, item, {axis + 1: axis for axis in range(item.rank)})
        self.computed.update(dict.fromkeys(carry.current for carry in loop.carries))
        self._visit(loop.body.ops)
        for init, current, next, final in loop.carries:
            for source, target in ((init, current), (next, current), (current, final)):
                self._join(source, target, {axis: axis for axis in range(source.rank)})
        for whole, item in loop.ys:
            self.computed[item] = None
            self._join(item, whole, {axis: axis + 1 for axis in range(item.rank)})
            self._read_across.append((whole, 0))

    def _join(self, source: Value, target: Value, linked: dict[int, int]) -> None:
        self.computed[target] = None
        for axis in range(source.rank) if source in self.computed else ():
            if axis in linked:
                self._classes.union((source, axis), (target, linked[axis]))
            else:
                self._read_across.append((source, axis))

    def _note_cuts(self, op: Op) -> None:
        if op.name not in ("concat", "slice"):
            return
        axis = op.attrs["axis"]
        sizes = [x.shape[axis] for x in (*op.operands, op.result)]
        static = [size for size in sizes if isinstance(size, int)]
        if static != sizes:
            return
        if op.name == "concat":
            *others, widest = sorted(static[:-1])
            found = self._edges_at if max(others) <= _MAX_EDGE < widest else self._cut_at
            found.append(((op.result, axis), set(itertools.accumulate(static[:-1]))))
        elif op.attrs["step"] == 1 and isinstance(start := op.attrs["start"], int):
            whole, part = static
            if whole % part == start % part == 0:  # a chunk
                self._cut_at.append(((op.operands[0], axis), set(range(0, whole, part))))


def loop_state(op: Op) -> Iterator[Value]:
    """The values that a kernel for `op` holds in registers, stores or checks whole."""
    for inner in walk([op]):
        if isinstance(inner, Loop):
            yield from (carry.current for carry in inner.carries)
            yield from (y.item for y in inner.ys)
        elif inner.name in ("partial", "check"):
            yield inner.operands[0]
        elif inner.name == "cond":
            yield from inner.results

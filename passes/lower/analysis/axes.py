"""Finds which axes of different values are really one axis, and which of them an op reads across.

    z = add(x, y)      : [B, N]        two classes:   B, of z and s        independent
    s = sum(z, axis=1) : [B]                          N, of z              coupled by the sum

So a kernel for these ops can give each program a block of B, and must give it all of N.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from networkx.utils import UnionFind

from tritongrad.ir import Dim, Loop, Op, Value
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, axis_links, names_with
from tritongrad.ir.ops.axis_maps import unlinked
from tritongrad.tuning import Tuning

AxisClass: TypeAlias = tuple[Value, int]  # named by one of its members: a value, and its axis
GridMap: TypeAlias = dict[int, int]  # from the axes of a value to those of its kernel's grid

# These are never stored: a kernel turns them into index arithmetic and literals.
INLINED = names_with(Trait.VIEW, Trait.GENERATOR)


class AxisClasses:
    """The axes of the values that one kernel computes, in classes of axes that are linked.

    A class is coupled if some op reads across it. One that is not can be cut into blocks, and each
    block given to a program of its own.
    """

    def __init__(self, ops: Sequence[Op], tuning: Tuning) -> None:
        self._tuning = tuning
        self._classes = UnionFind()
        self._read_across: list[AxisClass] = []
        self._cut_at: list[tuple[AxisClass, set[int]]] = []
        self._borders_at: list[tuple[AxisClass, set[int]]] = []
        # The values that the kernel computes. The others are in memory, where any program can read
        # them at any position, so their axes are linked to nothing.
        self.computed: dict[Value, None] = {}
        self._visit(ops)
        self.coupled = set(map(self._classes.__getitem__, self._read_across))
        for value in self.computed:
            own = self.of(value)
            self.coupled.update(c for c in own if own.count(c) > 1)
        self._cuts: dict[AxisClass, set[int]] = defaultdict(set)
        dots = (op for op in walk(ops) if op.name == "dot")
        contracted = {self.of(dot.operands[0])[-1] for dot in dots}
        stencils = {self._classes[axis] for axis, _ in self._borders_at} - contracted
        for axis, cuts in (*self._cut_at, *self._borders_at):
            # A stencil reads across any cut, so its axis is better held as one tile.
            is_kept = self._classes[axis] not in stencils
            self._cuts[self._classes[axis]] |= cuts if is_kept else set()

    def of(self, value: Value) -> list[AxisClass]:
        """The class of each axis of `value`."""
        return [self._classes[value, axis] for axis in range(value.rank)]

    def pieces(self, value: Value, axis: int) -> list[tuple[int, Dim]]:
        """The (start, size) of the tiles that an axis is best held as.

        Triton cannot slice a tile, so an axis that is chunked or concatenated is several tiles.
        """
        size, cuts = value.shape[axis], self._cuts.get(self._classes[value, axis])
        most = self._tuning.max_axis_pieces
        if not cuts or not isinstance(size, int) or len(cuts | {0, size}) > most + 1:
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
                for source, result in dataflow.data_edges(op):
                    self._join(source, result, {axis: axis for axis in range(source.rank)})
            elif op.name == "partial":
                self._visit_partial(op)
            elif op.name == "check":
                self.computed[op.operands[0]] = None
            elif op.name not in INLINED or any(x in self.computed for x in op.operands):
                for position, x in enumerate(op.operands):
                    self._join(x, op.result, axis_links(op, position))
                self._note_cuts(op)
                if op.name == "scatter":  # a row may go to any position of an indexed axis
                    indexed = unlinked(axis_links(op, 0), op.result.rank)
                    self._read_across += [(op.result, axis) for axis in indexed]

    def _visit_partial(self, op: Op) -> None:
        """A `partial` couples no axis of its operand: each program reduces only its own block."""
        (x,), result = op.operands, op.result
        self.computed.update(dict.fromkeys([x, result]))
        for source, axis in axis_links(op, 0).items():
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
        """`target` reads `source`: position by position along the `linked` axes, else across."""
        self.computed[target] = None
        for axis in range(source.rank) if source in self.computed else ():
            if axis in linked:
                self._classes.union((source, axis), (target, linked[axis]))
            else:
                self._read_across.append((source, axis))

    def _note_cuts(self, op: Op) -> None:
        """Record the positions at which `op` concatenates an axis, or takes a chunk of one."""
        if op.name not in ("concat", "slice"):
            return
        axis = op.attrs["axis"]
        sizes = [x.shape[axis] for x in (*op.operands, op.result)]
        static = [size for size in sizes if isinstance(size, int)]
        if static != sizes:
            return
        if op.name == "concat":
            *others, widest = sorted(static[:-1])
            is_border = max(others) <= self._tuning.max_stencil_border < widest
            found = self._borders_at if is_border else self._cut_at
            found.append(((op.result, axis), set(itertools.accumulate(static[:-1]))))
        elif op.attrs["step"] == 1 and isinstance(start := op.attrs["start"], int):
            whole, part = static
            if whole % part == start % part == 0:  # a chunk
                self._cut_at.append(((op.operands[0], axis), set(range(0, whole, part))))


def loop_state(op: Op) -> Iterator[Value]:
    """The values that a kernel for `op` holds in registers, stores or checks."""
    for inner in walk([op]):
        if isinstance(inner, Loop):
            yield from (carry.current for carry in inner.carries)
            yield from (y.item for y in inner.ys)
        elif inner.name in ("partial", "check"):
            yield inner.operands[0]
        elif inner.name == "cond":
            yield from inner.results

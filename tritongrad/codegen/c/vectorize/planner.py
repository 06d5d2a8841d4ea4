"""Makes each group of instructions a loop nest, and settles all that is left to choose.

That is the width of its vectors, the order of its loops, the masks that it can drop, and what it
prefetches. A copy that a nest needs is hoisted out of every loop that does not change its source:

    for t:                                       panels = pack w
      h = dot h, w              becomes          for t:
                                                   h = product h, panels
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tritongrad.codegen.c.vectorize import masks
from tritongrad.codegen.c.vectorize.grouping import FusedGroup, Grouping, written
from tritongrad.codegen.c.vectorize.instructions import (
    Assign,
    CBranch,
    CLoop,
    Tree,
    count_lanes,
    is_op,
    reads,
    row_major,
    with_assignments,
)
from tritongrad.codegen.c.vectorize.loop_nests import (
    LoopNest,
    MatrixProduct,
    Nest,
    Pack,
    Segment,
    Transpose,
    VectorKernel,
)
from tritongrad.codegen.c.vectorize.matmuls import plan_product
from tritongrad.codegen.c.vectorize.prefetch import plan_prefetches
from tritongrad.codegen.c.vectorize.vector_axes import lanes_along
from tritongrad.ir import dims, kernel
from tritongrad.ir.kernel import Address, Axis, Kernel, Let, Load, Store, Tile, Variable
from tritongrad.ir.kernel.ops import reduced_axis
from tritongrad.passes.lower.machine.cpu import Cpu
from tritongrad.passes.lower.machine.model import count_programs

_MAX_WORK = 2**40  # so that sums of it fit 64 bits


def vectorize(source: Kernel, cpu: Cpu) -> VectorKernel:
    grouping = Grouping(with_assignments(source.body), cpu)
    body, work = _Planner(source, grouping, cpu).block(grouping.body, {})
    adds = (s for s in kernel.walk(source.body) if isinstance(s, Store) and s.is_atomic_add)
    if any(s.address.buffer not in source.scratch for s in adds):
        work = 0  # two programs may add to the same row, and in C that is not atomic
    definitions, vector_axes = grouping.definitions, grouping.vector_axes
    return VectorKernel(
        source, body, definitions, vector_axes, grouping.stored, min(work, _MAX_WORK)
    )


class _OpenLoop(NamedTuple):
    written: set[Variable]
    hoisted: list[Nest]  # to run just before it


class _Planner:
    def __init__(self, source: Kernel, grouping: Grouping, cpu: Cpu) -> None:
        self.source, self.grouping, self.cpu = source, grouping, cpu
        self.definitions, self.vector_axes = grouping.definitions, grouping.vector_axes
        self.vector_width = cpu.facts.vector_width
        self.open_loops: list[_OpenLoop] = []  # outermost first

    def block(
        self, body: Tree[FusedGroup], prefetches: Mapping[FusedGroup, Sequence[Address]]
    ) -> tuple[Tree[Nest], int]:
        """The nests of `body`, and roughly the number of its vector operations."""
        result: Tree[Nest] = []
        work = 0
        for s in body:
            if isinstance(s, CLoop):
                nests, loop_work = self.loop(s)
                result += nests
                work += loop_work
            elif isinstance(s, CBranch):
                branches = [self.block(branch, {}) for branch in s.bodies]
                result.append(CBranch(s.source, [nests for nests, _ in branches]))
                work += sum(branch_work for _, branch_work in branches)
            elif s.dot:
                product = self.product(s, s.dot)
                if isinstance(product.b, Pack):
                    result += self.unless_hoisted(product.b, product.b.source.tile)
                result.append(product)
                work += product.result.size // product.blocking.lanes * product.blocking.depth
            else:
                nest = self.nest(s, prefetches.get(s, ()))
                for tile, transpose in nest.transposed.items():
                    result += self.unless_hoisted(transpose, tile)
                result.append(nest)
                work += count_lanes(s.axes) // nest.lanes * s.cost
        return result, work

    # Loops, and hoisting out of them

    def loop(self, loop: CLoop[FusedGroup]) -> tuple[Tree[Nest], int]:
        self.open_loops.append(_OpenLoop(set(written([loop])), []))
        body, work = self.block(loop.body, plan_prefetches(loop, self.definitions))
        hoisted, work, length = self.open_loops.pop().hoisted, work + 1, loop.source.length
        may_be_long = not length or length.variable in self.source.scalars
        planned = CLoop(loop.source, body, min(work, _MAX_WORK) if may_be_long else None)
        # A length that is an argument is guessed, so that the kernel is the same for every length.
        known = self.definitions.constant(length) if length else None
        return [*hoisted, planned], work * (dims.TYPICAL_SIZE if known is None else int(known))

    def outermost_loop_keeping(self, tile: Tile) -> _OpenLoop | None:
        """The outermost open loop that does not change `tile`."""
        sources = {x.variable for x in self.definitions.sources([tile])}
        return next((loop for loop in self.open_loops if sources.isdisjoint(loop.written)), None)

    def unless_hoisted(self, copy: Transpose | Pack, source: Tile) -> list[Nest]:
        """Hoist `copy` and return nothing or, if no loop keeps its `source`, return it."""
        if not (loop := self.outermost_loop_keeping(source)):
            return [copy]
        loop.hoisted.append(copy)
        return []

    # Nests

    def product(self, group: FusedGroup, dot: Let) -> MatrixProduct:
        assert group.vector_axis
        lanes = self.lanes_for(group.vector_axis, dot.operands)

        def is_invariant(tile: Tile) -> bool:
            return self.outermost_loop_keeping(tile) is not None

        return plan_product(dot, self.grouping, lanes, self.cpu, is_invariant)

    def nest(self, group: FusedGroup, prefetches: Sequence[Address]) -> LoopNest:
        if not group.vector_axis:
            return LoopNest(group.instructions, has_axes=False)
        lanes = self.lanes_for(group.vector_axis, self.vectors_held(group, group.vector_axis))
        axis = group.vector_axis if lanes > 1 else None
        totals = [s for s in group.instructions if isinstance(s, Let) and s.op == "reduce"]
        # The vector axis is innermost. Reduced axes come next, so their totals stay in registers.
        reduced = [*map(reduced_axis, totals)]
        order = sorted(group.axes, key=lambda a: (a is axis, a in reduced))
        loops = [a for a in order if a.block > (lanes if a is axis else 1)]
        nest = LoopNest(group.instructions, True, axis, lanes, loops)
        nest.register_totals = [s for s in totals if reduced_axis(s) in loops[-1:]]
        if axis:
            nest.lane_totals = [s for s in totals if reduced_axis(s) is axis]
            nest.transposed = self.transposes(group, axis, lanes)
            stride = self.definitions.stride
            nest.prefetches = [x for x in prefetches if stride(x.terms, axis, lanes) == 1]
            if axis in loops:
                nest.segments, nest.expected_masks = self.without_masks(group, axis, lanes)
        return nest

    def lanes_for(self, axis: Axis, tiles: Sequence[Tile]) -> int:
        """As many lanes as fit a register, in the widest dtype among `tiles`."""
        is_wide = any(x.dtype.itemsize == 8 for x in tiles)
        return lanes_along(axis, self.vector_width // 2 if is_wide else self.vector_width)

    def vectors_held(self, group: FusedGroup, axis: Axis) -> list[Tile]:
        """The tiles that a group holds as vectors. An index with a constant slope is not one of
        them: only its first lane is computed."""
        definitions, lanes = self.definitions, lanes_along(axis, self.vector_width)
        tiles = {s.result for s in group.instructions if isinstance(s, Let | Load | Assign)}
        pending = list(group.instructions)
        while pending:
            s = pending.pop()
            read = {x for x in reads(s) if axis in x.axes} - tiles
            if isinstance(s, Load | Store):
                terms = (x for x, _ in s.address.terms)
                read -= {x for x in terms if definitions.slope(x, axis, lanes) is not None}
            elif definitions.compares_positions(s, axis, lanes):
                read.clear()
            tiles |= read
            pending += [definitions.renamed(x) for x in read if x.variable in definitions.inlined]
        return list(tiles)

    def transposes(self, group: FusedGroup, axis: Axis, lanes: int) -> dict[Tile, Transpose]:
        """A copy of each array that the group would otherwise read with a stride."""
        copies = {}
        for s in group.instructions:
            for x in reads(s)[1:] if is_op(s, "take") else reads(s):  # `take` indexes its array
                if x not in copies and self.vector_axes.needs_transpose(x, s):
                    others = [a for a in self.vector_axes.strides(x) if a is not axis]
                    copies[x] = Transpose(x, axis, lanes, row_major([*others, axis]))
        return copies

    def without_masks(
        self, group: FusedGroup, axis: Axis, lanes: int
    ) -> tuple[list[Segment], dict[Tile, bool]]:
        """The segments of the innermost loop, and the masks to expect, as far as the copies of the
        body are worth their size. Only the ends of a row need masks, and only rows at an edge."""
        vectors = axis.block // lanes
        max_copies = self.cpu.tuning.c_max_repeated_instructions // len(group.instructions)
        segments = masks.segments(group, axis, lanes, self.definitions)
        if len(segments) > min(vectors // 2, max_copies):
            segments = [Segment(vectors, {})]
        programs = count_programs(self.source.grid)
        expected = masks.expected_values(group, axis, programs, self.definitions)
        # A single uniform mask costs no more than the test that would replace it.
        is_worth_testing = len(expected) > 1 and vectors >= 4 and len(segments) < max_copies
        return segments, expected if is_worth_testing else {}

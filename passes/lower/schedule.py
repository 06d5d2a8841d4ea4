"""Decides whether a loop or branch can be one kernel, and how its work is shared out.

resident   some axes are independent across all trips: a program for each block of them
single     the state is coupled but small: one program
stepped    anything else: a host loop over fused kernels
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Value, build, dims, flow, kernel
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.axes import INLINED, AxisClass, AxisClasses, loop_state
from tritongrad.passes.lower.coordinates import power_of_two
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.fused_kernel import with_views
from tritongrad.passes.lower.loop_kernel import TILE_LIMIT, Tiling, loop_kernel, own_arrays
from tritongrad.passes.lower.program import choose_blocks, largest_tile
from tritongrad.passes.lower.registers import DoesNotFit
from tritongrad.passes.optimize.all_trips import BATCHABLE, AllTrips
from tritongrad.passes.optimize.simplify import simplify

_TILE_TARGET = 512  # a trip waits for its loads, so many small programs beat a few large ones
_DOT_ROWS = 16  # what a tensor core takes at once
_MAX_STATE_BYTES = 128 * 1024  # half of a multiprocessor's registers
_MAX_WORK = 4 * TILE_LIMIT  # elements of one value that one program may compute per trip


def schedule(op: Op, architecture: Architecture) -> Tiling | str:
    """The tiling of `op` as one kernel, or the reason why it must be stepped."""
    try:
        _check_ops(op)
        tiling = _tile(op)
        # Only a kernel shows how large its tiles are, so build one, with every input in memory.
        inputs = {x for inner in with_views([op]) for x in inner.reads if not x.made_by(*INLINED)}
        capacity = Value(INDEX)
        memory = {x: layouts.dense(x) for x in (*inputs, *op.results)}
        trial = loop_kernel(
            "", op, tiling, Surroundings(architecture, memory, {capacity}), op.results, (), capacity
        )
        _check_resources(trial.body, architecture)
    except DoesNotFit as reason:
        return str(reason)
    return tiling


def _check_ops(op: Op) -> None:
    arrays = own_arrays(op)
    for inner in walk([op]):
        where = f" at {inner.location}" if inner.location else ""
        if inner.name == "extern":
            raise DoesNotFit(f"torch runs its {inner.attrs['target']}{where}")
        if inner.name == "scatter" and (inner.result not in arrays or inner.operands[2].rank):
            raise DoesNotFit(f"it writes to computed positions{where}")
        if any(x.dtype.is_complex for x in inner.results):
            raise DoesNotFit(f"it holds complex numbers{where}")


def _tile(op: Op) -> Tiling:
    classes = AxisClasses([op])
    dots = [inner.result for inner in walk([op]) if inner.name == "dot"]
    # Programs that shared out a matmul's columns would each repeat all that leads up to it.
    whole = classes.coupled | {classes.of(dot)[-1] for dot in dots}

    def independent(value: Value) -> list[tuple[AxisClass, dims.Dim]]:
        pairs = zip(classes.of(value), value.shape, strict=True)
        return [(c, size) for c, size in pairs if c not in whole and size != 1]

    state = list(loop_state(op))
    widest = max(
        map(independent, state),
        key=lambda found: math.prod(dims.estimate(n) for _, n in found),
        default=[],
    )
    axes = {c: axis for axis, (c, _) in enumerate(widest)}
    # An unrelated axis of the same size can share a grid axis, unless some value has both.
    for c, size in dict(pair for value in state for pair in independent(value)).items():
        beside = {
            axes.get(other)
            for x in classes.computed
            if c in classes.of(x)
            for other in classes.of(x)
        }
        free = [
            axis for axis, (_, extent) in enumerate(widest) if extent == size and axis not in beside
        ]
        if free:
            axes[c] = free[0]
    inside = {x for inner in walk([op]) for region in inner.regions for x in region.defined}
    if not inside.isdisjoint(dims.symbols(*(size for _, size in widest))):
        raise DoesNotFit("the size of its state is known only at run time")

    stacks = {y.whole for inner in walk([op]) if isinstance(inner, Loop) for y in inner.ys}
    in_scratch = stacks | {x for x in flow.dependents([op], stacks) if x.made_by(*INLINED)}
    arrays = own_arrays(op)
    in_scratch |= {*arrays, *(carry.final for carry in arrays.values())}
    per_row = 1
    for value in classes.computed.keys() - in_scratch:
        local = [
            size for c, size in zip(classes.of(value), value.shape, strict=True) if c not in axes
        ]
        per_row = max(per_row, math.prod(power_of_two(dims.estimate(size)) for size in local))
    if per_row > _MAX_WORK:
        raise DoesNotFit(f"each trip mixes {per_row:,} values, too many for one program")
    lanes = max(_TILE_TARGET // per_row, _DOT_ROWS if dots else 1)
    return Tiling(classes, axes, choose_blocks(dict(enumerate(size for _, size in widest)), lanes))


def _check_resources(body: Sequence[kernel.Statement], architecture: Architecture) -> None:
    statements = list(kernel.walk(body))
    dots = [s for s in statements if isinstance(s, kernel.Let) and s.op == "dot"]
    # Each dot's larger operand stays in shared memory. The smaller ones take turns.
    pairs = [sorted(dot.operands, key=lambda tile: tile.nbytes) for dot in dots]
    staying = {large.variable: large.nbytes for _, large in pairs}
    needed = sum(staying.values()) + 4 * max((small.nbytes for small, _ in pairs), default=0)
    room = architecture.shared_bytes * 7 // 8
    if needed > room:
        raise DoesNotFit(
            f"its matmuls need {needed:,} bytes on chip, and {architecture.name} spares {room:,}"
        )
    state = sum(
        s.current.nbytes
        for loop in statements
        if isinstance(loop, kernel.Repeat)
        for s in loop.state
    )
    if largest_tile(body) > 2 * TILE_LIMIT or state > _MAX_STATE_BYTES:
        raise DoesNotFit("its state does not fit in one program's registers")


def decouple_outputs(function: Function, architecture: Architecture) -> Function:
    """Where a per-trip output sums over a loop's rows, and that alone keeps it from being one
    kernel, stack the rows and reduce them after the loop."""
    return simplify(_Decoupler(architecture).function(function))


class _Decoupler(Rewriter):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop):
            return self.copy(op)
        recurrent = set(flow.producers(op.body.ops, [carry.next for carry in op.carries]))
        reduced = [
            x
            for inner in op.body.ops
            if inner.name == "reduce" and inner not in recurrent
            for x in inner.results
        ]
        if not reduced or not isinstance(schedule(op, self.architecture), str):
            return self.copy(op)
        after = flow.dependents(op.body.ops, reduced)
        with build.block() as copied:
            clone = Rewriter()
            clone.run([op])
        (loop,) = copied
        assert isinstance(loop, Loop)
        moved = set(clone.values(after))
        stack = AllTrips(loop, lambda inner: inner.name in BATCHABLE and inner.result in moved)
        with build.block() as epilogue:
            stacks = {y.whole: stack(y.item) for y in loop.ys}
        kept = [*(carry.next for carry in loop.carries), *(y.item for y in stack.ys)]
        loop = loop.replace(ys=stack.ys, ops=flow.producers(loop.body.ops, kept))
        if isinstance(schedule(loop, self.architecture), str):
            return self.copy(op)
        self.run([loop, *epilogue])
        return self.values(stacks.get(x, x) for x in clone.values(op.results))

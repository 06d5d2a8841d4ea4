"""Decides whether a loop or branch can be one kernel, and how its work is shared out.

resident   some axes are independent across all trips: a program for each block of them
single     the state is coupled but small: one program
stepped    anything else: a host loop over fused kernels
"""

from __future__ import annotations

import math
from collections.abc import Collection

from tritongrad.ir import Loop, Op, Value, dims, flow
from tritongrad.ir.nodes import defined_in, sizes_of, walk
from tritongrad.ir.types import INDEX, TensorType
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.architecture import Architecture, power_of_two
from tritongrad.passes.lower.axes import INLINED, AxisClass, AxisClasses, links, loop_state
from tritongrad.passes.lower.elements import Surroundings, TooLong
from tritongrad.passes.lower.fused_kernel import with_views
from tritongrad.passes.lower.loop_kernel import loop_kernel, own_arrays
from tritongrad.passes.lower.registers import DoesNotFit
from tritongrad.passes.lower.state import Tiling

# Ops, or tiles computed. Compilers take more than linear time on one kernel.
_LONGEST = 5000
_TOO_LONG = "its body is too long to compile as one kernel"


def schedule(op: Op, architecture: Architecture, *, check: bool = True) -> Tiling | str:
    """The tiling of `op` as one kernel, or the reason why it must be stepped.

    With no `check` it is the preferred tiling, which may not fit.
    """
    try:
        _check_ops(op)
        tilings = _tilings(op, architecture)
    except DoesNotFit as reason:
        return str(reason)
    reasons = []
    for tiling in tilings:
        try:
            return _tried(op, tiling, architecture) if check else tiling
        except DoesNotFit as reason:
            reasons.append(str(reason))
        except TooLong:
            return _TOO_LONG
    return reasons[-1]


def _tried(op: Op, tiling: Tiling, architecture: Architecture) -> Tiling:
    """Only a kernel shows how large its tiles are, so build one, with every input in memory."""
    inputs = {x for inner in with_views([op]) for x in inner.reads if not x.made_by(*INLINED)}
    inputs.update(sizes_of(inputs))
    capacity = Value(INDEX)
    memory = {x: layouts.dense(x) for x in (*inputs, *op.results)}
    host = Surroundings(architecture, memory, {capacity}, budget=_LONGEST)
    trial = loop_kernel("", op, tiling, host, op.results, (), capacity)
    if reason := architecture.shortfall(trial.body):
        raise DoesNotFit(reason)
    return tiling


def _check_ops(op: Op) -> None:
    arrays = own_arrays(op)
    for count, inner in enumerate(walk([op])):
        if count > _LONGEST:
            raise DoesNotFit(_TOO_LONG)
        where = f" at {inner.location}" if inner.location else ""
        if inner.name == "extern":
            raise DoesNotFit(f"torch runs its {inner.attrs['target']}{where}")
        if inner.name == "scatter" and (inner.result not in arrays or inner.operands[2].rank):
            raise DoesNotFit(f"it writes to computed positions{where}")
        if any(x.dtype.is_complex for x in inner.results):
            raise DoesNotFit(f"it holds complex numbers{where}")


def _tilings(op: Op, architecture: Architecture) -> list[Tiling]:
    classes = AxisClasses([op])
    dots = [inner for inner in walk([op]) if inner.name == "dot"]
    # Programs that shared out a matmul's columns, or a concatenation, would each repeat all that
    # leads up to it.
    columns = {classes.of(dot.result)[-1] for dot in dots if dot.operands[0] in classes.computed}
    whole = classes.coupled | classes.joined | columns
    if columns and isinstance(op, Loop):  # as would those that shared out an axis of outputs alone
        carries = (x.current for loop in walk([op]) if isinstance(loop, Loop) for x in loop.carries)
        recurrent = {c for x in (*carries, *(dot.result for dot in dots)) for c in classes.of(x)}
        whole |= {c for y in op.ys for c in classes.of(y.item)} - recurrent

    def independent(value: Value) -> list[tuple[AxisClass, dims.Dim]]:
        pairs = zip(classes.of(value), value.shape, strict=True)
        return [(c, size) for c, size in pairs if c not in whole and size != 1]

    state = [independent(value) for value in loop_state(op)]
    widest = max(
        state, key=lambda found: dims.estimate(dims.product(n for _, n in found)), default=[]
    )
    extents = dict(enumerate(size for _, size in widest))
    inside = defined_in(op)
    if not inside.isdisjoint(dims.symbols(*extents.values())):
        raise DoesNotFit("the size of its state is known only at run time")
    axes = {c: axis for axis, (c, _) in enumerate(widest)}
    # An unrelated axis of the same size can share a grid axis, unless some value has both.
    together = [classes.of(value) for value in classes.computed]
    for c, size in dict(pair for found in state for pair in found).items():
        taken = {axes.get(other) for own in together if c in own for other in own}
        if free := [axis for axis in extents.keys() - taken if extents[axis] == size]:
            axes[c] = min(free)

    per_row, per_point = _widest_rows(op, classes, axes, architecture)
    if per_row > architecture.max_row_work:
        raise DoesNotFit(f"each trip mixes {per_row:,} values, too many for one program")
    weights = [_weights(dot, inside, classes, axes) for dot in dots]
    # A program takes one matrix of a batch, such as one head's, so that its dots are 2-D.
    batch = {axes[c] for dot in dots for c in classes.of(dot.result)[:-2] if c in axes}
    one_each = {axis: (extents.pop(axis), 1) for axis in sorted(batch)}
    if not (ways := architecture.loop_tiles(extents, per_row, weights)):
        size = sum(dims.estimate(x.nbytes) for x in weights)
        raise DoesNotFit(
            f"its {size:,} bytes of weights are too many to keep on chip, or to stream"
        )
    if not weights:
        ways = [*architecture.sharing_tiles(extents, per_row // per_point, ways[0]), *ways]
    limits = _limits(op, classes, axes)
    return [Tiling(classes, axes, per_row, one_each | grid, depth, limits) for grid, depth in ways]


def _limits(op: Op, classes: AxisClasses, on_grid: Collection[AxisClass]) -> dict[Value, int]:
    """A tile needs a size. A symbolic one gets the power of two that holds its example."""
    arrays = own_arrays(op)
    held = [x.current for loop in walk([op]) if isinstance(loop, Loop) for x in loop.carries]
    held += [x for branch in walk([op]) if branch.name == "cond" for x in branch.results]
    sizes = (
        size
        for value in held
        for c, size in zip(classes.of(value), value.shape, strict=True)
        if c not in on_grid and value not in arrays
    )
    return {x: power_of_two(x.example) for x in dims.symbols(*sizes) if x.example}


def _weights(
    dot: Op, inside: Collection[Value], classes: AxisClasses, on_grid: Collection[AxisClass]
) -> TensorType:
    """One program's part of the operand that the loop does not make, or else of the second."""
    position = int(dot.operands[0] in inside or dot.operands[1] not in inside)
    x, result = dot.operands[position], classes.of(dot.result)
    shared = {axis for axis, to in links(dot, position).items() if result[to] in on_grid}
    return x.type.with_shape(size for axis, size in enumerate(x.shape) if axis not in shared)


def _widest_rows(
    op: Op, classes: AxisClasses, on_grid: Collection[AxisClass], architecture: Architecture
) -> tuple[int, int]:
    """The most lanes that a value in registers has for one point of the grid, and the same among
    the values that differ from point to point."""
    stacks = {y.whole for inner in walk([op]) if isinstance(inner, Loop) for y in inner.ys}
    views = {x for x in flow.dependents([op], stacks) if x.made_by(*INLINED)}
    arrays = own_arrays(op)
    parts = (inner.result for inner in walk([op]) if inner.name == "partial")
    in_memory = {*stacks, *views, *parts, *arrays, *(carry.final for carry in arrays.values())}

    def lanes(value: Value) -> int:
        pairs = zip(classes.of(value), value.shape, strict=True)
        return math.prod(
            architecture.padded(dims.estimate(size)) for c, size in pairs if c not in on_grid
        )

    held = classes.computed.keys() - in_memory
    varying = (x for x in held if any(c in on_grid for c in classes.of(x)))
    return max(map(lanes, held), default=1), max(map(lanes, varying), default=1)

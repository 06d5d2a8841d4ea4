"""The rewrites that plans are made of. Most move work that is no part of a loop's recurrence out of
the loop: matmuls, sums across the rows of different programs, and accumulators that do not fit.

    scan x in xs:                              xws = xs @ w
        h = f(h, x @ w)           becomes      hs = scan xw in xws: h = f(h, xw)
        total += g(h)                          total = sum(g(hs))
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from tritongrad.ir import Loop, Op, Value, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.passes.loops import fission, inner_lengths, neighbour_rows
from tritongrad.passes.loops.rotate import rotate
from tritongrad.passes.loops.sink_sums import added_terms
from tritongrad.passes.lower.fuse import split_reductions
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.lower.scheduling.plan import Rewrite
from tritongrad.passes.lower.scheduling.variants import Variant

_Results = Sequence[Value] | None
_Selector = Callable[[Machine, Op], bool]


def _rewrite(description: str) -> Callable[[Callable[[Loop, Machine], _Results]], Rewrite]:
    return functools.partial(Rewrite, description)


def _batching(selects: _Selector) -> tuple[Rewrite, Rewrite]:
    """Compute the selected ops for all iterations at once: before the loop if they read no carry,
    and after it if no carry reads them."""

    def chosen(loop: Loop, machine: Machine, ops: Iterable[Op]) -> list[Op]:
        return [op for op in ops if selects(machine, op) and machine.can_stack(op, loop.trips)]

    @_rewrite("inputs prepared before the loop")
    def before(loop: Loop, machine: Machine) -> _Results:
        ops = (
            []
            if find_in_place_buffers([loop])
            else chosen(loop, machine, fission.movable_before(loop))
        )
        return fission.move_before(loop, ops) if ops else None

    @_rewrite("matmuls after the loop")
    def after(loop: Loop, machine: Machine) -> _Results:
        dots = (op for op in loop.body.ops if op.name == "dot")
        return _move_after(loop, chosen(loop, machine, dots))

    return before, after


BATCH_WHERE_FASTER = _batching(lambda machine, op: machine.should_batch(op))
BATCH_ALL_MATMULS = _batching(lambda machine, op: op.name == "dot")


@_rewrite("a partial sum for each program")
def split_crossing_sums(loop: Loop, machine: Machine) -> _Results:
    """Split in two stages the reductions that would keep an axis off the grid."""
    split = Variant.of(loop, machine).then(_split_all_reductions)
    if not split.rewrites or not (parallelism := split.as_kernel.parallelism):
        return None
    tiling = parallelism.tiling(split.as_kernel.tile_choices[0])
    crossing = {
        split_reductions.kind_of(inner)
        for inner in walk([parallelism.op])
        if inner.name == "partial"
        and any(tiling.of(inner.operands[0]).get(a) in tiling.grid for a in inner.attrs["axes"])
    }
    return split_reductions.split_outputs(loop, lambda x: split_reductions.kind_of(x) in crossing)


@_rewrite("a partial sum for each program")
def _split_all_reductions(loop: Loop, machine: Machine) -> _Results:
    return split_reductions.split_outputs(loop, lambda op: True)


@_rewrite("a partial sum for each program")
def split_row_sums(loop: Loop, machine: Machine) -> _Results:
    """For a host loop, whose straight-line kernels divide their work by rows."""
    return split_reductions.split_outputs(loop, split_reductions.sums_rows, nested=False)


@_rewrite("sums after the loop")
def move_stacked_sums(loop: Loop, machine: Machine) -> _Results:
    """Sum after the loop where the loop stacks all the terms anyway."""
    stacked = {y.item for y in loop.ys}
    return _move_after(loop, [op for op, terms in _sums(loop) if stacked.issuperset(terms)])


@_rewrite("sums after the loop")
def move_cheap_sums(loop: Loop, machine: Machine) -> _Results:
    """Sum after the loop where the terms are stacked anyway, or follow from smaller values."""
    stacked, chosen = {item for _, item in (*loop.xs, *loop.ys)}, []
    recomputed: set[Op] = set()
    for add, terms in _sums(loop):
        size = dims.estimate(add.result.type.numel)
        given = {x for x in loop.body.defined if dims.estimate(x.type.numel) < size} | stacked
        producers = dataflow.producers(loop.body.ops, terms, given)
        inputs = {*terms, *(x for op in producers for x in op.reads)} - given
        is_cheap = all(has_trait(op, Trait.ELEMENTWISE, Trait.VIEW) for op in producers)
        if is_cheap and inputs.isdisjoint(loop.body.params):
            chosen.append(add)
            recomputed.update(producers)
    return _move_after(loop, chosen, recomputed)


@_rewrite("reductions after the loop")
def move_reductions(loop: Loop, machine: Machine) -> _Results:
    """The costliest in memory, since the loop must then stack whole rows."""
    reductions = [op for op in loop.body.ops if op.name == "reduce"]
    movable = [op for op in reductions if fission.movable_after(loop, [op])]
    return fission.move_after(loop, movable) if movable else None


@_rewrite("scatters after the loop")
def move_scatters(loop: Loop, machine: Machine) -> _Results:
    """The gradient of a lookup in the loop's inputs is no part of its recurrence. A stack of its
    rows is smaller than one of its tables, and the loop then has no need of barriers."""
    carried = dataflow.producers(loop.body.ops, [carry.next for carry in loop.carries])
    scatters = [op for op in loop.body.ops if op.name == "scatter" and op not in carried]
    if not (fitting := [op for op in scatters if machine.can_stack(op, loop.trips)]):
        return None
    cheap = [op for op in fission.movable_before(loop) if has_trait(op, Trait.CHEAP)]
    return _move_after(loop, fitting, cheap)


@_rewrite("one tape for the longest inner loop")
def bound_inner_tapes(loop: Loop, machine: Machine) -> _Results:
    return inner_lengths.bound_inner_lengths(loop)


@_rewrite("states shifted after the loop")
def move_shifted_copies(loop: Loop, machine: Machine) -> _Results:
    """On a GPU, one more launch takes less time than one more store in each iteration."""
    return neighbour_rows.stack_outside(loop) if machine.is_asynchronous else None


@_rewrite("each row loaded once")
def carry_rows(loop: Loop, machine: Machine) -> _Results:
    return neighbour_rows.carry_rows(loop)


@_rewrite("rotated")
def rotate_body(loop: Loop, machine: Machine) -> _Results:
    """For a host loop, so that there is one kernel between two library matmuls."""
    return rotate(loop, machine.is_library_dot)


def _move_after(loop: Loop, ops: Sequence[Op], recomputed: Iterable[Op] = ()) -> _Results:
    """Nothing leaves a checkpointed loop, which has an inner loop or an in-place buffer of slots.
    Stacking values from all iterations would use the memory that the policy is there to save."""
    if find_in_place_buffers([loop]) or any(isinstance(op, Loop) for op in walk(loop.body.ops)):
        return None
    movable = [op for op in ops if fission.movable_after(loop, [op])]
    return fission.move_after(loop, movable, recomputed) if movable else None


def _sums(loop: Loop) -> Iterator[tuple[Op, list[Value]]]:
    """For each carry that only accumulates, its last addition and the terms that it adds."""
    for carry in loop.carries:
        if (terms := added_terms(loop.body, carry)) and carry.next.op:
            yield carry.next.op, terms

"""Reshape each loop for the schedule that it can get.

What is no part of the recurrence may leave a loop: matmuls over all trips, sums across the rows
that different programs hold, and accumulators that do not fit in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tritongrad.ir import Function, Loop, Op, Value, build, dims, flow
from tritongrad.ir.arrays import find_arrays
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import ELEMENTWISE, VIEWS
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower import partials
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.schedule import schedule
from tritongrad.passes.lower.state import Tiling
from tritongrad.passes.optimize import fission
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.rotate import rotate
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sink import added_terms

_CHEAP = ELEMENTWISE | VIEWS

# Emits a loop anew, and returns its results. None, with nothing emitted, if it does not apply.
Change = Callable[[Loop], Sequence[Value] | None]


def restructure_loops(function: Function, architecture: Architecture) -> Function:
    return simplify(_Restructurer(architecture).function(function))


class _Version:
    """One loop, between the ops that have left it."""

    def __init__(self, ops: Sequence[Op], results: Sequence[Value]) -> None:
        self.ops, self.results = eliminate_dead_code(Function((), ops, results)).ops, results
        self.loop = next((op for op in self.ops if isinstance(op, Loop)), None)

    def then(self, *changes: Change) -> _Version:
        """A changed copy, or this very version if none of the changes applies."""
        if not changes or self.loop is None:
            return self
        copy, position = Rewriter(), self.ops.index(self.loop)
        with build.block() as ops, build.at(self.loop.location):
            copy.run(self.ops[:position])
            loop, results = copy.draft(self.loop)
            if (changed := changes[0](loop)) is None:
                return self.then(*changes[1:])
            replaced = dict(zip(loop.results, changed, strict=True))
            copy.bind(self.loop.results, [replaced.get(x, x) for x in results])
            copy.run(self.ops[position + 1 :])
        return _Version(ops, copy.values(self.results)).then(*changes[1:])


class _Restructurer(Rewriter):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.regions:
            return self.copy(op)
        if not isinstance(op, Loop):
            is_stepped = isinstance(schedule(op, self.architecture), str)
            return self.copy(op) if is_stepped else self.unchanged(op)
        with build.block() as ops:
            results = self.unchanged(op)
        version = self.best(_Version(ops, results))
        build.insert(*version.ops)
        return version.results

    def unchanged(self, op: Op) -> Sequence[Value]:
        return Rewriter({x: self[x] for x in op.reads}).copy(op)

    def tiling(self, version: _Version) -> Tiling | None:
        found = version.loop and schedule(version.loop, self.architecture)
        return found if isinstance(found, Tiling) else None

    def best(self, given: _Version) -> _Version:
        start = given.then(*self.batching(self.architecture.batches))
        if start.loop is None:
            return start
        tiling = self.tiling(start)
        # A limit on a size costs a compilation for each power of two, so it is the last resort.
        fits = tiling and not tiling.limits
        if tiling and fits and not self.architecture.is_crowded(tiling.grid, tiling.per_point):
            return start
        shared_out = self.with_partials(start)
        if shared_out is not start and self.tiling(shared_out):
            return shared_out
        if fits:
            return start
        batched = start.then(*self.batching(lambda op: op.name == "dot"))
        tried = {start, shared_out}
        for version in self.lightened(batched):
            found = version not in tried and self.tiling(version)
            if found and (not tiling or len(found.limits) < len(tiling.limits)):
                return version
            tried.add(version)
        if tiling:
            return start
        return batched.then(
            _move_stacked_sums,
            lambda loop: partials.split_outputs(loop, partials.sums_rows, nested=False),
            lambda loop: rotate(loop, self.architecture.is_library_dot),
            _Restructurer(self.architecture).copy,
        )

    def lightened(self, version: _Version) -> Iterator[_Version]:
        yield version
        yield version.then(_move_sums)
        yield self.with_partials(version).then(_move_sums)
        yield version.then(_move_reductions)

    def batching(self, pays: Callable[[Op], bool]) -> list[Change]:
        def chosen(loop: Loop, ops: Sequence[Op]) -> list[Op]:
            return [op for op in ops if pays(op) and self.architecture.can_stack(op, loop.trips)]

        def before(loop: Loop) -> Sequence[Value] | None:
            ops = [] if find_arrays([loop]) else chosen(loop, fission.independent(loop))
            return fission.move_before(loop, ops) if ops else None

        def after(loop: Loop) -> Sequence[Value] | None:
            return _move_after(loop, chosen(loop, [op for op in loop.body.ops if op.name == "dot"]))

        return [before, after]

    def with_partials(self, version: _Version) -> _Version:
        """With a sum for each program in place of the sums that would cross the grid."""
        trial = version.then(lambda loop: partials.split_outputs(loop, lambda op: True))
        if trial is version or trial.loop is None:
            return version
        tiling = schedule(trial.loop, self.architecture, check=False)
        if not isinstance(tiling, Tiling):
            return version
        crossing = {
            partials.kind_of(op)
            for op in walk([trial.loop])
            if op.name == "partial"
            and any(tiling.of(op.operands[0]).get(axis) in tiling.grid for axis in op.attrs["axes"])
        }
        return version.then(
            lambda loop: partials.split_outputs(loop, lambda op: partials.kind_of(op) in crossing)
        )


def _move_after(loop: Loop, ops: Sequence[Op], redone: Iterable[Op] = ()) -> Sequence[Value] | None:
    """Never from a loop of segments or with slots: stacks would undo its checkpoint policy."""
    if find_arrays([loop]) or any(isinstance(op, Loop) for op in walk(loop.body.ops)):
        return None
    movable = [op for op in ops if fission.downstream(loop, [op])]
    return fission.move_after(loop, movable, redone) if movable else None


def _sums(loop: Loop) -> Iterator[tuple[Op, list[Value]]]:
    for carry in loop.carries:
        if (terms := added_terms(loop.body, carry)) and carry.next.op:
            yield carry.next.op, terms


def _move_stacked_sums(loop: Loop) -> Sequence[Value] | None:
    stacked = {y.item for y in loop.ys}
    return _move_after(loop, [op for op, terms in _sums(loop) if stacked.issuperset(terms)])


def _move_sums(loop: Loop) -> Sequence[Value] | None:
    """Sum after the loop where the terms are stacked anyway, or come from smaller values."""
    stacked, chosen = {item for _, item in (*loop.xs, *loop.ys)}, []
    redone: set[Op] = set()
    for add, terms in _sums(loop):
        size = dims.estimate(add.result.type.numel)
        given = {x for x in loop.body.defined if dims.estimate(x.type.numel) < size} | stacked
        cone = flow.producers(loop.body.ops, terms, given)
        inputs = {*terms, *(x for op in cone for x in op.reads)} - given
        if inputs.isdisjoint(loop.body.params) and all(op.name in _CHEAP for op in cone):
            chosen.append(add)
            redone.update(cone)
    return _move_after(loop, chosen, redone)


def _move_reductions(loop: Loop) -> Sequence[Value] | None:
    """The last resort, as it stacks whole rows."""
    reductions = [op for op in loop.body.ops if op.name == "reduce"]
    movable = [op for op in reductions if fission.downstream(loop, [op])]
    return fission.move_after(loop, movable) if movable else None

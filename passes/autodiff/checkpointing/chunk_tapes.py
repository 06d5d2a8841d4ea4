"""Tape a large state only at the boundaries of chunks of steps. Backward recomputes the rest.

Before:

    func @f(%h0: f32[1024, 16], %xs: f32[800, 1024]) {
      %last = scan %t in 800 carries(%h = %h0) xs(%x = %xs) {
        %wide = broadcast %x <axes = [0]> : f32[1024, 16]
        %h1 = mul %h, %wide : f32[1024, 16]
        yield carries(%h1)
      } : f32[1024, 16]
      return %last
    }

After `chunk_tapes(before, Tuning(), is_for_gpu=True)`:

    func @f(%h0: f32[1024, 16], %xs: f32[800, 1024]) {
      %chunks = reshape %xs : f32[100, 8, 1024]
      %last = scan %i in 100 carries(%start = %h0) xs(%chunk = %chunks) {
        %end = recompute <bounded = true> {
          %final = scan %t in 8 carries(%h = %start) xs(%x = %chunk) {
            %wide = broadcast %x <axes = [0]> : f32[1024, 16]
            %h1 = mul %h, %wide : f32[1024, 16]
            yield carries(%h1)
          } : f32[1024, 16]
          yield %final
        } : f32[1024, 16]
        yield carries(%end)
      } : f32[1024, 16]
      return %last
    }

Matmuls, lookups, slices and norms that are no part of the recurrence first leave the loop, since
nothing can leave it once it is nested. A loop with a checkpoint policy is left alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritongrad.ir import Function, Loop, Op, Value, build
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff.checkpointing.policies import finish_recomputed
from tritongrad.passes.loops import fission
from tritongrad.passes.loops.large_states import (
    elements,
    has_large_state,
    has_simple_recurrences,
    largest_carry,
    stays_in_place,
)
from tritongrad.passes.loops.segments import count_segments, in_segments
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.tuning import Tuning

# Emits what replaces a loop, and returns its results. If it returns None, it has emitted nothing.
_Change = Callable[[Loop], Sequence[Value] | None]


def chunk_tapes(function: Function, tuning: Tuning, is_for_gpu: bool) -> Function:
    """`function` itself, if it has no such loop."""
    chunker = _Chunker(tuning, tuning.gpu_chunked_bytes if is_for_gpu else tuning.cpu_chunked_bytes)
    if not chunker.may_change(function.ops):
        return function
    chunked = chunker.function(function)
    return eliminate_dead_code(chunked) if chunker.has_chunked else function


class _Chunker(Rewriter):
    def __init__(self, tuning: Tuning, least_bytes: int) -> None:
        super().__init__()
        self.tuning, self.least_bytes, self.has_chunked = tuning, least_bytes, False

    def is_candidate(self, op: Op) -> bool:
        return (
            isinstance(op, Loop)
            and has_large_state(op, self.tuning, self.least_bytes)
            and has_simple_recurrences(op, self.tuning)
        )

    def may_change(self, ops: Sequence[Op]) -> bool:
        """Any other region than a loop's or a branch's already has a gradient of its own kind."""
        return any(
            self.is_candidate(op) or any(self.may_change(region.ops) for region in op.regions)
            for op in ops
            if has_trait(op, Trait.CONTROL_FLOW)
        )

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.is_candidate(op):
            return self.copy(op) if self.may_change([op]) else self.copy_unchanged(op)
        with build.block() as ops:
            results = self.copy_unchanged(op)
        part = Function((), ops, results)
        for change in (_prepare_inputs, _finish_outputs):
            part = _changed(part, change) or part
        if not (chunked := _changed(part, self.in_chunks)):
            return self.copy_unchanged(op)
        self.has_chunked = True
        build.insert(*chunked.ops)
        return chunked.results

    def copy_unchanged(self, op: Op) -> Sequence[Value]:
        return Rewriter({x: self[x] for x in op.reads}).copy(op)

    def in_chunks(self, loop: Loop) -> Sequence[Value] | None:
        ops, most = loop.body.ops, self.tuning.max_chunked_sum_terms
        if not self.is_candidate(loop) or any(_is_better_outside(op, loop) for op in ops):
            return None
        sums = (op for op in ops if op.name == "reduce")
        if any(elements(op.operands[0]) > most * elements(op.result) for op in sums):
            return None  # no program could hold what it would need to compute that again
        steps = self.tuning.chunk_steps
        return in_segments(loop, count_segments(loop.trips, steps), steps, finish_recomputed)


def _is_better_outside(op: Op, loop: Loop) -> bool:
    """A reduction of a row, such as the norm of an output, would tie the programs together."""
    is_of_a_row = op.name == "reduce" and elements(op.operands[0]) < elements(largest_carry(loop))
    return is_of_a_row or not stays_in_place(op)


def _prepare_inputs(loop: Loop) -> Sequence[Value] | None:
    ops = [op for op in fission.movable_before(loop) if _is_better_outside(op, loop)]
    return fission.move_before(loop, ops) if ops else None


def _finish_outputs(loop: Loop) -> Sequence[Value] | None:
    ops = [op for op in loop.body.ops if _is_better_outside(op, loop)]
    movable = [op for op in ops if fission.movable_after(loop, [op])]
    return fission.move_after(loop, movable) if movable else None


def _changed(part: Function, change: _Change) -> Function | None:
    """`part`, which is one loop and the ops that have left it, with that loop changed."""
    copy = Rewriter()
    with build.block() as ops:
        for op in part.ops:
            if not isinstance(op, Loop):
                copy.run([op])
                continue
            loop, _ = copy.draft(op)
            if (results := change(loop)) is None:
                return None
            copy.bind(op.results, results)
    return eliminate_dead_code(Function((), ops, copy.values(part.results)))

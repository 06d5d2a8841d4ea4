"""Apply each loop's checkpoint policy. These are loop transforms, made before any derivative.

Capture wraps a checkpointed loop in `checkpoint <policy>`. A number of slots gives the loop the
custom gradient in `revolve`. The policy "sqrt" splits it into recomputed segments, so that only
the state between two segments is saved:

Before:

    func @f(%h0: f32) {
      %last = checkpoint <policy = "sqrt"> {
        %final = scan %t in 100 carries(%h = %h0) {
          %h1 = sin %h : f32
          yield carries(%h1)
        } : f32
        yield %final
      } : f32
      return %last
    }

After `eliminate_dead_code(apply_checkpoints(before))`:

    func @f(%h0: f32) {
      %last = scan %segment in 10 carries(%start = %h0) {
        %end = recompute <bounded = true> {
          %final = scan %t in 10 carries(%h = %start) {
            %h1 = sin %h : f32
            yield carries(%h1)
          } : f32
          yield %final
        } : f32
        yield carries(%end)
      } : f32
      return %last
    }

Forward mode saves nothing, and cannot differentiate a custom gradient. So it ignores the policies.

After `drop_checkpoints`:

    func @f(%h0: f32) {
      %last = scan %t in 100 carries(%h = %h0) {
        %h1 = sin %h : f32
        yield carries(%h1)
      } : f32
      return %last
    }
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritongrad.ir import Dim, Function, Loop, Op, Size, Value, build
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff.checkpointing.revolve import revolve
from tritongrad.passes.loops.segments import emit_iteration, in_segments
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def has_checkpoints(function: Function) -> bool:
    return any(op.name == "checkpoint" for op in walk(function.ops))


def apply_checkpoints(function: Function) -> Function:
    # Dead carries go first: `revolve` would give them gradients of zero, and 0 * inf is NaN.
    return _PolicyApplier().function(eliminate_dead_code(function))


def drop_checkpoints(function: Function) -> Function:
    return _PolicyRemover().function(function)


class _PolicyRemover(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        return self.inline(op.regions[0]) if op.name == "checkpoint" else self.copy(op)


class _PolicyApplier(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "checkpoint":
            return self.copy(op)
        body = self.region(op.regions[0])
        loop = next((inner for inner in reversed(body.ops) if isinstance(inner, Loop)), None)
        if loop is None:  # an earlier pass has removed it, as it had no iterations or no uses
            build.insert(*body.ops)
            return body.results
        position = body.ops.index(loop)
        build.insert(*body.ops[:position])
        if op.attrs["policy"] != "sqrt":
            results = revolve(loop, op.attrs["policy"])
        else:
            results = _while_in_segments(loop) if loop.count else _scan_in_segments(loop)
        replaced = [x for x in loop.results if x is not loop.count]
        rest = Rewriter(dict(zip(replaced, results, strict=True)))
        rest.run(body.ops[position + 1 :])
        return rest.values(body.results)


def finish_recomputed(segment: build.LoopBuilder, results: Sequence[Value]) -> Sequence[Value]:
    """Emit the loop `segment` inside a `recompute` op, and return that op's results.

    The `bounded` attribute stops `sink_sums` from keeping the tapes of all segments at once.
    """

    def body() -> Sequence[Value]:
        segment.finish()
        return results

    types = [x.type for x in results]
    return build.emit("recompute", [], types, {"bounded": True}, [build.region(body)])


def _choose_segments(trip_count: Dim) -> tuple[Dim, Dim]:
    """The number of whole segments, and the length of each."""
    if isinstance(trip_count, int):
        root = max(math.isqrt(trip_count), 1)
        # A length that divides the trip count needs no kernel for a remainder.
        divisor = next((n for n in range(root, 2 * root + 1) if trip_count % n == 0), root)
        return trip_count // divisor, divisor
    total = build.size(trip_count)
    root_of_total = build.apply("sqrt", build.cast(total, torch.float64))
    length = build.apply("max", build.cast(root_of_total, torch.int64), 1)
    return Size.of(build.apply("quot", total, length)), Size.of(length)


def _scan_in_segments(loop: Loop) -> list[Value]:
    """T iterations become about sqrt(T) segments of sqrt(T), and one segment for the remainder."""
    return in_segments(loop, *_choose_segments(loop.trips), finish_recomputed)


def _while_in_segments(loop: Loop) -> list[Value]:
    """The trip count is not known in advance, so the segments grow.

    Segment j has j + 1 iterations, and n iterations take about sqrt(2n) segments.
    """
    assert not loop.ys
    outer = build.LoopBuilder(None)
    state = [outer.carry(carry.init) for carry in loop.carries]
    with build.block(outer.ops):
        first = build.apply("quot", outer.index * (outer.index + 1), 2)
        inner = build.LoopBuilder(None)
        running, currents = inner.carry(state[0]), [*map(inner.carry, state)]
        with build.block(inner.ops):
            nexts, _ = emit_iteration(loop, first + inner.index, currents, [])
            inner.advance(running, nexts[0] & (inner.index < outer.index))
        results = finish_recomputed(inner, [*map(inner.advance, currents, nexts)])
    finals = [*map(outer.advance, state, results)]
    outer.finish()
    return finals

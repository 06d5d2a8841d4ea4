"""Merge the batch axes of a loop's state once, where torch would merge them in every iteration.

torch multiplies a [B, N, H] state by a matrix as [B*N, H]. That reshape ties B and N together, so
a kernel could not be split along either. If every other op treats the two alike, the whole loop
can run on [B*N, H].

Before:

    func @f(%h0: f32[2, 3, 16], %w: f32[16, 16]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %rows = reshape %h : f32[6, 16]
        %product = dot %rows, %w : f32[6, 16]
        %a = reshape %product : f32[2, 3, 16]
        %h1 = tanh %a : f32[2, 3, 16]
        yield carries(%h1)
      } : f32[2, 3, 16]
      return %last
    }

After `merge_batch_axes`:

    func @f(%h0: f32[2, 3, 16], %w: f32[16, 16]) {
      %rows0 = reshape %h0 : f32[6, 16]
      %rows = scan %t in 9 carries(%h = %rows0) {
        %a = dot %h, %w : f32[6, 16]
        %h1 = tanh %a : f32[6, 16]
        yield carries(%h1)
      } : f32[6, 16]
      %last = reshape %rows : f32[2, 3, 16]
      return %last
    }
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Shape, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import axis_links, merged_attributes
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.simplify import simplify


def merge_batch_axes(function: Function) -> Function:
    if not any(isinstance(op, Loop) and _batch_sizes(op) for op in walk(function.ops)):
        return function
    return hoist_invariants(simplify(_LoopFinder().function(function)))


def merged_axes(x: Value) -> Shape:
    """If a reshape made the first axis of `x` out of several axes, their sizes. Otherwise ()."""
    source = op.operands[0].shape if (op := x.made_by("reshape")) else x.shape
    for old_axes, new_axes in dims.reshape_groups(source, x.shape)[:1]:
        if len(old_axes) > 1 and new_axes == [0]:
            return source[: old_axes[-1] + 1]
    return ()


def _batch_sizes(loop: Loop) -> Shape:
    """The sizes of the leading axes to merge in `loop`, or () if there are none."""
    state = dataflow.dependents(loop.body.ops, [carry.current for carry in loop.carries])
    ops = [op for op in loop.body.ops if not state.isdisjoint(op.reads)]
    merges = (merged_axes(op.result) for op in ops if op.name == "reshape")
    batch = next(filter(None, merges), ())
    if not batch or not any(_starts_with(carry.current, batch) for carry in loop.carries):
        return ()
    readers = (op for op in ops if any(x in state and _starts_with(x, batch) for x in op.reads))
    treats_axes_alike = all(
        op.name in ("reshape", "check") or merged_attributes(op, batch) is not None
        for op in readers
    )
    return batch if treats_axes_alike and loop.body.defined.isdisjoint(dims.symbols(*batch)) else ()


def _starts_with(x: Value, batch: Shape) -> bool:
    return x.shape[: len(batch)] == batch


class _LoopFinder(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop):
            return self.copy(op)
        loop, results = self.draft(op)
        if not (batch := _batch_sizes(loop)):
            build.insert(loop)
            return results
        merger = _AxisMerger(batch)
        merger.loop(loop)
        return merger.values(results)


class _AxisMerger(Rewriter):
    """Puts each op between a reshape that merges the batch axes and one that splits them again.

    `simplify` then cancels each split against the next op's merge.
    """

    def __init__(self, batch: Shape) -> None:
        super().__init__()
        self.batch = batch

    def merged_shape(self, x: Value) -> Shape:
        shape = x.shape
        if _starts_with(x, self.batch):
            shape = (dims.product(self.batch), *shape[len(self.batch) :])
        return tuple(map(self.dim, shape))

    def merged(self, old: Value) -> Value:
        return build.reshape(self[old], self.merged_shape(old))

    def bind_split(self, old: Value, merged: Value) -> Value:
        """Map `old` to `merged` with its batch axes split again, and return that."""
        self.bind([old], [build.reshape(merged, self.type(old.type).shape)])
        merged.name = merged.name or old.name
        return self[old]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "check":  # it tests every element, whatever the shape
            return build.emit(op.name, map(self.merged, op.operands), [], op.attrs)
        attrs = None if op.name == "reshape" else merged_attributes(op, self.batch)
        if attrs is None or not self.can_merge(op):
            return self.copy(op)
        type = op.result.type.with_shape(self.merged_shape(op.result))
        result = build.one(op.name, map(self.merged, op.operands), type, **attrs)
        return [self.bind_split(op.result, result)]

    def can_merge(self, op: Op) -> bool:
        if any(size in self.mapping for size in op.sizes):  # the loop itself defines that size
            return False
        # Where an op reduces or creates the batch axes, its other side may start with the same
        # sizes by chance. `merged_shape` would then merge axes that are not the batch.
        on_both_sides = all(_starts_with(x, self.batch) for x in (op.operands[0], op.result))
        return on_both_sides == (axis_links(op, 0).get(0) == 0)

    def loop(self, old: Loop) -> None:
        new = build.LoopBuilder(None if old.count else old.trips, old.reverse)
        currents = [new.carry(self.merged(carry.init)) for carry in old.carries]
        items = [
            new.scan(build.reshape(whole, (old.trips, *self.merged_shape(item))))
            for whole, item in old.xs
        ]
        with build.block(new.ops):
            for param, value in zip(old.body.params, [new.index, *currents, *items], strict=True):
                self.bind_split(param, value)
            self.run(old.body.ops)
            nexts = [self.merged(carry.next) for carry in old.carries]
            results = [new.count] if old.count else []
            results += map(new.advance, currents, nexts)
            results += [new.stack(self.merged(y.item)) for y in old.ys]
        new.finish()
        for result, value in zip(old.results, results, strict=True):
            self.bind_split(result, value)

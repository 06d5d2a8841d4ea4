"""Add a batch axis to a whole region, with its loops and branches, as `vmap` does to a function.

Before:

    func @f(%h0: f32[3], %w: f32[3], %flip: bool) {
      %last = scan %t in 9 carries(%h = %h0) {
        %rate = exp %w : f32[3]
        %next = mul %h, %rate : f32[3]
        yield carries(%next)
      } : f32[3]
      %y = cond %flip {
        %minus = neg %last : f32[3]
        yield %minus
      } {
        yield %last
      } : f32[3]
      return %y
    }

After `simplify(batch_function(before, 5, [0, 2]))`:

    func @f(%h0: f32[5, 3], %w: f32[3], %flip: bool[5]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %rate = exp %w : f32[3]                        // the same for every item
        %rates = broadcast %rate <axes = [1]> : f32[5, 3]
        %next = mul %h, %rates : f32[5, 3]
        yield carries(%next)
      } : f32[5, 3]
      %minus = neg %last : f32[5, 3]
      %mask = broadcast %flip <axes = [0]> : bool[5, 3]
      %y = select %mask, %minus, %last : f32[5, 3]
      return %y
    }

A value *varies* if it may differ among the items of the batch. Only such a value gets the axis,
which comes first. Where a condition varies, every item runs both branches, or every iteration of
the longest `while`, and keeps only its own results. The items that would not have run an op are
*inactive* there, and cannot make it raise. Their values may be NaN, so batch after differentiating.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from tritongrad.ir import Dim, Function, Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, batched_attributes, has_trait
from tritongrad.ir.rewrite import Rewriter


class NotBatchable(Exception):
    """The message says why a region cannot have a batch axis."""


def for_each_item(body: Callable[..., Iterable[Value]], *stacks: Value) -> list[Value]:
    """Emit the ops that `body` builds for one row of each of `stacks`, for all rows at once.

    Returns the stacks of its results. Raises `NotBatchable`, perhaps after emitting some ops.
    """
    region = build.region(body, (x.type.with_shape(x.shape[1:]) for x in stacks))
    batcher = _AxisAdder(region, stacks[0].shape[0], region.params)
    batcher.inline(region, stacks)
    return batcher.stacks(region.results)


def batch_function(function: Function, size: int, positions: Collection[int]) -> Function:
    """`function` with a batch axis on its parameters at `positions`, and on all of its results."""
    batcher = _AxisAdder(function, size, [function.params[i] for i in positions])
    params = batcher.parameters(function.params)
    with build.block() as ops:
        batcher.run(function.ops)
        results = batcher.stacks(function.results)
    return Function(params, ops, results, function.name)


def _edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """A value varies if its data does, or a condition that decides it or guards its op."""
    yield from dataflow.data_and_control_edges(op)
    if (condition := dataflow.condition_of(op)) is not None:
        guarded = (inner for region in op.regions for inner in walk(region.ops))
        for inner in (inner for inner in guarded if has_trait(inner, Trait.MAY_FAULT)):
            masked = [inner.carries[0].current] if isinstance(inner, Loop) else inner.results
            yield from ((condition, x) for x in masked)


def _where(mask: Value, if_true: Value, if_false: Value | int) -> Value:
    """A `select` that has one condition for each item."""
    return build.select(build.broadcast(mask, if_true.shape, [0]), if_true, if_false)


def _any(mask: Value) -> Value:
    return build.reduce("sum", build.cast(mask, torch.int32), [0]) > 0


class _AxisAdder(Rewriter):
    def __init__(self, region: Region, size: Dim, seeds: Iterable[Value]) -> None:
        super().__init__()
        self.size = size
        # Where a loop's stack is a result, the loop itself writes the rows of every item.
        stacks = (y.whole for op in region.ops if isinstance(op, Loop) for y in op.ys)
        seeds = [*seeds, *(x for x in stacks if x in region.results)]
        self.varying = dataflow.dependents(region.ops, seeds, _edges)
        self.active: Value | None = None  # the items that run the current op. None means all.

    def stack(self, old: Value) -> Value:
        """The new value for `old`, with the batch axis even if it does not vary."""
        new = self[old]
        return new if old in self.varying else build.spread(new, (self.size, *new.shape), [0])

    def stacks(self, olds: Iterable[Value]) -> list[Value]:
        return [*map(self.stack, olds)]

    def source_of(self, target: Value, old: Value) -> Value:
        """The new value for `old`, with the batch axis if `target`, which it flows to, has one."""
        return self.stack(old) if target in self.varying else self[old]

    def parameters(self, olds: Iterable[Value]) -> list[Value]:
        params = super().parameters(olds := list(olds))
        for old, new in zip(olds, params, strict=True):
            new.type = new.type.stacked(self.size) if old in self.varying else new.type
        return params

    @contextlib.contextmanager
    def only_where(self, mask: Value) -> Iterator[None]:
        outer = self.active
        self.active = mask if outer is None else outer & mask
        yield
        self.active = outer

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.varying.isdisjoint(op.sizes):
            raise NotBatchable(f"a size in its {op.name} would differ among the items")
        if isinstance(op, Loop):
            is_ragged = op.count in self.varying
            return self.ragged_while(op) if is_ragged else self.loop(op)
        if op.name == "cond" and op.operands[0] in self.varying:
            return self.both_branches(op)
        if has_trait(op, Trait.YIELDS):
            regions = [self.yielding(region, op.results) for region in op.regions]
            types = [x.type for x in regions[0].results]
            return build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        is_masked = self.active is not None and has_trait(op, Trait.MAY_FAULT)
        if not is_masked and self.varying.isdisjoint(op.reads):
            return self.copy(op)
        if op.name == "extern":
            return self.item_by_item(op)
        return self.indexing(op) if op.name in ("gather", "scatter") else self.same_op(op)

    # Ops with no regions

    def same_op(self, op: Op) -> Sequence[Value]:
        attrs = {} if op.name == "dot" else batched_attributes(op)
        if attrs is None:
            raise NotBatchable(f"there is no rule for its {op.name}")
        operands = self.stacks(op.operands)
        if self.active is not None and has_trait(op, Trait.MAY_FAULT):
            # The last operand is a condition, a divisor or an index. This value passes as each.
            harmless = 0 if op.name == "check_index" else 1
            operands[-1] = _where(self.active, operands[-1], harmless)
        own = self.attrs(op)
        attrs = {name: own[name] if x is op.attrs.get(name) else x for name, x in attrs.items()}
        types = [self.type(x.type).stacked(self.size) for x in op.results]
        return build.emit(op.name, operands, types, attrs)

    def indexing(self, op: Op) -> Sequence[Value]:
        """An item's own table is one more index away."""
        table, *others = op.operands
        stacks = self.stacks(others)
        if op.name == "gather" and table not in self.varying:
            return [build.gather(self[table], stacks)]
        item = build.iota(stacks[-1].shape)
        if op.name == "gather":
            return [build.gather(self.stack(table), [item, *stacks])]
        rows, *indices = stacks
        return [build.scatter(op.attrs["mode"], self.stack(table), rows, [item, *indices])]

    def item_by_item(self, op: Op) -> Sequence[Value]:
        """A loop over the batch, for an op of which nothing is known."""
        loop = build.LoopBuilder(self.size)
        one_item = Rewriter(
            {x: loop.scan(self[x]) if x in self.varying else self[x] for x in op.reads}
        )
        with build.block(loop.ops):
            if self.active is None:
                results = one_item.copy(op)
            else:
                run = build.region(lambda: one_item.copy(op))
                skip = build.region(lambda: [build.zeros(x.type) for x in run.results])
                results = build.cond(loop.scan(self.active), run, skip)
        stacks = [*map(loop.stack, results)]
        loop.finish()
        return stacks

    # Branches and loops

    def yielding(self, old: Region, targets: Sequence[Value]) -> Region:
        with build.block() as ops:
            self.run(old.ops)
            return Region((), ops, [*map(self.source_of, targets, old.results)])

    def both_branches(self, cond: Op) -> Sequence[Value]:
        taken, outcomes = self[cond.operands[0]], []
        for mask, branch in zip((taken, ~taken), cond.regions, strict=True):
            with self.only_where(mask):
                self.run(branch.ops)
            outcomes.append(self.stacks(branch.results))
        return [_where(taken, *pair) for pair in zip(*outcomes, strict=True)]

    def loop(self, old: Loop) -> Sequence[Value]:
        """One with the same trip count for all items. Its stacks have time as their first axis."""

        def swapped(like: Value, x: Value) -> Value:
            return build.move_axis(x, 0, 1) if like in self.varying else x

        loop = build.LoopBuilder(None if old.count else self.dim(old.trips), old.reverse)
        carries = [loop.carry(self.source_of(x.current, x.init)) for x in old.carries]
        rows = [loop.scan(swapped(x.item, self[x.whole])) for x in old.xs]
        with build.block(loop.ops):
            self.inline(old.body, [loop.index, *carries, *rows])
            nexts = [self.source_of(x.current, x.next) for x in old.carries]
            stacks = [loop.stack(self.source_of(y.whole, y.item)) for y in old.ys]
        finals = [*map(loop.advance, carries, nexts)]
        loop.finish()
        results = [*finals, *map(swapped, (y.whole for y in old.ys), stacks)]
        return [loop.count, *results] if old.count else results

    def ragged_while(self, old: Loop) -> Sequence[Value]:
        """It goes on while any item does. The others' carries stay as they are."""

        def among_active(mask: Value) -> Value:
            return mask if self.active is None else mask & self.active

        inits = self.stacks(x.init for x in old.carries)
        loop = build.LoopBuilder(None)
        goes_on = loop.carry(_any(among_active(inits[0])))
        counts = loop.carry(build.zeros(old.index.type.stacked(self.size)))
        carries = [*map(loop.carry, inits)]
        with build.block(loop.ops):
            running = carries[0]
            with self.only_where(running):
                self.inline(old.body, [loop.index, *carries])
            pairs = zip(self.stacks(x.next for x in old.carries), carries, strict=True)
            nexts = [_where(running, *pair) for pair in pairs]
            loop.advance(goes_on, _any(among_active(nexts[0])))
            trips = loop.advance(counts, counts + build.cast(running, torch.int64))
        finals = [*map(loop.advance, carries, nexts)]
        loop.finish()
        if old.ys:
            raise NotBatchable("the length of its while's outputs would differ among the items")
        return [trips, *finals]

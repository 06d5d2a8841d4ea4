"""Unzip, or partial evaluation: split each loop and branch into a primal one and a linear one.

Before:

    func @f(%h0: f32, %d_h0: f32) {
      %last, %d_last = scan %t in 9 carries(%h = %h0, %d_h = %d_h0) {
        %h1 = sin %h : f32
        %slope = cos %h : f32
        %d_h1 = mul %d_h, %slope : f32
        yield carries(%h1, %d_h1)
      } : f32, f32
      return %last, %d_last
    }

After `unzip(before, primal_count=1)`:

    func @f(%h0: f32, %d_h0: f32) {
      %last, %tape = scan %t in 9 carries(%h = %h0) {
        %h1 = sin %h : f32
        %slope = cos %h : f32
        yield carries(%h1) ys(%slope)
      } : f32, f32[9]
      %d_last = scan %t in 9 carries(%d_h = %d_h0) xs(%slope = %tape) {
        %d_h1 = mul %d_h, %slope : f32
        yield carries(%d_h1)
      } : f32
      return %last, %d_last
    }

The linear half of a `while` is a scan too, for as many iterations as the primal half has made. A
tape is an ordinary stacked output, so the result can be differentiated again.

Not all that the linear loop reads is taped. It captures loop-invariant values and scans the `xs`
again, and `save_or_recompute` decides on the rest. Reports call this stage `insert_accumulators`.

`unzip_shifted` is the same with `shifted_tapes`, where a tape becomes a read of the row before.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

import torch

from tritongrad.ir import Carry, Function, Loop, Op, Region, Sequenced, TensorType, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff import save_or_recompute, shifted_tapes
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.hoist import split_invariant

_PREDICATE = TensorType(torch.bool, ())


def unzip(function: Function, primal_count: int) -> Function:
    """Afterwards each op's results are all linear or all primal, and the linear ops come last.

    The parameters of `function` from `primal_count` on are tangents.
    """
    return _Unzipper(function, primal_count).unzipped()


def unzip_shifted(function: Function, primal_count: int, least_gain: int = 0) -> Function | None:
    """The same, with `shifted_tapes` in the outermost loops. None if no loop gains by them."""
    if not (loops := {op for op in function.ops if isinstance(op, Loop)}):
        return None
    unzipper = _Unzipper(function, primal_count, loops, least_gain)
    unzipped = unzipper.unzipped()
    return unzipped if unzipper.has_shifted else None


def _as_word(predicate: Value) -> Value:
    """A predicate is taped as an int32, as a GPU copies nothing narrower in the background."""
    word = build.cast(predicate, torch.int32)
    word.name = predicate.label
    return word


def _running_maximum(length: Value, before: list[Op], body: list[Op]) -> Carry:
    """A carry that ends as the largest `length` of any iteration."""
    current, final = Value(length.type, "longest"), Value(length.type, "longest")
    with build.block(before):
        init = build.size(0)
    with build.block(body):
        return Carry(init, current, build.apply("max", current, length), final)


class _Unzipper(Rewriter):
    """Splits inner ops first, so that each op of a body belongs to one half when it is reached."""

    def __init__(
        self,
        function: Function,
        primal_count: int,
        shiftable: Collection[Op] = (),
        least_gain: int = 0,
    ) -> None:
        super().__init__()
        self.original, self.shiftable, self.has_shifted = function, shiftable, False
        self.least_gain = least_gain  # see `shifted_tapes.cheapest`
        self.linear = dataflow.dependents(function.ops, function.params[primal_count:])
        self.in_place = set(find_in_place_buffers(function.ops))
        outer = (op for op in walk(function.ops) if isinstance(op, Loop))
        whiles = (op for loop in outer for op in walk(loop.body.ops) if op.name == "while")
        self.inner_counts = {op.results[0] for op in whiles}

    def unzipped(self) -> Function:
        function = self.original
        with build.block() as ops:
            self.run(function.ops)
        primal_ops, linear_ops = self.block(ops)
        results = self.values(function.results)
        return eliminate_dead_code(
            Function(function.params, primal_ops + linear_ops, results, function.name)
        )

    def bind(self, olds: Iterable[Value], news: Iterable[Value]) -> None:
        """A copy of a value is in the same sets as the value."""
        olds = list(olds)
        super().bind(olds, news)
        for values in (self.linear, self.in_place, self.inner_counts):
            values.update([self[old] for old in olds if old in values])

    def block(self, ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
        """The primal ops, and the linear ones."""
        primal = [op for op in ops if self.linear.isdisjoint(op.results)]
        return primal, [op for op in ops if not self.linear.isdisjoint(op.results)]

    def visit(self, op: Op) -> Sequence[Value]:
        has_body = has_trait(op, Trait.CONTROL_FLOW, Trait.YIELDS)
        if not has_body or self.linear.isdisjoint(op.results):
            return self.copy(op)
        draft, results = self.draft(op)
        self.bind(op.results, results)
        build.insert(self.split(draft, op in self.shiftable))
        return results

    def split(self, op: Op, shifts: bool) -> Op:
        """Take `op` apart: emit its primal half, and return its linear half."""
        if isinstance(op, Loop):
            return self.loop(op, shifts)
        if op.name == "cond":
            return self.cond(op)
        # The primal values of a `recompute` are there only for its tangents.
        primal, linear = self.block(op.regions[0].ops)
        return op.replace(regions=[Region((), primal + linear, op.regions[0].results)])

    def loop(self, loop: Loop, shifts: bool) -> Loop:
        linear_carries = [carry for carry in loop.carries if carry.current in self.linear]
        linear_ys = [y for y in loop.ys if y.item in self.linear]
        primal_carries = [carry for carry in loop.carries if carry not in linear_carries]
        primal_ys = [y for y in loop.ys if y not in linear_ys]
        primal_xs = [x for x in loop.xs if x.item not in self.linear]

        primal, linear = self.block(loop.body.ops)
        hoisted, primal = split_invariant(
            primal, loop.body.params, lambda op: loop.always_runs or not can_fault(op)
        )
        tangents = [*(carry.next for carry in linear_carries), *(y.item for y in linear_ys)]
        needed = Region((), linear, tangents).captures
        stacks = {y.item: y.whole for y in primal_ys}
        cut = functools.partial(
            save_or_recompute.choose,
            primal,
            state=[carry.current for carry in primal_carries],
            in_place=self.in_place,
            local=Region(loop.body.params, primal, ()).defined,
            invariant=split_invariant(primal, loop.body.params, lambda op: True)[0],
        )
        shiftable = [c for c in primal_carries if shifts and c.current not in self.in_place]
        tapes = shifted_tapes.cheapest(
            loop, primal, linear, needed, shiftable, stacks, cut, self.least_gain
        )
        self.has_shifted |= bool(tapes.shifted)
        scanned = {x.item: x.whole for x in loop.xs}
        saved = [item for item in tapes.rows if item not in scanned]
        with build.block(primal), build.at(loop.location):
            words = {x: _as_word(x) for x in saved if x.type == _PREDICATE and x not in stacks}
        saved = [words.get(item, item) for item in saved]
        for item in (*saved, *tapes.earlier):
            if item not in stacks and item not in scanned:
                stacks[item] = Value(item.type.stacked(loop.trips), f"{item.label}_tape")
                primal_ys.append(Sequenced(stacks[item], item))
        # An inner `while` keeps no tape until backward. But the host must know how long the loops
        # inside it get, in order to allocate theirs: see `inner_lengths`.
        lengths = {x for op in walk(linear) for x in op.sizes if loop.count in self.inner_counts}
        longest = {x: _running_maximum(x, hoisted, primal) for x in saved if x in lengths}
        primal_carries += longest.values()
        primal_loop = loop.replace(carries=primal_carries, xs=primal_xs, ys=primal_ys, ops=primal)
        build.insert(*hoisted, primal_loop)

        xs = [*loop.xs, *(Sequenced(stacks[item], item) for item in saved)]
        params = [loop.index, *(carry.current for carry in linear_carries), *(x.item for x in xs)]
        new_params = {old: Value(old.type, old.name) for old in params}
        with build.block() as ops, build.at(loop.location):
            index = new_params[loop.index]
            shifted = shifted_tapes.emit_shifted(loop, primal, tapes, stacks | scanned, index)
            predicates = {x: build.cast(new_params[word], x.dtype) for x, word in words.items()}
            bounded = {x: build.apply("min", new_params[x], c.final) for x, c in longest.items()}
            replay = save_or_recompute.Replay(new_params | shifted | predicates | bounded)
            replay.recompute(primal, needed)
            replay.run(linear)
        return Loop(
            loop.trips,
            replay[loop.index],
            [Carry(c.init, new_params[c.current], replay[c.next], c.final) for c in linear_carries],
            [Sequenced(x.whole, new_params[x.item]) for x in xs],
            [Sequenced(y.whole, replay[y.item]) for y in linear_ys],
            ops,
            reverse=loop.reverse,
            location=loop.location,
        )

    def cond(self, op: Op) -> Op:
        def half(values: Sequence[Value], *, linear: bool) -> list[Value]:
            """Those of `values`, one for each of the op's results, that belong to one half."""
            pairs = zip(values, op.results, strict=True)
            return [value for value, result in pairs if (result in self.linear) == linear]

        primal_results = half(op.results, linear=False)
        primal_bodies, linear_branches = [], []
        # For each branch: the values that it saves, and the new result through which each leaves.
        residuals: list[dict[Value, Value]] = []
        for branch in op.regions:
            primal, linear = self.block(branch.ops)
            tangents = half(branch.results, linear=True)
            needed = Region((), linear, tangents).captures
            yielded = dict(zip(half(branch.results, linear=False), primal_results, strict=True))
            saved = save_or_recompute.choose(
                primal,
                needed,
                stored=yielded,
                in_place=self.in_place,
                local=Region((), primal, ()).defined,
            )
            extra = {x: Value(x.type, x.name) for x in saved if x not in yielded}
            replay = save_or_recompute.Replay({x: (yielded | extra)[x] for x in saved})
            with build.block() as ops:
                replay.recompute(primal, needed)
                replay.run(linear)
            primal_bodies.append(primal)
            residuals.append(extra)
            linear_branches.append(Region((), ops, replay.values(tangents)))

        # Each branch also yields what it saves, and zeros in the place of what the other saves.
        branches = []
        for branch, primal, own in zip(op.regions, primal_bodies, residuals, strict=True):
            results = half(branch.results, linear=False)
            with build.block(primal):
                for extra in residuals:
                    results += [x if extra is own else build.zeros(x.type) for x in extra]
            branches.append(Region((), primal, results))
        outputs = primal_results + [x for extra in residuals for x in extra.values()]
        op.release()
        build.insert(Op("cond", op.operands, outputs, {}, branches, op.location))
        linear_results = half(op.results, linear=True)
        return Op("cond", op.operands, linear_results, {}, linear_branches, op.location)

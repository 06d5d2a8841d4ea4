"""How a scan's iterations are divided into chunks, and loops over some of those iterations.

    1,000 iterations in 16 chunks:    | 62 | 62 | ... | 62 | the last 8 |
    the same in reverse:              | the last 8 | 62 | 62 | ... | 62 |

Chunks are numbered by where they are in the `xs`, so a reverse scan runs the highest first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from tritongrad.ir import Carry, Dim, Loop, Size, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.parallel_in_time.affine import counter_step

# (the original loop's index, the new loop's carries, the items of the xs) -> (nexts, ys)
Step: TypeAlias = Callable[[Value, Sequence[Value], Sequence[Value]], Sequence[Value]]


class Timeline:
    def __init__(self, loop: Loop, chunks: int) -> None:
        """Emits the length of a chunk, if the trip count is symbolic. That length may be 0."""
        self.loop, self.chunks = loop, chunks
        self.length: Dim
        if isinstance(loop.trips, int):
            self.length = loop.trips // chunks
        else:
            self.length = Size.of(build.apply("quot", build.size(loop.trips), chunks))
        self.remainder = loop.trips - self.length * chunks
        self._offset = self.remainder if loop.reverse else 0

    def chunk_inputs(self) -> list[Value]:
        """For each chunk, its lowest index and its rows of the xs."""
        numbers = build.iota((self.chunks,))
        length, offset = (
            build.broadcast(build.size(x), numbers.shape, ()) for x in (self.length, self._offset)
        )
        covered = self.chunks * self.length
        rows = (build.narrow(x.whole, 0, self._offset, covered) for x in self.loop.xs)
        split = (build.reshape(x, (self.chunks, self.length, *x.shape[1:])) for x in rows)
        return [numbers * length + offset, *split]

    def scan(
        self, step: Step, inits: Iterable[Value], length: Dim, lowest: Value, xs: Iterable[Value]
    ) -> list[Value]:
        """Emit a loop over `length` indices from `lowest` up. Returns its finals and its stacks."""
        loop = build.LoopBuilder(length, self.loop.reverse)
        carries, items = [*map(loop.carry, inits)], [*map(loop.scan, xs)]
        with build.block(loop.ops):
            results = step(lowest + loop.index, carries, items)
        finals = [*map(loop.advance, carries, results)]
        stacks = [*map(loop.stack, results[len(carries) :])]
        loop.finish()
        return [*finals, *stacks]

    def body(self, index: Value, carries: Sequence[Value], items: Sequence[Value]) -> list[Value]:
        """The `Step` of the original loop."""
        return Rewriter().inline(self.loop.body, [index, *carries, *items])

    def last(self, stack: Value) -> Value:
        """The row of `stack` for the chunk that runs last."""
        row = build.narrow(stack, 0, 0 if self.loop.reverse else self.chunks - 1, 1)
        return build.reshape(row, stack.shape[1:])

    def known_starts(self, known: Sequence[Carry], lowest: Value) -> dict[Carry, Value]:
        """The values of the `known` carries where the chunk with this lowest index starts."""
        loop = self.loop
        done = build.size(loop.trips - self.length) - lowest if loop.reverse else lowest
        return self._known_after(known, done)

    def _known_after(self, wanted: Iterable[Carry], done: Value) -> dict[Carry, Value]:
        """A delayed input comes from running part of the iteration before."""
        loop, found, delayed = self.loop, {}, []
        for carry in wanted:
            if (step := counter_step(loop, carry)) is None:
                delayed.append(carry)
                continue
            step = step if step.constant is None else build.constant(step.constant, step.type)
            times = build.broadcast(build.cast(done, step.dtype), step.shape, ())
            found[carry] = carry.init + times * step
        if not delayed:
            return found
        before = build.apply("max", done - 1, 0)
        nexts = self._nexts(delayed, before)
        for carry in delayed:
            is_first = build.broadcast(build.equal(done, 0), carry.init.shape, ())
            found[carry] = build.select(is_first, carry.init, nexts[carry])
        return found

    def _nexts(self, carries: Sequence[Carry], done: Value) -> Mapping[Carry, Value]:
        loop, nexts = self.loop, [carry.next for carry in carries]
        ops = dataflow.producers(loop.body.ops, nexts)
        reads = {*nexts, *(x for op in ops for x in op.reads)}
        index = build.size(loop.trips - 1) - done if loop.reverse else done
        earlier = self._known_after((x for x in loop.carries if x.current in reads), done)
        copy = Rewriter({loop.index: index} | {x.current: earlier[x] for x in earlier})
        copy.mapping |= {x.item: build.gather(x.whole, [index]) for x in loop.xs if x.item in reads}
        copy.run(ops)
        return dict(zip(carries, copy.values(nexts), strict=True))

"""Have a function say which inputs each result's gradient reaches on this run.

    y = cond p { x * w } { x }     becomes     y, reached = cond p { x * w, 1 } { x, 0 }

Eager's graph has an edge only for what ran. So where a branch or a number of trips decides that,
an integer travels beside the value, with a bit for each input in doubt. If those integers follow
from sizes and counters alone they are split off into a function for the host, which then needs
nothing from the device but the counts that it has read already.

Where such a result may be an input itself, as y may be x, one more bit says that it is not.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Loop, Op, Region, Value, build, scalars
from tritongrad.ir.derivatives import gradient_edges, sent_edges
from tritongrad.ir.flow import Edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX
from tritongrad.passes.autodiff.picks import Pick, find_picks
from tritongrad.passes.autodiff.reach import Reach, Reaches, bits, members
from tritongrad.passes.optimize.dead_code import eliminate_dead_code

_WORD = 63  # bits of an i64 that are free of its sign


class Run(NamedTuple):
    masks: tuple[int, ...]  # the inputs that each result reaches
    unchanged: tuple[int, ...]  # the results that are the one input that they reach
    sent: tuple[int, ...]  # the `masks`, less what only a None from a custom backward reaches


class Connections:
    """Between the results of a function and its parameters at `wrt`."""

    def __init__(self, function: Function, wrt: Sequence[int]) -> None:
        self._edges = edges = _Tracked(function, wrt, gradient_edges)
        self._sent = None
        if any(op.attrs.get("ignored") for op in walk(function.ops)):
            self._sent = _Tracked(edges.function, wrt, sent_edges)
        # What to run. The parameters at `sizes` and the results that it has gained go to `on_run`.
        self.function = (self._sent or edges).function
        self.sizes = edges.sizes + (self._sent.sizes if self._sent else [])
        self.is_settled = edges.is_settled and (self._sent or edges).is_settled

    def on_run(self, numbers: Sequence[int]) -> Run:
        """`numbers` are the `sizes`, and then the gained results."""
        edges, sizes, gained = self._edges, numbers[: len(self.sizes)], numbers[len(self.sizes) :]
        own_sizes, own_gained = len(edges.sizes), len(edges.function.results) - len(edges.reaches)
        masks, unchanged = edges.on_run([*sizes[:own_sizes], *gained[:own_gained]])
        sent = self._sent and self._sent.on_run([*sizes[own_sizes:], *gained[own_gained:]])[0]
        return Run(masks, unchanged, (sent or masks)[: len(masks)])

    def on_any_run(self) -> Run:
        masks = tuple(reach.maybe for reach in self._edges.reaches)
        sent = tuple(reach.maybe for reach in (self._sent or self._edges).reaches)
        return Run(masks, (), sent[: len(masks)])


class _Tracked:
    """The connections along one kind of `edges`."""

    def __init__(self, function: Function, wrt: Sequence[int], edges: Edges) -> None:
        reaches = Reaches(function, wrt, edges)
        self.reaches = [reaches[x] for x in function.results]
        self.function, self.sizes = function, list[int]()
        self._host: Function | None = None
        self._words: list[tuple[int, Sequence[int], int]] = []  # result, its inputs, which word
        self._new = 1 << len(function.params)
        self._unchanged: dict[int, Reach] = {}  # the results that may be inputs themselves
        doubtful = [*members(functools.reduce(operator.or_, (r.doubtful for r in self.reaches), 0))]
        if not doubtful:
            return
        found = Reaches(function, wrt, edges, tells_new=True)
        for j, x in enumerate(function.results):
            if self.reaches[j].doubtful and not found[x].surely & self._new:
                self._unchanged[j] = found[x]
        doubtful += [len(function.params)] * bool(self._unchanged)
        marked = function
        for start in range(0, len(doubtful), _WORD):
            inputs = doubtful[start : start + _WORD]
            found = Reaches(marked, wrt, edges, tells_new=len(function.params) in inputs)
            marked = self._with_words(marked, found, inputs)
        count = len(function.results)
        if (split := _for_host(marked, count)) is None:
            self.function = eliminate_dead_code(marked)
            return
        self._host, needs = split
        self.sizes = [marked.params.index(x) for x in needs if x in marked.params]
        if read := [x for x in needs if x not in marked.params]:
            results = [*marked.results[:count], *read]
            self.function = eliminate_dead_code(
                Function(marked.params, marked.ops, results, marked.name)
            )
        elif not needs:
            self.reaches = [Reach(mask, mask) for mask in self.on_run(())[0]]
            self._host, self._words = None, []

    @property
    def is_settled(self) -> bool:
        return not self._words

    def on_run(self, numbers: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The `masks` and the `unchanged` of a `Run`."""
        words = scalars.evaluate(self._host, numbers) if self._host else numbers
        masks = [reach.surely for reach in self.reaches]
        for result, inputs, word in self._words:
            masks[result] |= bits(inputs[bit] for bit in members(int(words[word])))
        unchanged = (j for j in self._unchanged if 0 < masks[j] < self._new)
        return tuple(mask & ~self._new for mask in masks), tuple(unchanged)

    def _with_words(self, old: Function, reaches: Reaches, inputs: Sequence[int]) -> Function:
        marker = _Marker(old, reaches, inputs)
        params = marker.parameters(old.params)
        words: dict[_Word, int] = {}
        with build.block() as ops:
            marker.run(old.ops)
            for i, reach in enumerate(self.reaches):
                if self._unchanged.get(i, reach).doubtful & bits(inputs):
                    word = words.setdefault(marker.word(old.results[i]), len(words))
                    self._words.append((i, inputs, len(old.results) - len(self.reaches) + word))
            results = [*marker.values(old.results), *(word.emit() for word in words)]
        return Function(params, ops, results, old.name)


class _Word(NamedTuple):
    """The bitwise or of a constant and some values. It is emitted only where a region needs it."""

    constant: int = 0
    values: frozenset[Value] = frozenset()

    @staticmethod
    def of(value: Value) -> _Word:
        return _Word(0, frozenset([value]))

    def joined(self, other: _Word) -> _Word:
        return _Word(self.constant | other.constant, self.values | other.values)

    def emit(self) -> Value:
        terms = sorted(self.values, key=lambda x: x.serial)
        terms += [build.constant(self.constant, INDEX)] if self.constant or not terms else []
        return functools.reduce(operator.or_, terms)


class _Marker(Rewriter):
    """Gives each value a word, in which bit k says that it reaches the parameter at `inputs[k]`."""

    def __init__(self, function: Function, reaches: Reaches, inputs: Sequence[int]) -> None:
        super().__init__()
        self.reaches, self.words = reaches, dict[Value, _Word]()
        params = [*function.params, Value(INDEX)]  # the last stands for all that ops make
        self.sources = {i: params[i] for i in inputs} | reaches.carries
        self.followed = bits(self.sources)
        self.words.update({params[i]: _Word(1 << k) for k, i in enumerate(inputs)})
        self.picks = find_picks(function.ops)
        self.new = self.words.get(params[-1], _Word())

    def is_doubtful(self, old: Value) -> bool:
        return bool(self.reaches[old].doubtful & self.followed)

    def word(self, old: Value) -> _Word:
        if self.is_doubtful(old):
            is_new = self.reaches[old].surely & self.reaches.new
            return self.words[old].joined(self.new) if is_new else self.words[old]
        sources = members(self.reaches[old].surely & self.followed)
        return functools.reduce(
            _Word.joined, (self.words[self.sources[i]] for i in sources), _Word()
        )

    def region(self, old: Region) -> Region:
        """One that is copied whole, such as a custom backward, has no words."""
        return Rewriter({x: self[x] for x in old.captures}).region(old)

    def visit(self, op: Op) -> Sequence[Value]:
        doubtful = [x for x in op.results if self.is_doubtful(x)]
        if not doubtful:
            return Rewriter({x: self[x] for x in op.reads}).copy(op)
        if isinstance(op, Loop):
            return self.loop(op)
        if op.name in ("cond", "recompute"):
            return self.branches(op, doubtful)
        for source, target in () if op.results[0] in self.words else self.reaches.edges(op):
            if target in doubtful:
                self.words[target] = self.words.get(target, _Word()).joined(self.word(source))
        return self.copy(op)

    def branches(self, op: Op, doubtful: Sequence[Value]) -> Sequence[Value]:
        regions = []
        for old in op.regions:
            with build.block() as ops:
                results, inner = self.inline(old), dict(zip(op.results, old.results, strict=True))
                results += [self.word(inner[x]).emit() for x in doubtful]
            regions.append(Region((), ops, results))
        types = [x.type for x in regions[0].results]
        outputs = build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        self.words.update(zip(doubtful, map(_Word.of, outputs[len(op.results) :]), strict=True))
        return outputs[: len(op.results)]

    def loop(self, old: Loop) -> Sequence[Value]:
        loop = self.open_loop(old)
        currents = {c: loop.carry(self.word(c.init).emit(), "reached") for c in old.carries}
        totals = {y: loop.carry(_Word().emit(), "reached") for y in old.ys}
        picks = [(y, pick) for y in old.ys for pick in self.picks.get(y.whole, ())]
        picked = [loop.carry(_Word().emit(), "reached") for _ in picks]
        self.words.update({c.current: _Word.of(word) for c, word in currents.items()})
        self.words.update({x.item: self.word(x.whole) for x in old.xs})
        with build.block(loop.ops):
            self.run(old.body.ops)
            for carry, word in currents.items():
                self.words[carry.final] = _Word.of(loop.advance(word, self.word(carry.next).emit()))
            for y, word in totals.items():
                self.words[y.whole] = _Word.of(loop.advance(word, word | self.word(y.item).emit()))
            for (y, pick), word in zip(picks, picked, strict=True):
                after = self.after_trip(pick, loop.index, word, self.word(y.item).emit())
                self.words[pick.result] = _Word.of(loop.advance(word, after))
        return self.close_loop(old, loop)

    def after_trip(self, pick: Pick, index: Value, so_far: Value, item: Value) -> Value:
        """The word of the items that are picked."""
        if pick.trips is None:
            return item
        start, end = pick.trips
        is_picked = build.size(self.dim(start - 1)) < index
        if end is not None:
            is_picked &= index < build.size(self.dim(end))
        return build.select(is_picked, so_far | item, so_far)


def _for_host(marked: Function, count: int) -> tuple[Function, list[Value]] | None:
    """The results from `count` on as a function of sizes, and those sizes, if they need no more."""
    sizes = {x for op in walk(marked.ops) for x in op.sizes}
    sizes.update(op.count for op in marked.ops if isinstance(op, Loop) and op.count)
    given = [x for x in marked.params if x in sizes]
    known = set(given)
    for op in marked.ops:
        if scalars.is_scalar(op) and known.issuperset(op.reads):
            known.update(op.results)
        else:
            given += (read := [x for x in op.results if x in sizes])
            known.update(read)
    splitter = _Splitter({x: Value(x.type) for x in given})
    with build.block() as ops:
        splitter.run(marked.ops)
    host = eliminate_dead_code(Function((), ops, splitter.values(marked.results[count:])))
    needs = [x for x in given if splitter.given[x] in host.captures]
    if len(needs) < len(host.captures) or not all(map(scalars.is_scalar, host.ops)):
        return None
    return Function(splitter.values(needs), host.ops, host.results), needs


class _Splitter(Rewriter):
    """Copies a function with some sizes `given`, so that a `while` becomes a counted loop."""

    def __init__(self, given: dict[Value, Value]) -> None:
        super().__init__(given)
        self.given = given

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.results:  # a check, which the function itself makes
            return ()
        if op.name == "recompute":
            results = self.inline(op.regions[0])
        elif isinstance(op, Loop) and op.count in self.given:
            loop = self.open_loop(op, self.dim(op.trips))
            with build.block(loop.ops):
                self.run(op.body.ops)
            results = self.close_loop(op, loop)
        else:
            results = [*self.copy(op)]
        return [self.given.get(old, new) for old, new in zip(op.results, results, strict=True)]

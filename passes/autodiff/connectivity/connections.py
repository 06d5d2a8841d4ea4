"""Make a function report which inputs each result's gradient reaches on this run.

Before:

    func @f(%p: bool, %x: f32, %w: f32) {
      %y = cond %p {
        %product = mul %x, %w : f32
        yield %product
      } {
        %negative = neg %x : f32
        yield %negative
      } : f32
      return %y
    }

After `Connections(before, wrt=[1, 2]).function`:

    func @f(%p: bool, %x: f32, %w: f32) {
      %y, %reached = cond %p {
        %product = mul %x, %w : f32
        %with_w = constant <value = 1> : i64
        yield %product, %with_w
      } {
        %negative = neg %x : f32
        %without_w = constant <value = 0> : i64
        yield %negative, %without_w
      } : f32, i64
      return %y, %reached
    }

Eager's autograd graph has an edge only for what ran. `reachable_inputs` decides most edges at
compile time, as it does for %x. Where a branch or a trip count decides, an integer *word* travels
beside the value, with a bit for each such input. If the result may be an input itself, passed on
unchanged, one more bit says that it is not.

If the words follow from sizes and counters alone, they are moved to a function that the host runs.
The host then needs nothing from the device but the trip counts, which it has read already.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Loop, Op, Region, Value, build
from tritongrad.ir.analysis.dataflow import Edges
from tritongrad.ir.analysis.derivatives import gradient_edges, sent_edges
from tritongrad.ir.interpreter import scalars
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX
from tritongrad.passes.autodiff.connectivity.host_function import split_off_for_host
from tritongrad.passes.autodiff.connectivity.list_items import Selection, find_selections
from tritongrad.passes.autodiff.connectivity.reachable_inputs import (
    Reach,
    ReachAnalysis,
    bit_mask,
    members,
)
from tritongrad.passes.optimize.dead_code import eliminate_dead_code

_WORD_BITS = 63  # an i64, without its sign


class Connectivity(NamedTuple):
    """The edges that autograd needs for one run. A mask has a bit for each parameter."""

    masks: tuple[int, ...]  # for each result, the inputs that its gradient reaches
    unchanged: tuple[int, ...]  # the positions of the results that are an input itself
    sent: tuple[int, ...]  # `masks`, without the inputs for which a custom backward returns None


class Connections:
    """The connections between a function's results and its parameters at `wrt`.

    function: what to run in place of the original. It may have further results.
    sizes: the positions of the parameters that `on_run` needs.
    is_static: whether every run has the connections of `on_any_run`.
    """

    def __init__(self, function: Function, wrt: Sequence[int]) -> None:
        self._edges = edges = _Instrumented(function, wrt, gradient_edges)
        self._sent = None
        custom = (op for op in walk(function.ops) if op.name == "custom_gradient")
        if any(op.attrs.get("ignored") for op in custom):
            self._sent = _Instrumented(edges.function, wrt, sent_edges)
        self.function = (self._sent or edges).function
        self.sizes = edges.sizes + (self._sent.sizes if self._sent else [])
        self.is_static = edges.is_static and (self._sent or edges).is_static

    def on_run(self, numbers: Sequence[int]) -> Connectivity:
        """numbers: this run's parameters at `sizes`, and then its further results."""
        edges, sizes, further = self._edges, numbers[: len(self.sizes)], numbers[len(self.sizes) :]
        own_sizes, own_results = len(edges.sizes), len(edges.function.results) - len(edges.reaches)
        masks, unchanged = edges.on_run([*sizes[:own_sizes], *further[:own_results]])
        sent = self._sent and self._sent.on_run([*sizes[own_sizes:], *further[own_results:]])[0]
        return Connectivity(masks, unchanged, (sent or masks)[: len(masks)])

    def on_any_run(self) -> Connectivity:
        """Every connection that some run may have."""
        masks = tuple(reach.maybe for reach in self._edges.reaches)
        sent = tuple(reach.maybe for reach in (self._sent or self._edges).reaches)
        return Connectivity(masks, (), sent[: len(masks)])


class _Instrumented:
    """A function that also returns what is needed to know its connections along some `edges`."""

    def __init__(self, function: Function, wrt: Sequence[int], edges: Edges) -> None:
        analysis = ReachAnalysis(function, wrt, edges)
        self.reaches = [analysis[x] for x in function.results]
        self.function, self.sizes = function, list[int]()
        self._host: Function | None = None  # computes the words, unless `function` returns them
        # (a result's position, the input for each bit of the word, the word's position)
        self._words: list[tuple[int, Sequence[int], int]] = []
        self._computed_bit = 1 << len(function.params)
        self._maybe_unchanged: dict[int, Reach] = {}  # the results that may be an input itself
        uncertain = functools.reduce(operator.or_, (reach.uncertain for reach in self.reaches), 0)
        if uncertain:
            self._finish(self._with_all_words(wrt, edges, uncertain))

    @property
    def is_static(self) -> bool:
        return not self._words

    def on_run(self, numbers: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The `masks` and the `unchanged` of a `Connectivity`."""
        words = scalars.evaluate(self._host, numbers) if self._host else numbers
        masks = [reach.surely for reach in self.reaches]
        for result, inputs, word in self._words:
            masks[result] |= bit_mask(inputs[bit] for bit in members(int(words[word])))
        unchanged = (j for j in self._maybe_unchanged if 0 < masks[j] < self._computed_bit)
        return tuple(mask & ~self._computed_bit for mask in masks), tuple(unchanged)

    def _with_all_words(self, wrt: Sequence[int], edges: Edges, uncertain: int) -> Function:
        function = self.function
        analysis = ReachAnalysis(function, wrt, edges, marks_computed=True)
        for j, x in enumerate(function.results):
            if self.reaches[j].uncertain and not analysis[x].surely & self._computed_bit:
                self._maybe_unchanged[j] = analysis[x]
        if self._maybe_unchanged:
            uncertain |= self._computed_bit
        tracked = [*members(uncertain)]
        for start in range(0, len(tracked), _WORD_BITS):
            inputs = tracked[start : start + _WORD_BITS]
            marks_computed = len(function.params) in inputs
            analysis = ReachAnalysis(function, wrt, edges, marks_computed)
            function = self._with_words(function, analysis, inputs)
        return function

    def _with_words(
        self, old: Function, analysis: ReachAnalysis, inputs: Sequence[int]
    ) -> Function:
        """`old`, also returning the words for up to 63 `inputs`."""
        inserter = _WordInserter(old, analysis, inputs)
        params = inserter.parameters(old.params)
        words: dict[_Word, int] = {}
        with build.block() as ops:
            inserter.run(old.ops)
            for i, reach in enumerate(self.reaches):
                if self._maybe_unchanged.get(i, reach).uncertain & bit_mask(inputs):
                    word = words.setdefault(inserter.word(old.results[i]), len(words))
                    self._words.append((i, inputs, len(old.results) - len(self.reaches) + word))
            results = [*inserter.values(old.results), *(word.emit() for word in words)]
        return Function(params, ops, results, old.name)

    def _finish(self, with_words: Function) -> None:
        """Leave the words to the host, or to compile time, if possible."""
        count = len(self.reaches)
        if (split := split_off_for_host(with_words, count)) is None:
            self.function = eliminate_dead_code(with_words)
            return
        self._host, needs = split
        params = with_words.params
        self.sizes = [params.index(x) for x in needs if x in params]
        if from_device := [x for x in needs if x not in params]:
            results = [*with_words.results[:count], *from_device]
            function = Function(params, with_words.ops, results, with_words.name)
            self.function = eliminate_dead_code(function)
        elif not needs:
            self.reaches = [Reach(mask, mask) for mask in self.on_run(())[0]]
            self._host, self._words = None, []


class _Word(NamedTuple):
    """The bitwise or of a constant and some values. It is emitted only where a region needs it."""

    constant: int = 0
    values: frozenset[Value] = frozenset()

    @staticmethod
    def of(value: Value) -> _Word:
        return _Word(0, frozenset([value]))

    def union(self, other: _Word) -> _Word:
        return _Word(self.constant | other.constant, self.values | other.values)

    def emit(self) -> Value:
        terms = sorted(self.values, key=lambda x: x.serial)
        if self.constant or not terms:
            terms.append(build.constant(self.constant, INDEX))
        return functools.reduce(operator.or_, terms)


class _WordInserter(Rewriter):
    """Gives each value a word, in which bit k says that it reaches the parameter at `inputs[k]`."""

    def __init__(self, function: Function, analysis: ReachAnalysis, inputs: Sequence[int]) -> None:
        super().__init__()
        self.analysis = analysis
        params = [*function.params, Value(INDEX)]  # the last is for the bit that says "computed"
        # The parameter or carry that each of the analysis's bits stands for.
        self.sources = {i: params[i] for i in inputs} | analysis.carries
        self.tracked = bit_mask(self.sources)
        self.words = {params[i]: _Word(1 << k) for k, i in enumerate(inputs)}
        self.computed = self.words.get(params[-1], _Word())
        self.selections = find_selections(function.ops)

    def is_uncertain(self, old: Value) -> bool:
        return bool(self.analysis[old].uncertain & self.tracked)

    def word(self, old: Value) -> _Word:
        if self.is_uncertain(old):
            is_computed = self.analysis[old].surely & self.analysis.computed_bit
            return self.words[old].union(self.computed) if is_computed else self.words[old]
        sources = members(self.analysis[old].surely & self.tracked)
        words = (self.words[self.sources[i]] for i in sources)
        return functools.reduce(_Word.union, words, _Word())

    def region(self, old: Region) -> Region:
        """A region that is copied whole, such as a custom backward, gets no words."""
        return Rewriter({x: self[x] for x in old.captures}).region(old)

    def visit(self, op: Op) -> Sequence[Value]:
        uncertain = [x for x in op.results if self.is_uncertain(x)]
        if not uncertain:
            return Rewriter({x: self[x] for x in op.reads}).copy(op)
        if isinstance(op, Loop):
            return self.loop(op)
        if has_trait(op, Trait.YIELDS):
            return self.branches(op, uncertain)
        if op.results[0] not in self.words:  # a selection of list items has its word from its loop
            for source, target in self.analysis.edges(op):
                if target in uncertain:
                    self.words[target] = self.words.get(target, _Word()).union(self.word(source))
        return self.copy(op)

    def branches(self, op: Op, uncertain: Sequence[Value]) -> Sequence[Value]:
        regions = []
        for old in op.regions:
            with build.block() as ops:
                results, yielded = self.inline(old), dict(zip(op.results, old.results, strict=True))
                results += [self.word(yielded[x]).emit() for x in uncertain]
            regions.append(Region((), ops, results))
        types = [x.type for x in regions[0].results]
        outputs = build.emit(op.name, self.values(op.operands), types, op.attrs, regions)
        self.words.update(zip(uncertain, map(_Word.of, outputs[len(op.results) :]), strict=True))
        return outputs[: len(op.results)]

    def loop(self, old: Loop) -> Sequence[Value]:
        """The loop carries a word for each carry, each stacked output, and each selection."""
        loop = self.open_loop(old)
        of_carries = {c: loop.carry(self.word(c.init).emit(), "reached") for c in old.carries}
        of_stacks = {y: loop.carry(_Word().emit(), "reached") for y in old.ys}
        selections = [(y, each) for y in old.ys for each in self.selections.get(y.whole, ())]
        of_selections = [loop.carry(_Word().emit(), "reached") for _ in selections]
        self.words.update({c.current: _Word.of(word) for c, word in of_carries.items()})
        self.words.update({x.item: self.word(x.whole) for x in old.xs})
        with build.block(loop.ops):
            self.run(old.body.ops)
            for carry, word in of_carries.items():
                self.words[carry.final] = _Word.of(loop.advance(word, self.word(carry.next).emit()))
            for y, word in of_stacks.items():
                self.words[y.whole] = _Word.of(loop.advance(word, word | self.word(y.item).emit()))
            for (y, selection), word in zip(selections, of_selections, strict=True):
                updated = self.with_item(selection, loop.index, word, self.word(y.item).emit())
                self.words[selection.result] = _Word.of(loop.advance(word, updated))
        return self.close_loop(old, loop)

    def with_item(self, selection: Selection, index: Value, so_far: Value, item: Value) -> Value:
        """The word of `selection` after the iteration at `index`, whose own word is `item`."""
        if selection.iterations is None:
            return item
        start, end = selection.iterations
        is_selected = build.size(self.dim(start - 1)) < index
        if end is not None:
            is_selected &= index < build.size(self.dim(end))
        return build.select(is_selected, so_far | item, so_far)

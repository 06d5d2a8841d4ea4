"""Rewrites a kernel of scalars, vectors and matrices in terms of its threads.

    w[64, 64] = load weights                  w[16, 256] = load weights
    for t, carrying h[64]:                    for t, carrying h[256]:
                                                terms[16, 256] = take h     # an exchange
      p[64, 64] = mul h, w          becomes     p[16, 256] = mul terms, w
      s[64] = reduce p                          part[256] = reduce p        # within a thread
                                                s[256] = reduce part        # among 4 neighbours
      h = tanh s                                h = tanh s
      store h                                   store h

Only the exchange goes through shared memory. The results differ only by the order of each sum.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch

from tritongrad.ir import kernel
from tritongrad.ir.kernel import Address, Kernel, Let, Load, State, Statement, Tile, Variable
from tritongrad.ir.kernel.ops import reduced_axis
from tritongrad.passes.lower.kernels.builder import KernelScope, TileBuilder
from tritongrad.passes.lower.threads.forms import Form, Forms, Threads, Use, form_within, split_of
from tritongrad.passes.lower.threads.stages import Step, stages
from tritongrad.passes.lower.threads.team import Team

_HALVES = torch.float16, torch.bfloat16


def by_thread(source: Kernel, threads: Threads) -> Kernel:
    """`source` must have no `dot`, no tile of three axes, and no axis longer than `threads`."""
    rewriter = _Rewriter(source, threads)
    rewriter.block(source.body)
    result = dataclasses.replace(
        source,
        scalars=rewriter.tiles.scalars,
        body=rewriter.tiles.finish(),
        warps=threads.count // threads.warp_size,
        is_by_thread=True,
    )
    kernel.verify(result)
    return result


class _Rewriter:
    def __init__(self, source: Kernel, threads: Threads) -> None:
        self.tiles = TileBuilder()
        self.team, self.forms = Team(self.tiles, threads), Forms(source.body, threads)
        self.new: dict[Use, Tile] = {
            (x, ()): self.tiles.argument(size, x.name) for x, size in source.scalars.items()
        }
        self.lanes: dict[Variable, int] = {}  # of each vector
        self.homes: dict[Variable, KernelScope] = {}

    def define(self, old: Tile, form: Form, new: Tile) -> Tile:
        self.new[old.variable, form] = new
        self.lanes[old.variable], self.homes[old.variable] = old.size, self.tiles.scope
        return new

    def declare(self, old: Tile, form: Form) -> Tile:
        axes, name = self.team.axes(old.axes, form), old.variable.name
        return self.define(old, form, self.tiles.declare(old.dtype, axes, name, self.tiles.scope))

    def assigned(self, source: Tile, target: Tile, form: Form) -> Tile:
        """`source`, as the value of `target` in that one's `form`."""
        return self.new[source.variable, form_within(source, target.axes, form)]

    def block(self, body: Sequence[Statement]) -> None:
        for part in stages(body, self.forms):
            if isinstance(part, list):
                self.exchange(use for step in part for use in step.operands)
                for step in part:
                    with self.tiles.emitting(step.statement.location):
                        self.step(step)
            elif isinstance(part, kernel.Repeat):
                self.repeat(part)
            elif isinstance(part, kernel.Branch):
                self.branch(part)
            elif isinstance(part, kernel.Assert):
                condition = self.new[part.condition.variable, self.forms.of_effect(part)]
                self.tiles.emit(dataclasses.replace(part, condition=condition), self.tiles.scope)
            else:
                self.tiles.emit(dataclasses.replace(part), self.tiles.scope)

    def exchange(self, uses: Iterable[Use]) -> None:
        """Vectors of different blocks are kept apart, so that an outer one's leaves the loop."""
        groups: dict[Hashable, list[Use]] = defaultdict(list)
        for use in dict.fromkeys(filter(self.forms.is_exchanged, uses)):
            if use not in self.new or not self.tiles.is_visible(self.new[use]):
                x, form = use
                groups[self.homes[x], self.lanes[x], x.dtype, form].append(use)
        for group in groups.values():
            first, (split,) = group[0]
            assert split
            vectors = [self.new[x, (None,)] for x, _ in group]
            terms = self.team.exchange(vectors, self.lanes[first], split)
            self.new.update(zip(group, terms, strict=True))

    def step(self, step: Step) -> None:
        s, form, uses = step
        operands = [self.new[use] for use in uses]
        if isinstance(s, Let):
            self.define(s.result, form, self.let(s, form, operands, uses))
        elif isinstance(s, Load):
            address, is_in_loop = _with_tiles(s.address, operands), self.tiles.scope.depth > 0
            if is_in_loop and s.result.dtype in _HALVES and self.forms.reads_whole_pairs(s):
                loaded = self.team.load_from_pair(address)
            else:
                loaded = self.team.load(address, self.team.axes(s.result.axes, form))
            loaded.variable.name = s.result.variable.name
            self.define(s.result, form, loaded)
        else:
            *where, value = operands
            masks = self.team.writers(s.axes, form, s.is_atomic_add)
            address = _with_tiles(s.address, [*where, *masks])
            self.team.store(address, value, self.team.axes(s.axes, form), s.is_atomic_add)

    def let(self, let: Let, form: Form, operands: Sequence[Tile], uses: Sequence[Use]) -> Tile:
        old, axes = let.result, self.team.axes(let.result.axes, form)
        match let.op:
            case "arange":
                return self.team.positions(old.size, form[0])
            case "expand":
                return self.tiles.expand(operands[0], axes)
            case "reduce":
                (x,), kind, axis = operands, let.attrs["kind"], reduced_axis(let)
                if split := split_of(uses[0][1]):
                    return self.team.reduce_terms(kind, x, axis, split)
                return self.team.reduce_across(kind, x, axis.block)
        return self.tiles.let(let.op, operands, old.dtype, axes, old.variable.name, **let.attrs)

    def repeat(self, loop: kernel.Repeat) -> None:
        carried = [(x, form) for x in loop.state for form in self.forms.of(x.current)]
        inits = [self.assigned(x.init, x.current, form) for x, form in carried]
        with self.tiles.nested_scope() as body:
            index = loop.index and self.declare(loop.index, ())
            currents = [self.declare(x.current, form) for x, form in carried]
            self.block(loop.body)
        nexts = [self.assigned(x.next, x.current, form) for x, form in carried]
        finals = [
            self.declare(x.final, form_within(x.final, x.current.axes, form)) for x, form in carried
        ]
        new = dataclasses.replace(
            loop,
            state=[*map(State, inits, currents, nexts, finals)],
            body=body.statements,
            index=index,
            length=loop.length and self.new[loop.length.variable, ()],
        )
        self.tiles.emit(new, self.tiles.scope)

    def branch(self, branch: kernel.Branch) -> None:
        results = branch.results
        kept = [(i, form) for i, x in enumerate(results) for form in self.forms.of(x)]
        bodies, yields = [], []
        for body, values in zip(branch.bodies, branch.yields, strict=True):
            with self.tiles.nested_scope() as scope, self.tiles.emitting(hoist_limit=scope):
                self.block(body)
            bodies.append(scope.statements)
            yields.append([self.assigned(values[i], results[i], form) for i, form in kept])
        condition = self.new[branch.condition.variable, ()]
        declared = [self.declare(results[i], form) for i, form in kept]
        new = kernel.Branch(condition, declared, bodies, yields, branch.location)
        self.tiles.emit(new, self.tiles.scope)


def _with_tiles(address: Address, tiles: Sequence[Tile]) -> Address:
    """`tiles` are its terms, and then its masks."""
    terms = tuple((x, stride) for x, (_, stride) in zip(tiles, address.terms, strict=False))
    return address._replace(terms=terms, masks=tuple(tiles[len(terms) :]))

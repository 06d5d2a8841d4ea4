"""A loop as it stands after some rewrites."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Loop, Op, Value, build
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower.machine.model import DoesNotFit, Machine
from tritongrad.passes.lower.scheduling.parallelism import Parallelism
from tritongrad.passes.lower.scheduling.plan import Rewrite, Tiles
from tritongrad.passes.lower.scheduling.thread_tiles import thread_tiles
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


class AsKernel(NamedTuple):
    """What analysis alone can say about running a variant as one kernel."""

    parallelism: Parallelism | None
    tile_choices: Sequence[Tiles]  # best first
    obstacle: str | None  # why there are none


class Variant:
    """One loop or branch, between the ops that `rewrites` have moved out of it.

    The ops read the same outer values as the original op, and `results` stand for its results.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        results: Sequence[Value],
        machine: Machine,
        rewrites: tuple[Rewrite, ...] = (),
    ) -> None:
        self.ops, self.results, self.machine, self.rewrites = ops, results, machine, rewrites
        # The op that a plan is about. None if all of the loop's work has left it. Where a rewrite
        # makes several loops this is the first, and each of the others gets a plan of its own.
        self.op = next((op for op in ops if op.regions), None)
        self._rewritten = functools.cache(self._rewrite)

    @classmethod
    def of(cls, op: Op, machine: Machine) -> Variant:
        return cls([op], op.results, machine)

    def then(self, *rewrites: Rewrite) -> Variant:
        """This variant after each of `rewrites` that applies. Each is worked out only once."""
        variant = self
        for rewrite in rewrites:
            variant = variant._rewritten(rewrite)
        return variant

    @functools.cached_property
    def as_kernel(self) -> AsKernel:
        if self.op is None:
            return AsKernel(None, [], "it needs no loop")
        try:
            parallelism = Parallelism(self.op, self.machine)
            choices = parallelism.tile_choices()
            by_thread = thread_tiles(parallelism, choices[0])
            return AsKernel(parallelism, [by_thread, *choices] if by_thread else choices, None)
        except DoesNotFit as obstacle:
            return AsKernel(None, [], str(obstacle))

    def _rewrite(self, rewrite: Rewrite) -> Variant:
        if not isinstance(self.op, Loop):
            return self
        copy, position = Rewriter(), self.ops.index(self.op)
        with build.block() as ops, build.at(self.op.location):
            copy.run(self.ops[:position])
            loop, old_results = copy.draft(self.op)
            if (new_results := rewrite.emit(loop, self.machine)) is None:
                return self
            replaced = dict(zip(loop.results, new_results, strict=True))
            copy.bind(self.op.results, [replaced.get(x, x) for x in old_results])
            copy.run(self.ops[position + 1 :])
        live = eliminate_dead_code(Function((), ops, copy.values(self.results)))
        return Variant(live.ops, live.results, self.machine, (*self.rewrites, rewrite))

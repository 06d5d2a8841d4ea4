"""Keeps each loop's place in its list of candidate plans, and rewrites a function to match.

Before:

    func @f(%xs: f32[9, 4, 16], %w: f32[16, 16], %h0: f32[4, 16]) {
      %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
        %xw = dot %x, %w : f32[4, 16]
        %next = mul %h, %xw : f32[4, 16]
        yield carries(%next)
      } : f32[4, 16]
      return %last
    }

After `restructure`:

    func @f(%xs: f32[9, 4, 16], %w: f32[16, 16], %h0: f32[4, 16]) {
      %rows = reshape %xs : f32[36, 16]
      %product = dot %rows, %w : f32[36, 16]
      %xws = reshape %product : f32[9, 4, 16]
      %last = scan %t in 9 carries(%h = %h0) xs(%xw = %xws) {
        %next = mul %h, %xw : f32[4, 16]
        yield carries(%next)
      } : f32[4, 16]
      return %last
    }

The matmul does not depend on the carry, so the best plan does it once for all iterations.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tritongrad.ir import Function, Op, Value, build, host
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.lower.scheduling.candidates import candidates
from tritongrad.passes.lower.scheduling.plan import Defect, Plan
from tritongrad.passes.lower.scheduling.variants import Variant
from tritongrad.passes.optimize.simplify import simplify


class Choice:
    """The plan that one loop or branch has for now, and the plans that it has had."""

    def __init__(self, op: Op, machine: Machine, number: int = 0, first_rank: int = 0) -> None:
        """It passes over the plans before `first_rank`, though never over the last."""
        self._op, self._original = op, Variant.of(op, machine)
        self._later: Iterator[tuple[int, Plan]] = enumerate(candidates(self._original))
        self._timeouts, self._number = 0, number
        self._rank, self.plan = next(self._later)
        for later in itertools.islice(self._later, 0 if self.plan.is_a_part else first_rank):
            self._rank, self.plan = later
        self.rejected: list[host.Rejected] = []

    @property
    def variant(self) -> Variant:
        return self._original.then(*self.plan.rewrites)

    @property
    def scheduled(self) -> host.Scheduled:
        """For `explain`. A host loop's reason is what was wrong with the last kernel, if any."""
        plan, op = self.plan, self._op
        reason = self.rejected[-1].reason if self.rejected and not plan.tiles else plan.reason
        if self._rank and not self.rejected:
            reason = "that was timed as the fastest"
        place = self._number, self._rank, not plan.tiles
        return host.Scheduled(op.name, op.location, plan.kind, reason, plan.details, *place)

    def reject(self, defect: Defect, reason: str) -> None:
        """Go on to the next plan that could be free of this defect."""
        failed, op = self.plan, self._op
        self.rejected.append(host.Rejected(op.name, op.location, str(failed), reason))
        self._timeouts += defect is Defect.TIMEOUT
        # Each timeout costs minutes, so the user is not made to wait for one from every plan.
        has_waited_enough = self._timeouts >= self._original.machine.tuning.max_timeouts

        def is_worth_trying(plan: Plan) -> bool:
            is_as_long = defect is Defect.TOO_LONG and plan.rewrites == failed.rewrites
            return not plan.tiles or not (is_as_long or has_waited_enough)

        self._rank, self.plan = next(x for x in self._later if is_worth_trying(x[1]))


def choice_of(op: Op) -> Choice:
    """The choice for a loop or branch of a function that `PlanSearch.apply` has made."""
    assert isinstance(op.tag, Choice), f"no plan was chosen for this {op.name}"
    return op.tag


class PlanSearch:
    """The choices for all the loops and branches of one function."""

    def __init__(self, function: Function, machine: Machine, ranks: Sequence[int] = ()) -> None:
        """ranks: where each loop starts in its list, in the order in which they are met."""
        self._function, self._machine, self._ranks = function, machine, dict(enumerate(ranks))
        self._choices: dict[Op, Choice] = {}

    def choice(self, op: Op) -> Choice:
        if op not in self._choices:
            number = len(self._choices)
            self._choices[op] = Choice(op, self._machine, number, self._ranks.get(number, 0))
        return self._choices[op]

    def apply(self) -> Function:
        """The function with the rewrites of the current plans. Each loop or branch that is not
        inside another's kernel has its `Choice` as its tag."""
        return simplify(_Applier(self).function(self._function))


def untagged(function: Function) -> Function:
    """Take the choices off `function`, so that what is built from it does not keep them alive."""
    for op in walk(function.ops):
        op.tag = None
    return function


def restructure(function: Function, machine: Machine) -> Function:
    """`function` with the rewrites of each loop's best plan, whether or not its kernel fits."""
    return untagged(PlanSearch(function, machine).apply())


class _Applier(Rewriter):
    def __init__(self, search: PlanSearch) -> None:
        super().__init__()
        self.search = search

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.regions:
            return self.copy(op)
        choice = self.search.choice(op)
        variant = choice.variant
        for part in variant.ops:
            if part is not variant.op:
                self.run([part])
                continue
            # The loops inside a kernel are part of it. Those inside a host loop need plans.
            copier = Rewriter({x: self[x] for x in part.reads}) if choice.plan.tiles else self
            copy, results = copier.draft(part)
            copy.tag = choice
            build.insert(copy)
            self.bind(part.results, results)
        return self.values(variant.results)

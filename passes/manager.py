"""Runs the tables of `pipeline`. It verifies what each pass returns, and records each step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tritongrad.ir import Function, VerifyError, verify
from tritongrad.ir.ops import Stage
from tritongrad.ir.types import is_differentiable
from tritongrad.passes import pipeline
from tritongrad.passes.autodiff.linearize import ExternRule, linearize
from tritongrad.passes.autodiff.partition import Linearized, partition
from tritongrad.passes.autodiff.shifted_tapes import read_from_results
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.passes.autodiff.unzip import unzip_shifted
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.pipeline import Pass, Pipeline
from tritongrad.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class PassManager:
    extern_rule: ExternRule
    observe: Callable[[str, Function], None]  # is shown each step's name and output
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    is_for_gpu: bool = False

    def prepare(self, function: Function, connected: Function | None = None) -> Function:
        """Make a captured function ready for autodiff.

        connected: `Connections(function, ...).function`, which then runs in its place.
        """
        function = self.after("capture", function, Stage.CAPTURED)
        if connected and connected is not function:
            function = self.after("connections", connected, Stage.CAPTURED)
        return self.run(pipeline.PREPARE, function)

    def differentiate(
        self,
        function: Function,
        wrt: Sequence[int],
        may_replace: Callable[[Function, Function], bool] | None = None,
    ) -> Linearized:
        """Split a prepared function into its forward pass and its derivative, a linear function.

        wrt: the positions of the parameters to differentiate by.
        may_replace: is given forward without `shifted_tapes` and with them, and says whether the
            second will do. By default it will not.
        """
        primal_count, result_count = len(function.params), len(function.results)
        if (chunked := self.run(pipeline.BEFORE_LINEARIZE, function)) is not function:
            self.record("chunk_tapes", function := chunked)
        function, active = linearize(function, wrt, self.extern_rule)
        function = _verified("linearize", function, Stage.LINEARIZED)
        function = self.after("linearize", simplify(function), Stage.LINEARIZED)
        function = self.run(pipeline.BEFORE_UNZIP, function, primal_count=primal_count)
        unzipped = self.run(pipeline.UNZIP, function, primal_count=primal_count)
        found = Linearized(*partition(unzipped, primal_count, result_count), active, result_count)
        may_replace = may_replace if self.tuning.shifts_tapes else None
        least_gain = self.tuning.min_spared_read_bytes
        if may_replace and (shifted := unzip_shifted(function, primal_count, least_gain)):
            halves = partition(shifted, primal_count, result_count)
            forward, linear = read_from_results(*halves, result_count)
            if may_replace(found.forward, forward):
                self.after("shift_tapes", shifted, Stage.LINEARIZED)
                found = Linearized(forward, linear, active, result_count, unshifted=found)
        self.after("forward", found.forward, Stage.EXPANDED)
        self.after("linear", found.linear, Stage.LINEARIZED)
        return found

    def backward(
        self, linearized: Linearized, given: Sequence[bool], zero_means_unused: bool = False
    ) -> tuple[Function, list[int]]:
        """The backward pass, and which tangents of `linearized` it returns a gradient for.

        given: for each result of the original function, whether it has a cotangent.
        zero_means_unused: see `transpose`.
        """
        linear = self.run(pipeline.BEFORE_TRANSPOSE, linearized.linear)
        has_cotangent = [given[i] for i in linearized.active]
        function, reached = transpose(
            linear,
            len(linearized.residuals),
            has_cotangent,
            group=self.tuning.gradient_terms,
            zero_means_unused=zero_means_unused,
        )
        return self.after("transpose", function, Stage.EXPANDED), reached

    def forward_mode(self, captured: Function, wrt: Sequence[int]) -> tuple[Function, list[int]]:
        """A function from (parameters, tangents of those at `wrt`) to the results' tangents.

        Also returns the positions of the results that have a tangent.
        """
        function = self.prepare(self.run(pipeline.BEFORE_FORWARD_MODE, captured))
        jvp, active = linearize(function, wrt, self.extern_rule, forward_mode=True)
        tangents = Function(jvp.params, jvp.ops, jvp.results[len(function.results) :], "tangents")
        return _verified("linearize", tangents, Stage.CAPTURED), active

    def optimize(self, function: Function, sparse: Collection[int] = ()) -> Function:
        """Optimise a function that will not be differentiated again.

        sparse: the positions of the results that are gradients of `sparse=True` tables.
        """
        return self.run(pipeline.OPTIMIZE, function, f"{function.name}.", sparse=sparse)

    def legalize(self, function: Function, machine: Machine) -> Function:
        """Make an optimised function ready for lowering."""
        return self.run(pipeline.LEGALIZE, function, f"{function.name}.", machine=machine)

    def run(self, steps: Pipeline, function: Function, prefix: str = "", **needs: Any) -> Function:
        """Run one table. Each step is recorded under its name, with `prefix` in front.

        needs: what its passes ask for in `Pass.needs`, besides this manager's own fields.
        """
        stage = None
        for step in steps:
            if isinstance(step, Stage):
                stage = step
                continue
            if not step.when(function):
                continue
            for each in step.passes:
                if each is step or each.when(function):
                    function = self._apply(each, function, needs, stage)
            if step.name:
                self.record(prefix + step.name, function)
        return function

    def run_by_name(self, name: str, function: Function, **needs: Any) -> Function:
        """Run one of `pipeline.PASSES` or `pipeline.AUTODIFF_STAGES`, as `tritongrad opt` does."""
        if name in pipeline.AUTODIFF_STAGES:
            return self._autodiff_stages(function)["transpose" if name == "backward" else name]
        for each in pipeline.PASSES[name]:
            function = self._apply(each, function, {"sparse": (), **needs}, stage=None)
        return function

    def after(self, name: str, function: Function, stage: Stage | None = None) -> Function:
        """Verify and record the output of a step that is in no table."""
        self.record(name, _verified(name, function, stage))
        return function

    def record(self, name: str, function: Function) -> None:
        self.observe(name, function)

    def _apply(
        self, step: Pass, function: Function, needs: dict[str, Any], stage: Stage | None
    ) -> Function:
        available = vars(self) | needs
        result = step.transform(function, *(available[name] for name in step.needs))
        return result if result is function else _verified(step.name, result, stage)

    def _autodiff_stages(self, function: Function) -> dict[str, Function]:
        """Differentiate by every floating parameter, with a cotangent for every result."""
        stages: dict[str, Function] = {}
        passes = dataclasses.replace(self, observe=stages.__setitem__)
        wrt = [i for i, x in enumerate(function.params) if is_differentiable(x.dtype)]
        linearized = passes.differentiate(passes.prepare(function), wrt)
        passes.backward(linearized, [True] * len(function.results))
        return stages


def _verified(name: str, function: Function, stage: Stage | None) -> Function:
    try:
        verify(function, stage)
    except VerifyError as error:
        error.add_note(f"The {name} pass made this IR. That is a bug in tritongrad.")
        raise
    return function

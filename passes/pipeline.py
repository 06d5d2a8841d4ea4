"""The order of the passes, and the manager that verifies and records each one's output."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tritongrad.ir import Function, VerifyError, verify
from tritongrad.ir.nodes import walk
from tritongrad.passes.autodiff.checkpoint import apply_checkpoints, drop_checkpoints
from tritongrad.passes.autodiff.expand import expand_gradients
from tritongrad.passes.autodiff.linearize import ExternRule, linearize
from tritongrad.passes.autodiff.reverse import Linearized, separate
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.markers import strip_markers
from tritongrad.passes.optimize.repeated_checks import drop_repeated_checks
from tritongrad.passes.optimize.rows import merge_rows
from tritongrad.passes.optimize.sequential import scan_indexed
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sink import sink_sums
from tritongrad.passes.optimize.small_dots import expand_small_dots


@dataclass(frozen=True)
class PassManager:
    extern_rule: ExternRule
    observe: Callable[[str, Function], None]

    def after(self, name: str, function: Function) -> Function:
        try:
            verify(function)
        except VerifyError as error:
            error.add_note(f"The {name} pass made this IR. That is a bug in tritongrad.")
            raise
        self.observe(name, function)
        return function

    def prepare(self, function: Function, connected: Function | None = None) -> Function:
        """`connected` is what `Connections` has made of `function`."""
        function = self.after("capture", function)
        if connected and connected is not function:
            function = self.after("connections", connected)
        has_requests = any(op.name == "gradients" for op in walk(function.ops))
        if any("policy" in op.attrs for op in walk(function.ops)):
            if not has_requests:  # segments should scan their inputs too
                function = scan_indexed(hoist_invariants(simplify(function)))
            function = self.after("apply_checkpoints", apply_checkpoints(function))
        if any(op.name == "gradients" for op in walk(function.ops)):
            function = self.after("expand_gradients", expand_gradients(function, self.extern_rule))
        function = self.after("simplify", simplify(function))
        function = self.after("hoist", hoist_invariants(function))
        function = self.after("scan_indexed", scan_indexed(function))
        return self.after("reshape_dots", merge_rows(expand_small_dots(function)))

    def differentiate(self, function: Function, wrt: Sequence[int]) -> Linearized:
        counts = len(function.params), len(function.results)
        function, active = linearize(function, wrt, self.extern_rule)
        return separate(self.after("linearize", simplify(function)), *counts, active, self.after)

    def backward(
        self, linearized: Linearized, given: Sequence[bool], masks_zeros: bool = False
    ) -> tuple[Function, list[int]]:
        """See `transpose`. `given` has an entry for each of the function's results."""
        mask = [given[i] for i in linearized.active]
        linear = drop_repeated_checks(linearized.linear)
        function, reached = transpose(
            linear, len(linearized.residuals), mask, masks_zeros=masks_zeros
        )
        return self.after("transpose", function), reached

    def forward_mode(self, function: Function, wrt: Sequence[int]) -> tuple[Function, list[int]]:
        """(params, tangents of those at `wrt`) -> tangents. Also returns whose they are.

        `function` is as captured.
        """
        function = self.prepare(drop_checkpoints(function))
        jvp, active = linearize(function, wrt, self.extern_rule, forward_mode=True)
        return Function(
            jvp.params, jvp.ops, jvp.results[len(function.results) :], "tangents"
        ), active

    def optimize(self, function: Function, sparse: Collection[int] = ()) -> Function:
        """What is left to do for a function that will not be differentiated."""
        function = self.after(f"{function.name}.strip_markers", simplify(strip_markers(function)))
        function = self.after(f"{function.name}.sink_sums", simplify(sink_sums(function, sparse)))
        function = simplify(hoist_invariants(function, differentiated=True))
        return self.after(f"{function.name}.hoist", function)

"""One call, compiled forward and backward for one target, and never run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tritongrad.frontend.capture import capture
from tritongrad.inspection import waits
from tritongrad.ir import Location, host
from tritongrad.ir.nodes import walk
from tritongrad.options import Options
from tritongrad.passes.lower.plan import ArgumentKind
from tritongrad.runtime.compiled import take_snapshot
from tritongrad.runtime.differentiable import Differentiable
from tritongrad.runtime.dump import Dump
from tritongrad.runtime.dynamic import ShapeHistory
from tritongrad.runtime.executable import Compiler, compiling
from tritongrad.runtime.graph import Graph


def compile_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> Compilation:
    """As the first call of a compiled function would."""

    with compiling():
        state = take_snapshot(fn, args, kwargs)
        varying = ShapeHistory(options.dynamic).varying(state)
        captured = capture(fn, args, kwargs, state, options.checkpoint, varying=varying)
        dump = Dump.from_environment(captured.function.name) or Dump()
        graph = Graph(captured, Compiler(captured.function, options.target, captured.device, dump))
        assert isinstance(graph.compiled, Differentiable)
        sizes, kinds = graph.signature(captured.inputs)
        notes = Notes(captured.unrolled, captured.downgrades, [*waits.around(captured)])
        return Compilation(graph.compiled, kinds, sizes, notes)


class Notes(NamedTuple):
    """What capture has to say that the IR does not show."""

    unrolled: Sequence[tuple[Location, str]]
    downgrades: Sequence[tuple[Location | None, str]]
    waits: Sequence[waits.Wait]


class Compilation:
    """It holds none of the call's tensors."""

    def __init__(
        self,
        differentiable: Differentiable,
        kinds: Sequence[ArgumentKind],
        sizes: Sequence[int],
        notes: Notes,
    ) -> None:
        """`sizes` are the values that the function's leading, symbolic parameters had."""
        self.differentiable, self.compiler = differentiable, differentiable.compiler
        self.kinds, self.sizes, self.notes = kinds, sizes, notes
        self.executables = {"forward": differentiable.forward}
        if differentiable.linearized:
            backward = differentiable.backward()
            self.executables["backward"] = backward.executable
        self.programs = self._plan() if self.compiler.architecture else {}

    def _plan(self) -> dict[str, host.Program]:
        forward = self.executables["forward"].plan(self.kinds)
        if not (backward := self.executables.get("backward")):
            return {"forward": forward}
        passed_on = dict(zip(forward.params, self.kinds, strict=True))
        saved: list[ArgumentKind] = [
            passed_on.get(x, "dense" if isinstance(x, host.Layout) else "int")
            for x in forward.results[len(self.differentiable.tracked) :]
        ]
        cotangents: list[ArgumentKind] = ["dense"] * (len(backward.function.params) - len(saved))
        return {"forward": forward, "backward": backward.plan(saved + cotangents)}

    def retarget(self, target: str) -> Compilation:
        device = torch.device("cpu") if target == "cpu" else self.compiler.device
        function, wrt = self.differentiable.function, self.differentiable.wrt
        with compiling():
            compiler = Compiler(function, target, device, Dump())
            # The externs are still those of the device that the call was captured on.
            compiler.passes = replace(compiler.passes, extern_rule=self.compiler.passes.extern_rule)
            other = Differentiable(function, wrt, compiler)
            return Compilation(other, self.kinds, self.sizes, self.notes)

    @property
    def stages(self) -> dict[str, str]:
        assert self.compiler.dump
        texts = self.compiler.dump.texts.items()
        return {name.removesuffix(".ir"): text for name, text in texts if name.endswith(".ir")}

    @cached_property
    def locations(self) -> list[Location]:
        """Every line of the user's that left a trace."""
        function = self.differentiable.function
        functions = [function, *(x.function for x in self.executables.values())]
        found = [op.location for x in functions for op in walk(x.ops) if op.location]
        noted = [location for location, _ in self.notes.unrolled]
        return list(dict.fromkeys([*found, *noted]))

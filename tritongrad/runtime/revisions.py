"""Tests, when backward runs, that custom backwards would still read what they were traced with.

If not, they are traced again, and that *revision* of the function is run from the call's inputs,
forward and backward. See frontend/backward_reads.py.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.errors import RecompileWarning
from tritongrad.frontend.backward_reads import BackwardReads
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.retracing import changed, retrace
from tritongrad.ir import flow
from tritongrad.passes.optimize.markers import strip_markers
from tritongrad.runtime import saving, transfers
from tritongrad.runtime.composable import Composable
from tritongrad.runtime.differentiable import Differentiable
from tritongrad.runtime.executable import compiling
from tritongrad.runtime.guards import Guard, Settings
from tritongrad.runtime.nodes import Call
from tritongrad.runtime.wiring import Part

_ANY_SETTINGS = Settings(False, ())
_KEPT = 16
_A_TENSOR = "a tensor outside saved_tensors"


class _Revision(NamedTuple):
    guard: Guard
    compiled: Differentiable


class Revisions:
    """Those of one graph."""

    def __init__(self, captured: Captured, reads: BackwardReads) -> None:
        found = [captured.inputs[i] for i in reads.kept[: reads.found]]
        self.guard = Guard(reads.facts, found, _ANY_SETTINGS)
        self.reads = reads._replace(facts=())  # they hold the first call's objects
        self.roots = [len(captured.inputs) + i for i in reads.roots]
        self.kept_params = [captured.size_count + i for i in reads.kept]
        self._revisions: list[_Revision] = []  # the newest first
        self._count = 0

    def select(
        self, owner: Differentiable, roots: Sequence[Any], label: str
    ) -> tuple[_Revision, list[Tensor]]:
        """The revision that fits, and the inputs that it has gained."""
        for revision in self._revisions:
            if not isinstance(found := revision.guard(roots, _ANY_SETTINGS), str):
                return revision, found
        with compiling():
            function, inputs, facts = retrace(owner.function, self.reads, roots, label)
            gained = enumerate(inputs, len(owner.function.params))
            wrt = [*owner.wrt, *(i for i, x in gained if x.requires_grad)]
            compiled = Differentiable(function, wrt, owner.compiler)
            revision = _Revision(Guard(facts, inputs, _ANY_SETTINGS), compiled)
        self._revisions, self._count = [revision, *self._revisions[: _KEPT - 1]], self._count + 1
        if self._count == _KEPT:
            error = changed(self.reads, label, f"it has been compiled {_KEPT} times for that")
            warnings.warn_explicit(str(error), RecompileWarning, *(error.location or (__file__, 0)))
        return revision, list(inputs)


class Watch:
    """What the custom backwards of one call will find."""

    __slots__ = ("kept", "revisions", "roots", "versions")

    def __init__(self, revisions: Revisions, fetched: Sequence[Any]) -> None:
        self.revisions, self.roots = revisions, [fetched[i] for i in revisions.roots]
        self.kept = [fetched[i] for i in revisions.reads.kept]
        self.versions: list[int] = []

    def run(self, compiled: Differentiable | Composable, args: Sequence[Any]) -> list[Tensor]:
        if isinstance(compiled, Differentiable):
            return compiled(args, self)
        self.insist(results := list(compiled(args)), self.change)
        return results

    def start(self) -> None:
        """Call it once the call has made its own writes."""
        self.versions = [*map(torch_internals.version, self.kept)]

    def change(self) -> str | None:
        """The name of something that has changed since forward."""
        found = self.revisions.guard(self.roots, _ANY_SETTINGS)
        if isinstance(found, str):
            return found
        if self.kept and (self._written() or not all(map(operator.is_, found, self.kept))):
            return _A_TENSOR
        return None

    def _written(self) -> dict[int, Tensor]:
        """By the position of the parameter."""
        now = zip(self.revisions.kept_params, self.kept, self.versions, strict=True)
        return {i: x for i, x, version in now if torch_internals.version(x) != version}

    def insist(self, tensors: Iterable[Tensor], change: Callable[[], str | None]) -> None:
        """A derivative of `tensors` has the backwards built in, so it raises after a `change`."""

        def hook(_: Any) -> None:
            if (label := change()) is not None:
                why = "a higher derivative or a transform cannot follow that"
                raise changed(self.revisions.reads, label, why)

        for node in {x.grad_fn for x in tensors if x.grad_fn}:
            node.register_prehook(hook)

    def revised(
        self, call: Call, part: Part, cotangents: Sequence[Any], label: str
    ) -> dict[int, Tensor]:
        """The gradients by input, as `nodes._pull_back` gives them."""
        owner, create_graph = call.owner, torch.is_grad_enabled()
        (guard, compiled), gained = self.revisions.select(owner, self.roots, label)
        args = [
            *self._inputs(call, label),
            *(transfers.moved(x, owner.compiler.device) for x in gained),
        ]
        wrt = [i for i in owner.wrt if args[i].requires_grad]
        with torch.enable_grad():
            for i in compiled.wrt:  # the user's hooks must not see this inner pass
                fresh = args[i].detach().requires_grad_(i in wrt)
                args[i] = torch_internals.twin(args[i]) if create_graph else fresh
            results = compiled(compiled.forward.parameters.conformed(args))
        pairs = zip((results[j] for j in part.results), cotangents, strict=True)
        ys, seeds = zip(*((y, g) for y, g in pairs if g is not None), strict=True)
        found = torch.autograd.grad(
            ys, [args[i] for i in wrt], seeds, create_graph=create_graph, allow_unused=True
        )
        gradients = {i: g for i, g in zip(wrt, found, strict=True) if g is not None}
        if create_graph:
            self.insist(gradients.values(), lambda: _label(guard(self.roots, _ANY_SETTINGS)))
        return gradients

    def _inputs(self, call: Call, label: str) -> list[Any]:
        """Forward must find what it found before, and backward what there is now."""
        written, held = self._written(), call.inputs
        forward = strip_markers(call.owner.function) if written else None
        live = flow.live(forward.ops, forward.results) if forward else ()
        others = [x for i, x in enumerate(held or ()) if i not in written]
        is_lost = forward and any(forward.params[i] in live for i in written)
        if held is None or is_lost or not saving.are_unchanged(others):
            why = "forward's inputs are freed, or modified by an inplace operation"
            raise changed(self.revisions.reads, label, why)
        return [written.get(i, x) for i, (x, _, _) in enumerate(held)]


def _label(found: list[Tensor] | str) -> str | None:
    return found if isinstance(found, str) else None

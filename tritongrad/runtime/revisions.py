"""Tests, when backward runs, that custom backwards would still read what they were traced with.

If not, they are traced again, and that *revision* of the function is run from the call's inputs,
forward and backward. See frontend/backward_reads.py.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from tritongrad.runtime.nodes import NODE_ATTRIBUTES, Call
from tritongrad.runtime.wiring import Part

_ANY_SETTINGS = Settings(False, ())
_KEPT = 16
_A_TENSOR = "a tensor outside saved_tensors"
_COMPARED_BYTES = 4 << 10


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
        self.unused: set[int] = set()  # those of them that forward has no use for
        if reads.kept and not captured.is_transformed:  # a transform's tensors have no memory
            forward = strip_markers(captured.function)
            live = flow.live(forward.ops, forward.results)
            self.unused = {i for i in self.kept_params if forward.params[i] not in live}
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

    __slots__ = ("kept", "revisions", "roots", "stamps")

    def __init__(self, revisions: Revisions, fetched: Sequence[Any]) -> None:
        self.revisions, self.roots = revisions, [fetched[i] for i in revisions.roots]
        self.kept = [fetched[i] for i in revisions.reads.kept]
        self.stamps: list[Any] = []

    def run(self, compiled: Differentiable | Composable, args: Sequence[Any]) -> list[Tensor]:
        if isinstance(compiled, Differentiable):
            return compiled(args, self)
        self.insist(results := list(compiled(args)), self.change)
        return results

    def start(self) -> None:
        """Call it once the call has made its own writes."""
        self.stamps = self._stamps()

    def _stamps(self) -> list[Any]:
        """What a write to each kept tensor would change. One through `.data` leaves its version."""
        return [
            (torch_internals.version(x), i in self.revisions.unused and _contents(x))
            for i, x in zip(self.revisions.kept_params, self.kept, strict=True)
        ]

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
        pairs = zip(self.revisions.kept_params, self.kept, strict=True)
        return dict(itertools.compress(pairs, map(operator.ne, self._stamps(), self.stamps)))

    def insist(self, tensors: Iterable[Tensor], change: Callable[[], str | None]) -> None:
        """A derivative of `tensors` has the backwards built in, so it raises after a `change`."""

        def hook(_: Any) -> None:
            if (label := change()) is not None:
                why = "a higher derivative or a transform cannot follow that"
                raise changed(self.revisions.reads, label, why)

        for node in {x.grad_fn for x in tensors if x.grad_fn}:
            node.register_prehook(hook)

    def refuse_attributes(self, members: Mapping[str, Any]) -> None:
        """`members` are those of the call's `grad_fn`, which eagerly may be a `ctx`."""
        for name in members.keys() - NODE_ATTRIBUTES:
            why = "the grad_fn of a compiled call is not the `ctx` of a Function in it"
            raise changed(self.revisions.reads, f"grad_fn.{name}", why)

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
        written, held = self._written(), call.held()
        others = [x for i, x in enumerate(held or ()) if i not in written]
        is_lost = not written.keys() <= self.revisions.unused
        if held is None or is_lost or not saving.are_unchanged(others):
            why = "forward's inputs are freed, or modified by an inplace operation"
            raise changed(self.revisions.reads, label, why)
        return [written.get(i, x) for i, (x, _, _) in enumerate(held)]


def _contents(x: Tensor) -> bytes | int:
    """Its memory if that can be read at once, or else the address of it."""
    memory = x.untyped_storage()
    if x.is_cpu and (size := memory.nbytes()) <= _COMPARED_BYTES:
        return ctypes.string_at(memory.data_ptr(), size)
    return memory.data_ptr()


def _label(found: list[Tensor] | str) -> str | None:
    return found if isinstance(found, str) else None

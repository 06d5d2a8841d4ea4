"""Checks, when backward runs, that custom backwards would read what they were traced with.

A custom backward is traced during forward's capture, but eagerly it reads globals and attributes
only when it runs. If one has changed by then, the custom backwards are traced again. That
*revision* of the function is run from the call's inputs, forward and backward. See
frontend/custom_gradients/backward_reads.py.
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

from tritongrad.compat.torch import torch_tensors
from tritongrad.driver.autograd import saving
from tritongrad.driver.autograd.composable import Composable
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.autograd.nodes import NODE_ATTRIBUTES, RecordedCall, run_and_record
from tritongrad.driver.autograd.wiring import NodeSpec
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.guards import Guard, Settings
from tritongrad.errors import RecompileWarning
from tritongrad.frontend.backward_retracing import changed, retrace
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.custom_gradients.backward_reads import BackwardReads
from tritongrad.ir.analysis import dataflow
from tritongrad.passes.optimize.strip_markers import strip_markers
from tritongrad.runtime import transfers

_ANY_SETTINGS = Settings(False, ())
_KEPT = 16
_A_TENSOR = "a tensor outside saved_tensors"
_COMPARED_BYTES = 4 << 10


class _Revision(NamedTuple):
    guard: Guard
    compiled: Differentiable


class Revisions:
    """The revisions of one graph, and the guard that says when a call needs one."""

    def __init__(self, captured: Captured, reads: BackwardReads) -> None:
        found = [captured.inputs[i] for i in reads.kept[: reads.found]]
        self.guard = Guard(reads.paths, found, _ANY_SETTINGS)
        self.reads = reads._replace(paths=())  # they hold the first call's objects
        self.roots = [len(captured.inputs) + i for i in reads.roots]
        self.kept_params = [captured.size_count + i for i in reads.kept]
        self.unused: set[int] = set()  # the ones among them that forward does not read
        if reads.kept and not captured.is_transformed:  # a transform's tensors have no memory
            forward = strip_markers(captured.function)
            live = dataflow.live(forward.ops, forward.results)
            self.unused = {i for i in self.kept_params if forward.params[i] not in live}
        self._revisions: list[_Revision] = []  # the newest first
        self._count = 0

    def select(
        self, owner: Differentiable, roots: Sequence[Any], label: str
    ) -> tuple[_Revision, list[Tensor]]:
        """The revision that fits, and the inputs that it takes beyond the original function's."""
        for revision in self._revisions:
            if not isinstance(found := revision.guard(roots, _ANY_SETTINGS), str):
                return revision, found
        with compiling():
            function, inputs, facts = retrace(owner.function, self.reads, roots, label)
            extra = enumerate(inputs, len(owner.function.params))
            wrt = [*owner.wrt, *(i for i, x in extra if x.requires_grad)]
            compiled = Differentiable(function, wrt, owner.compiler)
            revision = _Revision(Guard(facts, inputs, _ANY_SETTINGS), compiled)
        self._revisions, self._count = [revision, *self._revisions[: _KEPT - 1]], self._count + 1
        if self._count == _KEPT:
            error = changed(self.reads, label, f"it has been compiled {_KEPT} times for that")
            warnings.warn_explicit(str(error), RecompileWarning, *(error.location or (__file__, 0)))
        return revision, list(inputs)


class ReadMonitor:
    """Follows what the custom backwards of one call will read, from forward to backward."""

    __slots__ = ("kept", "revisions", "roots", "stamps")

    def __init__(self, revisions: Revisions, fetched: Sequence[Any]) -> None:
        self.revisions, self.roots = revisions, [fetched[i] for i in revisions.roots]
        self.kept = [fetched[i] for i in revisions.reads.kept]
        self.stamps: list[Any] = []

    def run(self, compiled: Differentiable | Composable, args: Sequence[Any]) -> list[Tensor]:
        if isinstance(compiled, Differentiable):
            return run_and_record(compiled, args, self)
        self.raise_after_change(results := list(compiled(args)), self.change)
        return results

    def start(self) -> None:
        """Note the state of the tensors that they read. Call this after the call's own writes."""
        self.stamps = self._stamps()

    def _stamps(self) -> list[Any]:
        """For each such tensor, what a write would change. A write to `.data` keeps the version."""
        return [
            (torch_tensors.version(x), i in self.revisions.unused and _contents(x))
            for i, x in zip(self.revisions.kept_params, self.kept, strict=True)
        ]

    def change(self) -> str | None:
        """The name of something that has changed since forward, or None."""
        found = self.revisions.guard(self.roots, _ANY_SETTINGS)
        if isinstance(found, str):
            return found
        if self.kept and (self._written() or not all(map(operator.is_, found, self.kept))):
            return _A_TENSOR
        return None

    def _written(self) -> dict[int, Tensor]:
        """The tensors that were written since forward, by the position of their parameter."""
        pairs = zip(self.revisions.kept_params, self.kept, strict=True)
        return dict(itertools.compress(pairs, map(operator.ne, self._stamps(), self.stamps)))

    def raise_after_change(
        self, tensors: Iterable[Tensor], change: Callable[[], str | None]
    ) -> None:
        """Make the backward of `tensors` raise if `change` reports something by then.

        A higher derivative has the traced backwards built in, and cannot be revised.
        """

        def hook(_: Any) -> None:
            if (label := change()) is not None:
                why = "a higher derivative or a transform cannot follow that"
                raise changed(self.revisions.reads, label, why)

        for node in {x.grad_fn for x in tensors if x.grad_fn}:
            node.register_prehook(hook)

    def reject_attributes(self, members: Mapping[str, Any]) -> None:
        """Raise for an attribute that the user set on the call's `grad_fn`, which has `members`.

        Eagerly that object may be a custom function's `ctx`, whose backward would see it.
        """
        for name in members.keys() - NODE_ATTRIBUTES:
            why = "the grad_fn of a compiled call is not the `ctx` of a Function in it"
            raise changed(self.revisions.reads, f"grad_fn.{name}", why)

    def revised(
        self, call: RecordedCall, node: NodeSpec, cotangents: Sequence[Any], label: str
    ) -> dict[int, Tensor]:
        """The gradients of the revised function, by input position. `label` names the change."""
        owner, create_graph = call.owner, torch.is_grad_enabled()
        (guard, compiled), extra = self.revisions.select(owner, self.roots, label)
        args = [
            *self._inputs(call, label),
            *(transfers.moved(x, owner.compiler.device) for x in extra),
        ]
        wrt = [i for i in owner.wrt if args[i].requires_grad]
        with torch.enable_grad():
            for i in compiled.wrt:  # the user's hooks must not see this inner pass
                fresh = args[i].detach().requires_grad_(i in wrt)
                args[i] = torch_tensors.unsafe_alias(args[i]) if create_graph else fresh
            results = run_and_record(compiled, compiled.forward.parameters.conformed(args))
        pairs = zip((results[j] for j in node.results), cotangents, strict=True)
        ys, seeds = zip(*((y, g) for y, g in pairs if g is not None), strict=True)
        found = torch.autograd.grad(
            ys, [args[i] for i in wrt], seeds, create_graph=create_graph, allow_unused=True
        )
        gradients = {i: g for i, g in zip(wrt, found, strict=True) if g is not None}
        if create_graph:
            self.raise_after_change(
                gradients.values(), lambda: _label(guard(self.roots, _ANY_SETTINGS))
            )
        return gradients

    def _inputs(self, call: RecordedCall, label: str) -> list[Any]:
        """The inputs of a revision: forward's as they were, and backward's as they are now."""
        written, held = self._written(), call.held()
        others = [x for i, x in enumerate(held or ()) if i not in written]
        is_lost = not written.keys() <= self.revisions.unused
        if held is None or is_lost or not saving.are_unchanged(others):
            why = "forward's inputs are freed, or modified by an inplace operation"
            raise changed(self.revisions.reads, label, why)
        return [written.get(i, x) for i, (x, _, _) in enumerate(held)]


def _contents(x: Tensor) -> bytes | int:
    """The bytes of a small CPU tensor, or else the address of the tensor's memory."""
    memory = x.untyped_storage()
    if x.is_cpu and (size := memory.nbytes()) <= _COMPARED_BYTES:
        return ctypes.string_at(memory.data_ptr(), size)
    return memory.data_ptr()


def _label(found: list[Tensor] | str) -> str | None:
    return found if isinstance(found, str) else None

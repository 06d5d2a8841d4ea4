"""Capture of `cond` and `recompute`: regions that run at most once.

    y = cond(p, lambda: x * 2, lambda: x)        %y = cond %p { yield mul %x, 2 } { yield %x }

Each branch is traced into a region of its own. The op has a result for each returned tensor that
differs between the branches, and one more for each outer tensor that a branch writes in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.phis import building
from tritongrad.frontend.regions import structure_checks
from tritongrad.frontend.regions.structure_checks import BRANCHES, NUMBER
from tritongrad.frontend.state.contents import same_value
from tritongrad.frontend.state.snapshot import Snapshot, read_tree
from tritongrad.frontend.trace import modes
from tritongrad.frontend.trace.aliasing import Scope, Storage
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import PhiLoops, PhiSource
from tritongrad.frontend.trace.tracer import Tracer, type_of
from tritongrad.ir import Op, Region, Value, build


def call_body(tracer: Tracer, what: str, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the user's function `fn` to trace a region. `what` names the region in error messages.

    The function runs exactly once here, however often the region will run, so it must not change
    any Python object.
    """
    before = Snapshot([(what, fn)])
    args, kwargs = pytree.tree_map(lambda leaf: leaf, (args, kwargs))  # its own lists and dicts
    try:
        with before.recording(), modes.preserved(tracer, what):
            result = tracer.callee(fn)(*args, **kwargs)
    except BaseException:
        before.undo_changes()
        raise
    before.refuse_changes(what)
    read_tree(result)
    return tracer.fakes(result)


def as_predicate(tracer: Tracer, pred: Any, owner: str) -> Tensor:
    structure_checks.check_predicate(pred, owner)
    if isinstance(pred, Tensor):
        return pred.reshape(()).to(torch.bool)
    return torch.full((), bool(pred))


def may_alias_set(storage: Storage) -> set[Storage]:
    """`storage`, and each storage that could be the same memory in eager mode."""
    return {storage, *storage.may_alias}


def note_may_alias(tracer: Tracer, result: Tensor, others: Sequence[Storage]) -> None:
    """Note that, run eagerly, `result` could share its memory with any of `others`."""
    storage = tracer.storage(result)
    if any(other.has_aliased_rows for other in others):
        storage.note_aliased_rows()
    for other in {x for first in others for x in may_alias_set(first)} - {storage}:
        if other.scope.is_open:
            other.may_alias.add(storage)
            if not other.is_read_only:
                storage.may_alias.add(other)


def link_results(tracer: Tracer, results: Sequence[tuple[Tensor, Sequence[Storage]]]) -> None:
    """Record which memory each result of a region could share in eager mode.

    Each result comes with the storages that it could be. Two results that could be the same storage
    from inside the region could also be each other.
    """
    earlier: dict[Storage, list[Storage]] = defaultdict(list)
    for result, sources in results:
        inner = {x for source in sources for x in may_alias_set(source) if not x.scope.is_open}
        note_may_alias(tracer, result, [*sources, *(other for x in inner for other in earlier[x])])
        for source in inner:
            earlier[source].append(tracer.storage(result))


class TracedBranch:
    """One region of a `cond` or a `recompute`, while it is being traced."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.scope = tracer, Scope(tracer.scope)
        self.ops: list[Op] = []

    def open(self) -> AbstractContextManager[Scope]:
        return self.tracer.region(self.ops, scope=self.scope)

    def close(self, result: Any) -> None:
        """Set what the branch returns. Call this inside `open()`."""
        tracer = self.tracer
        self.result = tracer.fakes(result)
        tensors = [x for x in pytree.tree_leaves(self.result) if isinstance(x, Tensor)]
        self.sources = {id(x): building.passed_on(tracer, x) for x in tensors}

    def trace(self, what: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> TracedBranch:
        with self.open():
            self.close(call_body(self.tracer, what, fn, *args, **kwargs))
        return self

    def source(self, leaf: Any, like: Tensor) -> PhiSource:
        if isinstance(leaf, Tensor):
            return self.sources[id(leaf)]
        with build.block(self.ops):
            return PhiSource(build.constant(leaf, type_of(like)))

    def answers(self, source: PhiSource) -> dict[str, Value]:
        with build.block(self.ops):
            return building.answers(self.tracer, source)


def cond(
    tracer: Tracer,
    pred: Tensor,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    condition = tracer.read(as_predicate(tracer, pred, "cond"))
    first, second = (
        TracedBranch(tracer).trace("a branch", fn, operands, {}) for fn in (true_fn, false_fn)
    )
    others = structure_checks.matching_leaves(BRANCHES, first.result, second.result)
    pairs = list(zip(pytree.tree_leaves(first.result), others, strict=True))
    with tracer.paused():
        likes = [_dummy_tensors(a, b) for a, b in pairs]
    structure_checks.check_leaves(
        BRANCHES, first.result, [a for a, _ in likes], [b for _, b in likes]
    )
    return _finish(tracer, "cond", [condition], [first, second], pairs, [a for a, _ in likes])


def join(
    tracer: Tracer, condition: Value, branches: Sequence[TracedBranch], sites: frozenset[LoopSite]
) -> list[Tensor]:
    """Emit the `cond` of two traced branches, which return lists of tensors of the same types.

    `sites` are the loops whose unrolling would make the condition a Python value.
    """
    pairs = list(zip(*(branch.result for branch in branches), strict=True))
    likes = [b if a.device.type == "cpu" else a for a, b in pairs]
    return list(_finish(tracer, "cond", [condition], branches, pairs, likes, sites))


def recompute(tracer: Tracer, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    body = TracedBranch(tracer).trace("a recomputed function", fn, args, kwargs)
    leaves = pytree.tree_leaves(body.result)
    return _finish(tracer, "recompute", [], [body], [(leaf,) for leaf in leaves], leaves)


def _dummy_tensors(a: Any, b: Any) -> tuple[Any, Any]:
    """Replace Python numbers by dummy 0-d tensors, unless both branches return the same number."""
    if isinstance(a, NUMBER) and isinstance(b, NUMBER) and not same_value(a, b):
        dtype = torch.float64 if isinstance(a + b, float) else torch.result_type(a, b)
        return torch.empty((), dtype=dtype), torch.empty((), dtype=dtype)
    if isinstance(a, Tensor) and isinstance(b, NUMBER):
        return a, torch.empty((), dtype=torch.result_type(a, b))
    if isinstance(a, NUMBER) and isinstance(b, Tensor):
        return _dummy_tensors(b, a)[::-1]
    return a, b


def _finish(
    tracer: Tracer,
    name: str,
    operands: list[Value],
    branches: Sequence[TracedBranch],
    leaves: Sequence[Sequence[Any]],
    likes: list[Any],
    sites: frozenset[LoopSite] = frozenset(),
) -> Any:
    """Emit the op, and return its results in the structure that the branches returned.

    For each result, `leaves` holds what each branch returned, and `likes` a tensor of its type.
    """
    # A tensor that every branch returns unchanged needs no result.
    staged = [
        i
        for i, (like, returned) in enumerate(zip(likes, leaves, strict=True))
        if isinstance(like, Tensor)
        and not (all(x is like for x in returned) and tracer.is_visible(like))
    ]
    written = list(dict.fromkeys(storage for branch in branches for storage in branch.scope.after))
    rows = [
        [branch.source(x, likes[i]) for branch, x in zip(branches, leaves[i], strict=True)]
        for i in staged
    ]
    rows += [[PhiSource(x.scope.after.get(s, s.value)) for x in branches] for s in written]
    values = _emit(tracer, name, operands, branches, rows, PhiLoops(to_unroll=sites))
    for storage, value in zip(written, values[len(staged) :], strict=True):
        tracer.assign(storage, value)
    for branch in branches:
        tracer.invalidate(branch.scope.invalidated)
    outputs = list(likes)
    for i, value in zip(staged, values, strict=False):
        outputs[i] = building.fake(tracer, value, likes[i].device)
    sources = {i: [tracer.storage(x) for x in leaves[i] if isinstance(x, Tensor)] for i in staged}
    link_results(tracer, [(outputs[i], sources[i]) for i in staged])
    return pytree.tree_unflatten(outputs, pytree.tree_structure(branches[0].result))


def _emit(
    tracer: Tracer,
    name: str,
    operands: list[Value],
    branches: Sequence[TracedBranch],
    rows: Sequence[Sequence[PhiSource]],
    loops: PhiLoops,
) -> Sequence[Value]:
    """Emit the op with one result for each of `rows`, and record each result as a phi.

    A row holds that result's source in each branch. Further results carry the run-time answers to
    the program's questions about the phis, such as whether one requires grad.
    """
    results, answered = [[source.value for source in row] for row in rows], []
    for i, row in enumerate(rows):
        given = [*map(TracedBranch.answers, branches, row)]
        for question in (key for key in given[0] if key in given[-1]):
            answered.append((i, question))
            results.append([answers[question] for answers in given])
    regions = [Region((), x.ops, [row[i] for row in results]) for i, x in enumerate(branches)]
    values = build.emit(name, operands, [row[0].type for row in results], regions=regions)
    phis = [building.add(tracer, x, row, loops) for x, row in zip(values, rows, strict=False)]
    for (i, question), value in zip(answered, values[len(rows) :], strict=True):
        phis[i].answers[question] = value
    return values[: len(rows)]

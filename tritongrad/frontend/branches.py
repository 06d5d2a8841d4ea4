"""Capture of `cond` and `recompute`: regions that run at most once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend import agreement, modes
from tritongrad.frontend.agreement import BRANCHES, NUMBER
from tritongrad.frontend.containers import same_value
from tritongrad.frontend.memory import Scope, Storage
from tritongrad.frontend.phis import building
from tritongrad.frontend.phis.record import Loops, Source
from tritongrad.frontend.python_state import Snapshot, read_tree
from tritongrad.frontend.tracer import Site, Tracer, type_of
from tritongrad.ir import Op, Region, Value, build
from tritongrad.torch_internals import pytree


def call_body(tracer: Tracer, what: str, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the user's function for a region. It runs once here, however often the region will."""
    before = Snapshot([(what, fn)])
    args, kwargs = pytree.tree_map(lambda leaf: leaf, (args, kwargs))  # its own lists and dicts
    try:
        with before.recording(), modes.kept(tracer, what):
            result = tracer.callee(fn)(*args, **kwargs)
    except BaseException:
        before.undo_changes()
        raise
    before.refuse_changes(what)
    read_tree(result)
    return tracer.fakes(result)


def as_predicate(tracer: Tracer, pred: Any, owner: str) -> Tensor:
    agreement.check_predicate(pred, owner)
    if isinstance(pred, Tensor):
        return pred.reshape(()).to(torch.bool)
    return torch.full((), bool(pred))


def sharers(storage: Storage) -> set[Storage]:
    return {storage, *storage.maybe_same}


def may_alias(tracer: Tracer, result: Tensor, others: Sequence[Storage]) -> None:
    """Note that, run eagerly, `result` could share its memory with any of `others`."""
    storage = tracer.storage(result)
    if any(other.has_repeats for other in others):
        storage.note_repeats()
    for other in {x for first in others for x in sharers(first)} - {storage}:
        if other.scope.is_open:
            other.maybe_same.add(storage)
            if not other.is_read_only:
                storage.maybe_same.add(other)


def link_results(tracer: Tracer, results: Sequence[tuple[Tensor, Sequence[Storage]]]) -> None:
    """Each result may be any of its sources, and so any other result that shares a source."""
    earlier: dict[Storage, list[Storage]] = defaultdict(list)
    for result, sources in results:
        inner = {x for source in sources for x in sharers(source) if not x.scope.is_open}
        may_alias(tracer, result, [*sources, *(other for x in inner for other in earlier[x])])
        for source in inner:
            earlier[source].append(tracer.storage(result))


class Branch:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.scope = tracer, Scope(tracer.scope)
        self.ops: list[Op] = []

    def open(self) -> AbstractContextManager[Scope]:
        return self.tracer.region(self.ops, scope=self.scope)

    def close(self, result: Any) -> None:
        """Say what the branch returns, while it is open."""
        tracer = self.tracer
        self.result = tracer.fakes(result)
        tensors = [x for x in pytree.tree_leaves(self.result) if isinstance(x, Tensor)]
        self.sources = {id(x): building.passed_on(tracer, x) for x in tensors}

    def trace(self, what: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Branch:
        with self.open():
            self.close(call_body(self.tracer, what, fn, *args, **kwargs))
        return self

    def source(self, leaf: Any, like: Tensor) -> Source:
        if isinstance(leaf, Tensor):
            return self.sources[id(leaf)]
        with build.block(self.ops):
            return Source(build.constant(leaf, type_of(like)))

    def answers(self, source: Source) -> dict[str, Value]:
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
        Branch(tracer).trace("a branch", fn, operands, {}) for fn in (true_fn, false_fn)
    )
    others = agreement.matching_leaves(BRANCHES, first.result, second.result)
    pairs = list(zip(pytree.tree_leaves(first.result), others, strict=True))
    with tracer.paused():
        likes = [_stand_ins(a, b) for a, b in pairs]
    agreement.check_leaves(BRANCHES, first.result, [a for a, _ in likes], [b for _, b in likes])
    return _finish(tracer, "cond", [condition], [first, second], pairs, [a for a, _ in likes])


def join(
    tracer: Tracer, condition: Value, branches: Sequence[Branch], sites: frozenset[Site]
) -> list[Tensor]:
    """The `cond` of two branches that return lists of tensors, of the same types.

    Python would know the condition if the loops at `sites` were unrolled.
    """
    pairs = list(zip(*(branch.result for branch in branches), strict=True))
    likes = [b if a.device.type == "cpu" else a for a, b in pairs]
    return list(_finish(tracer, "cond", [condition], branches, pairs, likes, sites))


def recompute(tracer: Tracer, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    body = Branch(tracer).trace("a recomputed function", fn, args, kwargs)
    leaves = pytree.tree_leaves(body.result)
    return _finish(tracer, "recompute", [], [body], [(leaf,) for leaf in leaves], leaves)


def _stand_ins(a: Any, b: Any) -> tuple[Any, Any]:
    """A Python number stands for a 0-d tensor, unless both branches return that same number."""
    if isinstance(a, NUMBER) and isinstance(b, NUMBER) and not same_value(a, b):
        dtype = torch.float64 if isinstance(a + b, float) else torch.result_type(a, b)
        return torch.empty((), dtype=dtype), torch.empty((), dtype=dtype)
    if isinstance(a, Tensor) and isinstance(b, NUMBER):
        return a, torch.empty((), dtype=torch.result_type(a, b))
    if isinstance(a, NUMBER) and isinstance(b, Tensor):
        return _stand_ins(b, a)[::-1]
    return a, b


def _finish(
    tracer: Tracer,
    name: str,
    operands: list[Value],
    branches: Sequence[Branch],
    leaves: Sequence[Sequence[Any]],
    likes: list[Any],
    sites: frozenset[Site] = frozenset(),
) -> Any:
    """Emit the op. `leaves` has, for each result, what each branch returned."""
    # A tensor that every branch returns as it is stays that tensor.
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
    rows += [[Source(x.scope.after.get(s, s.value)) for x in branches] for s in written]
    values = _emit(tracer, name, operands, branches, rows, Loops(to_unroll=sites))
    for storage, value in zip(written, values[len(staged) :], strict=True):
        tracer.assign(storage, value)
    for branch in branches:
        tracer.obscure(branch.scope.obscured)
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
    branches: Sequence[Branch],
    rows: Sequence[Sequence[Source]],
    loops: Loops,
) -> Sequence[Value]:
    """The op, with a phi for each of `rows`, which holds a source from each branch."""
    results, answered = [[source.value for source in row] for row in rows], []
    for i, row in enumerate(rows):
        given = [*map(Branch.answers, branches, row)]
        for question in (key for key in given[0] if key in given[-1]):
            answered.append((i, question))
            results.append([answers[question] for answers in given])
    regions = [Region((), x.ops, [row[i] for row in results]) for i, x in enumerate(branches)]
    values = build.emit(name, operands, [row[0].type for row in results], regions=regions)
    phis = [building.add(tracer, x, row, loops) for x, row in zip(values, rows, strict=False)]
    for (i, question), value in zip(answered, values[len(rows) :], strict=True):
        phis[i].answers[question] = value
    return values[: len(rows)]

"""Captures `.backward()` and `.grad`, for the leaves that the call has made itself.

    Python                              as captured
    x = x.detach().requires_grad_()     x = x.detach().requires_grad_()
    energy(x).backward()                (g,) = torch.autograd.grad(energy(x), x)
    x = x - x.grad                      x = x - g

Which tensor a leaf's `.grad` holds is known while compiling, and adding to it is an ordinary write
in place. So each iteration of a loop must leave it as it found it, or not look at it. Where the
first does not, as when it finds None and leaves zeros, that one is peeled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.inner_gradients import autograd_calls, hidden_paths
from tritongrad.frontend.inner_gradients.leaves import is_made_leaf, open_scopes
from tritongrad.frontend.phis import questions
from tritongrad.frontend.trace.aliasing import Scope, before_unrecorded_writes
from tritongrad.frontend.trace.records import Backward, GradAccess
from tritongrad.frontend.trace.tracer import Tracer, type_of
from tritongrad.ir import Location, Op, build
from tritongrad.ir.analysis.derivatives import Request
from tritongrad.ir.nodes import walk

_REMEDY = "Use torch.autograd.grad, or do it outside."
_VARIES = "this tensor's .grad differs between iterations or branches"


def _is_own(tracer: Tracer, x: Tensor) -> bool:
    """Whether `x` is one tensor on every path, which the call has made a leaf."""
    is_one = tracer.is_visible(x) and not questions.phi_of(tracer, x)
    was_leaf = is_made_leaf(tracer, x) or any(x is y.leaf for y in tracer.autograd.assignments)
    return is_one and was_leaf and not tracer.storage(x).is_input


def _refuse(tracer: Tracer, what: str, is_final: bool, at: Location | None = None) -> NoReturn:
    """`is_final` says that no unrolling could help."""
    cause = f"{what} is not supported in a compiled function, except for a leaf that it has made"
    error = CaptureError(cause, _REMEDY, at)
    raise tracer.staging.note_unavoidable(error) if is_final else error


def _mark() -> Op:
    """An op that shows whether the present trace is the one that is kept."""
    op = build.size(0).op
    assert op
    return op


def _access(tracer: Tracer, x: Tensor, grad: Tensor | None, scope: Scope) -> GradAccess:
    sites = [*tracer.staging.loops][len(tracer.indices_around(x)) :]
    return GradAccess(x, grad, scope, _mark(), sites)


def _peel_or_refuse(tracer: Tracer, access: GradAccess) -> NoReturn:
    if sites := set(filter(tracer.decisions.may_peel, access.loops)):
        tracer.reconsider(tracer.decisions.peeling(sites, _VARIES))
    raise CaptureError(_VARIES, _REMEDY, access.mark.location)


def set_grad(tracer: Tracer, x: Tensor, grad: Tensor | None) -> None:
    if not _is_own(tracer, x):
        _refuse(tracer, "setting .grad", tracer.storage(x).is_input)
    if grad is not None and type_of(grad) != type_of(x):
        raise RuntimeError("attempting to assign a gradient of another size or dtype")
    tracer.autograd.assignments.append(_access(tracer, x, grad, tracer.scope))


def get_grad(tracer: Tracer, x: Tensor) -> Tensor | None:
    if not _is_own(tracer, x):
        _refuse(tracer, "reading .grad", tracer.storage(x).is_input)
    own = [access for access in tracer.autograd.assignments if access.leaf is x]
    last = max((i for i, access in enumerate(own) if access.scope.is_open), default=-1)
    grad, home = (own[last].grad, own[last].scope) if last >= 0 else (None, tracer.scope_of(x))
    if later := [access for access in own[last + 1 :] if access.grad is not grad]:
        kept = {op for scope in open_scopes(tracer) for op in walk(scope.ops)}
        if other := next((x for x in later if x.mark in kept and _is_last(x, own)), None):
            _peel_or_refuse(tracer, other)
    if loops := [scope for scope in open_scopes(tracer, home) if scope.index]:
        tracer.autograd.reads_in_loops.append(_access(tracer, x, grad, loops[-1]))
    return grad


def _is_last(access: GradAccess, others: Sequence[GradAccess]) -> bool:
    """Whether `access` is the last assignment that its region makes to its leaf."""
    same = (x for x in reversed(others) if x.leaf is access.leaf and x.scope is access.scope)
    return next(same) is access


def backward(
    tracer: Tracer,
    tensors: Any,
    grad_tensors: Any = None,
    create_graph: bool = False,
    inputs: Any = None,
    **options: Any,
) -> None:
    """`Tensor.backward` or `torch.autograd.backward`, as a function mode gets them."""
    outputs = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    ys = [tracer.alias(y).read() for y in outputs]
    if inputs:
        leaves = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        is_input = any(tracer.storage(x).is_input for x in leaves)
    else:
        reached = Request(ys, [], []).reached()
        own = {id(x): x for x in tracer.new_leaves if _is_own(tracer, x)}.values()
        leaves = [x for x in own if before_unrecorded_writes(tracer.alias(x).read()) in reached]
        is_input = any(x.param in reached and x.fake.requires_grad for x in tracer.inputs.values())
    if is_input or create_graph or not leaves or not all(_is_own(tracer, x) for x in leaves):
        _refuse(tracer, ".backward()", is_input or create_graph)
    if not inputs:
        ends = [before_unrecorded_writes(tracer.alias(x).read()) for x in leaves]
        tracer.autograd.backwards.append(Backward(ys, ends, _mark()))
    leaves = [*{id(x): x for x in leaves}.values()]
    seeds = options.get("gradient", grad_tensors)
    found = autograd_calls.grad(tracer, outputs, leaves, seeds, allow_unused=True)
    for x, new in zip(leaves, found, strict=True):
        if new is not None and (old := get_grad(tracer, x)) is not None:
            with torch.no_grad():
                old.add_(new)
        elif new is not None:
            set_grad(tracer, x, new)


def check(tracer: Tracer, returned: Sequence[Any]) -> None:
    """At the end of capture, refuse what only the finished trace shows."""
    record = tracer.autograd
    kept = set(walk(tracer.root.ops)) if record.assignments or record.backwards else set()
    assigned = [x for x in record.assignments if x.mark in kept and _is_last(x, record.assignments)]
    for read in (x for x in record.reads_in_loops if x.mark in kept):
        inner = (x for x in assigned if x.leaf is read.leaf and _is_within(x.scope, read.scope))
        if any(x.grad is not read.grad for x in inner):
            _peel_or_refuse(tracer, read)
    others = record.leaves | {x.param for x in tracer.inputs.values() if x.fake.requires_grad}
    for ys, ends, mark in (x for x in record.backwards if x.mark in kept):
        if others & hidden_paths.behind_but_not(tracer, ys, ends):
            _refuse(tracer, ".backward()", False, mark.location)
    tensors = [x for x in [*returned, *tracer.phis.appended] if isinstance(x, Tensor)]
    leaving = [y for x in (tensors if assigned else ()) for y in questions.origins(tracer, x)[0]]
    for access in assigned:
        if access.grad is not None and any(x is access.leaf for x in leaving):
            cause = "the function returns or collects a tensor that this line gives a .grad"
            raise CaptureError(cause, "Use its .detach() in its place.", access.mark.location)


def _is_within(scope: Scope | None, outer: Scope) -> bool:
    while scope and scope is not outer:
        scope = scope.parent
    return scope is outer

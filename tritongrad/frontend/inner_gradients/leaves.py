"""Captures `requires_grad_()` and `detach_()`, which change a tensor's history but not its memory.

    Python                  IR
    a = x * 2               %a = mul %x, 2
    x.requires_grad_()      %leaf = identity %x
    y = a * x               %y = mul %a, %leaf      a gradient by %leaf leaves out %a, as eagerly
    y.detach_()             %z = stop_gradient %y

The views that a tensor already has keep the history that they had.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.phis import history, questions
from tritongrad.frontend.trace.aliasing import Scope, Storage, unrecorded_write
from tritongrad.frontend.trace.tracer import Tracer, active
from tritongrad.ir import Op, Value, build
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.types import is_differentiable

_BEFORE = "Do it before the loop or branch, or make a new tensor with .detach()."


def set_requires_grad(tracer: Tracer, x: Tensor, requires_grad: bool = True) -> None:
    with tracer.paused():
        is_set, is_leaf = x.requires_grad, x.is_leaf
        if requires_grad and not is_differentiable(x.dtype):
            x.requires_grad_()  # raises torch's error
    if requires_grad and any(x is late for late, _ in tracer.autograd.late_leaves):
        _require_grad(tracer, x, is_set=False)
    elif requires_grad and not (is_set and is_leaf):
        _require_grad(tracer, x, is_set)
    elif is_set and not requires_grad:
        if not is_leaf and not _may_be_leaf(tracer, x):
            with tracer.paused():
                x.requires_grad_(False)  # raises torch's error
        detach(tracer, x, may_be_view=True)


def variable(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for `torch.autograd.Variable`, whose native code sets `requires_grad` unseen."""
    made = cls(*args, **kwargs)  # for its errors and warnings
    if not made.requires_grad:
        return made
    data = args[0] if args else kwargs.get("data")
    return (torch.empty(0) if data is None else data).detach().requires_grad_()


def parameter(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for `nn.Parameter`. Only of a fake does it make its leaf by calls that are seen."""
    args, kwargs = active().fakes((args, kwargs))
    return cls(*args, **kwargs)


def _may_be_leaf(tracer: Tracer, x: Tensor) -> bool:
    """Whether eager's tensor may be a leaf, although its fake is not."""
    return tracer.tracks_all or history.may_lack_history(tracer, x) or is_made_leaf(tracer, x)


def is_made_leaf(tracer: Tracer, x: Tensor) -> bool:
    """Whether the call has made `x` require grad."""
    return any(x is leaf for leaf in tracer.new_leaves)


def _require_grad(tracer: Tracer, x: Tensor, is_set: bool) -> None:
    """`is_set` is what the fake says. One that comes from a phi says True whenever it might be."""
    if is_set and (is_made_leaf(tracer, x) or not history.may_lack_history(tracer, x)):
        return
    is_new = not is_set and not questions.phi_of(tracer, x)
    if not is_new and _is_used(open_scopes(tracer), [tracer.alias(x).read()]):
        answer = is_set and history.requires_grad(tracer, x)
        if not isinstance(answer, bool):
            what = "whether this tensor requires a gradient already"
            phis = history.deciding_phis(tracer, x)
            questions.peel_or_refuse(tracer, phis, what, "Call .detach() on it first.")
        if answer:
            return
        is_new = True
    # Otherwise the value stays, and `hidden_paths` looks after any other names that it may have.
    if not is_new or _may_mark_early(tracer, x):
        note_leaf(tracer, x, is_new)
    with tracer.paused():
        x.requires_grad_()


def _may_mark_early(tracer: Tracer, x: Tensor) -> bool:
    """Whether `x` may as well require grad from before the open regions that it is older than.

    A loop's first trace runs on the tensors from before the loop, and is thrown away if the body
    assigns to their variables. So the refusal for a No waits until the trace is known to be kept.
    """
    storage, scopes = tracer.storage(x), [*open_scopes(tracer, tracer.scope_of(x))]
    earlier = [scope.before[storage] for scope in scopes if storage in scope.before]
    is_used = _is_used(scopes, [tracer.alias(x).read(), storage.value, *earlier])
    if storage.is_input and (is_used or earlier or tracer.staging.conditions):
        raise CaptureError("a loop or branch makes an input require grad", _BEFORE)
    if is_used:
        tracer.autograd.late_leaves.append((x, build.identity(storage.value)))
    return not is_used


def refuse_late_leaves(tracer: Tracer) -> None:
    """At the end of capture: see `_may_mark_early`."""
    marks = {mark.op for _, mark in tracer.autograd.late_leaves}
    if op := next((op for op in walk(tracer.root.ops if marks else ()) if op in marks), None):
        cause = "a loop or branch uses this tensor, and then makes it require grad"
        raise CaptureError(cause, _BEFORE, op.location)


def note_leaf(tracer: Tracer, x: Tensor, is_new: bool = True) -> None:
    """From now on `x` requires grad. If it `is_new`, its earlier uses have no history."""
    home, inner = tracer.scope_of(x), tracer.scope
    is_written = any(tracer.storage(x) in scope.before for scope in open_scopes(tracer, home))
    if is_new and not is_written:
        tracer.scope = home
        try:
            with build.block(home.ops):
                _renew(tracer, x)
        finally:
            tracer.scope = inner
    value = tracer.alias(x).read()
    tracer.without_history.discard(value)
    tracer.new_leaves.append(x)
    if not tracer.storage(x).is_input:
        tracer.autograd.leaves.add(value)


def open_scopes(tracer: Tracer, until: Scope | None = None) -> Iterator[Scope]:
    scope: Scope | None = tracer.scope
    while scope and scope is not until:
        yield scope
        scope = scope.parent


def _is_used(scopes: Iterable[Scope], values: Collection[Value]) -> bool:
    """Whether an op has read one of `values` in a way that a gradient could follow back."""
    ops = (op for scope in scopes for op in walk(scope.ops))
    return any(source in values for op in ops for source, _ in gradient_edges(op))


def _renew(tracer: Tracer, x: Tensor) -> None:
    """Give `x` a value that nothing has read yet."""
    storage = tracer.storage(x)
    if not tracer.is_base(x):
        tracer.bind_detached(x, x)
        tracer.bind_view(x, x, tracer.alias(x).read())
    elif storage.is_input:
        _replace_value(tracer, storage, _new_parameter(tracer, x))
    else:
        _replace_value(tracer, storage, build.identity(storage.value))


def _new_parameter(tracer: Tracer, x: Tensor) -> Value:
    """The value of the input `x` as a leaf. What was computed from it so far has no gradient."""
    key = id(tracer.original(x))
    traced, storage = tracer.inputs[key], tracer.storage(x)
    if (param := tracer.autograd.detached_inputs.pop(key, None)) is None:
        param = Value(traced.param.type, traced.param.name)
        tracer.root.ops.insert(0, Op("stop_gradient", [param], [traced.param], {}))
        tracer.inputs[key] = traced._replace(param=param)
    elif not traced.real.is_leaf:
        cause = "the function detaches an input in place, and then makes it a leaf"
        raise CaptureError(cause, "Write x = x.detach().requires_grad_().")
    storage.is_read_only = True
    return unrecorded_write(param, storage.value) if storage.is_written else param


def _replace_value(tracer: Tracer, storage: Storage, value: Value) -> None:
    _set_views_aside(tracer, storage)
    tracer.saved.note_same_memory(storage.value, value)
    storage.value = value


def _set_views_aside(tracer: Tracer, storage: Storage) -> None:
    """Move the views of `storage` to other storages of the same memory, which keep its history."""
    views = [x for x in tracer.tensors() if tracer.storage(x) is storage and not tracer.is_base(x)]
    kept: dict[Scope, Storage] = {}
    for alias in map(tracer.alias, filter(tracer.is_visible, views)):
        if any(storage in scope.before for scope in open_scopes(tracer, alias.scope)):
            raise CaptureError("a loop or branch detaches a tensor that has a view", _BEFORE)
        if alias.scope not in kept:
            family = storage.detached_aliases = storage.detached_aliases or [storage]
            copy = replace(storage, scope=alias.scope, may_alias=set(), is_input=False)
            family.append(kept.setdefault(alias.scope, copy))
        alias.storage = kept[alias.scope]


def detach(tracer: Tracer, x: Tensor, may_be_view: bool = False) -> None:
    storage, is_local = tracer.storage(x), tracer.is_made_here(x)
    with tracer.paused():
        is_set, is_leaf = x.requires_grad, x.is_leaf
        if not may_be_view and not tracer.is_base(x):
            x.detach_()  # raises torch's error
    if not is_set:
        return
    is_hidden = bool(tracer.staging.conditions) if is_leaf else not torch.is_grad_enabled()
    if not is_local and (storage.is_input or is_hidden or not tracer.is_base(x)):
        raise CaptureError("a loop or branch detaches a tensor from outside it in place", _BEFORE)
    if not tracer.is_base(x):
        tracer.bind_detached(x, x)
    elif storage.is_input:
        _detach_input(tracer, x)
    elif is_local and not storage.may_alias and storage not in tracer.phis.by_storage:
        _replace_value(tracer, storage, build.stop_gradient(storage.value))
    else:  # Other names may see it, exactly as they would see a write.
        _set_views_aside(tracer, storage)
        tracer.saved.note_same_memory(storage.value, value := build.stop_gradient(storage.value))
        tracer.assign(storage, value)
    if is_local or is_leaf:  # any other fake may say True when in doubt
        tracer.new_leaves[:] = [y for y in tracer.new_leaves if y is not x or storage.is_input]
        with tracer.paused():
            x.requires_grad_(False) if is_leaf else x.detach_()


def set_data(tracer: Tracer, x: Tensor, data: Tensor) -> None:
    """`x.data += y` ends by giving `x` the memory that it has already."""
    is_same = tracer.storage(data) in tracer.storage(x).detached_aliases
    if not (is_same and tracer.is_base(x) and tracer.is_base(data)):
        cause = "setting .data gives a tensor other memory, which compiled code cannot do"
        raise CaptureError(cause, "Write in place, with .data.copy_(value).")


def _detach_input(tracer: Tracer, x: Tensor) -> None:
    key, storage = id(tracer.original(x)), tracer.storage(x)
    if tracer.tracks_all:
        cause = "under torch.func, the function detaches an input in place"
        raise CaptureError(cause, "Write x = x.detach().")
    tracer.autograd.detached_inputs[key] = tracer.inputs[key].param
    _replace_value(tracer, storage, build.stop_gradient(storage.value))
    storage.is_read_only = False

"""Answers questions about a real tensor that its fake cannot, and adds a guard for each.

    x.is_pinned()       the real tensor answers, and the guard asks it again
    x[0].is_pinned()    the fake answers if `x` is not pinned, and otherwise it is refused
    x._version          is refused

Only the user's questions come here. Torch asks such things only to choose a fast path.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes, torch_tensors
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.phis import questions
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, recording_snapshots
from tritongrad.frontend.trace.tracer import Tracer

_REMEDY = "Ask outside the function, and pass the answer in."
_METHODS = (
    *("is_conj", "is_neg", "is_shared", "is_pinned", "is_inference", "storage_offset"),
    torch_tensors.IS_VIEW_METHOD,
)
_ATTRIBUTES = ("retains_grad", "output_nr")
# These reveal addresses and autograd's bookkeeping, which differ in compiled code.
_REFUSED = ("is_set_to", "const_data_ptr", *torch_tensors.TENSOR_BOOKKEEPING)


def _by_function(*names: str) -> dict[Any, str]:
    """Map what a function mode receives, a function or an attribute's getter, to its name."""
    members = [(getattr(owner, name, None), name) for owner in (Tensor, torch) for name in names]
    return {x if callable(x) else x.__get__: name for x, name in members if x}


_QUESTIONS = _by_function(*_METHODS, *_ATTRIBUTES, *_REFUSED)


def is_asked(func: Any) -> bool:
    is_python = func is Tensor.is_shared  # so the nearest frame is torch's
    return func in _QUESTIONS and questions.is_asked_by_user(through_torch=is_python)


def answer(tracer: Tracer, func: Any, x: Tensor) -> Any:
    """What `func(x)` gives eagerly, or NotImplemented if the fake of `x` may answer."""
    name = _QUESTIONS[func]
    if name in _REFUSED:
        raise CaptureError(f"compiled code cannot tell a tensor's `{name}`", _REMEDY)
    getter = func if name in _METHODS else attrgetter(name)
    x = tracer.original(x)
    if not tracer.is_traced(x):
        return _guarded(getter, x, name)
    storage = tracer.storage(x)
    storages = storage.detached_aliases or [storage]
    if phis := [tracer.phis.by_storage[s] for s in storages if s in tracer.phis.by_storage]:
        cause = f"this tensor's `{name}` may differ between iterations or branches"
        refuse(cause, _REMEDY, questions.to_unroll(phis))
    is_row = any(op.name == "gather" for op in tracer.alias(x).chain)
    if is_row and name == "storage_offset":
        cause = "this tensor's `storage_offset` depends on an index that is known only at run time"
        raise CaptureError(cause, _REMEDY)
    for real, fake, _param in list(tracer.inputs.values()):
        if tracer.storage(fake) in storages and _guarded(getter, real, name):
            raise CaptureError(f"compiled code cannot tell `{name}` of this view", _REMEDY)
    return NotImplemented


def _guarded(getter: Callable[[Tensor], Any], real: Tensor, name: str) -> Any:
    with torch_modes.without_modes(), torch_modes.without_overrides():
        result = getter(real)
    label = recording_snapshots()[0].label_of(real) if recording_snapshots() else None
    read(Reads.call, getter, (real,), result, f"{label}.{name}")
    return result

"""The strides of a phi, and of what is computed from it.

A phi takes the strides of a source. If another source has other strides, that shows in four ways:
the program reads them, a `view` fails, it asks whether `contiguous` gave the same tensor, or it
writes to one side of a `reshape` that copies in one layout and not in the other.

    flat = h.reshape(-1)    # a copy on the iterations where h is transposed
    flat[0] = 0
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.memory import Storage
from tritongrad.frontend.phis import questions
from tritongrad.frontend.phis.record import Phi
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Op, Value

_READS = {Tensor.stride, Tensor.is_contiguous, Tensor.dim_order, Tensor.storage_offset}
_VIEWS = {Tensor.view, Tensor.view_as}
_MAY_COPY = {
    *(Tensor.contiguous, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel),
    *(torch.reshape, torch.flatten, torch.ravel),
}
FUNCTIONS = _READS | _VIEWS | _MAY_COPY


def strides_of(tracer: Tracer, x: Tensor) -> tuple[Any, ...] | None:
    """The strides for a phi that is to look like `x`, or None for contiguous ones."""
    steps = _steps(tracer, x)
    return None if steps is None or 0 in steps else x.stride()


def agree(tracer: Tracer, tensors: Iterable[Tensor]) -> bool:
    return len({_steps(tracer, x) for x in tensors}) < 2


def _steps(tracer: Tracer, x: Tensor) -> tuple[int, ...] | None:
    """The strides that matter, in this call, or None if `x` is contiguous. It adds no guard."""
    sizes = [tracer.sizes.example(size) for size in x.shape]
    steps, expected, is_contiguous = [], 1, True
    for size, stride in zip(sizes[::-1], x.stride()[::-1], strict=True):
        if size != 1:
            steps.append(tracer.sizes.example(stride))
            is_contiguous &= steps[-1] == expected
            expected *= size
    return None if is_contiguous or 0 in sizes else tuple(steps[::-1])


def _order(tracer: Tracer, x: Tensor) -> tuple[int, ...] | None:
    """The order of its axes in memory, if that is unusual. Elementwise ops pass it on."""
    steps = _steps(tracer, x) or ()
    moving = [step for step in steps if step]
    if moving == sorted(moving, reverse=True):
        return None
    return tuple(sorted(range(len(steps)), key=steps.__getitem__))


def note(tracer: Tracer, func: Any, x: Tensor, result: Any) -> None:
    """`func`, one of `FUNCTIONS`, was called on `x`."""
    if func in _READS and not questions.is_asked_by_user():
        return
    storage = tracer.storage(x)
    sides = {storage, tracer.storage(result)} if func in _MAY_COPY else set()
    check = functools.partial(_check, tracer, func, x, storage.value, sides)
    questions.ask_later(tracer, check)


def _check(tracer: Tracer, func: Any, x: Tensor, value: Value, sides: set[Storage]) -> None:
    storage = tracer.storage(x)
    is_written = any(y.is_written for side in sides for y in (side, *side.maybe_same))
    if func in _VIEWS:
        # It raises or it is right, so it is worth a peeled iteration but not a refusal.
        phis = _with_other_strides(tracer, storage)
        unusual = (phi for phi in phis if not phi.is_open and _ends_unusual(tracer, phi))
        questions.peel(tracer, unusual, "the layout of a tensor that is viewed changes")
        return
    # It gives the very tensor back in some layouts.
    is_compared = func is Tensor.contiguous and sides <= tracer.phis.compared
    if func not in _READS and not is_written and not is_compared:
        return
    questions.refuse_of_item(tracer, x, "layout", functools.partial(_may_be_unusual, tracer))
    if phis := _with_other_strides(tracer, storage) | _with_other_order(tracer, value):
        remedy = "Make it contiguous on every path, or clone it before writing to it."
        questions.unsettled(tracer, phis, "this tensor's layout in memory", remedy)


def _may_be_unusual(tracer: Tracer, x: Tensor) -> bool:
    return _steps(tracer, x) is not None or bool(_with_other_strides(tracer, tracer.storage(x)))


def _tensors(phi: Phi) -> list[Tensor]:
    return [x for x in (phi.tensor, *(source.tensor for source in phi.sources)) if x is not None]


def _ends_unusual(tracer: Tracer, phi: Phi) -> bool:
    return _steps(tracer, _tensors(phi)[-1]) is not None


def _with_other_strides(tracer: Tracer, storage: Storage) -> set[Phi]:
    """The phis whose memory `storage` may be, and whose sources differ in their strides."""
    found, pending = set[Phi](), [storage]
    while pending:
        if (phi := tracer.phis.by_storage.get(pending.pop())) and phi not in found:
            found.add(phi)
            pending += map(tracer.storage, _tensors(phi))
    return {phi for phi in found if not agree(tracer, _tensors(phi))}


def _with_other_order(tracer: Tracer, value: Value) -> set[Phi]:
    """The phis that `value` takes its order from, and whose sources differ in that."""
    found, pending = set[Phi](), [value]
    while pending:
        for x in questions.nearest(tracer, pending.pop(), _ordering_operands):
            if (phi := tracer.phis.by_value.get(x)) and phi not in found:
                found.add(phi)
                pending += (source.value for source in phi.sources)
    return {phi for phi in found if len({_order(tracer, x) for x in _tensors(phi)}) > 1}


def _ordering_operands(op: Op) -> Iterable[Value]:
    return () if op.name == "dot" else (x for x in op.operands if x.type.rank > 1)

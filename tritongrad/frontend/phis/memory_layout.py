"""Answers questions about the strides of a phi, and of tensors that are computed from it.

A phi's fake tensor has one set of strides. If its sources have different ones, the program can
notice in four ways: it reads the strides, a `view` fails, it asks whether `contiguous` returned the
same tensor, or it writes to one side of a `reshape` that is a view in one layout and a copy in
another.

    flat = h.reshape(-1)    # a copy on the iterations where h is transposed
    flat[0] = 0             # so this changes h only on the others
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.phis import questions
from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.phi_record import Phi
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Op, Value

_READS = {Tensor.stride, Tensor.is_contiguous, Tensor.dim_order, Tensor.storage_offset}
_VIEWS = {Tensor.view, Tensor.view_as}
_MAY_COPY = {
    *(Tensor.contiguous, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel),
    *(torch.reshape, torch.flatten, torch.ravel),
}
FUNCTIONS = _READS | _VIEWS | _MAY_COPY


def strides_of(tracer: Tracer, x: Tensor) -> tuple[Any, ...] | None:
    """The strides for a phi that should look like `x`, or None to make it contiguous."""
    strides = _example_strides(tracer, x)
    return None if strides is None or 0 in strides else x.stride()


def agree(tracer: Tracer, tensors: Iterable[Tensor]) -> bool:
    """Whether all of `tensors` have the same layout in this call."""
    return len({_example_strides(tracer, x) for x in tensors}) < 2


def _example_strides(tracer: Tracer, x: Tensor) -> tuple[int, ...] | None:
    """This call's strides of `x`, without axes of size 1, or None if `x` is contiguous.

    It adds no guard.
    """
    sizes = [tracer.sizes.example(size) for size in x.shape]
    strides, expected, is_contiguous = [], 1, True
    for size, stride in zip(sizes[::-1], x.stride()[::-1], strict=True):
        if size != 1:
            strides.append(tracer.sizes.example(stride))
            is_contiguous &= strides[-1] == expected
            expected *= size
    return None if is_contiguous or 0 in sizes else tuple(strides[::-1])


def _order(tracer: Tracer, x: Tensor) -> tuple[int, ...] | None:
    """The order of the axes of `x` in memory, or None if it is the usual one.

    Elementwise ops give their result the order of their operands.
    """
    strides = _example_strides(tracer, x) or ()
    nonzero = [stride for stride in strides if stride]
    if nonzero == sorted(nonzero, reverse=True):
        return None
    return tuple(sorted(range(len(strides)), key=strides.__getitem__))


def note(tracer: Tracer, func: Any, x: Tensor, result: Any) -> None:
    """Record that `func`, one of `FUNCTIONS`, was called on `x`, to check at the end of capture."""
    if func in _READS and not questions.is_asked_by_user():
        return
    storage = tracer.storage(x)
    sides = {storage, tracer.storage(result)} if func in _MAY_COPY else set()
    check = functools.partial(_check, tracer, func, x, storage.value, sides)
    questions.ask_later(tracer, check)


def _check(tracer: Tracer, func: Any, x: Tensor, value: Value, sides: set[Storage]) -> None:
    """Peel or refuse, if the outcome of the call could differ between the sources of a phi.

    `sides` are the storages of the operand and the result, if the call may have copied.
    """
    storage = tracer.storage(x)
    is_written = any(y.is_written for side in sides for y in (side, *side.may_alias))
    if func in _VIEWS:
        # A `view` either raises or gives the right values. So peel if that may help, but never
        # refuse.
        phis = _with_other_strides(tracer, storage)
        noncontiguous = (
            phi for phi in phis if not phi.is_open and _ends_noncontiguous(tracer, phi)
        )
        questions.peel(
            tracer, noncontiguous, "a tensor that is passed to `view` changes its layout"
        )
        return
    # `contiguous` returns the same tensor in some layouts, which `is` would show.
    is_compared = func is Tensor.contiguous and sides <= tracer.phis.compared
    if func not in _READS and not is_written and not is_compared:
        return
    questions.refuse_of_item(tracer, x, "layout", functools.partial(_may_be_noncontiguous, tracer))
    if phis := _with_other_strides(tracer, storage) | _with_other_order(tracer, value):
        remedy = "Make it contiguous on every path, or clone it before writing to it."
        questions.peel_or_refuse(tracer, phis, "this tensor's layout in memory", remedy)


def _may_be_noncontiguous(tracer: Tracer, x: Tensor) -> bool:
    return _example_strides(tracer, x) is not None or bool(
        _with_other_strides(tracer, tracer.storage(x))
    )


def _tensors(phi: Phi) -> list[Tensor]:
    return [x for x in (phi.tensor, *(source.tensor for source in phi.sources)) if x is not None]


def _ends_noncontiguous(tracer: Tracer, phi: Phi) -> bool:
    """Whether the last source of `phi`, such as a carry's next value, is not contiguous."""
    return _example_strides(tracer, _tensors(phi)[-1]) is not None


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

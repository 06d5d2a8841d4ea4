"""The Python attributes of a phi, and its class. They are those of the tensor that it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.containers import EMPTY, PLAIN, same_value
from tritongrad.frontend.phis import identity, narrow, questions
from tritongrad.frontend.staging.numbers import refuse
from tritongrad.frontend.tracer import Site, Tracer, active, current
from tritongrad.torch_internals import FakeTensor

_REMEDY = "Keep it in a variable of its own, beside the tensor."


class PhiTensor(FakeTensor):
    """The class of a phi's fake tensor, which notices what torch's modes are not told of."""

    def __getattr__(self, name: str) -> Any:
        if (tracer := _asking()) and (value := attribute(tracer, self, name)) is not EMPTY:
            return value
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(Tensor, name) and (tracer := _asking()):
            _refuse_shared_write(tracer, self, name)
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        if tracer := _asking():
            identity.refuse_as_key(tracer, self)
        return id(self)


def _asking() -> Tracer | None:
    return current() if questions.is_asked_by_user() else None


def attribute(tracer: Tracer, x: Tensor, name: str) -> Any:
    """An attribute that was set on a tensor, or EMPTY."""

    def read(tensor: Tensor) -> Any:
        return vars(tracer.original(tensor)).get(name, EMPTY)

    def ask() -> Any:
        found, phis = questions.origins(tracer, x, lambda tensor: name in vars(tensor))
        for item in found:
            refuse_of_items(tracer, {name}, tracer.phis.items.get(id(item)))
        first, *others = [*map(read, found)] or [EMPTY]
        is_plain = first is EMPTY or isinstance(first, PLAIN)
        is_same = all(y is first or (is_plain and same_value(first, y)) for y in others)
        # Any other object that a body makes is a new one on each iteration.
        if not is_same or not (is_plain or not all(map(tracer.indices_around, found))):
            questions.unsettled(tracer, phis, f"the tensor's attribute `{name}`", _REMEDY)
        questions.assume(tracer, phis, ask)
        return first

    return ask()


def names(tracer: Tracer, x: Tensor) -> set[str]:
    """Of the attributes that the function has set on whichever tensor `x` is."""
    found, phis = questions.origins(tracer, x)
    tensors = [*found, *(phi.tensor for phi in phis)]
    keys = {key for y in tensors if isinstance(y, FakeTensor) for key in vars(y)}
    return keys - _torchs_own()


@functools.cache
def _torchs_own() -> set[str]:
    with active().paused():
        return {*vars(torch.empty(0)), "_is_param"}


def note_item(tracer: Tracer, item: Tensor, sites: frozenset[Site]) -> None:
    """`item` was taken from a list that the loops at `sites` appended to."""
    item.__class__ = PhiTensor
    tracer.phis.items[id(item)] = sites


def note_appended(tracer: Tracer, x: Tensor) -> None:
    def note() -> None:
        tracer.phis.of_items |= names(tracer, x)

    note()
    tracer.phis.appended.append(tracer.fake(x))
    questions.assume(tracer, questions.origins(tracer, x)[1], note)


def refuse_of_items(tracer: Tracer, wanted: set[str] | None, sites: frozenset[Site] | None) -> None:
    """A loop's list holds only its items' values. With no `wanted`, any attribute counts."""

    def check() -> None:
        lost = tracer.phis.of_items if wanted is None else tracer.phis.of_items & wanted
        if lost and sites is not None:
            cause = f"the items of a loop's list lose their attribute `{min(lost)}`"
            refuse(cause, _REMEDY, sites, tracer.pinned_location)

    check()
    questions.ask_later(tracer, check)


def _refuse_shared_write(tracer: Tracer, x: Tensor, name: str) -> None:
    found, phis = questions.origins(tracer, x)
    if questions.may_have_another_name(tracer, found, phis):
        cause = f"`{name}` is set on a tensor, but which one depends on a loop or a branch"
        refuse(cause, _REMEDY, questions.to_unroll(phis))


def by_class(tracer: Tracer, x: Tensor, test: Callable[[Any], Any]) -> Any:
    """`test(x)`, where that tells a number, a tensor and a parameter apart."""
    decided = narrow.tested(tracer, x, test)
    found, phis = questions.origins(tracer, x)
    first, *others = [test(tracer.original(origin)) for origin in found or [x]]
    if any(other != first for other in others):
        questions.unsettled(tracer, phis, "this tensor's class", "Test it before the loop.")
    if decided is None:
        questions.assume(tracer, phis, functools.partial(by_class, tracer, x, test))
    return first if decided is None else decided

"""The Python attributes and the class of a phi, which must be those of the tensor that it is.

w.scale = 2.0
h = w
for x in xs:
    y = h.scale * x         found on `w`, if the loop's next `h` has the same attribute
    h.seen = True           refused: eager would set it on `w` too, but only the first time
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_fakes import PARAMETER_MARK, FakeTensor
from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.phis import broadcasts, identity, questions
from tritongrad.frontend.state.contents import EMPTY, PLAIN, same_value
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import Tracer, active, current

_REMEDY = "Keep the value in a separate variable, and not on the tensor."


class PhiTensor(FakeTensor):
    """The class of a phi's fake. It sees attribute access and hashing, which no mode does."""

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
    """The current tracer, if it is the user's code that is asking."""
    return current() if questions.is_asked_by_user() else None


def attribute(tracer: Tracer, x: Tensor, name: str) -> Any:
    """The attribute `name` of whichever tensor `x` is, or EMPTY if it has none."""

    def read(tensor: Tensor) -> Any:
        return vars(tracer.original(tensor)).get(name, EMPTY)

    def ask() -> Any:
        found, phis = questions.origins(tracer, x, lambda tensor: name in vars(tensor))
        for item in found:
            refuse_of_items(tracer, {name}, tracer.phis.items.get(id(item)))
        first, *others = [*map(read, found)] or [EMPTY]
        is_plain = first is EMPTY or isinstance(first, PLAIN)
        is_same = all(y is first or (is_plain and same_value(first, y)) for y in others)
        # A mutable attribute of a tensor that a loop's body makes is a new object on each
        # iteration.
        if not is_same or not (is_plain or not all(map(tracer.indices_around, found))):
            questions.peel_or_refuse(tracer, phis, f"the tensor's attribute `{name}`", _REMEDY)
        questions.assume(tracer, phis, ask)
        return first

    return ask()


def names(tracer: Tracer, x: Tensor) -> set[str]:
    """The names of the attributes that the program has set on any tensor that `x` may be."""
    found, phis = questions.origins(tracer, x)
    tensors = [*found, *(phi.tensor for phi in phis)]
    keys = {key for y in tensors if isinstance(y, FakeTensor) for key in vars(y)}
    return keys - _torchs_own()


@functools.cache
def _torchs_own() -> set[str]:
    """The attributes that torch itself sets on a fake tensor."""
    with active().paused():
        return {*vars(torch.empty(0)), PARAMETER_MARK}


def note_item(tracer: Tracer, item: Tensor, sites: frozenset[LoopSite]) -> None:
    """Record that `item` was taken from a list that the loops at `sites` appended to."""
    item.__class__ = PhiTensor
    tracer.phis.items[id(item)] = sites


def note_appended(tracer: Tracer, x: Tensor) -> None:
    """Record that a compiled loop or branch appends `x` to a list, which drops its attributes."""

    def note() -> None:
        tracer.phis.item_attributes |= names(tracer, x)

    note()
    tracer.phis.appended.append(tracer.fake(x))
    questions.assume(tracer, questions.origins(tracer, x)[1], note)


def refuse_of_items(
    tracer: Tracer, wanted: set[str] | None, sites: frozenset[LoopSite] | None
) -> None:
    """Refuse if any item appended to a compiled loop's list had one of the attributes `wanted`.

    Such a list keeps only its items' values. If `wanted` is None, any attribute counts. If `sites`
    is None, the tensor is not from such a list.
    """

    def check() -> None:
        lost = (
            tracer.phis.item_attributes if wanted is None else tracer.phis.item_attributes & wanted
        )
        if lost and sites is not None:
            cause = f"tensors lose their attribute `{min(lost)}` when a compiled loop collects them"
            refuse(cause, _REMEDY, sites, tracer.pinned_location)

    check()
    questions.ask_later(tracer, check)


def _refuse_shared_write(tracer: Tracer, x: Tensor, name: str) -> None:
    """Refuse to set an attribute on a phi, if eager would also show it under another name."""
    found, phis = questions.origins(tracer, x)
    if questions.may_have_another_name(tracer, found, phis):
        cause = f"`{name}` is set on a tensor, but which one depends on a loop or a branch"
        refuse(cause, _REMEDY, questions.to_unroll(phis))


def by_class(tracer: Tracer, x: Tensor, test: Callable[[Any], Any]) -> Any:
    """`test(x)`, for a test such as `type` that tells a number, a tensor and a parameter apart."""
    decided = broadcasts.tested(tracer, x, test)
    found, phis = questions.origins(tracer, x)
    first, *others = [test(tracer.original(origin)) for origin in found or [x]]
    if any(other != first for other in others):
        questions.peel_or_refuse(tracer, phis, "this tensor's class", "Test it before the loop.")
    if decided is None:
        questions.assume(tracer, phis, functools.partial(by_class, tracer, x, test))
    return first if decided is None else decided

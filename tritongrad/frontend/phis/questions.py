"""What every question about a phi needs: where it comes from, and what to do if that differs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import NoReturn

from torch import Tensor

from tritongrad import source
from tritongrad.frontend.phis.record import Phi
from tritongrad.frontend.staging.numbers import refuse
from tritongrad.frontend.tracer import Site, Tracer
from tritongrad.ir import Op, Value

# These pass on what the program asks, and ask nothing for themselves.
_RELAYS = (
    *("tritongrad.frontend.phis.", "tritongrad.frontend.interception", "torch.overrides"),
    *(f"tritongrad.frontend.staging.{name}" for name in ("attributes", "builtins", "calls")),
    *(f"tritongrad.frontend.staging.{name}" for name in ("known_calls", "natives", "unseen")),
    *("tritongrad.frontend.staging.operators", "tritongrad.frontend.tensor_facts"),
)


def is_asked_by_user(through_torch: bool = False) -> bool:
    """Whether the user's code asks this, and not ours. Torch asks only to choose a fast path."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith(_RELAYS) and not (through_torch and module.startswith("torch.")):
            return not source.is_library(module)
        frame = frame.f_back
    return False


def phi_of(tracer: Tracer, x: Tensor) -> Phi | None:
    """The phi that `x` itself is. A view of one is a tensor of its own."""
    phi = tracer.phis.by_storage.get(tracer.storage(x)) if tracer.is_traced(x) else None
    return phi if phi and phi.tensor is x else None


def origins(
    tracer: Tracer, x: Tensor, stops: Callable[[Tensor], bool] = lambda _: False
) -> tuple[list[Tensor], set[Phi]]:
    """The tensors that `x` may be, and the phis on the way to them."""
    found, passed, pending = {}, set[Phi](), [x]
    while pending:
        tensor = pending.pop()
        phi = None if stops(tensor) else phi_of(tracer, tensor)
        if phi is None:
            found[id(tensor)] = tensor
        elif phi not in passed:
            passed.add(phi)
            pending += (source.tensor for source in phi.sources if source.tensor is not None)
    return list(found.values()), passed


def may_have_another_name(tracer: Tracer, found: list[Tensor], phis: set[Phi]) -> bool:
    """Given a phi's `origins`: whether the program can reach its tensor in another way."""
    return bool(phis) and (any(phi.is_open for phi in phis) or any(map(tracer.is_visible, found)))


def nearest(tracer: Tracer, value: Value, follows: Callable[[Op], Iterable[Value]]) -> set[Value]:
    """`value` and what it is computed from, back to the nearest phis."""
    found, pending = {value}, [value]
    while pending:
        value = pending.pop()
        if value.op and value not in tracer.phis.by_value:
            pending += (new := set(follows(value.op)) - found)
            found |= new
    return found


def ask_later(tracer: Tracer, question: Callable[[], object]) -> None:
    tracer.phis.to_ask_again.append((question, tracer.pinned_location or source.caller()))


def assume(tracer: Tracer, phis: Iterable[Phi], question: Callable[[], object]) -> None:
    """An answer that went by the start of a carry holds only if later iterations agree."""
    if any(phi.is_open for phi in phis):
        ask_later(tracer, question)


def ask_again(tracer: Tracer) -> None:
    """At the end of capture, when every phi has all its sources."""
    try:
        for question, location in list(tracer.phis.to_ask_again):
            tracer.pinned_location = location
            question()
    finally:
        tracer.pinned_location = None


def track(tracer: Tracer, question: str) -> None:
    """Start over with the answers carried at run time, unless they are already."""
    if question not in tracer.decisions.tracked:
        tracer.reconsider(tracer.decisions.tracking(question))


def rely_on_answers(tracer: Tracer, question: str, fail: Callable[[], NoReturn]) -> None:
    """A carry may turn out to be given a tensor that has no run-time answer."""
    ask_later(tracer, lambda: question in tracer.phis.unanswered and fail())


def peel(tracer: Tracer, phis: Iterable[Phi], cause: str) -> None:
    """Start over with more iterations peeled, unless there have been enough."""
    decisions = tracer.decisions
    if sites := {site for phi in phis for site in phi.loops.to_peel if decisions.may_peel(site)}:
        tracer.reconsider(decisions.peeling(sites, cause))


def unsettled(tracer: Tracer, phis: Collection[Phi], what: str, remedy: str) -> NoReturn:
    """The program depends on `what`, in which the sources of `phis` differ."""
    cause = f"{what} differs between iterations or branches"
    peel(tracer, phis, cause)
    refuse(cause, remedy, to_unroll(phis), tracer.pinned_location)


def refuse_of_item(tracer: Tracer, x: Tensor, what: str, differs: Callable[[Tensor], bool]) -> None:
    """The items of a loop's list are rows of one tensor, and have its `what` and not their own."""
    if (sites := tracer.phis.items.get(id(x))) is not None:
        with tracer.paused():
            is_lost = any(map(differs, tracer.phis.appended))
        if is_lost:
            cause = f"the items of a loop's list lose their own {what}"
            refuse(cause, "Ask before you append them.", sites, tracer.pinned_location)


def to_unroll(phis: Iterable[Phi]) -> frozenset[Site]:
    return frozenset(site for phi in phis for site in phi.loops.to_unroll)

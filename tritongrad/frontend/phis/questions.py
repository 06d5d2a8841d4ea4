"""What all questions about a phi share: finding its sources, and acting when they disagree.

The package's docstring lists the steps. A typical question does this:

    found, phis = origins(tracer, x)        the tensors that x may be
    if they give different answers:
        peel_or_refuse(tracer, phis, ...)
    assume(tracer, phis, ask_this_again)    in case a loop's body adds a source later
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import NoReturn

from torch import Tensor

from tritongrad import blame, source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Phi
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Op, Value

# These modules only relay the program's questions, so their frames are skipped.
_RELAYS = (
    "torch.overrides",
    "tritongrad.frontend.phis.",
    "tritongrad.frontend.intercept.phi_queries",
    "tritongrad.frontend.intercept.interception",
    "tritongrad.frontend.intercept.tensor_facts",
    *blame.CALL_AND_ATTRIBUTE_HOOKS,
)


def is_asked_by_user(through_torch: bool = False) -> bool:
    """Whether the running question comes from the user's code, and not from a library.

    Torch asks such questions only to choose a fast path. With `through_torch`, its frames are
    skipped, so that a question it asks for the user counts too.
    """
    frame: FrameType | None = frame_at(1)
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith(_RELAYS) and not (through_torch and module.startswith("torch.")):
            return not source.is_library(module)
        frame = frame.f_back
    return False


def phi_of(tracer: Tracer, x: Tensor) -> Phi | None:
    """The phi that `x` itself is, if any. A view of a phi is not one."""
    phi = tracer.phis.by_storage.get(tracer.storage(x)) if tracer.is_traced(x) else None
    return phi if phi and phi.tensor is x else None


def origins(
    tracer: Tracer, x: Tensor, stops: Callable[[Tensor], bool] = lambda _: False
) -> tuple[list[Tensor], set[Phi]]:
    """The tensors that `x` may be, and the phis on the way to them.

    The search does not look behind a tensor for which `stops` holds.
    """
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
    """Whether the program could also reach a phi's tensor directly, given the phi's `origins`."""
    return bool(phis) and (any(phi.is_open for phi in phis) or any(map(tracer.is_visible, found)))


def nearest(tracer: Tracer, value: Value, follows: Callable[[Op], Iterable[Value]]) -> set[Value]:
    """`value` and the values it is computed from, back to the nearest phis.

    `follows` gives the operands of an op to search.
    """
    found, pending = {value}, [value]
    while pending:
        value = pending.pop()
        if value.op and value not in tracer.phis.by_value:
            pending += (new := set(follows(value.op)) - found)
            found |= new
    return found


def ask_later(tracer: Tracer, question: Callable[[], object]) -> None:
    """Call `question` at the end of capture, attributing any error to the user's current line."""
    tracer.phis.to_ask_again.append((question, tracer.pinned_location or source.caller()))


def assume(tracer: Tracer, phis: Iterable[Phi], question: Callable[[], object]) -> None:
    """Ask `question` again later if one of `phis` is a carry whose next value is not known yet."""
    if any(phi.is_open for phi in phis):
        ask_later(tracer, question)


def ask_again(tracer: Tracer) -> None:
    """Ask the postponed questions, now that every phi has all its sources."""
    try:
        for question, location in list(tracer.phis.to_ask_again):
            tracer.pinned_location = location
            question()
    finally:
        tracer.pinned_location = None


def track(tracer: Tracer, question: str) -> None:
    """Make phis carry the answer to `question` at run time. If they do not yet, start over."""
    if question not in tracer.decisions.tracked:
        tracer.reconsider(tracer.decisions.tracking(question))


def rely_on_answers(tracer: Tracer, question: str, fail: Callable[[], NoReturn]) -> None:
    """Call `fail` at the end of capture, if some carry got a next value with no run-time answer."""
    ask_later(tracer, lambda: question in tracer.phis.unanswered and fail())


def peel(tracer: Tracer, phis: Iterable[Phi], cause: str) -> None:
    """Start over with more iterations peeled from the loops of `phis`, unless at the limit."""
    decisions = tracer.decisions
    if sites := {site for phi in phis for site in phi.loops.to_peel if decisions.may_peel(site)}:
        tracer.reconsider(decisions.peeling(sites, cause))


def peel_or_refuse(tracer: Tracer, phis: Collection[Phi], what: str, remedy: str) -> NoReturn:
    """The program depends on `what`, in which the sources of `phis` differ."""
    cause = f"{what} differs between iterations or branches"
    peel(tracer, phis, cause)
    refuse(cause, remedy, to_unroll(phis), tracer.pinned_location)


def refuse_of_item(tracer: Tracer, x: Tensor, what: str, differs: Callable[[Tensor], bool]) -> None:
    """Refuse if `x` is from a compiled loop's list, and an appended tensor `differs` in `what`.

    Such items are rows of one stacked tensor, so they have its properties and not their own.
    """
    if (sites := tracer.phis.items.get(id(x))) is not None:
        with tracer.paused():
            is_lost = any(map(differs, tracer.phis.appended))
        if is_lost:
            cause = f"tensors lose their own {what} when a compiled loop appends them to a list"
            refuse(cause, "Read it before you append the tensor.", sites, tracer.pinned_location)


def to_unroll(phis: Iterable[Phi]) -> frozenset[LoopSite]:
    """The loops whose unrolling would remove `phis`."""
    return frozenset(site for phi in phis for site in phi.loops.to_unroll)

"""Whether a tensor that comes from a phi requires a gradient.

Its fake always does, to be safe. In truth it does if a gradient could flow from it to an input that
requires one. Where that depends on the path, phis carry a flag:

    h = torch.zeros(3)                  h, flag = torch.zeros(3), False
    for x in xs:                        for x in xs:
        if h.requires_grad: ...             if flag: ...
        h = h * w + x                       h, flag = h * w + x, True
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeAlias

from torch import Tensor

from tritongrad.frontend.phis import questions
from tritongrad.frontend.phis.record import Phi
from tritongrad.frontend.staging.numbers import Number, negate
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Op, Value, build
from tritongrad.ir.types import PREDICATE, is_differentiable

QUESTION = "requires_grad"
# A value surely requires a gradient, or does if any of these phis does.
Condition: TypeAlias = Literal[True] | set[Phi]


def requires_grad(tracer: Tracer, x: Tensor) -> Any:
    """For a fake tensor that says it does. The answer is a bool or a Number."""
    condition = _condition(tracer, tracer.storage(x).value)
    if not condition:  # the IR has folded its history away, or a failed trace has written to it
        return not tracer.phis.has_outer_writes
    answer = condition is True or _answer(tracer, condition)
    if answer is not False:
        questions.refuse_of_item(tracer, x, "`requires_grad`", _lacks_history)
    return answer


def _lacks_history(x: Tensor) -> bool:
    return x.is_floating_point() and not x.requires_grad


def is_leaf(tracer: Tracer, x: Tensor) -> Any:
    """For a fake tensor that says it is not. It is if it has no history, or is a parameter."""

    def is_parameter() -> bool:
        found, phis = questions.origins(tracer, x)
        with tracer.paused():
            answers = {origin.is_leaf and origin.requires_grad for origin in found}
        if len(answers) > 1:
            remedy = "Keep a flag beside the tensor, and test that."
            questions.unsettled(tracer, phis, "whether this tensor is a leaf", remedy)
        questions.assume(tracer, phis, is_parameter)
        return True in answers

    return is_parameter() or negate(requires_grad(tracer, x))


def _answer(tracer: Tracer, condition: set[Phi]) -> Any:
    sources = _sources(tracer, condition)
    settled = _settled(condition, sources)
    is_open = any(phi.is_open for phi in sources)
    if settled is not None and not (is_open and QUESTION in tracer.decisions.tracked):
        questions.assume(tracer, sources, functools.partial(_answer, tracer, condition))
        return settled
    questions.track(tracer, QUESTION)

    def fail() -> NoReturn:
        remedy = "Keep a flag beside the tensor, and test that."
        questions.unsettled(tracer, sources, "whether this requires a gradient", remedy)

    questions.rely_on_answers(tracer, QUESTION, fail)
    with tracer.at_user_line():
        return Number(_any(tracer, condition) or fail(), questions.to_unroll(sources))


def flag(tracer: Tracer, value: Value) -> Value | None:
    condition = _condition(tracer, value)
    return build.constant(True, PREDICATE) if condition is True else _any(tracer, condition)


def _any(tracer: Tracer, phis: set[Phi]) -> Value | None:
    if not all(QUESTION in phi.answers for phi in phis):
        return None
    flags = [phi.answers[QUESTION] for phi in tracer.phis.by_value.values() if phi in phis]
    either = functools.partial(build.apply, "or")
    return functools.reduce(either, flags, build.constant(False, PREDICATE))


def _condition(tracer: Tracer, value: Value) -> Condition:
    if not is_differentiable(value.dtype):
        return set()
    found = questions.nearest(tracer, value, _tracked_operands)
    with tracer.paused():
        leaves = {x.param for x in tracer.inputs.values() if x.fake.requires_grad}
    leaves |= {tracer.storage(x).value for x in tracer.new_leaves}
    if not found.isdisjoint(leaves):
        return True
    return {tracer.phis.by_value[x] for x in found if x in tracer.phis.by_value}


def _tracked_operands(op: Op) -> Iterable[Value]:
    return () if op.name == "stop_gradient" else (x for x in op.reads if is_differentiable(x.dtype))


def _sources(tracer: Tracer, phis: set[Phi]) -> dict[Phi, list[Condition]]:
    """For each of `phis`, and each that they depend on, the conditions of its sources."""
    found: dict[Phi, list[Condition]] = {}
    pending = list(phis)
    while pending:
        if (phi := pending.pop()) not in found:
            found[phi] = [_condition(tracer, source.value) for source in phi.sources]
            pending += (other for x in found[phi] if x is not True for other in x)
    return found


def _settled(condition: set[Phi], sources: dict[Phi, list[Condition]]) -> bool | None:
    """The answer, if every path gives the same. Round a loop, that is shown by induction."""
    always, never = set(sources), set(sources)
    while wrong := {p for p in always if not all(x is True or x & always for x in sources[p])}:
        always -= wrong
    while wrong := {p for p in never if any(x is True or x - never for x in sources[p])}:
        never -= wrong
    return True if condition & always else False if condition <= never else None

"""Answers `requires_grad` and `is_leaf` for a tensor that is computed from a phi.

A phi's fake tensor requires grad whenever it might, so it cannot be asked. In eager mode a tensor
requires grad if a gradient could flow from it to an input that requires one. Where that depends on
the path, each phi carries a flag:

    before                              after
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
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, negate
from tritongrad.frontend.trace.phi_record import Phi
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Op, Value, build
from tritongrad.ir.types import PREDICATE, is_differentiable

QUESTION = "requires_grad"
# When a value requires grad: always, or if any of these phis does.
Condition: TypeAlias = Literal[True] | set[Phi]


def requires_grad(tracer: Tracer, x: Tensor) -> Any:
    """Eager's `x.requires_grad`, given that the fake says True. A bool or a `SymbolicScalar`."""
    condition = _condition(tracer, tracer.storage(x).value)
    if not condition:  # the IR has folded its history away, or a failed trace has written to it
        return not tracer.phis.has_outer_writes
    answer = condition is True or _answer(tracer, condition)
    if answer is not False:
        questions.refuse_of_item(tracer, x, "`requires_grad`", _lacks_history)
    return answer


def may_lack_history(tracer: Tracer, x: Tensor) -> bool:
    """Whether eager's `x.requires_grad` may be False, although the fake says True."""
    return _condition(tracer, tracer.storage(x).value) is not True


def deciding_phis(tracer: Tracer, x: Tensor) -> set[Phi]:
    """The phis on which it depends whether `x` requires grad."""
    condition = _condition(tracer, tracer.storage(x).value)
    return set() if condition is True else set(_sources(tracer, condition))


def _lacks_history(x: Tensor) -> bool:
    return x.is_floating_point() and not x.requires_grad


def is_leaf(tracer: Tracer, x: Tensor) -> Any:
    """Eager's `x.is_leaf`, given that the fake says False.

    A tensor is a leaf if it is a parameter, or if it does not require grad.
    """

    def is_parameter() -> bool:
        found, phis = questions.origins(tracer, x)
        with tracer.paused():
            answers = {origin.is_leaf and origin.requires_grad for origin in found}
        if len(answers) > 1:
            remedy = "Track this in a separate bool variable, and test that instead."
            questions.peel_or_refuse(tracer, phis, "whether this tensor is a leaf", remedy)
        questions.assume(tracer, phis, is_parameter)
        return True in answers

    return is_parameter() or negate(requires_grad(tracer, x))


def _answer(tracer: Tracer, condition: set[Phi]) -> Any:
    """Whether any of the phis in `condition` requires grad."""
    sources = _sources(tracer, condition)
    settled = _settled(condition, sources)
    is_open = any(phi.is_open for phi in sources)
    if settled is not None and not (is_open and QUESTION in tracer.decisions.tracked):
        questions.assume(tracer, sources, functools.partial(_answer, tracer, condition))
        return settled
    questions.track(tracer, QUESTION)

    def fail() -> NoReturn:
        remedy = "Track this in a separate bool variable, and test that instead."
        questions.peel_or_refuse(tracer, sources, "whether this tensor requires a gradient", remedy)

    questions.rely_on_answers(tracer, QUESTION, fail)
    with tracer.at_user_line():
        return SymbolicScalar(_any(tracer, condition) or fail(), questions.to_unroll(sources))


def flag(tracer: Tracer, value: Value) -> Value | None:
    """A run-time bool that says whether `value` requires grad, or None if a phi has no flag."""
    condition = _condition(tracer, value)
    return build.constant(True, PREDICATE) if condition is True else _any(tracer, condition)


def _any(tracer: Tracer, phis: set[Phi]) -> Value | None:
    if not all(QUESTION in phi.answers for phi in phis):
        return None
    flags = [phi.answers[QUESTION] for phi in tracer.phis.by_value.values() if phi in phis]
    either = functools.partial(build.apply, "or")
    return functools.reduce(either, flags, build.constant(False, PREDICATE))


def _condition(tracer: Tracer, value: Value) -> Condition:
    """When `value` requires grad, found by searching back to the inputs and the nearest phis."""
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
    """The conditions of the sources of `phis`, and of every phi that those depend on."""
    found: dict[Phi, list[Condition]] = {}
    pending = list(phis)
    while pending:
        if (phi := pending.pop()) not in found:
            found[phi] = [_condition(tracer, source.value) for source in phi.sources]
            pending += (other for x in found[phi] if x is not True for other in x)
    return found


def _settled(condition: set[Phi], sources: dict[Phi, list[Condition]]) -> bool | None:
    """The answer, if it is the same on every path. Otherwise None.

    Phis in a loop depend on themselves, so this takes the greatest fixed point: it assumes that all
    of them always require grad, or never do, and drops each one whose sources contradict that.
    """
    always, never = set(sources), set(sources)
    while wrong := {p for p in always if not all(x is True or x & always for x in sources[p])}:
        always -= wrong
    while wrong := {p for p in never if any(x is True or x - never for x in sources[p])}:
        never -= wrong
    return True if condition & always else False if condition <= never else None

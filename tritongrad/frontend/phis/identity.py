"""Answers which tensor a phi is: `a is b`, `id(a)` and `hash(a)`.

If the answer to `is` depends on the path, each tensor gets an integer tag, which phis pass on:

    before:  w = odd if w is even else even
    after:   w, tag = (odd, 2) if tag == 1 else (even, 1)
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from torch import Tensor

from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.phis import questions
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Value, build

QUESTION = "is"


def identical(tracer: Tracer, a: Tensor, b: Tensor) -> Any:
    """`a is b`, as a bool or a `SymbolicScalar`."""
    a, b = tracer.fake_if_input(a), tracer.fake_if_input(b)
    tracer.phis.compared.update(tracer.storage(x) for x in (a, b) if tracer.is_traced(x))
    if a is b or not (_varies(tracer, a) or _varies(tracer, b)):
        return a is b
    with tracer.paused():
        if a.dtype != b.dtype or a.ndim != b.ndim:
            return False
    a, b = tracer.fake(a), tracer.fake(b)
    if _is_newer(tracer, a, b) or _is_newer(tracer, b, a):
        return False
    (firsts, left), (seconds, right) = (questions.origins(tracer, x) for x in (a, b))
    _refuse_items(tracer, [*firsts, *seconds], "`is` compares")
    phis, same = left | right, {x is y for x in firsts for y in seconds}
    # A tensor that a loop's body makes is a new one on each iteration.
    is_settled = same <= {False} or (same == {True} and not tracer.indices_around(firsts[0]))
    is_open = any(phi.is_open for phi in phis)
    if is_settled and not (is_open and QUESTION in tracer.decisions.tracked):
        questions.assume(tracer, phis, functools.partial(identical, tracer, a, b))
        return True in same
    questions.track(tracer, QUESTION)

    def fail() -> NoReturn:
        remedy = "Track which tensor it is in a separate bool or int, and test that instead."
        questions.peel_or_refuse(tracer, phis, "whether these are the same tensor", remedy)

    questions.rely_on_answers(tracer, QUESTION, fail)
    with tracer.at_user_line():
        same_tag = build.equal(tag(tracer, a) or fail(), tag(tracer, b) or fail())
    return SymbolicScalar(same_tag, questions.to_unroll(phis))


def _varies(tracer: Tracer, x: Tensor) -> bool:
    """Whether the fake `x` stands for different tensors on different paths."""
    return bool(questions.phi_of(tracer, x)) or id(x) in tracer.phis.items


def _refuse_items(tracer: Tracer, tensors: list[Tensor], use: str) -> None:
    """A compiled loop's list keeps the values of its items, but not their identity."""
    for x in tensors:
        if id(x) in tracer.phis.items:
            cause = f"{use} an item of a list that a compiled loop or branch appends to"
            refuse(cause, "Use the item's position in the list instead.", tracer.phis.items[id(x)])


def _is_newer(tracer: Tracer, x: Tensor, other: Tensor) -> bool:
    """Whether `x` was made after `other` got its value, so that the two cannot be one tensor."""
    return not _varies(tracer, x) and tracer.serial(x) > tracer.serial(other)


def tag(tracer: Tracer, x: Tensor) -> Value | None:
    """The run-time tag of `x`, or None if it has none.

    A tensor made in a loop hashes the loop's index into its tag, to differ on each iteration.
    """
    if phi := questions.phi_of(tracer, x):
        return phi.answers.get(QUESTION)
    if id(x) in tracer.phis.items:
        return None
    value = build.size(tracer.serial(x))
    for index in tracer.indices_around(x):
        value = build.apply("hash", value, index)
    return value


def refuse_as_key(tracer: Tracer, x: Tensor) -> None:
    """Refuse `id(x)` or `hash(x)`, if the program could also reach this tensor by another name.

    A phi's fake has an id of its own, so the two names would give different keys.
    """
    found, phis = questions.origins(tracer, x)
    _refuse_items(tracer, found, "`id` or `hash` is applied to")
    if questions.may_have_another_name(tracer, found, phis):
        refuse(
            "a tensor is used as a key here, but which one it is depends on a loop or a branch",
            "Look it up before the loop or branch, and pass the entry along with it.",
            questions.to_unroll(phis),
        )

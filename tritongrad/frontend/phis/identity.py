"""Which tensor a phi is: `a is b`, and `id` or `hash`.

At run time each tensor has an integer tag, which phis pass on:

    w = odd if w is even else even      w, tag = (odd, 2) if tag == 1 else (even, 1)
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from torch import Tensor

from tritongrad.frontend.phis import questions
from tritongrad.frontend.staging.numbers import Number, refuse
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Value, build

QUESTION = "is"


def identical(tracer: Tracer, a: Tensor, b: Tensor) -> Any:
    """`a is b`, as a bool or a Number."""
    a, b = tracer.twin(a), tracer.twin(b)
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
    # What a body makes is another tensor on each iteration.
    is_settled = same <= {False} or (same == {True} and not tracer.indices_around(firsts[0]))
    is_open = any(phi.is_open for phi in phis)
    if is_settled and not (is_open and QUESTION in tracer.decisions.tracked):
        questions.assume(tracer, phis, functools.partial(identical, tracer, a, b))
        return True in same
    questions.track(tracer, QUESTION)

    def fail() -> NoReturn:
        remedy = "Keep a flag or an index beside the tensor, and test that."
        questions.unsettled(tracer, phis, "whether these are one tensor", remedy)

    questions.rely_on_answers(tracer, QUESTION, fail)
    with tracer.at_user_line():
        same_tag = build.equal(tag(tracer, a) or fail(), tag(tracer, b) or fail())
    return Number(same_tag, questions.to_unroll(phis))


def _varies(tracer: Tracer, x: Tensor) -> bool:
    return bool(questions.phi_of(tracer, x)) or id(x) in tracer.phis.items


def _refuse_items(tracer: Tracer, tensors: list[Tensor], use: str) -> None:
    """A loop's list holds the values of its items, and does not know which tensors they were."""
    for x in tensors:
        if id(x) in tracer.phis.items:
            cause = f"{use} an item of a list that a compiled loop or branch appends to"
            refuse(cause, "Go by its index.", tracer.phis.items[id(x)])


def _is_newer(tracer: Tracer, x: Tensor, other: Tensor) -> bool:
    """Whether `x` was computed after `other` had become whichever tensor it is."""
    return not _varies(tracer, x) and tracer.serial(x) > tracer.serial(other)


def tag(tracer: Tracer, x: Tensor) -> Value | None:
    if phi := questions.phi_of(tracer, x):
        return phi.answers.get(QUESTION)
    if id(x) in tracer.phis.items:
        return None
    value = build.size(tracer.serial(x))
    for index in tracer.indices_around(x):
        value = build.apply("hash", value, index)
    return value


def refuse_as_key(tracer: Tracer, x: Tensor) -> None:
    """`id(x)` and `hash(x)` are the phi's own, which is wrong if its tensor has another name."""
    found, phis = questions.origins(tracer, x)
    _refuse_items(tracer, found, "this key is")
    if questions.may_have_another_name(tracer, found, phis):
        refuse(
            "a tensor is used as a key here, but which one it is depends on a loop or a branch",
            "Look it up before the loop or branch, and pass the entry along with it.",
            questions.to_unroll(phis),
        )

"""A variable that is None on some paths, and holds tensors or numbers on the others.

    place = None
    for i, x in enumerate(xs):            place_is_set, place_0, place_1 are carried
        if x.max() > best:
            place = i, x.argmax()
    if place is not None:                 if place_is_set:
        row, column = place                   row, column = place_0, place_1

The variable holds an `OrNone`, which the program never sees. It may be compared with None, tested
for truth, and returned from the compiled function. It may be read where an enclosing `if` has shown
which it is, and where None would raise an error. Any other read is refused.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from tritongrad.frontend import checks
from tritongrad.frontend.staging import forms, numbers
from tritongrad.frontend.staging.forms import OrNone
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import active
from tritongrad.ir import Value

Facts = set[tuple[Value, bool]]  # flags, and what each is known to be

_ERRORS = {error.__name__: error for error in (AttributeError, TypeError)}
# These functions of torch's hand a result on as it is.
_HAND_ON = "_call_impl", "_wrapped_call_impl", "decorate_autocast", "decorate_context"


@contextlib.contextmanager
def assuming(condition: Number, holds: bool) -> Iterator[None]:
    """Inside one arm of a branch."""
    assumed = active().staging.assumed
    assumed.append((condition.value, holds))
    try:
        yield
    finally:
        assumed.pop()


def settled(x: OrNone) -> Any:
    """What `x` is, if the branches around this point say so. Otherwise `x`."""
    implied = functools.cache(lambda value, holds: _implied(value, holds, implied))
    known = {fact for assumed in active().staging.assumed for fact in implied(*assumed)}
    if _is_impossible(known | implied(x.is_set.value, False)):
        return x.value
    return None if _is_impossible(known | implied(x.is_set.value, True)) else x


def _implied(value: Value, holds: bool, implied: Callable[[Value, bool], Facts]) -> Facts:
    """What follows if the flag `value` equals `holds`."""
    facts, op = {(value, holds)}, value.op
    if value.constant is not None:
        return facts | {(value, bool(value.constant))}
    if op and op.name in ("not", "stop_gradient", "and" if holds else "or"):
        return facts.union(*(implied(x, holds != (op.name == "not")) for x in op.operands))
    if op and op.name == "cond":
        results = (region.results[op.results.index(value)] for region in op.regions)
        arms = [
            implied(op.operands[0], is_first) | implied(result, holds)
            for result, is_first in zip(results, (True, False), strict=True)
        ]
        return facts | set.intersection(*[x for x in arms if not _is_impossible(x)] or arms)
    return facts


def _is_impossible(facts: Facts) -> bool:
    return any((value, not holds) in facts for value, holds in facts)


def value_of(x: OrNone, name: str, error: str | None) -> Any:
    """`error` is what None would raise where `x` is read, if it is sure to."""
    if error is None:
        cause = f"`{name}` is None or {forms.describe(x.value)}, as a tensor decides"
        remedy = f"Use it under `if {name} is not None:`, or start it as a tensor."
        numbers.refuse(cause, remedy, x.is_set.sites)
    with active().at_user_line():
        checks.require(x.is_set.value, _ERRORS[error], f"`{name}` is None", x.is_set.sites)
    return x.value


def is_result_of_the_call(flow: Any) -> bool:
    """Whether what the function that has this `flow` returns goes straight out of compiled code."""
    frame: FrameType | None = sys._getframe(1)
    is_handed_on = False
    while frame and frame.f_code.co_name != "call_program":
        module = frame.f_globals.get("__name__") or ""
        if frame.f_locals.get("@flow") is flow:
            is_handed_on = True
        elif not module.startswith("tritongrad.frontend.staging."):
            is_handed_on &= module.startswith("torch.") and frame.f_code.co_name in _HAND_ON
        frame = frame.f_back
    return is_handed_on and bool(frame and frame.f_globals["__name__"].endswith(".capture"))


def chosen(form: Any, *tensors: Tensor) -> Any:
    """What a returned `OrNone` is, once the function has run."""
    return forms.rebuild(form, iter(tensors), None)

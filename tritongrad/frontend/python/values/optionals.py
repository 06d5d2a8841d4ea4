"""A variable that is None on some paths, and holds tensors, numbers or an object on the others.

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
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from tritongrad.compat.cpython.python_frames import frame_at, locals_of
from tritongrad.compat.torch.torch_nn import is_call_wrapper
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.values import abstract_values, conflicts, instances
from tritongrad.frontend.python.values.abstract_values import OrNone
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Value

KnownFlags = set[tuple[Value, bool]]  # flags, and what each is known to be

_ERRORS = {error.__name__: error for error in (AttributeError, TypeError)}


@contextlib.contextmanager
def assuming(condition: SymbolicScalar, holds: bool) -> Iterator[None]:
    """While one arm of a branch is traced, the value of its condition is known."""
    assumed = active().staging.conditions
    assumed.append((condition.value, holds))
    try:
        yield
    finally:
        assumed.pop()


def resolved(x: OrNone) -> Any:
    """None or the value of `x`, if the enclosing branches imply which. Otherwise `x` itself."""
    implied = functools.cache(lambda value, holds: _implied(value, holds, implied))
    staging = active().staging
    checked = ((value, holds) for scope, value, holds in staging.checked if scope.is_open)
    known = {flag for assumed in (*staging.conditions, *checked) for flag in implied(*assumed)}
    if _is_impossible(known | implied(x.is_set.value, False)):
        return instances.note_part(x, "value")
    return None if _is_impossible(known | implied(x.is_set.value, True)) else x


def _implied(value: Value, holds: bool, implied: Callable[[Value, bool], KnownFlags]) -> KnownFlags:
    """What follows if the flag `value` equals `holds`."""
    flags, op = {(value, holds)}, value.op
    if value.constant is not None:
        return flags | {(value, bool(value.constant))}
    if op and op.name in ("not", "stop_gradient", "and" if holds else "or"):
        return flags.union(*(implied(x, holds != (op.name == "not")) for x in op.operands))
    if op and op.name == "cond":
        results = (region.results[op.results.index(value)] for region in op.regions)
        arms = [
            implied(op.operands[0], is_first) | implied(result, holds)
            for result, is_first in zip(results, (True, False), strict=True)
        ]
        return flags | set.intersection(*[x for x in arms if not _is_impossible(x)] or arms)
    return flags


def _is_impossible(flags: KnownFlags) -> bool:
    return any((value, not holds) in flags for value, holds in flags)


def value_of(x: OrNone, name: str, error: str | None) -> Any:
    """The value of `x`, with a run-time check that it is not None.

    `error` names the exception that None is sure to raise here. Without one, the read is refused.
    """
    if error is None:
        cause = f"`{name}` is None or {conflicts.describe(x.value)}, as a tensor decides"
        remedy = f"Use it under `if {name} is not None:`, or start it as a tensor."
        emit.refuse(cause, remedy, x.is_set.sites)
    with active().at_user_line():
        emit.require(x.is_set.value, _ERRORS[error], f"`{name}` is None", x.is_set.sites)
    return instances.note_part(x, "value")


def is_result_of_the_call(flow: Any = None) -> bool:
    """Whether the result of the function that owns `flow` is the compiled call's own result.

    By default, that is the innermost function that has control flow.
    """
    frame: FrameType | None = frame_at(1)
    is_handed_on = False
    while frame and frame.f_code.co_name != "call_program":
        module = frame.f_globals.get("__name__") or ""
        own = locals_of(frame).get("@flow")
        if own and own is (flow := flow or own):
            is_handed_on = True
        elif not module.startswith(("tritongrad.frontend.python.", "tritongrad.frontend.breaks.")):
            is_handed_on &= is_call_wrapper(frame)
        frame = frame.f_back
    return is_handed_on and bool(frame and frame.f_globals["__name__"].endswith(".capture"))


def returned(x: OrNone) -> Any:
    """The abstract value from which `chosen` rebuilds `x`, which the compiled function returns."""
    abstract, state = None, active().call.snapshot
    with contextlib.suppress(abstract_values.Conflict):
        abstract = abstract_values.generalize(x, constants=True)
    copied = abstract_values.copied(x, abstract)
    if abstract is None or any(state and state.label_of(part) for part in copied):
        cause = f"the result is None or {conflicts.describe(x.value)}, as a tensor decides"
        emit.refuse(cause, "Return a flag, and pick the object outside.", x.is_set.sites)
    return abstract


def chosen(abstract: Any, *tensors: Tensor) -> Any:
    """Rebuild a returned `OrNone` from real tensors, after the compiled call has run."""
    return abstract_values.unflatten(abstract, iter(tensors), None)

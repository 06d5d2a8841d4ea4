"""A branch on a number that varies between calls, which the guard decides.

    if step < 100:                      the guard computes
        rate = step / 100                   rate = step / 100 if step < 100 else 1.0
    else:                               and one graph serves both outcomes
        rate = 1.0

That works if both arms only compute numbers. Any other such branch is guarded on its outcome, and
only the arm that is taken is traced.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tritongrad.errors import CaptureError
from tritongrad.frontend.python.control.lvalues import RESULT, Lvalue, LvalueTracker
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict, MaybeUndefined
from tritongrad.frontend.scalars.symbolic_scalars import (
    SymbolicScalar,
    from_host,
    is_on_host,
    known_class,
)
from tritongrad.frontend.state.contents import EMPTY, PLAIN, same_value
from tritongrad.frontend.state.host_values import NUMBERS, common_class
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build


def on_host(
    condition: SymbolicScalar, arms: Sequence[Callable[[], Any]], roots: Sequence[Any]
) -> Any:
    """Run a branch whose `condition` is on the host, and return what its arms return."""
    with contextlib.suppress(CaptureError, Conflict):
        result, assigned = _merged_arms(condition, arms, roots)
        for lvalue, value in assigned.items():
            lvalue.set(value)
        return result
    return arms[not condition]()


def _merged_arms(
    condition: SymbolicScalar, arms: Sequence[Callable[[], Any]], roots: Sequence[Any]
) -> tuple[Any, dict[Lvalue, Any]]:
    assert condition.path
    tracker = LvalueTracker("a branch", [*arms, *roots])
    order = (0, 1) if condition.path.value else (1, 0)  # the other arm is seldom needed
    with active().host.on_trial(), build.block() as ops:
        traces = {side: tracker.trace(arms[side]) for side in order}
        (first, then), (second, otherwise) = traces[0], traces[1]
        if ops or then.appended or otherwise.appended:
            raise Conflict
        assigned = {}
        for lvalue in then.assigned | otherwise.assigned:
            is_return = lvalue.key in (RESULT, "returned") and any(
                lvalue.watched.owner is x for x in roots
            )
            if not lvalue.is_variable and not is_return:
                raise Conflict
            a, b = (x.assigned.get(lvalue, lvalue.before) for x in (then, otherwise))
            assigned[lvalue] = _merged(condition, a, b)
        return _merged(condition, first, second), assigned


def _merged(condition: SymbolicScalar, a: Any, b: Any) -> Any:
    if a is b or (is_a(a, PLAIN) and same_value(a, b)):
        return a
    if a is ANY or b is ANY:
        return b if a is ANY else a
    if type(a) is type(b) is tuple and len(a) == len(b):
        return tuple(_merged(condition, x, y) for x, y in zip(a, b, strict=True))
    if any(x is EMPTY or type(x) is MaybeUndefined for x in (a, b)):
        return MaybeUndefined(*_merged(condition, _with_flag(a), _with_flag(b)))
    numbers = [x for x in (a, b) if is_on_host(x) or type(x) in NUMBERS]
    if len(numbers) < 2 or not (cls := common_class({*map(known_class, numbers)})):
        raise Conflict
    return from_host(_chosen, condition, a, b, cls)


def _with_flag(x: Any) -> tuple[Any, Any]:
    """A variable's value, and whether it is assigned."""
    if type(x) is MaybeUndefined:
        return x.value, x.is_assigned
    return (ANY, False) if x is EMPTY else (x, True)


def _chosen(condition: bool, a: Any, b: Any, cls: type) -> Any:
    return cls(a if condition else b)

"""Emits the run-time checks that raise what eager code would raise, and raises refusals.

    Python          IR
    1 / t           %ok = ne %t, 0; check %ok (ZeroDivisionError); div 1, %t
    x[i]            %j = check_index %i (IndexError); gather %x, %j

A check that one of the user's handlers could catch is recorded. `pruning.py` decides what to do
about it once the whole program has been traced.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

import torch

from tritongrad.compat.torch.torch_symbols import expression_of
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import handlers
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.records import HandledCheck
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Dim, Location, Op, Size, Value, build
from tritongrad.ir.analysis.ranges import MOST, Range, Ranges
from tritongrad.ir.check_errors import ERRORS, error_of

_ERRORS_OF_KERNELS = torch.linalg.LinAlgError, RuntimeError, IndexError  # type: ignore[attr-defined]


def refuse(
    cause: str, remedy: str, sites: Iterable[LoopSite], at: Location | None = None
) -> NoReturn:
    """Raise `CaptureError`, and record that unrolling the loops at `sites` would avoid it."""
    error = CaptureError(cause, remedy, at)
    active().staging.blamed[error] = frozenset(sites)
    with active().at_user_line():
        raise error


def require(
    condition: Value, error: type[Exception], message: str, sites: frozenset[LoopSite] | None = None
) -> None:
    """Raise `error` when the program runs, unless every element of `condition` is true.

    Pass `sites` if eager code would test the condition on the host, even with tensors on a GPU.
    They are the loops whose unrolling may make the condition known to Python, and may be empty.
    """
    if not condition.constant:
        known = next((x for x in error.__mro__ if x in ERRORS.values()), RuntimeError)
        _note(build.check(condition, known, message), [error], sites)


def index(
    position: Value, size: Dim, error: type[Exception], sites: frozenset[LoopSite] | None = None
) -> Value:
    """`position`, behind a check that raises `error` unless it is in [0, size)."""
    checked = build.check_index(position, size, error)
    assert checked.op
    _note(checked.op, [error_of(checked.op)], sites)
    return checked


def note_extern(op: Op) -> None:
    """Record any handler that could catch an error from the torch kernel that `op` calls."""
    _note(op, _ERRORS_OF_KERNELS, None)


def _note(op: Op, errors: Iterable[type[Exception]], sites: frozenset[LoopSite] | None) -> None:
    for error in errors:
        if handler := handlers.catcher(error):
            active().checks.handled.append(HandledCheck(op, error, handler, sites))


def input_sizes() -> dict[Value, torch.SymInt]:
    """The function's size parameters, each with torch's symbolic integer for it."""
    sizes = active().sizes
    return {value: sizes.size(Size.of(value)) for value in sizes.params.values()}


def known_ranges(most: int = MOST) -> Ranges:
    """The bounds that capture knows for the size parameters and the enclosing loops' indices.

    A size that is below `most` in this call is assumed to stay so. A caller that lowers `most` must
    add that guard.
    """
    tracer = active()
    sizes, lengths = tracer.sizes, dict[Value, Dim]()
    scope: Scope | None = tracer.scope
    while scope:
        lengths |= {scope.index: MOST} if scope.index else {}
        scope = scope.parent
    for counter, length in tracer.staging.trip_counts.items():
        if counter in lengths and isinstance(length, int | torch.SymInt):
            lengths[counter] = sizes.dim(length)
    given = {}
    for value, size in input_sizes().items():
        example, expression = abs(sizes.example(size)), expression_of(size)
        bound = most if example < most else MOST if example < MOST else 2**63 - 1
        least = 2 if expression.is_Symbol else 0 if expression.is_nonnegative else -bound
        given[value] = Range(least, bound)
    return Ranges(given, lengths)

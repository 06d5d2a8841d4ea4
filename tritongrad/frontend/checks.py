"""Emits the run-time checks that raise what eager code would raise.

A check that a handler of the user's could catch is noted. `final_checks.py` decides what becomes of
it, once the whole program is in view.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import torch

from tritongrad.errors import CaptureError
from tritongrad.frontend import handlers
from tritongrad.frontend.memory import Scope
from tritongrad.frontend.tracer import Site, active
from tritongrad.ir import Dim, Location, Op, Size, Value, build
from tritongrad.ir.checks import ERRORS, error_of
from tritongrad.ir.ranges import MOST, Range, Ranges

_ERRORS_OF_KERNELS = torch.linalg.LinAlgError, RuntimeError, IndexError  # type: ignore[attr-defined]


class Handled(NamedTuple):
    """The `try` or `with` at `handler` may catch what `op` raises."""

    op: Op
    error: type[Exception]
    handler: Location
    sites: frozenset[Site] | None  # as for `require`


def refuse(cause: str, remedy: str, sites: Iterable[Site], at: Location | None = None) -> NoReturn:
    """Python needs a value that it would have if the loops at `sites` were unrolled."""
    error = CaptureError(cause, remedy, at)
    active().staging.blamed[error] = frozenset(sites)
    with active().at_user_line():
        raise error


def require(
    condition: Value, error: type[Exception], message: str, sites: frozenset[Site] | None = None
) -> None:
    """Raise `error` when the program runs, unless every element of `condition` is true.

    Give `sites` if eager code tests the condition on the host, even for tensors on a GPU. They are
    the loops, if any, whose unrolling may let Python know it.
    """
    if not condition.constant:
        known = next((x for x in error.__mro__ if x in ERRORS.values()), RuntimeError)
        _note(build.check(condition, known, message), [error], sites)


def index(
    position: Value, size: Dim, error: type[Exception], sites: frozenset[Site] | None = None
) -> Value:
    """`position`, which raises `error` unless it is in [0, size)."""
    checked = build.check_index(position, size, error)
    assert checked.op
    _note(checked.op, [error_of(checked.op)], sites)
    return checked


def note_extern(op: Op) -> None:
    """Torch's own kernel may raise too, when the program calls it."""
    _note(op, _ERRORS_OF_KERNELS, None)


def _note(op: Op, errors: Iterable[type[Exception]], sites: frozenset[Site] | None) -> None:
    for error in errors:
        if handler := handlers.catcher(error):
            active().staging.handled.append(Handled(op, error, handler, sites))


def input_sizes() -> dict[Value, torch.SymInt]:
    """The program's integer parameters, and torch's symbols for them."""
    sizes = active().sizes
    return {value: sizes.size(Size.of(value)) for value in sizes.params.values()}


def known_ranges(most: int = MOST) -> Ranges:
    """What capture knows so far, if the sizes that are below `most` in this call stay so."""
    tracer = active()
    sizes, lengths = tracer.sizes, dict[Value, Dim]()
    scope: Scope | None = tracer.scope
    while scope:
        lengths |= {scope.index: MOST} if scope.index else {}
        scope = scope.parent
    for counter, length in tracer.staging.lengths.items():
        if counter in lengths and isinstance(length, int | torch.SymInt):
            lengths[counter] = sizes.dim(length)
    given = {}
    for value, size in input_sizes().items():
        example, expression = abs(sizes.example(size)), size.node.expr
        bound = most if example < most else MOST if example < MOST else 2**63 - 1
        least = 2 if expression.is_Symbol else 0 if expression.is_nonnegative else -bound
        given[value] = Range(least, bound)
    return Ranges(given, lengths)

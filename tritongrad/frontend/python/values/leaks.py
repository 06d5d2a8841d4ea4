"""Keeps placeholders away from user code that is not rewritten, as when it has no source.

Such code calls the real `len` and `type`, not their overrides, and would get wrong answers:

    len(self.outputs)       counts a loop's items as one, so the loop is unrolled
    type(t) is int          is false of a loop's index or a size, so that is made a constant
    type(y) is Tensor       is false of any traced tensor, so the call is refused
"""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType
from typing import Any

from tritongrad.compat.cpython.python_bytecode import type_tests
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.values import choices, lists
from tritongrad.frontend.scalars import sizes_as_ints
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import current
from tritongrad.ir import Location


def may_leak(x: Any) -> bool:
    """Whether `x` is a placeholder that code could tell from the real thing."""
    return issubclass(type(x), (SymbolicScalar, choices.Choice, *SYMBOLIC)) or bool(
        current() and lists.has_segments(x)
    )


def prevent_choices(reachable: Iterable[Any]) -> None:
    """Even a library's code must not meet a choice, as it would take it for no known class."""
    for x in reachable:
        if type(x) is choices.Choice:
            x.refuse()


def prevent(code: CodeType, reachable: Iterable[Any]) -> None:
    """Call this before `code` runs. `reachable` are the placeholders that it could read."""
    asks_for_types, comparisons = type_tests(code)
    for x in reachable:
        if asks_for_types:
            x.concretize() if type(x) is SymbolicScalar else sizes_as_ints.constant(x)
        lists.whole(x)
    has_symbols = (tracer := current()) and tracer.shapes.axes
    for line, names in comparisons if tracer else ():
        if names & {"Tensor", "Parameter"} or (has_symbols and "int" in names):
            cause = "code that is not rewritten would see the class of a placeholder here"
            remedy = "Use `isinstance`, or define this function and its callers in a file."
            emit.refuse(cause, remedy, (), Location(code.co_filename, line))


def prevent_in_match(x: Any, is_opened: bool, has_bools: bool) -> None:
    """Python runs a `match` natively too. `x` is its subject, or a part of the subject."""
    if type(x) is choices.Choice:
        x.refuse()
    if has_bools and may_leak(x) and class_of(x) is bool:
        cause = "a `match` on True or False needs a value that is known only at run time"
        emit.refuse(cause, "Use an `if`.", x.sites if type(x) is SymbolicScalar else ())
    if is_opened and current():
        lists.whole(x)

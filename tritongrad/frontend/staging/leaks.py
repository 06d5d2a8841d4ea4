"""Keeps placeholders from user code that runs as it is, because it or its caller has no source.

No twin of `len` or `type` stands between such code and a placeholder:

    len(self.outputs)       counts a loop's items as one, so the loop is unrolled
    type(t) is int          is false of a loop's index or a size, so Python gets its value
    type(y) is Tensor       is false of any traced tensor, so the call is refused
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable
from types import CodeType
from typing import Any

from tritongrad.frontend import checks, size_numbers
from tritongrad.frontend.sizes import SYMBOLIC
from tritongrad.frontend.staging import lists
from tritongrad.frontend.staging.numbers import Number, class_of
from tritongrad.frontend.tracer import current
from tritongrad.ir import Location

_COMPARISONS = "IS_OP", "COMPARE_OP", "CONTAINS_OP"


def may_leak(x: Any) -> bool:
    return issubclass(type(x), (Number, *SYMBOLIC)) or bool(current() and lists.has_runs(x))


def prevent(code: CodeType, reachable: Iterable[Any]) -> None:
    """`code` is about to run, and may read the `reachable` values, each of which `may_leak`."""
    asks_for_types, comparisons = _type_tests(code)
    for x in reachable:
        if asks_for_types:
            x.needed() if type(x) is Number else size_numbers.constant(x)
        lists.whole(x)
    has_symbols = (tracer := current()) and tracer.shapes.axes
    for line, names in comparisons if tracer else ():
        if names & {"Tensor", "Parameter"} or (has_symbols and "int" in names):
            cause = "code that is not rewritten would see the class of a placeholder here"
            remedy = "Use `isinstance`, or define this function and its callers in a file."
            checks.refuse(cause, remedy, (), Location(code.co_filename, line))


def prevent_in_match(x: Any, is_opened: bool, has_bools: bool) -> None:
    """A `match` is native code too. `x` is its subject, or a part of that."""
    if has_bools and may_leak(x) and class_of(x) is bool:
        cause = "a `match` on True or False needs a value that is known only at run time"
        checks.refuse(cause, "Use an `if`.", x.sites if type(x) is Number else ())
    if is_opened and current():
        lists.whole(x)


@functools.lru_cache(maxsize=4096)
def _type_tests(code: CodeType) -> tuple[bool, list[tuple[int, set[str]]]]:
    """Whether `code` uses `type`, and the line and names of each comparison with a class."""
    if {"type", "__class__"}.isdisjoint(code.co_names):
        return False, []
    steps = list(dis.get_instructions(code))
    loads = [x for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_ATTR")]
    types = [x for x in loads if x.argval == ("type" if "GLOBAL" in x.opname else "__class__")]
    comparisons = [
        (_span(step)[0][0], {x.argval for x in loads if _is_inside(x, step)})
        for step in steps
        if step.opname in _COMPARISONS and any(_is_inside(x, step) for x in types)
    ]
    return any(x.argval == "type" for x in types), comparisons


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Where the expression of `step` starts and ends in the source."""
    first, last, left, right = (x or 0 for x in step.positions or dis.Positions())
    return (first, left), (last, right)


def _is_inside(part: dis.Instruction, whole: dis.Instruction) -> bool:
    return _span(whole)[0] <= _span(part)[0] and _span(part)[1] <= _span(whole)[1]

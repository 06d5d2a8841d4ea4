"""Rules for the ways to format a string. With a run-time value in it, the result is a `Text`.

f"{t}: {loss:.3f}"          "step %d" % t          "{:5d}".format(t)          str(h), repr(h)
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.aten.dispatch import reads_values
from tritongrad.frontend.events import recipes, recording, shown_values, texts
from tritongrad.frontend.events.texts import Text
from tritongrad.frontend.python.calls import default_rules
from tritongrad.frontend.python.calls.default_rules import Rule
from tritongrad.frontend.python.control import merged_texts
from tritongrad.frontend.python.objects.attributes import called
from tritongrad.frontend.python.values import choices
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active, current

_MOST_LISTED = 64
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def is_late(*values: Any) -> bool:
    """Whether only the host can format these.

    A size alone does not count, as Python can have it under a guard. In a branch it does, or the
    message of a check that never fails would make the size a constant.
    """
    is_in_branch = bool((tracer := current()) and tracer.staging.conditions)
    is_plain = all(type(x) in (str, int, float) for x in values)
    if is_plain or not (is_in_branch or recording.is_possible()):
        return False
    return recipes.is_late(values, counts_sizes=is_in_branch)


def field(x: Any, conversion: int, specification: Any) -> Any:
    """One field of an f-string."""
    if conversion in _CONVERSIONS:
        x = called(_CONVERSIONS[conversion])(x)
    if type(x) in (str, int, float) and type(specification) is str:
        return format(x, specification)
    return called(format)(x, specification)


def joined(*parts: Any) -> Any:
    """An f-string, given its fields and the text between them."""
    if not any(is_a(x, Text) for x in parts):
        return choices.distribute(joined, *parts) if choices.among(*parts) else "".join(parts)
    parts = tuple(map(merged_texts.as_text, parts))
    return texts.later(str.join, "", parts) if parts[1:] else parts[0]


def is_late_percent(template: Any, values: Any) -> bool:
    """Whether `template % values` is formatting that only the host can do."""
    return is_a(template, Text) or (type(template) is str and is_late(values))


def deferring(otherwise: Rule) -> Rule:
    """The rule for a function that returns a string. `otherwise` is for values that are known."""

    def rule(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_late(*args, *kwargs.values()):
            return texts.later(function, *args, **kwargs)
        return otherwise(function, *args, **kwargs)

    return rule


def rounding(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`round(x, 3)`. A kernel cannot round to decimals as Python does, but the host can."""
    number, *digits = *args, *kwargs.values()
    is_unknown = (
        type(number) is SymbolicScalar and number.path is None and digits not in ([], [None])
    )
    if not is_unknown or not shown_values.is_possible():
        return default_rules.opaque(function, *args, **kwargs)
    cause = "rounding to decimals needs a number that is known only at run time"
    refusal = CaptureError(cause, "Use torch.round, or round it outside.")
    active().staging.blamed[refusal] = number.sites
    return shown_values.later(refusal, function, number, *digits)


def listing(x: Tensor) -> Any:
    """`x.tolist()` of a traced tensor, which torch's versions carry out in different ways.

    A small one gives a list of run-time numbers. A large one is left to the host, for a message.
    """
    is_small = all(type(n) is int for n in x.shape) and x.numel() <= _MOST_LISTED
    if not is_small and shown_values.is_possible():
        return shown_values.later(reads_values(".tolist()"), Tensor.tolist, x)
    return _numbers(x)


def _numbers(x: Tensor) -> Any:
    return [*map(_numbers, x)] if x.ndim else x.item()


def joining(otherwise: Rule) -> Rule:
    """The rule for `str.join`, whose items may come from an iterator."""

    def rule(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and recording.is_possible():
            args = args[0], called(list)(args[1])
            if any(is_a(x, Text) for x in args[1]):
                return texts.later(function, *args)
        return otherwise(function, *args, **kwargs)

    return rule

"""What the conditions, `and`, `or`, `not` and variable reads of a rewritten function do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad.frontend.checks import emit
from tritongrad.frontend.phis import identity
from tritongrad.frontend.python.control.staged_if import stage_branch
from tritongrad.frontend.python.histories import subscripts
from tritongrad.frontend.python.objects import attributes
from tritongrad.frontend.python.values import (
    abstract_values,
    choices,
    copies,
    instances,
    lists,
    optionals,
)
from tritongrad.frontend.regions import structure_checks
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.errors import UnsetVariableError


def truth(x: Any) -> Any:
    """`bool(x)`, or a symbolic scalar if that is known only at run time."""
    if type(x) is abstract_values.OrNone:
        return both(x.is_set, lambda: truth(x.value))
    if type(x) is choices.Choice:
        return choices.distribute(truth, x)
    x = attributes.tested(x)
    if isinstance(x, Tensor):
        structure_checks.check_predicate(x, "an `if`, a `while` or a `bool`")
    elif lists.has_segments(x):
        return any(type(entry) is not lists.ListSegment for entry in x) or truth(lists.length(x))
    elif not isinstance(x, SymbolicScalar) and (
        type(x) not in symbolic_scalars.SYMBOLIC or active().sizes.is_known(x)
    ):
        return bool(x)
    return SymbolicScalar.of(x, bool)


def choose(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`if_true() if test else if_false()`."""
    if isinstance(test, SymbolicScalar):
        return stage_branch(test, [if_true, if_false])
    return if_true() if test else if_false()


def both(first: Any, second: Callable[[], Any]) -> Any:
    """`first and second()`."""
    return choose(truth(first), second, lambda: _known(first, False))


def either(first: Any, second: Callable[[], Any]) -> Any:
    """`first or second()`."""
    return choose(truth(first), lambda: _known(first, True), second)


def _known(x: Any, is_true: bool) -> Any:
    """`x`, given its truth. A symbolic bool becomes a constant, so `flag and False` is False."""
    return is_true if symbolic_scalars.class_of(x) is bool else x


def identical(a: Any, b: Any) -> Any:
    """`a is b`. A symbolic bool is compared by value, since eagerly it is True or False itself."""
    if type(a) is abstract_values.OrNone:  # and `b` is None
        return symbolic_scalars.negate(a.is_set)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return identity.identical(active(), a, b)
    if choices.among(a, b):
        return choices.distribute(identical, a, b)
    if a is not b:
        copies.require_identity(a, b)
    return (
        a == b if symbolic_scalars.class_of(a) is symbolic_scalars.class_of(b) is bool else a is b
    )


def subject(x: Any) -> Any:
    """The subject of a `match` on classes or singletons, which needs a real Python number."""
    return x.concretize() if isinstance(x, SymbolicScalar) else x


def indexed(x: Any, key: Any) -> Any:
    """What to subscript in `x[key]`, so that a list can take a run-time index."""
    return subscripts.Indexed(x) if subscripts.applies(x, key) else x


def read(x: Any, name: str, error: str | None = None) -> Any:
    """The value of the variable `name`, which holds `x`.

    `error` names the exception that None is sure to raise where this value is used, if there is
    one.
    """
    x = read_or_none(x, name)
    return optionals.value_of(x, name, error) if type(x) is abstract_values.OrNone else x


def read_or_none(x: Any, name: str) -> Any:
    """Like `read`, for a caller that can handle an `OrNone`."""
    x = _assigned(x, name)
    return optionals.resolved(x) if type(x) is abstract_values.OrNone else x


def read_result(x: Any, name: str, flow: Any) -> Any:
    """Like `read`, in a `return` statement."""
    is_kept = type(x := read_or_none(x, name)) is abstract_values.OrNone
    return x if is_kept and optionals.is_result_of_the_call(flow) else read(x, name)


def _assigned(x: Any, name: str) -> Any:
    """Unwrap a variable that may be undefined, with a run-time check that it is set."""
    if type(x) is abstract_values.Poison:
        emit.refuse(x.cause, abstract_values.REMEDY, x.sites)
    if type(x) is not abstract_values.MaybeUndefined:
        return x
    if x.is_assigned is False:
        raise UnboundLocalError(f"cannot access local variable {name!r}, which has no value")
    with active().at_user_line():
        message = f"`{name}` is read before it is set"
        emit.require(x.is_assigned.value, UnsetVariableError, message, x.is_assigned.sites)
    return instances.note_part(x, "value")

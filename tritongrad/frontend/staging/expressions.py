"""What a rewritten function's conditions, `and`, `or`, `not` and variables do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tritongrad.frontend import agreement, checks
from tritongrad.frontend.phis import identity
from tritongrad.frontend.staging import attributes, forms, lists, numbers, optionals, steps
from tritongrad.frontend.staging.branch import stage_branch
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import active
from tritongrad.ir.errors import UnsetVariableError
from tritongrad.torch_internals import pytree


def truth(x: Any) -> Any:
    """`bool(x)`, or a Number if only the device knows."""
    if type(x) is forms.OrNone:
        return both(x.is_set, lambda: truth(x.value))
    x = attributes.tested(x)
    if isinstance(x, Tensor):
        agreement.check_predicate(x, "an `if`, a `while` or a `bool`")
    elif lists.has_runs(x):
        return any(type(entry) is not lists.Run for entry in x) or truth(lists.length(x))
    elif not isinstance(x, Number) and (
        type(x) not in numbers.SYMBOLIC or active().sizes.is_known(x)
    ):
        return bool(x)
    return Number.of(x, bool)


def choose(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if isinstance(test, Number):
        return stage_branch(test, [if_true, if_false])
    return if_true() if test else if_false()


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(truth(first), second, lambda: _known(first, False))


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(truth(first), lambda: _known(first, True), second)


def _known(x: Any, is_true: bool) -> Any:
    """`x`, where its truth is known. So `flag and False` is no run-time value."""
    return is_true if numbers.class_of(x) is bool else x


def identical(a: Any, b: Any) -> Any:
    """`a is b`. A flag that only the device knows is still one of the two bools."""
    if type(a) is forms.OrNone:  # and `b` is None
        return numbers.negate(a.is_set)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return identity.identical(active(), a, b)
    return a == b if numbers.class_of(a) is numbers.class_of(b) is bool else a is b


def subject(x: Any) -> Any:
    """For a `match` on classes and singletons, which would not know a run-time number."""
    return x.needed() if isinstance(x, Number) else x


def indexed(x: Any) -> Any:
    if lists.has_runs(x):
        return lists.Indexed(x)
    return _Long(x) if type(x) in (list, tuple) and len(x) > steps.SHORT else x


@dataclass(frozen=True)
class _Long:
    """Stands for a long list in `list[...]`, where the index may be a run-time number."""

    items: Any

    def __getitem__(self, index: Any) -> Any:
        known = steps.steps_of(self.items) if isinstance(index, Number) else None
        return self.items[index] if known is None else known.at(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.items[index] = value

    def __delitem__(self, index: Any) -> None:
        del self.items[index]


def read(x: Any, name: str, error: str | None = None) -> Any:
    """The value of the variable `name`, which holds `x`. If it is None, `error` will follow."""
    x = read_or_none(x, name)
    return optionals.value_of(x, name, error) if type(x) is forms.OrNone else x


def read_or_none(x: Any, name: str) -> Any:
    """The same, for a reader that knows what to do with an `OrNone`."""
    x = _assigned(x, name)
    return optionals.settled(x) if type(x) is forms.OrNone else x


def read_result(x: Any, name: str, flow: Any) -> Any:
    """The same, after `return`."""
    is_kept = type(x := read_or_none(x, name)) is forms.OrNone
    return x if is_kept and optionals.is_result_of_the_call(flow) else read(x, name)


def _assigned(x: Any, name: str) -> Any:
    if type(x) is forms.Lost:
        numbers.refuse(x.cause, forms.REMEDY, x.sites)
    if type(x) is not forms.Maybe:
        return x
    if x.is_assigned is False:
        raise UnboundLocalError(f"cannot access local variable {name!r}, which has no value")
    leaves = [] if type(x.value) is forms.OrNone else pytree.tree_leaves(x.value)
    if not all(isinstance(leaf, Tensor) or numbers.class_of(leaf) for leaf in leaves):
        cause = f"`{name}` is set only if a tensor says so"
        numbers.refuse(cause, "Set it before the loop or branch too.", x.is_assigned.sites)
    with active().at_user_line():
        message = f"`{name}` is read before it is set"
        checks.require(x.is_assigned.value, UnsetVariableError, message, x.is_assigned.sites)
    return x.value

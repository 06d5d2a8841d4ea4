"""Finds a name to which the arms of a staged branch give a longer list, tuple or tensor.

if x.sum() > 0:             is merged as if it were
    ys = (*ys, x)           `ys.append(x)`
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.python.control.growth.of_lists import Part, starts_with
from tritongrad.frontend.python.control.growth.of_tensors import leaf_at, set_leaf
from tritongrad.frontend.python.control.lvalues import Changes, Lvalue
from tritongrad.frontend.python.histories import growing_tensors
from tritongrad.frontend.python.values import copies
from tritongrad.frontend.state.contents import refill
from tritongrad.frontend.trace.tracer import active


class Addition(NamedTuple):
    extend: Callable[[Sequence[Any]], Any]  # takes the merged entries
    added: Sequence[Sequence[Any]]  # by each arm


def prepend(owner: Any, entries: Sequence[Any]) -> None:
    refill(owner, [*entries, *owner])


def additions(lvalue: Lvalue, values: Sequence[Any], changes: Sequence[Changes]) -> list[Addition]:
    """What the arms add to the value of `lvalue`, if that is all in which their `values` differ."""
    old = lvalue.before
    if any(arm.reach(old) for arm in changes):
        return []
    leaves = pytree.tree_leaves(old) if active().staging.growing_tensors else ()
    if any(map(growing_tensors.rows_of, leaves)):
        return _to_tensors(lvalue, values)
    if type(old) not in (list, tuple) or not old or any(type(x) is not type(old) for x in values):
        return []
    found = _addition(old, values, lvalue.get, lambda entries: lvalue.set(type(old)(entries)))
    if found and type(old) is list:  # one arm may keep the very list, which has other names
        copies.watch([old], frozenset())
    return [found] if found else []


def _addition(
    old: Sequence[Any],
    values: Sequence[Sequence[Any]],
    get: Callable[[], Sequence[Any]],
    put: Callable[[Sequence[Any]], Any],
) -> Addition | None:
    if all(starts_with(x, old) for x in values):
        return Addition(lambda new: put([*get(), *new]), [x[len(old) :] for x in values])
    if all(starts_with(x[::-1], old[::-1]) for x in values):
        return Addition(lambda new: put([*new, *get()]), [x[: len(x) - len(old)] for x in values])
    return None


def _to_tensors(lvalue: Lvalue, values: Sequence[Any]) -> list[Addition]:
    found = []
    for position, old in enumerate(pytree.tree_leaves(lvalue.before)):
        news = [leaf_at(Part(lvalue, position), x) for x in values]
        if any(x is not old for x in news):
            found.append(_to_tensor(Part(lvalue, position), old, news))
    return [x for x in found if x] if all(found) else []


def _to_tensor(part: Part, old: Any, news: Sequence[Any]) -> Addition | None:
    first = growing_tensors.rows_of(old)
    others = [*filter(None, map(growing_tensors.rows_of, news))]
    if not first or len(others) < len(news):
        return None

    def get() -> Sequence[Any]:
        rows = growing_tensors.rows_of(leaf_at(part, part.lvalue.get()))
        return rows.entries if rows else ()

    def put(entries: Sequence[Any]) -> None:
        set_leaf(part, growing_tensors.joined(entries, old, first.axis, first.is_recorded))

    return _addition(first.entries, [x.entries for x in others], get, put)

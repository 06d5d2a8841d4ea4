"""Python values as trees, and the placeholders that a variable may hold after a loop or branch.

    opened({"h": h, "state": State(c)})     a `Node` whose children are `h` and `State(c)`

abstract_values.py joins two such trees into one that covers both.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.cpython.python_features import FROZEN_MAPPINGS
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.values import choices, instances
from tritongrad.frontend.python.values.choices import Choice
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.snapshot import read_parts
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.ir import TensorType

ANY = object()  # a value that is never read


class Conflict(Exception):
    """No abstract value covers both of two values."""


@dataclass(frozen=True)
class Leaf:
    """A tensor or a number that is known only at run time."""

    type: TensorType
    device: torch.device | None  # None for a Python number


@dataclass(frozen=True, eq=False)
class MaybeUndefined(instances.Holder):
    """What a variable holds if only some paths assign to it."""

    value: Any
    is_assigned: Any


@dataclass(frozen=True, eq=False)
class OrNone(instances.Holder):
    """What a variable holds if it is None on some paths. See optionals.py."""

    value: Any
    is_set: Any


@dataclass(frozen=True, eq=False)
class Poison:
    """What a variable holds after a `Conflict`. Only reading it is an error."""

    cause: str
    sites: frozenset[LoopSite]


class RegionLocal:
    """The base of classes whose instances cannot leave the region that made them."""


@dataclass(frozen=True, eq=False)
class Node:
    """A container inside an abstract value."""

    kind: Any  # equal for containers that have the same parts
    children: Sequence[Any]
    unflatten: Callable[[Sequence[Any]], Any]
    orders: frozenset[tuple[Any, ...]] = frozenset()  # those that a dict's keys may be in
    is_object: bool = False  # whether instances.py has taken it apart


class Orders(NamedTuple):
    """The possible key orders of a dict. Holding the dict keeps its id from being reused."""

    owner: Any
    keys: frozenset[tuple[Any, ...]]
    sites: frozenset[LoopSite]


_ONE_ORDER = Orders(None, frozenset(), frozenset())


def require_order(x: Any) -> None:
    """The program is about to iterate over `x`, so its order must be the same on every path."""
    if (tracer := current()) and (orders := tracer.staging.dict_orders.get(id(x))):
        cause = "the order of this dict's keys differs between iterations or branches"
        emit.refuse(cause, "Give it the same order everywhere, or index it.", orders.sites)


def opened(x: Any) -> Node | None:
    """`x` as a container with its children, or None if it is no container."""
    if isinstance(x, (Node, Leaf, Poison, RegionLocal, Tensor, SymbolicScalar, type)):
        return x if isinstance(x, Node) else None
    if isinstance(x, instances.Holder):
        instances.note_part(x, *x.HELD)
    if type(x) is Choice:
        return choice_node([*x.flags, *x.alternatives])
    if isinstance(x, torch.nn.Module):
        return _open_object(x)
    read_parts(x, instances.readers())
    if type(x) in (dict, *FROZEN_MAPPINGS):  # in any order
        keys = sorted(x, key=repr)
        return Node(
            keys,
            [x[k] for k in keys],
            lambda new: x | dict(zip(keys, new, strict=True)),
            frozenset([tuple(x)]) | active().staging.dict_orders.get(id(x), _ONE_ORDER).keys,
        )
    parts, spec = pytree.tree_flatten(x, lambda part: part is not x)
    if not spec.is_leaf():
        return Node(spec, parts, spec.unflatten)
    if not dataclasses.is_dataclass(x):
        return _open_object(x)
    names = [field.name for field in dataclasses.fields(x)]
    names += sorted(getattr(x, "__dict__", {}).keys() - names)

    def unflatten(values: Sequence[Any]) -> Any:
        new = copy.copy(x)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(new, name, value)
        return new

    return Node(
        type(x) if type(x) in (MaybeUndefined, OrNone) else (type(x), names),
        [getattr(x, name) for name in names],
        unflatten,
    )


def is_old_object(x: Any) -> bool:
    """Whether `x` is an object from before the region. Opening it would guard on all its parts."""
    if not instances.can_rebuild(x) or dataclasses.is_dataclass(x):
        return False
    return type(x) not in pytree.SUPPORTED_NODES and instances.existed(x)


def _open_object(x: Any) -> Node | None:
    parts = instances.parts_of(x)
    return parts and Node(*parts, is_object=True)


def choice_node(children: Sequence[Any]) -> Node:
    """The node of a `Choice`. Its children are the flags, and then as many alternatives."""
    count = len(children) // 2
    return Node(Choice, children, lambda new: Choice(new[:count], new[count:]))


def is_choice(x: Any) -> bool:
    return type(x) is Choice or (isinstance(x, Node) and x.kind is Choice)


def options_of(x: Any) -> list[tuple[Any, Any]]:
    """The flag and the alternative of each option of `x`. Any one object has a single option."""
    if is_choice(x) and (node := opened(x)):
        count = len(node.children) // 2
        return list(zip(node.children[:count], node.children[count:], strict=True))
    if not (x.is_object if isinstance(x, Node) else choices.can_pick(x)) or x is EMPTY:
        raise Conflict
    return [(True, x)]


def has_choice(abstract: Any) -> bool:
    children = abstract.children if isinstance(abstract, Node) else ()
    return is_choice(abstract) or any(map(has_choice, children))


def may_lack_an_object(abstract: Any) -> bool:
    """Whether `abstract` is None or undefined on some paths, and on others more than mere data."""
    if not isinstance(abstract, Node) or abstract.kind not in (MaybeUndefined, OrNone):
        return False
    return not _is_data(abstract.children[0])


def _is_data(x: Any) -> bool:
    """Whether `x` is a tensor, a number or a pytree of those, or the abstract value of one."""
    if isinstance(x, Node):
        is_tree = isinstance(x.kind, list | pytree.TreeSpec) or x.kind is OrNone
        return is_tree and all(map(_is_data, x.children))
    leaves = pytree.tree_leaves(x)
    return all(isinstance(y, Tensor | Leaf) or y is ANY or class_of(y) for y in leaves)


def is_maybe_undefined(x: Any) -> bool:
    return isinstance(x, MaybeUndefined) or (isinstance(x, Node) and x.kind is MaybeUndefined)


def as_maybe_undefined(x: Any) -> Any:
    if is_maybe_undefined(x) or x is ANY:
        return x
    return MaybeUndefined(ANY, False) if x is EMPTY else MaybeUndefined(x, True)


def is_or_none(x: Any) -> bool:
    return isinstance(x, OrNone) or (isinstance(x, Node) and x.kind is OrNone)


def as_or_none(x: Any) -> Any:
    if is_or_none(x) or x is ANY:
        return x
    if x is not None and not _is_fixed(x):
        raise Conflict
    return OrNone(ANY, False) if x is None else OrNone(x, True)


def _is_fixed(x: Any) -> bool:
    """Whether `x` is a tensor, a number, an object or a tuple of those, or its abstract value."""
    if isinstance(x, Node) and (x.is_object or x.kind is Choice):
        return True
    x = x.unflatten(x.children) if isinstance(x, Node) else x
    if isinstance(x, tuple):
        return all(map(_is_fixed, x))
    is_object = type(x) is Choice or (choices.can_pick(x) and x is not EMPTY)
    return is_object or isinstance(x, Tensor | Leaf) or class_of(x) is not None

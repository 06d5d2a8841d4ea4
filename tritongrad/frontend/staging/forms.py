"""What two Python values have in common, so that one run-time value can stand for either.

A *form* is a Python value with a `Slot` wherever the two differ. `lower` gives the tensors that
fill its slots for one value, and `rebuild` makes the value that holds a region's results in them.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.frontend.agreement import outline
from tritongrad.frontend.containers import EMPTY, PLAIN, same_value
from tritongrad.frontend.memory import Scope
from tritongrad.frontend.phis.record import Narrow
from tritongrad.frontend.python_state import read_parts
from tritongrad.frontend.size_equations import equate
from tritongrad.frontend.sizes import same_size
from tritongrad.frontend.staging import copies, numbers
from tritongrad.frontend.staging.numbers import Number, class_of
from tritongrad.frontend.tracer import Site, active, current, type_of
from tritongrad.ir import TensorType, build
from tritongrad.torch_internals import pytree

ANY = object()  # a value that is never read
REMEDY = "Give it one structure, shape and dtype on every path, from before the loop or branch."
_CPU = torch.device("cpu")


class Conflict(Exception):
    """Two values have no common form."""


@dataclass(frozen=True)
class Slot:
    type: TensorType
    device: torch.device | None  # None for a Python number


@dataclass(frozen=True, eq=False)
class Maybe:
    """What a variable holds if only some paths assign to it."""

    value: Any
    is_assigned: Any


@dataclass(frozen=True, eq=False)
class OrNone:
    """What a variable holds if it is None on some paths. See optionals.py."""

    value: Any
    is_set: Any


@dataclass(frozen=True, eq=False)
class Lost:
    """What a variable holds after a conflict. It is an error only to read it."""

    cause: str
    sites: frozenset[Site]


class Opaque:
    """Of a class whose instances cannot leave their region."""


@dataclass(frozen=True, eq=False)
class _Node:
    kind: Any  # equal for containers that have the same parts
    children: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    orders: frozenset[tuple[Any, ...]] = frozenset()  # that the keys of a dict may be in


class _Orders(NamedTuple):
    """A dict whose order depends on the path. Holding it keeps its id valid."""

    owner: Any
    keys: frozenset[tuple[Any, ...]]
    sites: frozenset[Site]


_ONE_ORDER = _Orders(None, frozenset(), frozenset())


def require_order(x: Any) -> None:
    """The program goes through `x` in order."""
    if (tracer := current()) and (orders := tracer.staging.orders.get(id(x))):
        cause = "the order of this dict's keys differs between iterations or branches"
        numbers.refuse(cause, "Give it the same order everywhere, or index it.", orders.sites)


def _open(x: Any) -> _Node | None:
    if isinstance(x, (_Node, Slot, Lost, Opaque, Tensor, Number, torch.nn.Module, type)):
        return x if isinstance(x, _Node) else None
    read_parts(x)
    if type(x) is dict:  # in any order
        keys = sorted(x, key=repr)
        return _Node(
            keys,
            [x[k] for k in keys],
            lambda new: x | dict(zip(keys, new, strict=True)),
            frozenset([tuple(x)]) | active().staging.orders.get(id(x), _ONE_ORDER).keys,
        )
    parts, spec = pytree.tree_flatten(x, lambda part: part is not x)
    if not spec.is_leaf():
        return _Node(spec, parts, spec.unflatten)
    if not dataclasses.is_dataclass(x):
        return None
    names = [field.name for field in dataclasses.fields(x)]
    names += sorted(getattr(x, "__dict__", {}).keys() - names)

    def rebuild(values: Sequence[Any]) -> Any:
        new = copy.copy(x)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(new, name, value)
        return new

    return _Node(
        type(x) if type(x) in (Maybe, OrNone) else (type(x), names),
        [getattr(x, name) for name in names],
        rebuild,
    )


def _is_maybe(x: Any) -> bool:
    return isinstance(x, Maybe) or (isinstance(x, _Node) and x.kind is Maybe)


def _as_maybe(x: Any) -> Any:
    return x if _is_maybe(x) or x is ANY else Maybe(ANY, False) if x is EMPTY else Maybe(x, True)


def is_or_none(x: Any) -> bool:
    return isinstance(x, OrNone) or (isinstance(x, _Node) and x.kind is OrNone)


def as_or_none(x: Any) -> Any:
    if is_or_none(x) or x is ANY:
        return x
    if x is not None and not _is_fixed(x):
        raise Conflict
    return OrNone(ANY, False) if x is None else OrNone(x, True)


def _is_fixed(x: Any) -> bool:
    """Whether `x` is a tensor, a number or a tuple of those, or the form of one."""
    if isinstance(x, _Node):
        return not copies.is_mutable(x.rebuild(x.children)) and all(map(_is_fixed, x.children))
    if isinstance(x, tuple):
        return all(map(_is_fixed, x))
    return isinstance(x, Tensor | Slot) or class_of(x) is not None


def _as_node_of(form: _Node, value: Any) -> Any:
    if form.kind is Maybe:
        return _as_maybe(value)
    return as_or_none(value) if form.kind is OrNone else value


def slot_of(x: Any) -> Slot | None:
    if isinstance(x, Tensor):
        if active().storage(x).unknown_since:
            raise Conflict
        return Slot(type_of(active().fake(x)), x.device)
    if cls := class_of(x):
        return Slot(TensorType(numbers.DTYPES[cls]), None)
    return x if isinstance(x, Slot) else None


def join(a: Any, b: Any) -> Any:
    """The form of both. It is `a` itself if that covers `b` already."""
    if isinstance(a, Lost | Opaque) or isinstance(b, Lost | Opaque):
        raise Conflict
    if a is b or (isinstance(a, PLAIN) and same_value(a, b)) or same_size(a, b):
        return a
    if a is ANY or b is ANY:
        return slotted(b if a is ANY else a)
    if any(x is EMPTY or _is_maybe(x) for x in (a, b)):
        a, b = _as_maybe(a), _as_maybe(b)
    elif is_or_none(a) or is_or_none(b):
        a, b = as_or_none(a), as_or_none(b)
    if (first := slot_of(a)) and (second := slot_of(b)):
        common = _common_slot(first, second)
        return a if isinstance(a, Slot) and a == common else common
    left, right = _open(a), _open(b)
    if not left or not right or left.kind != right.kind:
        raise Conflict
    children = [*map(join, left.children, right.children)]
    if not right.orders <= left.orders:  # after a loop, the order is that of its body
        return dataclasses.replace(right, children=children, orders=left.orders | right.orders)
    return _with_children(left if copies.is_mutable(a) else a, left, children)


def slotted(x: Any, constants: bool = False) -> Any:
    """The form with a slot for everything in `x` that is known only at run time, or is a number."""
    if isinstance(x, Tensor | Number | torch.SymInt) or (constants and class_of(x)):
        return slot_of(x)
    if not constants and copies.is_mutable(x) and copies.has_a_name(x):
        return x
    if node := _open(x):
        return _with_children(x, node, [slotted(child, constants) for child in node.children])
    if x is ANY or isinstance(x, (*PLAIN, Slot, torch.nn.Module, type)):
        return x
    raise Conflict  # each trace would make it anew, perhaps around the region's own tensors


def check(form: Any, scope: Scope | None, strict: bool) -> None:
    """Raise Conflict unless `form` can exist in `scope` and, if `strict`, is always assigned."""
    if isinstance(form, Slot) and not active().sizes.are_visible(form.type.shape, scope):
        raise Conflict
    if strict and (form is EMPTY or _is_maybe(form) or is_or_none(form)):
        raise Conflict
    for child in form.children if isinstance(form, _Node) else ():
        check(child, scope, strict)


def _with_children(x: Any, node: _Node, children: list[Any]) -> Any:
    is_same = all(new is old for new, old in zip(children, node.children, strict=True))
    return x if is_same else dataclasses.replace(node, children=children)


def _common_slot(a: Slot, b: Slot) -> Slot:
    a, b = (a, b) if a.device else (b, a)
    if not a.device:
        return Slot(TensorType(torch.promote_types(a.type.dtype, b.type.dtype)), None)
    if not b.device:  # a number takes the type of the tensor that it meets
        if torch.can_cast(b.type.dtype, a.type.dtype):
            return a
    elif a.type == b.type and (a.device == b.device or not a.type.rank):
        return a if b.device == _CPU else b
    else:
        equate(active().sizes, a.type.shape, b.type.shape)
    raise Conflict


def lower(value: Any, form: Any) -> Iterator[Tensor]:
    if isinstance(form, _Node):
        node = None if value is ANY else _open(_as_node_of(form, value))
        for i, child in enumerate(form.children):
            yield from lower(node.children[i] if node else ANY, child)
    elif isinstance(form, Slot) and isinstance(value, Tensor):
        yield value
    elif isinstance(form, Slot):
        yield _filled(value, form)


def _filled(number: Any, slot: Slot) -> Tensor:
    tracer = active()
    value = numbers.value_of(0 if number is ANY else number, slot.type)
    if number is ANY:
        tracer.phis.unread.add(value)
    elif slot.device:
        value = value if value.constant is not None else build.identity(value)
        tracer.phis.narrow[value] = Narrow(classes=frozenset([numbers.widest(number)]))
        tracer.phis.numbers.add(value)
    with tracer.paused(), torch.no_grad():
        return tracer.wrap(value, slot.device or _CPU)


def rebuild(form: Any, tensors: Iterator[Tensor], sites: frozenset[Site] | None) -> Any:
    """With no `sites` the tensors are real, and numbers are read from them."""
    if isinstance(form, _Node):
        value = form.rebuild([rebuild(child, tensors, sites) for child in form.children])
        if len(form.orders) > 1 and sites is not None:
            active().staging.orders[id(value)] = _Orders(value, form.orders, sites)
        if form.kind is OrNone and type(value.is_set) is bool:
            return value.value if value.is_set else None
        return value.value if form.kind is Maybe and value.is_assigned is True else value
    if not isinstance(form, Slot):
        return form
    tensor = next(tensors)
    if form.device:
        return tensor
    return tensor.item() if sites is None else Number(active().alias(tensor).read(), sites)


def copied(value: Any, form: Any) -> Iterator[Any]:
    """The mutable parts of `value` that `rebuild` makes anew."""
    if isinstance(form, _Node) and value is not ANY:
        node = _open(value := _as_node_of(form, value))
        if copies.is_mutable(value):
            yield value
        for part, child in zip(node.children if node else (), form.children, strict=False):
            yield from copied(part, child)


def describe(x: Any) -> str:
    if isinstance(x, Maybe | OrNone):
        return "None or " * isinstance(x, OrNone) + describe(x.value)
    if x is EMPTY or x is ANY or isinstance(x, Lost):
        return "of no one type" if isinstance(x, Lost) else "not set"
    return outline(pytree.tree_map_only(Number, lambda n: numbers.widest(n)(), x))

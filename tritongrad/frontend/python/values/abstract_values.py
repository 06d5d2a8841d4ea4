"""Abstract values: what two Python values have in common, so that a region can return either.

    join((x, 1, "relu"), (y, 2, "relu"))   is   (Leaf(f32[3]), Leaf(i64), "relu")

An abstract value is a Python value with a `Leaf` wherever the values that it covers differ.
`flatten` gives one value's tensor for each leaf, and these become a region's results. `unflatten`
builds a Python value around such results.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.cpython.python_features import FROZEN_MAPPINGS
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.values import copies
from tritongrad.frontend.regions.structure_checks import outline
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state.contents import EMPTY, PLAIN, same_value
from tritongrad.frontend.state.snapshot import read_parts
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Broadcasted
from tritongrad.frontend.trace.size_equations import equate
from tritongrad.frontend.trace.sizes import same_size
from tritongrad.frontend.trace.tracer import active, current, type_of
from tritongrad.ir import TensorType, build

ANY = object()  # a value that is never read
REMEDY = "Give it one structure, shape and dtype on every path, from before the loop or branch."
_CPU = torch.device("cpu")


class Conflict(Exception):
    """No abstract value covers both of two values."""


@dataclass(frozen=True)
class Leaf:
    """A tensor or a number that is known only at run time."""

    type: TensorType
    device: torch.device | None  # None for a Python number


@dataclass(frozen=True, eq=False)
class MaybeUndefined:
    """What a variable holds if only some paths assign to it."""

    value: Any
    is_assigned: Any


@dataclass(frozen=True, eq=False)
class OrNone:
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
class _Node:
    """A container inside an abstract value."""

    kind: Any  # equal for containers that have the same parts
    children: Sequence[Any]
    unflatten: Callable[[Sequence[Any]], Any]
    orders: frozenset[tuple[Any, ...]] = frozenset()  # those that a dict's keys may be in


class _Orders(NamedTuple):
    """The possible key orders of a dict. Holding the dict keeps its id from being reused."""

    owner: Any
    keys: frozenset[tuple[Any, ...]]
    sites: frozenset[LoopSite]


_ONE_ORDER = _Orders(None, frozenset(), frozenset())


def require_order(x: Any) -> None:
    """The program is about to iterate over `x`, so its order must be the same on every path."""
    if (tracer := current()) and (orders := tracer.staging.dict_orders.get(id(x))):
        cause = "the order of this dict's keys differs between iterations or branches"
        emit.refuse(cause, "Give it the same order everywhere, or index it.", orders.sites)


def _open(x: Any) -> _Node | None:
    """`x` as a container with its children, or None if it is no container."""
    if isinstance(
        x, (_Node, Leaf, Poison, RegionLocal, Tensor, SymbolicScalar, torch.nn.Module, type)
    ):
        return x if isinstance(x, _Node) else None
    read_parts(x)
    if type(x) in (dict, *FROZEN_MAPPINGS):  # in any order
        keys = sorted(x, key=repr)
        return _Node(
            keys,
            [x[k] for k in keys],
            lambda new: x | dict(zip(keys, new, strict=True)),
            frozenset([tuple(x)]) | active().staging.dict_orders.get(id(x), _ONE_ORDER).keys,
        )
    parts, spec = pytree.tree_flatten(x, lambda part: part is not x)
    if not spec.is_leaf():
        return _Node(spec, parts, spec.unflatten)
    if not dataclasses.is_dataclass(x):
        return None
    names = [field.name for field in dataclasses.fields(x)]
    names += sorted(getattr(x, "__dict__", {}).keys() - names)

    def unflatten(values: Sequence[Any]) -> Any:
        new = copy.copy(x)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(new, name, value)
        return new

    return _Node(
        type(x) if type(x) in (MaybeUndefined, OrNone) else (type(x), names),
        [getattr(x, name) for name in names],
        unflatten,
    )


def _is_maybe_undefined(x: Any) -> bool:
    return isinstance(x, MaybeUndefined) or (isinstance(x, _Node) and x.kind is MaybeUndefined)


def _as_maybe_undefined(x: Any) -> Any:
    if _is_maybe_undefined(x) or x is ANY:
        return x
    return MaybeUndefined(ANY, False) if x is EMPTY else MaybeUndefined(x, True)


def is_or_none(x: Any) -> bool:
    return isinstance(x, OrNone) or (isinstance(x, _Node) and x.kind is OrNone)


def as_or_none(x: Any) -> Any:
    if is_or_none(x) or x is ANY:
        return x
    if x is not None and not _is_fixed(x):
        raise Conflict
    return OrNone(ANY, False) if x is None else OrNone(x, True)


def _is_fixed(x: Any) -> bool:
    """Whether `x` is a tensor, a number or a tuple of those, or the abstract value of one."""
    if isinstance(x, _Node):
        return not copies.is_mutable(x.unflatten(x.children)) and all(map(_is_fixed, x.children))
    if isinstance(x, tuple):
        return all(map(_is_fixed, x))
    return isinstance(x, Tensor | Leaf) or class_of(x) is not None


def _as_node_of(abstract: _Node, value: Any) -> Any:
    if abstract.kind is MaybeUndefined:
        return _as_maybe_undefined(value)
    return as_or_none(value) if abstract.kind is OrNone else value


def leaf_of(x: Any) -> Leaf | None:
    if isinstance(x, Tensor):
        if active().storage(x).invalidation:
            raise Conflict
        return Leaf(type_of(active().fake(x)), x.device)
    if cls := class_of(x):
        return Leaf(TensorType(symbolic_scalars.DTYPES[cls]), None)
    return x if isinstance(x, Leaf) else None


def join(a: Any, b: Any) -> Any:
    """The abstract value that covers both. It is `a` itself if that already covers `b`."""
    if isinstance(a, Poison | RegionLocal) or isinstance(b, Poison | RegionLocal):
        raise Conflict
    if a is b or (isinstance(a, PLAIN) and same_value(a, b)) or same_size(a, b):
        return a
    if a is ANY or b is ANY:
        return generalize(b if a is ANY else a)
    if any(x is EMPTY or _is_maybe_undefined(x) for x in (a, b)):
        a, b = _as_maybe_undefined(a), _as_maybe_undefined(b)
    elif is_or_none(a) or is_or_none(b):
        a, b = as_or_none(a), as_or_none(b)
    if (first := leaf_of(a)) and (second := leaf_of(b)):
        common = _common_leaf(first, second)
        return a if isinstance(a, Leaf) and a == common else common
    left, right = _open(a), _open(b)
    if not left or not right or left.kind != right.kind:
        raise Conflict
    children = [*map(join, left.children, right.children)]
    if not right.orders <= left.orders:  # after a loop, the order is that of its body
        return dataclasses.replace(right, children=children, orders=left.orders | right.orders)
    return _with_children(left if copies.is_mutable(a) else a, left, children)


def generalize(x: Any, constants: bool = False) -> Any:
    """The abstract value with a leaf for each part of `x` that is known only at run time.

    With `constants`, each Python number becomes a leaf too.
    """
    if isinstance(x, Tensor | SymbolicScalar | torch.SymInt) or (constants and class_of(x)):
        return leaf_of(x)
    if not constants and copies.is_mutable(x) and copies.has_a_name(x):
        return x
    if node := _open(x):
        return _with_children(x, node, [generalize(child, constants) for child in node.children])
    if x is ANY or isinstance(x, (*PLAIN, Leaf, torch.nn.Module, type)):
        return x
    raise Conflict  # each trace makes a new one, which may hold the region's tensors


def check(abstract: Any, scope: Scope | None, strict: bool) -> None:
    """Raise `Conflict` if `abstract` has a size that is not visible in `scope`.

    With `strict`, also raise if it may be undefined or None, which only a variable may be.
    """
    if isinstance(abstract, Leaf) and not active().sizes.are_visible(abstract.type.shape, scope):
        raise Conflict
    if strict and (abstract is EMPTY or _is_maybe_undefined(abstract) or is_or_none(abstract)):
        raise Conflict
    for child in abstract.children if isinstance(abstract, _Node) else ():
        check(child, scope, strict)


def _with_children(x: Any, node: _Node, children: list[Any]) -> Any:
    is_same = all(new is old for new, old in zip(children, node.children, strict=True))
    return x if is_same else dataclasses.replace(node, children=children)


def _common_leaf(a: Leaf, b: Leaf) -> Leaf:
    a, b = (a, b) if a.device else (b, a)
    if not a.device:
        return Leaf(TensorType(torch.promote_types(a.type.dtype, b.type.dtype)), None)
    if not b.device:  # a number takes the type of the tensor that it meets
        if torch.can_cast(b.type.dtype, a.type.dtype):
            return a
    elif a.type == b.type and (a.device == b.device or not a.type.rank):
        return a if b.device == _CPU else b
    else:
        equate(active().sizes, a.type.shape, b.type.shape)
    raise Conflict


def leaves(abstract: Any) -> list[Leaf]:
    if isinstance(abstract, _Node):
        return [leaf for child in abstract.children for leaf in leaves(child)]
    return [abstract] if isinstance(abstract, Leaf) else []


def flatten(value: Any, abstract: Any) -> Iterator[Tensor]:
    """The tensor that `value` has at each leaf of `abstract`."""
    if isinstance(abstract, _Node):
        node = None if value is ANY else _open(_as_node_of(abstract, value))
        for i, child in enumerate(abstract.children):
            yield from flatten(node.children[i] if node else ANY, child)
    elif isinstance(abstract, Leaf) and isinstance(value, Tensor):
        yield value
    elif isinstance(abstract, Leaf):
        yield _filled(value, abstract)


def _filled(number: Any, leaf: Leaf) -> Tensor:
    """A tensor of the leaf's type that holds `number`. For ANY its contents are undefined."""
    tracer = active()
    value = symbolic_scalars.value_of(0 if number is ANY else number, leaf.type)
    if number is ANY:
        tracer.phis.undefined.add(value)
    elif leaf.device:
        value = value if value.constant is not None else build.identity(value)
        tracer.phis.broadcasted[value] = Broadcasted(
            classes=frozenset([symbolic_scalars.widest_class(number)])
        )
        tracer.phis.numbers.add(value)
    with tracer.paused(), torch.no_grad():
        return tracer.wrap(value, leaf.device or _CPU)


def unflatten(abstract: Any, tensors: Iterator[Tensor], sites: frozenset[LoopSite] | None) -> Any:
    """The Python value that has `tensors` at the leaves of `abstract`.

    During capture a number becomes a symbolic scalar from the loops at `sites`. After a compiled
    call `sites` is None, and numbers are read from the real tensors.
    """
    if isinstance(abstract, _Node):
        value = abstract.unflatten(
            [unflatten(child, tensors, sites) for child in abstract.children]
        )
        if len(abstract.orders) > 1 and sites is not None:
            active().staging.dict_orders[id(value)] = _Orders(value, abstract.orders, sites)
        if abstract.kind is OrNone and type(value.is_set) is bool:
            return value.value if value.is_set else None
        return (
            value.value if abstract.kind is MaybeUndefined and value.is_assigned is True else value
        )
    if not isinstance(abstract, Leaf):
        return abstract
    tensor = next(tensors)
    if abstract.device:
        return tensor
    return tensor.item() if sites is None else SymbolicScalar(active().alias(tensor).read(), sites)


def copied(value: Any, abstract: Any) -> Iterator[Any]:
    """The mutable parts of `value` of which `unflatten` makes copies."""
    if isinstance(abstract, _Node) and value is not ANY:
        node = _open(value := _as_node_of(abstract, value))
        if copies.is_mutable(value):
            yield value
        for part, child in zip(node.children if node else (), abstract.children, strict=False):
            yield from copied(part, child)


def describe(x: Any) -> str:
    if isinstance(x, MaybeUndefined | OrNone):
        return f"None or {describe(x.value)}" if isinstance(x, OrNone) else describe(x.value)
    if x is EMPTY or x is ANY or isinstance(x, Poison):
        return "of no one type" if isinstance(x, Poison) else "not set"
    return outline(
        pytree.tree_map_only(SymbolicScalar, lambda n: symbolic_scalars.widest_class(n)(), x)
    )

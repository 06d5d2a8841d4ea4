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
from tritongrad.frontend.python.values import choices, copies, instances
from tritongrad.frontend.python.values.choices import Choice
from tritongrad.frontend.regions.structure_checks import outline
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state.contents import EMPTY, PLAIN, same_value
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, read_parts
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
class _Node:
    """A container inside an abstract value."""

    kind: Any  # equal for containers that have the same parts
    children: Sequence[Any]
    unflatten: Callable[[Sequence[Any]], Any]
    orders: frozenset[tuple[Any, ...]] = frozenset()  # those that a dict's keys may be in
    is_object: bool = False  # whether instances.py has taken it apart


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
    if isinstance(x, (_Node, Leaf, Poison, RegionLocal, Tensor, SymbolicScalar, type)):
        return x if isinstance(x, _Node) else None
    if isinstance(x, instances.Holder):
        instances.note_part(x, *x.HELD)
    if type(x) is Choice:
        return _choice([*x.flags, *x.alternatives])
    if isinstance(x, torch.nn.Module):
        return _open_object(x)
    read_parts(x, instances.readers())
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
        return _open_object(x)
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


def _open_object(x: Any) -> _Node | None:
    parts = instances.parts_of(x)
    return parts and _Node(*parts, is_object=True)


def _choice(children: Sequence[Any]) -> _Node:
    """The node of a `Choice`. Its children are the flags, and then as many alternatives."""
    count = len(children) // 2
    return _Node(Choice, children, lambda new: Choice(new[:count], new[count:]))


def _is_choice(x: Any) -> bool:
    return type(x) is Choice or (isinstance(x, _Node) and x.kind is Choice)


def _options(x: Any) -> list[tuple[Any, Any]]:
    """The flag and the alternative of each option of `x`. Any one object has a single option."""
    if _is_choice(x) and (node := _open(x)):
        count = len(node.children) // 2
        return list(zip(node.children[:count], node.children[count:], strict=True))
    if not (x.is_object if isinstance(x, _Node) else choices.can_pick(x)) or x is EMPTY:
        raise Conflict
    return [(True, x)]


def _lined_up(x: Any, alternatives: Sequence[Any]) -> _Node:
    """`x` as a choice that has each alternative at the position of its like in `alternatives`.

    Those that have no like come after them.
    """
    options = [(False, ANY)] * len(alternatives)
    for flag, value in _options(x):
        same = (i for i, other in enumerate(alternatives) if other is value)
        like = (i for i, other in enumerate(alternatives) if _can_join(other, value))
        if (i := next(same, None)) is None and (i := next(like, None)) is None:
            options.append((flag, value))
        elif options[i][1] is ANY:
            options[i] = flag, value
        else:
            raise Conflict
    return _choice([part for parts in zip(*options, strict=True) for part in parts])


def _can_join(a: Any, b: Any) -> bool:
    try:
        join(a, b)
    except Conflict:
        return False
    return True


def _join_as_choice(a: Any, b: Any) -> Any:
    own = _options(a)
    right = _lined_up(b, [value for _, value in own])
    padded = own + [(False, ANY)] * (len(right.children) // 2 - len(own))
    left = _choice([part for parts in zip(*padded, strict=True) for part in parts])
    children = [*map(join, left.children, right.children)]
    return _with_children(a if isinstance(a, _Node) and _is_choice(a) else left, left, children)


def has_choice(abstract: Any) -> bool:
    children = abstract.children if isinstance(abstract, _Node) else ()
    return _is_choice(abstract) or any(map(has_choice, children))


def may_lack_an_object(abstract: Any) -> bool:
    """Whether `abstract` is None or undefined on some paths, and on others more than mere data."""
    if not isinstance(abstract, _Node) or abstract.kind not in (MaybeUndefined, OrNone):
        return False
    return not _is_data(abstract.children[0])


def _is_data(x: Any) -> bool:
    """Whether `x` is a tensor, a number or a pytree of those, or the abstract value of one."""
    if isinstance(x, _Node):
        is_tree = isinstance(x.kind, list | pytree.TreeSpec) or x.kind is OrNone
        return is_tree and all(map(_is_data, x.children))
    leaves = pytree.tree_leaves(x)
    return all(isinstance(y, Tensor | Leaf) or y is ANY or class_of(y) for y in leaves)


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
    """Whether `x` is a tensor, a number, an object or a tuple of those, or its abstract value."""
    if isinstance(x, _Node) and (x.is_object or x.kind is Choice):
        return True
    x = x.unflatten(x.children) if isinstance(x, _Node) else x
    if isinstance(x, tuple):
        return all(map(_is_fixed, x))
    is_object = type(x) is Choice or (choices.can_pick(x) and x is not EMPTY)
    return is_object or isinstance(x, Tensor | Leaf) or class_of(x) is not None


def _as_node_of(abstract: _Node, value: Any) -> Any:
    if abstract.kind is MaybeUndefined:
        return _as_maybe_undefined(value)
    if abstract.kind is Choice:
        return _lined_up(value, [alternative for _, alternative in _options(abstract)])
    return as_or_none(value) if abstract.kind is OrNone else value


def leaf_of(x: Any) -> Leaf | None:
    if isinstance(x, Tensor):
        if active().storage(x).invalidation or active().sizes.has_ended(active().fake(x).shape):
            raise Conflict
        return Leaf(type_of(active().fake(x)), x.device)
    if cls := class_of(x):
        return Leaf(TensorType(symbolic_scalars.DTYPES[cls]), None)
    return x if isinstance(x, Leaf) else None


def join(a: Any, b: Any, may_choose: bool = False) -> Any:
    """The abstract value that covers both. It is `a` itself if that already covers `b`.

    With `may_choose`, two objects that have no common form make a `Choice`.
    """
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
    if _is_choice(a) or _is_choice(b):
        return _join_as_choice(a, b)
    try:
        return _join_parts(a, b, may_choose)
    except Conflict:
        if not may_choose or any(map(dataclasses.is_dataclass, (a, b))):
            raise
    return _join_as_choice(a, b)


def _join_parts(a: Any, b: Any, may_choose: bool) -> Any:
    left, right = _open(a), _open(b)
    if not left or not right or left.kind != right.kind:
        raise Conflict
    if left.is_object and instances.existed(a) and instances.existed(b):
        raise Conflict  # each must keep its identity
    pairs = zip(left.children, right.children, strict=True)
    children = [join(x, y, may_choose and not left.is_object) for x, y in pairs]
    if not right.orders <= left.orders:  # after a loop, the order is that of its body
        return dataclasses.replace(right, children=children, orders=left.orders | right.orders)
    return _with_children(left if copies.is_mutable(a) else a, left, children)


def generalize(x: Any, constants: bool = False) -> Any:
    """The abstract value with a leaf for each part of `x` that is known only at run time.

    With `constants`, each Python number becomes a leaf too.
    """
    if isinstance(x, Tensor | SymbolicScalar | torch.SymInt) or (constants and class_of(x)):
        return leaf_of(x)
    if x is ANY or isinstance(x, (*PLAIN, Leaf)) or instances.is_permanent(x):
        return x
    if isinstance(x, list | dict) or dataclasses.is_dataclass(x):
        if not constants and copies.is_mutable(x) and copies.has_a_name(x):
            return x
    elif not isinstance(x, tuple | instances.Holder | RegionLocal) and instances.existed(x):
        if not constants:
            return x
        if isinstance(x, torch.nn.Module):
            read(Reads.pin, x)  # a later call must not have another in its place
            return x
    if (node := _open(x)) and not (constants and node.kind is Choice):
        return _with_children(x, node, [generalize(child, constants) for child in node.children])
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


def parts_of(abstract: Any) -> Sequence[Any] | None:
    """The abstract values of the items, if `abstract` is that of a tuple or a list."""
    is_node = isinstance(abstract, _Node)
    is_sequence = is_node and isinstance(abstract.unflatten(abstract.children), tuple | list)
    return abstract.children if is_sequence else None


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
    if type(x) is Choice:
        return " or ".join(map(choices.describe, x.alternatives))
    if x is EMPTY or x is ANY or isinstance(x, Poison):
        return "of no one type" if isinstance(x, Poison) else "not set"
    if choices.can_pick(x):
        return choices.describe(x)
    return outline(
        pytree.tree_map_only(SymbolicScalar, lambda n: symbolic_scalars.widest_class(n)(), x)
    )


def obstacle(values: Sequence[Any]) -> str | None:
    """Why no abstract value covers `values`, if that lies inside an object among them."""
    for x in values:
        if x is not EMPTY and x is not ANY and choices.can_pick(x) and not _can_join(ANY, x):
            node = _open(x)
            if node and (inner := obstacle(node.children)):
                return inner
            return f"holds {describe(x)}, which cannot be built again outside the loop or branch"
        if not choices.can_pick(x) and (node := _open(x)) and (inner := obstacle(node.children)):
            return inner
    if len(values) == 2 and type(values[0]) is type(values[1]) and choices.can_pick(values[0]):
        first, second = (instances.attributes_of(x) for x in values)
        for name in first | second:
            pair = first.get(name, EMPTY), second.get(name, EMPTY)
            if any(x is EMPTY for x in pair) or not _can_join(*pair):
                one, other = map(describe, pair)
                return f"has a `{name}` that is {one} on one path, but {other} on another"
    return None

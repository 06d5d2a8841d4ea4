"""Abstract values: what two Python values have in common, so that a region can return either.

    join((x, 1, "relu"), (y, 2, "relu"))   is   (Leaf(f32[3]), Leaf(i64), "relu")

An abstract value is a Python value with a `Leaf` wherever the values that it covers differ.
`flatten` gives one value's tensor for each leaf, and these become a region's results. `unflatten`
builds a Python value around such results.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.python.values import copies, instances
from tritongrad.frontend.python.values.choices import Choice
from tritongrad.frontend.python.values.value_trees import ANY as ANY
from tritongrad.frontend.python.values.value_trees import Conflict as Conflict
from tritongrad.frontend.python.values.value_trees import Leaf as Leaf
from tritongrad.frontend.python.values.value_trees import MaybeUndefined as MaybeUndefined
from tritongrad.frontend.python.values.value_trees import (
    Node,
    Orders,
    as_maybe_undefined,
    as_or_none,
    choice_node,
    is_choice,
    is_maybe_undefined,
    is_old_object,
    is_or_none,
    opened,
    options_of,
)
from tritongrad.frontend.python.values.value_trees import OrNone as OrNone
from tritongrad.frontend.python.values.value_trees import Poison as Poison
from tritongrad.frontend.python.values.value_trees import RegionLocal as RegionLocal
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state.contents import EMPTY, PLAIN, same_value
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Broadcasted
from tritongrad.frontend.trace.size_equations import equate
from tritongrad.frontend.trace.sizes import same_size
from tritongrad.frontend.trace.tracer import active, type_of
from tritongrad.ir import TensorType, build

REMEDY = "Give it one structure, shape and dtype on every path, from before the loop or branch."
_CPU = torch.device("cpu")


def _lined_up(x: Any, alternatives: Sequence[Any]) -> Node:
    """`x` as a choice that has each alternative at the position of its like in `alternatives`.

    Those that have no like come after them.
    """
    options = [(False, ANY)] * len(alternatives)
    for flag, value in options_of(x):
        same = (i for i, other in enumerate(alternatives) if other is value)
        like = (i for i, other in enumerate(alternatives) if can_join(other, value))
        if (i := next(same, None)) is None and (i := next(like, None)) is None:
            options.append((flag, value))
        elif options[i][1] is ANY:
            options[i] = flag, value
        else:
            raise Conflict
    return choice_node([part for parts in zip(*options, strict=True) for part in parts])


def can_join(a: Any, b: Any) -> bool:
    try:
        join(a, b)
    except Conflict:
        return False
    return True


def _join_as_choice(a: Any, b: Any) -> Any:
    own = options_of(a)
    right = _lined_up(b, [value for _, value in own])
    padded = own + [(False, ANY)] * (len(right.children) // 2 - len(own))
    left = choice_node([part for parts in zip(*padded, strict=True) for part in parts])
    children = [*map(join, left.children, right.children)]
    return _with_children(a if isinstance(a, Node) and is_choice(a) else left, left, children)


def _as_node_of(abstract: Node, value: Any) -> Any:
    if abstract.kind is MaybeUndefined:
        return as_maybe_undefined(value)
    if abstract.kind is Choice:
        return _lined_up(value, [alternative for _, alternative in options_of(abstract)])
    return as_or_none(value) if abstract.kind is OrNone else value


def _number_class(x: Any) -> type | None:
    """An `IntEnum`'s member is no mere number here, as it would lose its identity in a leaf."""
    return None if issubclass(type(x), enum.Enum) else class_of(x)


def leaf_of(x: Any) -> Leaf | None:
    if isinstance(x, Tensor):
        if active().storage(x).invalidation or active().sizes.has_ended(active().fake(x).shape):
            raise Conflict
        return Leaf(type_of(active().fake(x)), x.device)
    if cls := _number_class(x):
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
    if any(x is EMPTY or is_maybe_undefined(x) for x in (a, b)):
        a, b = as_maybe_undefined(a), as_maybe_undefined(b)
    elif is_or_none(a) or is_or_none(b):
        a, b = as_or_none(a), as_or_none(b)
    if (first := leaf_of(a)) and (second := leaf_of(b)):
        common = _common_leaf(first, second)
        return a if isinstance(a, Leaf) and a == common else common
    if is_choice(a) or is_choice(b):
        return _join_as_choice(a, b)
    try:
        return _join_parts(a, b, may_choose)
    except Conflict:
        if not may_choose or any(map(dataclasses.is_dataclass, (a, b))):
            raise
    return _join_as_choice(a, b)


def _join_parts(a: Any, b: Any, may_choose: bool) -> Any:
    if is_old_object(a) and is_old_object(b):
        raise Conflict  # each must keep its identity
    left, right = opened(a), opened(b)
    if not left or not right or left.kind != right.kind:
        raise Conflict
    pairs = zip(left.children, right.children, strict=True)
    children = [join(x, y, may_choose and not left.is_object) for x, y in pairs]
    if not right.orders <= left.orders:  # after a loop, the order is that of its body
        return dataclasses.replace(right, children=children, orders=left.orders | right.orders)
    return _with_children(left if copies.is_mutable(a) else a, left, children)


def generalize(x: Any, constants: bool = False) -> Any:
    """The abstract value with a leaf for each part of `x` that is known only at run time.

    With `constants`, each Python number becomes a leaf too.
    """
    if isinstance(x, Tensor | SymbolicScalar | torch.SymInt) or (constants and _number_class(x)):
        return leaf_of(x)
    if x is ANY or isinstance(x, (*PLAIN, Leaf)) or instances.is_permanent(x):
        return x
    if x is EMPTY:
        raise Conflict
    if isinstance(x, list | dict) or dataclasses.is_dataclass(x):
        if not constants and copies.is_mutable(x) and copies.has_a_name(x):
            return x
    elif not isinstance(x, tuple | instances.Holder | RegionLocal) and instances.existed(x):
        if not constants:
            return x
        if isinstance(x, torch.nn.Module):
            read(Reads.pin, x)  # a later call must not have another in its place
            return x
    if (node := opened(x)) and not (constants and node.kind is Choice):
        return _with_children(x, node, [generalize(child, constants) for child in node.children])
    raise Conflict  # each trace makes a new one, which may hold the region's tensors


def check(abstract: Any, scope: Scope | None, strict: bool) -> None:
    """Raise `Conflict` if `abstract` has a size that is not visible in `scope`.

    With `strict`, also raise if it may be undefined or None, which only a variable or the
    call's result may be.
    """
    if isinstance(abstract, Leaf) and not active().sizes.are_visible(abstract.type.shape, scope):
        raise Conflict
    if strict and (abstract is EMPTY or is_maybe_undefined(abstract) or is_or_none(abstract)):
        raise Conflict
    for child in abstract.children if isinstance(abstract, Node) else ():
        check(child, scope, strict)


def _with_children(x: Any, node: Node, children: list[Any]) -> Any:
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
    if isinstance(abstract, Node):
        return [leaf for child in abstract.children for leaf in leaves(child)]
    return [abstract] if isinstance(abstract, Leaf) else []


def parts_of(abstract: Any) -> Sequence[Any] | None:
    """The abstract values of the items, if `abstract` is that of a tuple or a list."""
    is_node = isinstance(abstract, Node)
    is_sequence = is_node and isinstance(abstract.unflatten(abstract.children), tuple | list)
    return abstract.children if is_sequence else None


def flatten(value: Any, abstract: Any) -> Iterator[Tensor]:
    """The tensor that `value` has at each leaf of `abstract`."""
    if isinstance(abstract, Node):
        node = None if value is ANY else opened(_as_node_of(abstract, value))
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
    if isinstance(abstract, Node):
        value = abstract.unflatten(
            [unflatten(child, tensors, sites) for child in abstract.children]
        )
        if len(abstract.orders) > 1 and sites is not None:
            active().staging.dict_orders[id(value)] = Orders(value, abstract.orders, sites)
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
    if isinstance(abstract, Node) and value is not ANY:
        node = opened(value := _as_node_of(abstract, value))
        if copies.is_mutable(value):
            yield value
        for part, child in zip(node.children if node else (), abstract.children, strict=False):
            yield from copied(part, child)

"""Takes apart the objects that a loop or branch makes, so that they can be built again outside it.

    if x.sum() > 0:                     %y = cond ...
        return Solution(y=2 * x)        return a new Solution, whose `y` is %y

That works for an object that is nothing but its attributes, and for a closure, a bound method or a
partial. An object that *existed* before the region needs no rebuilding, and keeps its identity.
"""

from __future__ import annotations

import argparse
import enum
import functools
import types
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from tritongrad import source
from tritongrad.compat.torch.torch_operators import OPERATOR_MODULES
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state import watches
from tritongrad.frontend.state.contents import EMPTY, cell_contents, set_attributes
from tritongrad.frontend.state.getters import listed, values_of
from tritongrad.frontend.state.snapshot import Snapshot, recording_snapshots
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active

# The classes of libraries whose instances hold nothing but their attributes.
BAGS = torch.nn.Module, types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap
_DISTRIBUTIONS = torch.distributions.Distribution, torch.distributions.Transform
_CALLABLES = types.FunctionType, types.MethodType, functools.partial


class Holder:
    """The base of placeholders that hold the program's objects, in the attributes `HELD`."""

    __slots__ = ()
    HELD: ClassVar[tuple[str, ...]] = ("value",)


class Parts(NamedTuple):
    kind: Any  # equal for objects that have the same parts
    children: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]


def is_plain(x: Any) -> bool:
    """Whether `x` is an instance that holds nothing but its attributes."""
    return not kinds.is_data(x) and _is_plain(type(x))


@kinds.memoize_by_class
def _is_plain(cls: type) -> bool:
    if hasattr(cls, "__del__") or issubclass(cls, enum.Enum):
        return False
    if source.is_library(cls.__module__) and not issubclass(cls, BAGS + _DISTRIBUTIONS):
        return False
    bases = [base for base in cls.__mro__ if base not in (object, types.SimpleNamespace)]
    makers = (vars(base).get(name) for base in bases for name in ("__new__", "__init__"))
    is_native = any(is_a(maker, kinds.NATIVE_FUNCTIONS) for maker in makers)
    return all(map(kinds.can_change, bases)) and not is_native


def can_rebuild(x: Any) -> bool:
    return type(x) in (*_CALLABLES, types.CellType, set) or is_plain(x)


def is_permanent(x: Any) -> bool:
    """Whether `x` is the same on every call, as a class, an operator or a top-level function is."""
    if is_a(x, types.FunctionType):
        return "<" not in x.__code__.co_qualname
    if is_a(x, kinds.NATIVE_FUNCTIONS):
        return not kinds.wrapped_parts(x) or type(x.__self__) is str
    return is_a(x, (type, types.ModuleType)) or type(x).__module__.startswith(OPERATOR_MODULES)


def readers() -> list[Snapshot]:
    """The snapshots to tell when capture itself looks into an object."""
    last = active().staging.last_snapshot
    return [*recording_snapshots(), *([last] if last else [])]


def existed(x: Any) -> bool:
    """Whether `x` is older than the loop or branch whose body has just been traced."""
    earlier = active().staging.last_snapshot, active().call.snapshot
    return is_permanent(x) or any(s and s.reads.path_of(x) for s in earlier)


def note_part(owner: Any, name: str) -> Any:
    """`owner.name`, where capture itself reads that. The part is then known wherever `owner` is."""
    part = getattr(owner, name, EMPTY)
    for snapshot in readers():
        snapshot.reads.field(owner, name, part)
    return part


def parts_of(x: Any) -> Parts | None:
    """`x` taken apart, or None if it cannot be built again."""
    if not can_rebuild(x) or is_permanent(x) or (is_a(x, torch.nn.Module) and existed(x)):
        return None
    if _contains_itself(x):
        return None
    for snapshot in readers():
        _note_parts(snapshot, x)
    if type(x) is set:
        items = frozenset(x)
        return Parts((set, items), (), lambda _: set(items)) if kinds.is_value((*x,)) else None
    if type(x) is types.CellType:
        is_empty = cell_contents(x) is EMPTY
        return Parts((types.CellType, is_empty), members(x), lambda new: types.CellType(*new))
    if type(x) is types.MethodType:
        return Parts(types.MethodType, members(x), lambda new: types.MethodType(*new))
    if type(x) is functools.partial:
        return Parts(type(x), members(x), lambda new: functools.partial(new[0], *new[1], **new[2]))
    if type(x) is types.FunctionType:
        kind = x.__code__, id(x.__globals__), x.__name__
        rebuild = functools.partial(_function, x.__code__, x.__globals__, x.__name__)
        return Parts(kind, members(x), rebuild)
    attributes = attributes_of(x)
    names = sorted(attributes)
    rebuild = functools.partial(_instance, type(x), [*attributes])
    return Parts((type(x), names), [attributes[name] for name in names], rebuild)


def members(x: Any) -> list[Any]:
    """The objects that `x` refers to, if it is a collection, a `Holder`, or can be rebuilt."""
    if is_a(x, Holder):
        return [getattr(x, name) for name in x.HELD]
    if base := kinds.collection_class(x):
        return [*listed(x), *(values_of(x) if base in kinds.MAPPINGS else ())]
    if type(x) is types.CellType:
        return [value for value in [cell_contents(x)] if value is not EMPTY]
    if type(x) is types.FunctionType:
        return [x.__defaults__, x.__closure__, x.__kwdefaults__, vars(x)]
    if names := kinds.wrapped_parts(x):
        return [getattr(x, name) for name in names]
    return [*attributes_of(x).values()] if is_plain(x) else []


def attributes_of(x: Any) -> dict[str, Any]:
    return (kinds.namespace_of(x) or {}) | watches.slots("", x).before


def _note_parts(snapshot: Snapshot, x: Any) -> None:
    reads = snapshot.reads
    if type(x) is set:
        reads.contents(x)
    elif type(x) is types.CellType:
        reads.variable(x)
    elif type(x) is types.FunctionType:
        reads.function(x)
    elif is_plain(x):
        for name, value in watches.slots("", x).before.items():
            reads.field(x, name, value)
    if (namespace := kinds.namespace_of(x)) is not None:
        reads.namespace(x, namespace)
        reads.contents(namespace)


def _contains_itself(x: Any) -> bool:
    pending, seen = members(x), {}
    while pending:
        if (part := pending.pop()) is x:
            return True
        if id(part) not in seen and not existed(part):
            seen[id(part)] = part
            pending += members(part)
    return False


def _function(code: types.CodeType, home: dict[str, Any], name: str, parts: Sequence[Any]) -> Any:
    defaults, closure, keyword_defaults, attributes = parts
    function = types.FunctionType(code, home, name, defaults, closure)
    function.__kwdefaults__, function.__dict__ = keyword_defaults, attributes
    return function


def _instance(cls: Any, order: Sequence[str], values: Iterable[Any]) -> Any:
    base: Any = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
    by_name = dict(zip(sorted(order), values, strict=True))
    set_attributes(made := base.__new__(cls), {name: by_name[name] for name in order}, ())
    return made

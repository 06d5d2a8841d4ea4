"""Python's rules for operators, subscripts, iteration and `with`, reimplemented.

As in objects/attributes.py, this has two purposes. A special method that is written in Python gets
rewritten like any other callee. And reads of builtin collections are reported to the guards.

    a + b        calls callee(type(a).__add__)(a, b), and if that declines, `__radd__` of `b`
    table[key]   reports a read of that one item
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.util import resolve_name
from typing import Any, TypeAlias

import numpy as np
from torch import nn

from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.checks import emit, handlers
from tritongrad.frontend.events import texts
from tritongrad.frontend.python.calls import formatting
from tritongrad.frontend.python.control.expressions import indexed, truth
from tritongrad.frontend.python.objects import attributes, opaque_calls, side_effects
from tritongrad.frontend.python.objects.attributes import bind, called, lookup, special
from tritongrad.frontend.python.values import (
    choices,
    computed_tables,
    copies,
    iterables,
    leaks,
    lists,
    tables,
    value_trees,
)
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, host_constant
from tritongrad.frontend.scalars.varying_numbers import passed_on
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.host_values import MAY_VARY
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, read_parts, will_change
from tritongrad.frontend.state.value_kinds import is_a, is_data
from tritongrad.frontend.trace.unrolled_loops import FOR_LAYERS

# The targets of an unpacking: None for a name, "*" for a starred one, or a nested pattern.
Pattern: TypeAlias = tuple[Any, ...]

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def unary(name: str, x: Any) -> Any:
    if choices.among(x):
        return choices.distribute(unary, name, x)
    if method := special(x, f"__{name}__"):
        return method()
    native = getattr(operator, name)
    table = NotImplemented if is_data(x) else computed_tables.call(native, (x,), {})
    return opaque_calls.call(native, x) if table is NotImplemented else table


def binary(name: str, a: Any, b: Any) -> Any:
    """Apply a binary operator. `name` is that of its special method, such as "add" or "iadd"."""
    native = getattr(operator, f"__{name}__")
    if choices.among(a, b):
        return choices.distribute(binary, name, a, b)
    if name in ("mod", "imod") and formatting.is_late_percent(a, b):
        return texts.later(operator.mod, a, b)
    if is_data(a) and is_data(b):
        return native(a, b)
    if (table := computed_tables.call(native, (a, b), {})) is not NotImplemented:
        return table
    if name in ("eq", "ne"):
        copies.require_identities(a, b)
    plain = name.removeprefix("i")
    first, second = (a, f"__{plain}__", b), (b, f"__{_MIRRORED.get(plain, f'r{plain}')}__", a)
    if type(a) is type(b) and plain not in _MIRRORED:
        order = [first]
    elif is_a(a, (str, bytes, *kinds.SEQUENCES)) and plain in ("add", "mul"):  # these never decline
        order = [first, second] if special(a, first[1]) else [second, first]
    else:
        overrides = plain in _MIRRORED or getattr(type(a), second[1], None) is not getattr(
            type(b), second[1], None
        )
        goes_first = type(b) is not type(a) and is_a(b, type(a)) and overrides
        order = [second, first] if goes_first else [first, second]
    if name != plain:  # the in-place method is tried first
        order.insert(0, (a, f"__{name}__", b))
    if not any(special(x, method) for x, method, _ in order):
        if name == "iadd" and type(a) is list:
            will_change(a, is_direct=True)
            return native(a, iterated(b))
        return opaque_calls.call(native, a, b)
    for x, method, other in order:
        if (member := lookup(type(x), method)) is not EMPTY:
            result = called(bind(member, x, type(x)))(other)
            if result is not NotImplemented:
                return result
    if name in ("eq", "ne"):
        return (a is b) == (name == "eq")
    classes = f"'{type(a).__name__}' and '{type(b).__name__}'"
    raise TypeError(f"unsupported operand type(s) for {name}: {classes}")


def escaped(x: Any) -> Any:
    """Return `x`, and count all of it as read, since Python is about to compare it natively."""
    opaque_calls.reads(x)
    return x


def constant_key(key: Any) -> Any:
    """`key`, with the values of any numbers in it that vary, so that a guard can look it up."""
    if type(key) is tuple and any(constant_key(x) is not x for x in key):
        return tuple(map(constant_key, key))
    return host_constant(key)


def hashed(key: Any) -> Any:
    """Return `key`, and report what Python will read when it hashes and compares it."""
    key = constant_key(key)
    for part in key if is_a(key, tuple) else ():
        hashed(part)
    if special(key, "__hash__"):
        opaque_calls.call(lambda: (hash(key), key == key), given=key)
    elif copies.goes_by_identity(key, "__hash__"):
        copies.require_identity(key)
    return key


def contains(item: Any, collection: Any) -> Any:
    if choices.among(item, collection):
        return choices.distribute(contains, item, collection)
    copies.require_identities(item, collection)
    if method := special(collection, "__contains__"):
        return truth(method(item))
    return contains_plainly(operator.contains, collection, item)


def contains_plainly(native: Callable[..., Any], collection: Any, item: Any) -> Any:
    if kinds.collection_class(collection) not in (*kinds.MAPPINGS, set, frozenset):
        return opaque_calls.call(native, collection, item)
    if _is_hashable(item := hashed(item)):
        read(Reads.membership, collection, item)
    return native(collection, item)


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def note_item(collection: Any, key: Any, changes: bool = False) -> None:
    """Report that an item of a builtin collection is about to be read, assigned or deleted."""
    is_mapping = kinds.collection_class(collection) in kinds.MAPPINGS
    if not is_mapping or _is_hashable(hashed(key)):
        read(Reads.item, collection, key)
    if changes:
        read(Reads.stored_key, key)
        will_change(collection, is_direct=True)


def stored(x: Any, key: Any) -> Any:
    """The item of a plain dict or list at a plain key, or EMPTY."""
    if type(x) is list and type(key) is int and not lists.has_segments(x):
        return x[key] if -len(x) <= key < len(x) else EMPTY
    return dict.get(x, key, EMPTY) if is_a(x, dict) and type(key) in (str, int) else EMPTY


def get_plainly(native: Callable[..., Any], x: Any, key: Any) -> Any:
    """Subscript a builtin collection with `native(x, key)`, and report the read."""
    key = constant_key(key)
    if (value := stored(x, key)) is not EMPTY:
        return passed_on(value, Reads.item, x, key)
    note_item(x, key)
    if is_a(x, dict) and hasattr(type(x), "__missing__") and not dict.__contains__(x, key):
        if method := special(x, "__missing__"):
            return method(key)
        if is_a(x, collections.defaultdict) and (make := attributes.get(x, "default_factory")):
            _Items(x)[key] = value = called(make)()
            return value
    return native(x, key)


class _Items:
    """A proxy for `x` in `x[key]`."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, key: Any) -> Any:
        x = self.x
        if choices.among(x, key):
            return choices.distribute(lambda x, key: _Items(x)[key], x, key)
        if type(key) is tuple and choices.among(*key):
            return choices.distribute(lambda x, *key: _Items(x)[key], x, *key)
        if type(key) is SymbolicScalar and key.sites and _holds_layers(x):
            cause = f"it runs over Python's `{type(x).__name__}` of modules, by an index"
            emit.refuse(cause, FOR_LAYERS, key.sites)
        if method := special(x, "__getitem__"):
            return method(key)
        if (found := tables.subscript(x, key)) is not NotImplemented:
            return found
        if kinds.collection_class(x) in kinds.MAPPINGS or (
            kinds.collection_class(x) and is_data(key)
        ):
            return get_plainly(lambda x, key: indexed(x, key)[key], x, key)
        if is_a(x, type) and not hasattr(type(x), "__getitem__"):  # as in `list[int]`
            return x[key]
        is_element = is_a(x, np.ndarray) and x.dtype != object and _is_index(key, x.ndim)
        if is_element and kinds.is_value(value := x[key]):
            return passed_on(value, Reads.element, x, key, value)
        return opaque_calls.call(operator.getitem, x, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._change("__setitem__", key, value)

    def __delitem__(self, key: Any) -> None:
        self._change("__delitem__", key)

    def _change(self, name: str, key: Any, *value: Any) -> None:
        key = constant_key(key) if kinds.collection_class(self.x) else key
        if method := special(self.x, name):
            method(key, *value)
        elif stored(self.x, key) is not EMPTY and any(map(attributes.is_sure_to_change, value)):
            read(Reads.membership, self.x, key) if is_a(self.x, dict) else None
            will_change(self.x)
            getattr(operator, name)(self.x, key, *value)
        elif kinds.collection_class(self.x):
            note_item(self.x, key, changes=True)
            given = map(iterated, value) if type(key) is slice else value
            getattr(operator, name)(indexed(self.x, key), key, *given)
        else:
            opaque_calls.call(getattr(operator, name), self.x, key, *value)


def _holds_layers(x: Any) -> bool:
    if type(x) in (list, tuple):
        return len(x) > 0 and all(is_a(item, nn.Module) for item in x)
    return type(x) in (nn.ModuleList, nn.Sequential)


def _is_index(key: Any, rank: int) -> bool:
    parts = key if type(key) is tuple else (key,)
    return len(parts) == rank and all(type(part) is int for part in parts)


items = _Items


class _Iterable(iterables.Proxy):
    def __iter__(self) -> Iterator[Any]:
        if method := special(self.x, "__iter__"):
            return iter(_stepped(method()))
        return _by_index(self.x, itertools.count())

    def __reversed__(self) -> Iterator[Any]:
        if method := special(self.x, "__reversed__"):
            return iter(_stepped(method()))
        if special(self.x, "__getitem__"):
            return _by_index(self.x, reversed(range(called(len)(self.x))))
        return opaque_calls.call(reversed, self.x)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _iterable_named(name: str) -> type[_Iterable]:
    """A proxy class with the original's name, since messages say what a loop runs over."""
    return type(name, (_Iterable,), {"__module__": __name__})


def _by_index(x: Any, indices: Iterator[int]) -> Iterator[Any]:
    for i in indices:
        item = EMPTY
        with handlers.managed(contextlib.suppress(IndexError, StopIteration)):
            item = _Items(x)[i]
        if item is EMPTY:
            return
        yield item


def _stepped(iterator: Iterator[Any]) -> Iterator[Any]:
    if step := special(iterator, "__next__"):
        return iter(step, EMPTY)
    side_effects.refuse_if_hidden_state(iterator, is_direct=True)
    return iterator


def iterated(x: Any) -> Any:
    """Report that `x` is iterated over, and return what Python should iterate over for it."""
    if is_data(x):
        return x
    if tables.varying_path(x):
        return tables.VaryingItems(x)
    if special(x, "__iter__") or (not hasattr(type(x), "__iter__") and special(x, "__getitem__")):
        proxy = _iterable_named(type(x).__name__)(x)
        return iter(proxy) if hasattr(type(x), "__next__") else proxy
    if kinds.collection_class(x):
        read(Reads.keys, x)
        value_trees.require_order(x)
        return x
    opaque_calls.reads(x)
    return x


def unpacked(x: Any, pattern: Pattern) -> Any:
    """Like `iterated`, for an assignment that unpacks `x` into `pattern`."""
    if not any(isinstance(part, tuple) for part in pattern) or is_data(x):
        return iterated(x)
    has_star = "*" in pattern
    found = list(itertools.islice(iterated(x), None if has_star else len(pattern) + 1))
    for i, part in enumerate(pattern):
        at = i - len(pattern) if has_star and i > pattern.index("*") else i
        if isinstance(part, tuple) and -len(found) <= at < len(found):
            found[at] = unpacked(found[at], part)
    return found


def each_unpacked(x: Any, pattern: Pattern) -> Iterator[Any]:
    return (unpacked(item, pattern) for item in iterated(x))


def mapping(x: Any) -> Any:
    """Like `iterated`, for `**x`."""
    if is_a(x, dict) and not special(x, "__iter__"):
        is_short = type(x) is dict and len(x) <= tables.SHORT  # a longer one has a single guard
        if is_short and any(type(item) in MAY_VARY for item in x.values()):
            read(Reads.keys, x)
            return {key: _Items(x)[key] for key in x}
        read(Reads.contents, x)
    elif not is_data(x) and hasattr(type(x), "keys"):
        return {key: _Items(x)[key] for key in iterated(called(attributes.get(x, "keys"))())}
    return x


class _Entered:
    def __init__(self, enter: Callable[[], Any], leave: Callable[..., Any]) -> None:
        self.enter, self.leave = enter, leave

    def __enter__(self) -> Any:
        return self.enter()

    def __exit__(self, *raised: Any) -> Any:
        return called(self.leave)(*raised)


def entered(manager: Any) -> Any:
    """A proxy for a context manager, whose `__enter__` and `__exit__` get rewritten."""
    cls = type(manager)
    if is_data(manager) or not (hasattr(cls, "__enter__") and hasattr(cls, "__exit__")):
        return manager
    enter, leave = (bind(lookup(cls, name), manager, cls) for name in ("__enter__", "__exit__"))
    return _Entered(called(enter), leave)


def matched(
    x: Any, depth: int, names: Sequence[str], has_bools: bool, *constants: Callable[[], Any]
) -> Any:
    """Return `x`, the subject of a `match`, and report all that the patterns could read of it.

    The patterns nest `depth` levels deep, and name the attributes in `names`. `has_bools` says that
    one of them is True or False, which `match` tests by identity.
    """
    leaks.prevent_in_match(x, is_opened=depth > 0, has_bools=has_bools)
    for constant in constants:
        with contextlib.suppress(NameError, AttributeError):  # its case may never be tried
            opaque_calls.reads(constant())
    parts = read_parts(x) if depth else []
    if depth and not is_data(x):
        for name in (*names, *getattr(type(x), "__match_args__", ())):
            with contextlib.suppress(AttributeError):
                parts.append(attributes.get(x, name))
        if not kinds.collection_class(x) and isinstance(x, collections.abc.Collection):
            parts += mapping(x).values() if hasattr(x, "keys") else iterated(x)
    for part in parts:
        matched(part, depth - 1, names, has_bools)
    return x


def imported(name: str, members: Sequence[str], package: str | None) -> None:
    """Report the reads of an import statement that has just run."""
    name = resolve_name(name, package)
    read(Reads.constant, sys.modules, "sys.modules")
    read(Reads.item, sys.modules, name)
    if is_a(module := sys.modules.get(name), types.ModuleType):
        for member in members:
            read(Reads.member, module, vars(module), member)


def class_body(*variables: types.FunctionType) -> None:
    """Report the reads of a class body, which is not rewritten. Each lambda names one variable."""
    for reader in variables:
        for placeholder in attributes.variable(reader):  # the body reads the real value
            for x in pytree.tree_leaves(placeholder):
                host_constant(x)
        with contextlib.suppress(NameError):
            opaque_calls.reads(reader(), names=frame_at(1).f_code)

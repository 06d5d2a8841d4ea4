"""Rules for functions and methods that measure, iterate over or change a collection."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritongrad.frontend.python.calls import default_rules, natives, operators
from tritongrad.frontend.python.calls.default_rules import Rule
from tritongrad.frontend.python.calls.operators import iterated
from tritongrad.frontend.python.objects import opaque_calls, side_effects
from tritongrad.frontend.python.objects.attributes import called, special
from tritongrad.frontend.python.values import frozen, tables, value_trees
from tritongrad.frontend.scalars.symbolic_scalars import is_on_host
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, will_change
from tritongrad.frontend.state.value_kinds import is_a, is_data


def length(function: Any, x: Any, /) -> Any:
    if is_a(x, kinds.BUFFERS):
        read(Reads.call, len, (x,), len(x), "the length of an array")
    elif not kinds.collection_class(x):
        return default_rules.opaque(function, x)
    else:
        read(Reads.length, x)
    return natives.call(function, x)


def to_tensor(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = tables.as_tensor(function, *args, **kwargs) if args else NotImplemented
    made = default_rules.opaque(function, *args, **kwargs) if made is NotImplemented else made
    if args and function is not torch.tensor and tables.is_shared_eagerly(args[0], made):
        cause = "this writes in place to a tensor that shares its memory with a NumPy array"
        frozen.freeze([made], getattr(args[0], "sites", frozenset()), cause)
    return made


def next_item(function: Any, iterator: Any, /, *default: Any) -> Any:
    if step := special(iterator, "__next__"):
        return next(iter(step, EMPTY), *default)
    side_effects.refuse_if_hidden_state(iterator, is_direct=True)
    return function(iterator, *default)


def iterates(which: slice, then: Rule = default_rules.reads_nothing) -> Rule:
    """A rule for a function that iterates over the arguments at `which`, and no deeper."""

    def rule(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args]
        given[which] = map(iterated, given[which])
        return then(function, *given, **kwargs)

    return rule


def calls_later(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that returns an iterator, which later calls the functions it was given."""

    def prepared(x: Any) -> Any:
        is_function = is_a(x, (types.FunctionType, types.MethodType, functools.partial))
        return (
            called(x)
            if is_function or (callable(x) and not hasattr(x, "__iter__"))
            else iterated(x)
        )

    return natives.call(
        function, *map(prepared, args), **{k: prepared(v) for k, v in kwargs.items()}
    )


def consumes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that looks inside the items of its iterables, as `sum` and `sorted` do."""
    if not any(is_a(x, Iterator) for x in args):
        return default_rules.opaque(function, *args, **kwargs)
    with opaque_calls.watching(*args, *kwargs.values()) as reach:
        given = (reach.passing(x) if is_a(x, Iterator) else x for x in args)
        return natives.call(function, *given, **kwargs)


def flatten(function: Any, iterables: Any, /) -> Any:
    return natives.call(function, map(iterated, iterated(iterables)))


def _pairs(x: Any) -> Any:
    """What to pass to `dict` in the place of `x`, so that its reads are reported."""
    if is_data(x) or hasattr(type(x), "keys"):
        return operators.mapping(x)
    return ((operators.hashed(key), value) for key, value in map(iterated, iterated(x)))


def make_dict(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return natives.call(function, *map(_pairs, args), **kwargs)


def _on_collection(
    note: Callable[..., Any] | None, changes: bool = False, take: Any = None
) -> Rule:
    """A rule for a collection's method. `note` reports its read, and `take` wraps its arguments."""

    def rule(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
        if note:
            read(note, collection)
        if note in (Reads.keys, Reads.contents):
            value_trees.require_order(collection)
        if changes:
            will_change(collection, is_direct=True)
        return natives.call(function, collection, *(map(take, args) if take else args), **kwargs)

    return rule


def _on_item(changes: bool) -> Rule:
    def rule(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = *map(operators.constant_key, args[:1]), *args[1:]
        operators.note_item(collection, args[0] if args else None, changes)
        return natives.call(function, collection, *args, **kwargs)

    return rule


def _get(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) in (1, 2) and not kwargs and operators.stored(collection, args[0]) is not EMPTY:
        return operators.get_plainly(function, collection, args[0])
    return _on_item(changes=False)(function, collection, *args, **kwargs)


def _view(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`items` and `values`, which give placeholders for the numbers that vary."""
    is_plain = type(collection) is dict and not args and not kwargs
    if is_plain and any(map(is_on_host, (found := operators.mapping(collection)).values())):
        value_trees.require_order(collection)
        if found is not collection:
            return _VaryingView(collection, has_keys=function.__name__ == "items")
    return _on_collection(Reads.contents)(function, collection, *args, **kwargs)


class _VaryingView:
    """A view of a dict. Like the real one, it reads each value only when its turn comes."""

    def __init__(self, mapping: dict[Any, Any], has_keys: bool) -> None:
        self.mapping, self.has_keys = mapping, has_keys

    def __len__(self) -> int:
        return len(self.mapping)

    def __iter__(self) -> Iterator[Any]:
        for key in self.mapping:
            value = operators.items(self.mapping)[key]
            yield (key, value) if self.has_keys else value


def _update(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_a(collection, dict):
        return consumes(function, collection, *map(iterated, args), **kwargs)
    new = dict(*map(_pairs, args), **kwargs)
    for key in new:
        operators.note_item(collection, key, changes=True)
    return function(collection, new)


COLLECTION_METHODS: dict[str, Rule] = {
    "get": _get,
    **dict.fromkeys(("__setitem__", "__delitem__", "pop", "setdefault"), _on_item(changes=True)),
    "__getitem__": operators.get_plainly,
    "__contains__": operators.contains_plainly,
    "__len__": _on_collection(Reads.length),
    **dict.fromkeys(("keys", "__iter__", "__reversed__"), _on_collection(Reads.keys)),
    **dict.fromkeys(("items", "values"), _view),
    "copy": _on_collection(Reads.contents),
    **dict.fromkeys(
        ("append", "appendleft", "insert", "popleft", "popitem", "clear", "reverse", "move_to_end"),
        _on_collection(Reads.contents, changes=True),
    ),
    **dict.fromkeys(("extend", "extendleft"), _on_collection(None, True, iterated)),
    **dict.fromkeys(("add", "discard"), _on_collection(None, True, operators.hashed)),
    "update": _update,
}

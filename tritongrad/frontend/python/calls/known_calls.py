"""Calls that are not rewritten, but for which we know exactly what they read.

    len(words)            reads the length, and none of the words
    getattr(x, name)      reads what `x.name` does
    path.exists()         is called again by the guard

Any other call that is not rewritten is either taken to read everything that it is given
(objects/opaque_calls.py), or refused for its side effects (objects/side_effects.py). The exception
is a native function from outside the standard library, which the guard also calls again.

A rule takes the function and then its arguments, reports the reads, and makes the call.
"""

from __future__ import annotations

import abc
import collections
import contextvars
import functools
import itertools
import math
import operator
import os
import pathlib
import pickle
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tritongrad import source
from tritongrad.compat.torch import torch_modes, torch_operators
from tritongrad.frontend.inner_gradients import leaves, transforms
from tritongrad.frontend.python.calls import (
    collection_rules,
    default_rules,
    formatting,
    lines,
    reflection_rules,
    repeated_calls,
)
from tritongrad.frontend.python.calls.default_rules import Rule
from tritongrad.frontend.python.objects import attributes, side_effects
from tritongrad.frontend.python.values import choices, computed_tables, copies
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.value_kinds import is_a


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` by its rule. A method must be passed unbound, with its object first."""
    if choices.among(*args, *kwargs.values()) and not _only_stores(function, args):
        return choices.distribute(call, function, *args, **kwargs)
    if (table := computed_tables.call(function, args, kwargs)) is not NotImplemented:
        return table
    is_hashable = is_a(function, (type, types.FunctionType, *kinds.NATIVE_FUNCTIONS))
    if is_hashable and function.__name__ in _COMPARING:
        copies.require_identities(*args)
    if rule := (is_hashable and _RULES.get(function)) or _rule_by_class(function):
        return rule(function, *args, **kwargs)
    side_effects.refuse_if_effect(function, args, kwargs)
    if is_a(function, (type, types.FunctionType)) or side_effects.is_pure(function):
        return default_rules.opaque(function, *args, **kwargs)
    return repeated_calls.unknown(function, *args, **kwargs)


def _only_stores(function: Any, args: Sequence[Any]) -> bool:
    """Whether the call only keeps the choice that it is given, and so needs no branch."""
    if function is map or function is filter:
        return not choices.among(*args[1:])
    is_setter = function is setattr or function is object.__setattr__
    return is_setter and not choices.among(*args[:2])


def _rule_by_class(function: Any) -> Rule | None:
    """The rule for a callable that is known by its class, module or name, if there is one."""
    if is_a(function, (types.MethodDescriptorType, types.WrapperDescriptorType)):
        if function.__name__ in _NATIVE_QUERIES:
            return repeated_calls.query
        if function.__objclass__ in (*kinds.COLLECTIONS, collections.defaultdict):
            return collection_rules.COLLECTION_METHODS.get(function.__name__)
        return reflection_rules.ATTRIBUTE_METHODS.get(function.__name__)
    if is_a(function, kinds.MEMOIZED) and not source.is_library(function.__module__):
        return repeated_calls.memoized
    if is_a(function, weakref.ref):
        return reflection_rules.dereference
    if type(function) in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
        return reflection_rules.getter
    if is_a(function, type):
        return default_rules.reads_nothing if issubclass(function, BaseException) else None
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if getattr(function, "__qualname__", "") == _DISPATCH:
        return repeated_calls.query
    if module == "logging":
        return (
            lines.log
            if name in lines.LEVELS
            else repeated_calls.repeated
            if name in _LOGGING_QUERIES
            else default_rules.reads_trees
        )
    is_own = is_a(function, types.FunctionType) and kinds.module_of(function).startswith(
        "tritongrad."
    )
    is_apply = name == "apply" and side_effects.home_of(function).startswith("torch.")
    if is_own or is_apply or module == torch.utils.checkpoint.__name__:
        return default_rules.reads_trees
    is_setting = module.startswith("torch") and _SETTING.fullmatch(name)
    return repeated_calls.setting if is_setting and name not in torch_modes.NEED_NO_GUARD else None


# Builtins and methods that compare or hash the items of their arguments.
_COMPARING = {"count", "index", "remove", "set", "frozenset", "fromkeys", "eq", "ne", "contains"}
_FIRST, _ALL = slice(1), slice(None)
# Methods that report state which native code keeps, and that change nothing.
_NATIVE_QUERIES = "getvalue", "tell", "locked", "qsize", "empty", "initial_seed", "hexdigest"
_DISPATCH = functools.singledispatch(len).dispatch.__qualname__
_LOGGING_QUERIES = "getLogger", "getChild", "isEnabledFor", "getEffectiveLevel"
_SETTING = re.compile(r"_?(is|are|has|get|current)_\w+|(?!(\w*_)?set_)\w+_(count|enabled)")
_LAZY_ITERATORS = (
    *("accumulate", "combinations", "compress", "cycle", "dropwhile", "filterfalse"),
    *("groupby", "islice", "pairwise", "permutations", "starmap", "takewhile"),
)
_TO_TENSOR: tuple[Any, ...] = torch.tensor, torch.as_tensor, torch.from_numpy
_QUERIES = (
    *(torch.initial_seed, sys.getrecursionlimit, type.__subclasses__),
    *(os.path.exists, os.path.isfile, os.path.isdir, os.path.getsize, os.path.getmtime),
    *(pathlib.Path.exists, pathlib.Path.is_file, pathlib.Path.is_dir),
    *(os.getpid, os.getcwd, os.listdir, threading.get_ident, threading.current_thread),
)
_RULES: dict[Any, Rule] = {
    **transforms.RULES,
    torch.autograd.Variable: leaves.variable,
    torch.nn.Parameter: leaves.parameter,
    **dict.fromkeys(_QUERIES, repeated_calls.repeated),
    **dict.fromkeys(
        (
            *(type, issubclass, callable, object, object.__new__, object.__init__, slice),
            *(functools.partial, staticmethod, classmethod, property, types.MethodType),
            *(types.SimpleNamespace, weakref.ref, typing.cast, abc.abstractmethod),
            types.FunctionType.__get__,
        ),
        default_rules.reads_nothing,
    ),
    **dict.fromkeys(_TO_TENSOR, collection_rules.to_tensor),
    len: default_rules.by_special_method("__len__", collection_rules.length),
    bool: default_rules.reads_nothing,  # its override is `truth`
    **{
        f: default_rules.by_special_method(f"__{f.__name__}__")
        for f in (str, repr, hash, int, float, abs)
    },
    iter: default_rules.by_special_method("__iter__", collection_rules.calls_later),
    next: collection_rules.next_item,
    **dict.fromkeys(
        (list, tuple, collections.deque, enumerate, reversed, any, all),
        collection_rules.iterates(_FIRST),
    ),
    **dict.fromkeys(
        (zip, itertools.chain, itertools.product, itertools.zip_longest),
        collection_rules.iterates(_ALL),
    ),
    **dict.fromkeys((map, filter), collection_rules.iterates(slice(1, None))),
    **{getattr(itertools, name): collection_rules.calls_later for name in _LAZY_ITERATORS},
    itertools.chain.from_iterable: collection_rules.flatten,
    **dict.fromkeys(
        (sum, sorted, set, frozenset, math.prod, math.fsum),
        collection_rules.iterates(_FIRST, collection_rules.consumes),
    ),
    **dict.fromkeys((min, max, str.join), collection_rules.consumes),
    functools.reduce: collection_rules.iterates(slice(1, 2)),
    **dict.fromkeys((dict, collections.OrderedDict), collection_rules.make_dict),
    **dict.fromkeys((str.format, str.format_map, pickle.dumps), default_rules.reads_attributes),
    torch_operators.dispatch_kl: default_rules.reads_nothing,  # a guard on its memo suffices
    print: lines.show,
    round: formatting.rounding,
    getattr: reflection_rules.get_attribute,
    hasattr: reflection_rules.has_attribute,
    setattr: lambda _, x, name, value: attributes.put(x, name, value),
    delattr: lambda _, x, name: attributes.put(x, name),
    type.__call__: lambda _, *args, **kwargs: attributes.construct(*args, **kwargs),
    id: reflection_rules.identity,
    isinstance: reflection_rules.is_instance,
    **dict.fromkeys((vars, dir), reflection_rules.variables_of),
    globals: reflection_rules.global_variables,
    **dict.fromkeys((eval, exec), reflection_rules.evaluate),
    **dict.fromkeys(
        (contextvars.ContextVar.get, contextvars.ContextVar.set, contextvars.ContextVar.reset),
        reflection_rules.context_variable,
    ),
}
_RULES[str.join] = formatting.joining(_RULES[str.join])
for _function in (str, repr, ascii, format, str.format, str.format_map):
    _RULES[_function] = formatting.deferring(_RULES.get(_function, default_rules.opaque))


def has_rule(function: Any) -> bool:
    return function in _RULES or function.__qualname__ == _DISPATCH

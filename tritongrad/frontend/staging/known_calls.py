"""Calls that are not rewritten, but of which it is known just what they read.

    len(words)            the length, and no word
    getattr(x, name)      as `x.name`
    path.exists()         the guard asks again

Any other such call is pure, and reads all that it is given (`unseen.py`), or it is refused
(`effects.py`). The exception is a native function from outside the standard library, whose call the
guard also makes again.
"""

from __future__ import annotations

import abc
import collections
import contextvars
import copy
import functools
import itertools
import logging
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
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritongrad import source, torch_internals
from tritongrad.frontend import internals, watches
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.containers import EMPTY
from tritongrad.frontend.python_state import read, read_tree, recording_snapshots, will_change
from tritongrad.frontend.reads import Reads
from tritongrad.frontend.staging import attributes, effects, forms, natives, operators, unseen
from tritongrad.frontend.staging.attributes import called, special
from tritongrad.frontend.staging.operators import iterated
from tritongrad.frontend.tracer import active
from tritongrad.frontend.value_kinds import is_a, is_data
from tritongrad.torch_internals import pytree

Rule = Callable[..., Any]  # takes the function, and then its arguments


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function` is no bound method of an instance."""
    is_hashable = is_a(function, (type, types.FunctionType, *kinds.NATIVE_FUNCTIONS))
    if rule := (is_hashable and _RULES.get(function)) or _rule_by_class(function):
        return rule(function, *args, **kwargs)
    effects.refuse_if_effect(function, args, kwargs)
    if is_a(function, (type, types.FunctionType)) or effects.is_pure(function):
        return _unseen(function, *args, **kwargs)
    return _unknown(function, *args, **kwargs)


def _rule_by_class(function: Any) -> Rule | None:
    if is_a(function, (types.MethodDescriptorType, types.WrapperDescriptorType)):
        if function.__name__ in _NATIVE_QUERIES:
            return _query
        if function.__objclass__ in (*kinds.COLLECTIONS, collections.defaultdict):
            return _COLLECTION_METHODS.get(function.__name__)
        return _ATTRIBUTE_METHODS.get(function.__name__)
    if is_a(function, kinds.MEMOIZED) and not source.is_library(function.__module__):
        return _memoized
    if is_a(function, weakref.ref):
        return _dereference
    if type(function) in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
        return _getter
    if is_a(function, type):
        return _reads_nothing if issubclass(function, BaseException) else None
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if getattr(function, "__qualname__", "") == _DISPATCH:
        return _query
    if module == "logging":
        return _log if name in _LEVELS else _repeated if name in _LOGGING_QUERIES else _trees
    is_own = is_a(function, types.FunctionType) and kinds.module_of(function).startswith(
        "tritongrad."
    )
    is_apply = name == "apply" and effects.home_of(function).startswith("torch.")
    if is_own or is_apply or module == torch.utils.checkpoint.__name__:
        return _trees
    is_setting = module.startswith("torch") and _SETTING.fullmatch(name)
    return _setting if is_setting and name not in torch_internals.NEED_NO_GUARD else None


def _unseen(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if is_a(function, types.FunctionType):
        is_numerical = kinds.module_of(function).startswith(("torch.", "numpy."))
        given += [function] * bool(function.__closure__ or not is_numerical)
    elif not is_a(function, kinds.NATIVE_FUNCTIONS) or kinds.wrapped_parts(function):
        given.append(function)
    if all(map(is_data, given)):
        return natives.call(function, *args, **kwargs)
    with unseen.watching(*given) as reach:
        result = natives.call(function, *args, **kwargs)
        if is_a(result, types.GeneratorType) and result.gi_frame:  # it runs later
            reach.start(result.gi_code, result.gi_frame.f_globals)
    return result


def _reads_attributes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unseen.watching(*args, *kwargs.values()) as reach:
        reach.reflect()
        return natives.call(function, *args, **kwargs)


def _unknown(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A native function that is not known to be pure. One that takes tensors is an operator."""
    leaves = pytree.tree_leaves((args, kwargs))
    if not source.is_library(effects.home_of(function)):
        caller = next(source.user_frames(), sys._getframe()).f_globals.get("__name__")
        if source.is_installed(caller) or any(is_a(x, torch.Tensor) for x in leaves):
            return _unseen(function, *args, **kwargs)
        if _can_repeat(args, kwargs):
            return _repeated(function, *args, **kwargs)
        if all(kinds.is_value(x) or is_a(x, kinds.BUFFERS) for x in leaves):
            unseen.reads((args, kwargs))
            again = functools.partial(_on_copies, function, copy.deepcopy((args, kwargs)))
            result = _unseen(function, *args, **kwargs)
            read(Reads.call, again, (), result, f"{function.__name__}()")
            return result
    effects.refuse_if_impure(function)
    return _unseen(function, *args, **kwargs)


def _on_copies(function: Any, arguments: Any) -> Any:
    args, kwargs = copy.deepcopy(arguments)
    return function(*args, **kwargs)


def _can_repeat(args: Any, kwargs: Any) -> bool:
    reads = recording_snapshots()[0].reads
    return all(reads.operand(x) is not EMPTY for x in (*args, *kwargs.values()))


def _report_call(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    read(Reads.pin, function)
    name = getattr(function, "__name__", type(function).__name__)
    getter = _with_keywords(function, *kwargs) if kwargs else function
    read(Reads.call, getter, (*args, *kwargs.values()), result, f"{name}()")


@functools.lru_cache(maxsize=256)
def _with_keywords(function: Any, *names: str) -> Callable[..., Any]:
    """`function`, taking its last arguments by position."""
    count = len(names)
    return lambda *args: function(*args[:-count], **dict(zip(names, args[-count:], strict=True)))


def _repeated(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _can_repeat(args, kwargs):
        cause = f"the guards cannot repeat this call of `{function.__name__}`"
        effects.refuse(cause, "Call it outside the function.")
    _report_call(function, args, kwargs, result := function(*args, **kwargs))
    return result


def _query(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The guard asks again, unless the call has made the object that it asks."""
    return (_repeated if _can_repeat(args, kwargs) else _unseen)(function, *args, **kwargs)


def _setting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _unseen(function, *args, **kwargs)
    if kinds.is_value((result, *args)) and not kwargs:
        read(Reads.setting, function, args, f"{function.__name__}()")
    return result


def _memoized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The guard asks the cache again, unless the cache would have to keep a traced value."""
    if recording_snapshots()[0].label_of(function) is None:
        return _unseen(function, *args, **kwargs)
    if _can_repeat(args, kwargs) and not any(
        is_a(x, torch.Tensor) for x in pytree.tree_leaves(args)
    ):
        tracer, cache = active(), watches.memoized("", function)
        calls, draws = tracer.staging.torch_calls, tracer.random_sites
        result = function(*args, **kwargs)
        if not cache.changes()[1] or (
            calls == tracer.staging.torch_calls and not internals.is_traced(result)
        ):
            _report_call(function, args, kwargs, result)
            return result
        cache.restore(cache.before)
        read(Reads.setting, _misses, (function,), f"the cache of {function.__name__}")
        if draws != tracer.random_sites:
            cause = f"`{function.__name__}` would keep a random draw, which compiled code cannot"
            effects.refuse(cause, "Call it once before the compiled function.")
    return called(attributes.get(function, "__wrapped__"))(*args, **kwargs)


def _misses(function: Any) -> bool:
    """Whether eager code has filled the cache, and so may have changed what is in it."""
    return bool(function.cache_info().misses)


def _log(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_method = "." in function.__qualname__
    logger, rest = (args[0], args[1:]) if is_method else (logging.root, args)
    level = _LEVELS[function.__name__] or rest[0]
    if not is_method:
        read(Reads.constant, logger, "logging.root")
    if recording_snapshots()[0].label_of(logger) is None:
        logger = getattr(logger, "logger", logger)  # an adapter that the call has made
    if _repeated(type(logger).isEnabledFor, logger, level):
        effects.refuse_unless_installed(function.__name__)
    return natives.call(function, *args, **kwargs)


def _reads_nothing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return natives.call(function, *args, **kwargs)


def _trees(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It takes pytrees apart, and calls the user's functions through `callee`."""
    read_tree((args, kwargs))
    return natives.call(function, *args, **kwargs)


def _by_special_method(name: str, otherwise: Rule = _unseen) -> Rule:
    def rule(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = special(args[0], name) if len(args) == 1 and not kwargs else None
        return method() if method else otherwise(function, *args, **kwargs)

    return rule


def _length(function: Any, x: Any, /) -> Any:
    if is_a(x, kinds.BUFFERS):
        read(Reads.call, len, (x,), len(x), "the length of an array")
    elif not kinds.collection_class(x):
        return _unseen(function, x)
    else:
        read(Reads.length, x)
    return natives.call(function, x)


def _next(function: Any, iterator: Any, /, *default: Any) -> Any:
    if step := special(iterator, "__next__"):
        return next(iter(step, EMPTY), *default)
    effects.refuse_if_hidden_state(iterator)
    return function(iterator, *default)


def _iterates(which: slice, then: Rule = _reads_nothing) -> Rule:
    """It takes the items of these arguments, and does not look into them."""

    def rule(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args]
        given[which] = map(iterated, given[which])
        return then(function, *given, **kwargs)

    return rule


def _calls_later(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It makes an iterator, which calls the functions among its arguments."""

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


def _consumes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It looks into the items of its iterables, as `sum` and `sorted` do."""
    if not any(is_a(x, Iterator) for x in args):
        return _unseen(function, *args, **kwargs)
    with unseen.watching(*args, *kwargs.values()) as reach:
        given = (reach.passing(x) if is_a(x, Iterator) else x for x in args)
        return natives.call(function, *given, **kwargs)


def _flatten(function: Any, iterables: Any, /) -> Any:
    return natives.call(function, map(iterated, iterated(iterables)))


def _pairs(x: Any) -> Any:
    """What `dict` should take in the place of `x`."""
    if is_data(x) or hasattr(type(x), "keys"):
        return operators.mapping(x)
    return ((operators.hashed(key), value) for key, value in map(iterated, iterated(x)))


def _dict(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return natives.call(function, *map(_pairs, args), **kwargs)


def _getattr(_: Any, x: Any, name: str, default: Any = EMPTY, /) -> Any:
    try:
        return attributes.class_attribute(x) if name == "__class__" else attributes.get(x, name)
    except AttributeError:
        if default is EMPTY:
            raise
    return default


def _hasattr(function: Any, x: Any, name: str, /) -> Any:
    if is_a(x, torch_internals.FakeTensor):
        return natives.call(function, x, name)
    return _getattr(getattr, x, name, _hasattr) is not _hasattr


def _getter(getter: Any, x: Any, /) -> Any:
    """What `attrgetter`, `itemgetter` or `methodcaller` made."""
    read(Reads.pin, getter)
    make, parts = getter.__reduce__()
    if type(getter) is operator.methodcaller:
        name, *args = itertools.chain(getattr(make, "args", ()), parts)
        return called(attributes.get(x, name))(*args, **getattr(make, "keywords", {}))
    if type(getter) is operator.attrgetter:
        found = [functools.reduce(attributes.get, name.split("."), x) for name in parts]
    else:
        found = [operators.items(x)[key] for key in parts]
    return found[0] if len(found) == 1 else tuple(found)


def _id(function: Any, x: Any, /) -> Any:
    read(Reads.identity, x)
    return natives.call(function, x)


def _isinstance(function: Any, x: Any, cls: Any, /) -> Any:
    checker = getattr(type(cls).__instancecheck__ if is_a(cls, type) else None, "__module__", "abc")
    is_plain = checker == "abc" or checker.startswith("torch.")
    result = (_reads_nothing if is_plain else _unseen)(function, x, cls)
    if result is False and type(cls) is abc.ABCMeta and not source.is_library(cls.__module__):
        read(Reads.call, issubclass, (type(x), cls), False, cls.__name__)  # until it is registered
    return result


def _vars(function: Any, /, *args: Any) -> Any:
    if not args:
        variables = source.acting_frame().f_locals
        return variables if function is vars else sorted(variables)
    if function is vars:
        members = _getattr(getattr, args[0], "__dict__", None)
        return vars(*args) if members is None else members
    return _unseen(function, *args)


def _globals(_: Any) -> Any:
    read(Reads.globals, members := source.acting_frame().f_globals)
    return members


def _evaluate(function: Any, code: Any, /, *scopes: Any, **kwargs: Any) -> Any:
    frame = source.acting_frame()
    if not scopes or scopes[0] is None:
        scopes = frame.f_globals, scopes[1] if scopes[1:] else frame.f_locals
    variables = (x for scope in scopes[1:] for name, x in scope.items() if name.isidentifier())
    with unseen.watching(types.SimpleNamespace(variables=[*variables])):
        return function(code, *scopes, **kwargs)


def _dereference(reference: Any, /) -> Any:
    effects.native_state(reference)
    return reference()


def _context_variable(function: Any, variable: Any, /, *args: Any) -> Any:
    effects.native_state(variable)
    if function.__name__ != "get":
        will_change(variable)
    elif not args and variable.get(EMPTY) is EMPTY:
        read(Reads.pin, variable)
        read(Reads.constant, function(variable), f"the default of {variable.name}")
    return function(variable, *args)


def _on_collection(
    note: Callable[..., Any] | None, changes: bool = False, take: Any = None
) -> Rule:
    """A method that reads what `note` reports. It gives its other arguments to `take`."""

    def rule(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
        if note:
            read(note, collection)
        if note in (Reads.keys, Reads.contents):
            forms.require_order(collection)
        if changes:
            will_change(collection)
        return natives.call(function, collection, *(map(take, args) if take else args), **kwargs)

    return rule


def _on_item(changes: bool) -> Rule:
    def rule(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
        operators.note_item(collection, args[0] if args else None, changes)
        return natives.call(function, collection, *args, **kwargs)

    return rule


def _update(function: Any, collection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_a(collection, dict):
        return _consumes(function, collection, *map(iterated, args), **kwargs)
    new = dict(*map(_pairs, args), **kwargs)
    for key in new:
        operators.note_item(collection, key, changes=True)
    return function(collection, new)


_FIRST, _ALL = slice(1), slice(None)
_COLLECTION_METHODS: dict[str, Rule] = {
    "get": _on_item(changes=False),
    **dict.fromkeys(("__setitem__", "__delitem__", "pop", "setdefault"), _on_item(changes=True)),
    "__getitem__": operators.get_plainly,
    "__contains__": operators.contains_plainly,
    "__len__": _on_collection(Reads.length),
    **dict.fromkeys(("keys", "__iter__", "__reversed__"), _on_collection(Reads.keys)),
    **dict.fromkeys(("items", "values", "copy"), _on_collection(Reads.contents)),
    **dict.fromkeys(
        ("append", "appendleft", "insert", "popleft", "popitem", "clear", "reverse", "move_to_end"),
        _on_collection(Reads.contents, changes=True),
    ),
    **dict.fromkeys(("extend", "extendleft"), _on_collection(None, True, iterated)),
    **dict.fromkeys(("add", "discard"), _on_collection(None, True, operators.hashed)),
    "update": _update,
}
_ATTRIBUTE_METHODS: dict[str, Rule] = {
    "__getattribute__": lambda _, x, name: attributes.get_plainly(x, name),
    "__setattr__": lambda _, x, name, value: attributes.put_plainly(x, name, value),
    "__delattr__": lambda _, x, name: attributes.put_plainly(x, name),
}
_LEVELS = {
    **{name.lower(): level for name, level in logging.getLevelNamesMapping().items()},
    **{"exception": logging.ERROR, "log": None},
}
# Methods that tell of state which native code keeps, and change none of it.
_NATIVE_QUERIES = "getvalue", "tell", "locked", "qsize", "empty", "initial_seed", "hexdigest"
_DISPATCH = functools.singledispatch(len).dispatch.__qualname__
_LOGGING_QUERIES = "getLogger", "getChild", "isEnabledFor", "getEffectiveLevel"
_SETTING = re.compile(r"_?(is|are|has|get|current)_\w+|(?!(\w*_)?set_)\w+_(count|enabled)")
_LAZY_ITERATORS = (
    *("accumulate", "combinations", "compress", "cycle", "dropwhile", "filterfalse"),
    *("groupby", "islice", "pairwise", "permutations", "starmap", "takewhile"),
)
_QUERIES = (
    *(torch.initial_seed, sys.getrecursionlimit, type.__subclasses__),
    *(os.path.exists, os.path.isfile, os.path.isdir, os.path.getsize, os.path.getmtime),
    *(pathlib.Path.exists, pathlib.Path.is_file, pathlib.Path.is_dir),
    *(os.getpid, os.getcwd, os.listdir, threading.get_ident, threading.current_thread),
)
_RULES: dict[Any, Rule] = {
    **dict.fromkeys(_QUERIES, _repeated),
    **dict.fromkeys(
        (
            *(type, issubclass, callable, object, object.__new__, object.__init__, slice),
            *(functools.partial, staticmethod, classmethod, property, types.MethodType),
            *(types.SimpleNamespace, weakref.ref, typing.cast, abc.abstractmethod),
            types.FunctionType.__get__,
        ),
        _reads_nothing,
    ),
    len: _by_special_method("__len__", _length),
    bool: _reads_nothing,  # its twin is `truth`
    **{f: _by_special_method(f"__{f.__name__}__") for f in (str, repr, hash, int, float, abs)},
    iter: _by_special_method("__iter__", _calls_later),
    next: _next,
    **dict.fromkeys(
        (list, tuple, collections.deque, enumerate, reversed, any, all), _iterates(_FIRST)
    ),
    **dict.fromkeys(
        (zip, itertools.chain, itertools.product, itertools.zip_longest), _iterates(_ALL)
    ),
    **dict.fromkeys((map, filter), _iterates(slice(1, None))),
    **{getattr(itertools, name): _calls_later for name in _LAZY_ITERATORS},
    itertools.chain.from_iterable: _flatten,
    **dict.fromkeys(
        (sum, sorted, set, frozenset, math.prod, math.fsum), _iterates(_FIRST, _consumes)
    ),
    **dict.fromkeys((min, max, str.join), _consumes),
    functools.reduce: _iterates(slice(1, 2)),
    **dict.fromkeys((dict, collections.OrderedDict), _dict),
    **dict.fromkeys((str.format, str.format_map, pickle.dumps), _reads_attributes),
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: lambda _, x, name, value: attributes.put(x, name, value),
    delattr: lambda _, x, name: attributes.put(x, name),
    type.__call__: lambda _, *args, **kwargs: attributes.construct(*args, **kwargs),
    id: _id,
    isinstance: _isinstance,
    **dict.fromkeys((vars, dir), _vars),
    globals: _globals,
    **dict.fromkeys((eval, exec), _evaluate),
    **dict.fromkeys(
        (contextvars.ContextVar.get, contextvars.ContextVar.set, contextvars.ContextVar.reset),
        _context_variable,
    ),
}


def has_rule(function: Any) -> bool:
    return function in _RULES or function.__qualname__ == _DISPATCH

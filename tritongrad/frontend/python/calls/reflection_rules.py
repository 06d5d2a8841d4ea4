"""Rules for functions that look into objects and scopes, such as `getattr`, `vars` and `eval`."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
import types
from typing import Any

from tritongrad import source
from tritongrad.compat.cpython.python_features import EVAL_TAKES_KEYWORDS
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.torch import torch_fakes
from tritongrad.frontend.python.calls import default_rules, natives, operators
from tritongrad.frontend.python.calls.default_rules import Rule
from tritongrad.frontend.python.objects import attributes, opaque_calls, side_effects
from tritongrad.frontend.python.objects.attributes import called
from tritongrad.frontend.python.values import copies
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, will_change
from tritongrad.frontend.state.value_kinds import is_a


def get_attribute(_: Any, x: Any, name: str, default: Any = EMPTY, /) -> Any:
    try:
        return attributes.class_attribute(x) if name == "__class__" else attributes.get(x, name)
    except AttributeError:
        if default is EMPTY:
            raise
    return default


def has_attribute(function: Any, x: Any, name: str, /) -> Any:
    if is_a(x, torch_fakes.FakeTensor):
        return natives.call(function, x, name)
    return get_attribute(getattr, x, name, has_attribute) is not has_attribute


def getter(getter: Any, x: Any, /) -> Any:
    """For the result of `attrgetter`, `itemgetter` or `methodcaller`."""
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


def identity(function: Any, x: Any, /) -> Any:
    copies.require_identity(x)
    read(Reads.identity, x)
    return natives.call(function, x)


def is_instance(function: Any, x: Any, cls: Any, /) -> Any:
    checker = getattr(type(cls).__instancecheck__ if is_a(cls, type) else None, "__module__", "abc")
    is_plain = checker == "abc" or checker.startswith("torch.")
    result = (default_rules.reads_nothing if is_plain else default_rules.opaque)(function, x, cls)
    if result is False and type(cls) is abc.ABCMeta and not source.is_library(cls.__module__):
        read(Reads.call, issubclass, (type(x), cls), False, cls.__name__)  # until it is registered
    return result


def variables_of(function: Any, /, *args: Any) -> Any:
    if not args:
        variables = locals_of(source.acting_frame())
        return variables if function is vars else sorted(variables)
    if function is vars:
        members = get_attribute(getattr, args[0], "__dict__", None)
        return vars(*args) if members is None else members
    return default_rules.opaque(function, *args)


def global_variables(_: Any) -> Any:
    read(Reads.globals, members := source.acting_frame().f_globals)
    return members


def evaluate(function: Any, code: Any, /, *scopes: Any, **kwargs: Any) -> Any:
    frame = source.acting_frame()
    if EVAL_TAKES_KEYWORDS and len(scopes) < 2:
        scopes = scopes[0] if scopes else kwargs.pop("globals", None), kwargs.pop("locals", None)
    if scopes[1:] and scopes[1] is None:
        scopes = scopes[:1]
    if not scopes or scopes[0] is None:
        scopes = frame.f_globals, scopes[1] if scopes[1:] else locals_of(frame)
    for scope in filter(kinds.collection_class, scopes[1:]):
        read(Reads.contents, scope)
    variables = (x for scope in scopes[1:] for name, x in scope.items() if name.isidentifier())
    with opaque_calls.watching(types.SimpleNamespace(variables=[*variables])):
        return function(code, *scopes, **kwargs)


def dereference(reference: Any, /) -> Any:
    side_effects.native_state(reference)
    return reference()


def context_variable(function: Any, variable: Any, /, *args: Any) -> Any:
    side_effects.native_state(variable)
    if function.__name__ != "get":
        will_change(variable)
    elif not args and variable.get(EMPTY) is EMPTY:
        read(Reads.pin, variable)
        read(Reads.constant, function(variable), f"the default of {variable.name}")
    return function(variable, *args)


ATTRIBUTE_METHODS: dict[str, Rule] = {
    "__getattribute__": lambda _, x, name: attributes.get_plainly(x, name),
    "__setattr__": lambda _, x, name, value: attributes.put_plainly(x, name, value),
    "__delattr__": lambda _, x, name: attributes.put_plainly(x, name),
}

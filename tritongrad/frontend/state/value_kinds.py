"""Classifies Python values for capture, by their class alone.

Nothing here runs the value's own code. `isinstance` and `getattr` may do so, through `__class__`
and `__getattr__`, and capture must not cause side effects that the program would not have.
"""

from __future__ import annotations

import array
import collections
import datetime
import decimal
import fractions
import functools
import pathlib
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from tritongrad.compat.cpython.python_features import FROZEN_MAPPINGS
from tritongrad.compat.cpython.python_library import can_change as can_change
from tritongrad.compat.torch import torch_operators
from tritongrad.frontend.state.contents import PLAIN
from tritongrad.source import is_library

R = TypeVar("R")

VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
MAPPINGS = collections.OrderedDict, dict, types.MappingProxyType, *FROZEN_MAPPINGS
SEQUENCES = list, tuple, collections.deque
COLLECTIONS: tuple[type, ...] = (*MAPPINGS, *SEQUENCES, set, frozenset, *VIEWS)
BUFFERS = np.ndarray, bytearray, array.array
MEMOIZED = type(functools.cache(len))
NATIVE_METHODS = types.BuiltinMethodType, types.MethodWrapperType
NATIVE_FUNCTIONS = (
    *(*NATIVE_METHODS, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_VALUES = (
    *(*PLAIN, type(...), type(NotImplemented), np.dtype, re.Pattern, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)


def memoize_by_class(function: Callable[[Any], R]) -> Callable[[Any], R]:
    """Memoize a function of a class, without keeping the class alive or calling its `__hash__`."""
    found: dict[int, R] = {}

    @functools.wraps(function)
    def memoized(cls: type) -> R:
        if id(cls) not in found:
            found[id(cls)] = function(cls)
            weakref.finalize(cls, found.pop, id(cls)).atexit = False
        return found[id(cls)]

    return memoized


def is_a(value: Any, classes: Any) -> bool:
    """Like `isinstance`, but ignores a `__class__` attribute that claims another class."""
    return issubclass(type(value), classes)


def is_value(x: Any) -> bool:
    """Whether `x` is immutable, so that any equal object could replace it."""
    return all(map(is_value, x)) if type(x) is tuple else is_a(x, _VALUES)


def is_data(x: Any) -> bool:
    """Whether `x` has no Python state to track, and using it cannot run the user's code.

    That holds for immutable values, tensors (apart from attributes set on them), capture's own
    placeholders and torch's operators, but not for the user's subclasses of these.
    """
    return _is_data(type(x))


@memoize_by_class
def _is_data(cls: type) -> bool:
    module = str(cls.__module__)
    if issubclass(cls, (type, torch.nn.Module, *COLLECTIONS)) and cls is not torch.Size:
        return False
    if issubclass(cls, (*_VALUES, torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return is_library(module)
    return module.startswith(("tritongrad.frontend.", *torch_operators.OPERATOR_MODULES))


def collection_class(x: Any) -> Any:
    """The built-in collection class that `x` is an instance of, such as `dict`, or None."""
    return _collection_class(type(x))


@memoize_by_class
def _collection_class(cls: type) -> type | None:
    return next((base for base in COLLECTIONS if issubclass(cls, base)), None)


def module_of(function: types.FunctionType) -> str:
    """The name of the module that defines the code of `function`.

    `__module__` would not do: a decorator's wrapper copies it from the function that it wraps.
    """
    return str(function.__globals__.get("__name__") or "")


def wrapped_parts(value: Any) -> tuple[str, ...]:
    """For a wrapper, such as a partial or a bound method, the attributes that say what it calls."""
    if is_a(value, functools.partial):
        return "func", "args", "keywords"
    if is_a(value, property):
        return "fget", "fset", "fdel"
    if is_a(value, (staticmethod, classmethod)):
        return ("__func__",)
    if is_a(value, types.MethodType):
        return "__func__", "__self__"
    if is_a(value, NATIVE_METHODS) and not is_a(value.__self__, (types.ModuleType, type(None))):
        return "__name__", "__self__"
    return ()


def namespace_of(value: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance or a module, bypassing any custom `__getattribute__`."""
    if not type(value).__dictoffset__ and not is_a(value, threading.local):
        return None
    get = next(
        x
        for cls in type(value).__mro__
        if type(x := vars(cls).get("__getattribute__")) is types.WrapperDescriptorType
    )
    try:
        found = get(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None

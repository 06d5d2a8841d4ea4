"""What capture needs to know about a Python value, going by its class alone.

Nothing here runs the value's own code, as `isinstance` and `getattr` may.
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

from tritongrad import torch_internals
from tritongrad.frontend.containers import PLAIN
from tritongrad.source import is_library

R = TypeVar("R")

VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
MAPPINGS = collections.OrderedDict, dict, types.MappingProxyType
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
_IMMUTABLE_CLASS = 1 << 8  # among the `__flags__`


def by_class(function: Callable[[Any], R]) -> Callable[[Any], R]:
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
    return issubclass(type(value), classes)


def is_value(x: Any) -> bool:
    """Whether `x` never changes, so that any equal object would do as well."""
    return all(map(is_value, x)) if type(x) is tuple else is_a(x, _VALUES)


def is_data(x: Any) -> bool:
    """Whether `x` holds no Python state, and no use of it runs the user's code.

    So are plain values, tensors but for their attributes, capture's placeholders, and torch's
    operators.
    """
    return _is_data(type(x))


@by_class
def _is_data(cls: type) -> bool:
    module = str(cls.__module__)
    if issubclass(cls, (type, torch.nn.Module, *COLLECTIONS)) and cls is not torch.Size:
        return False
    if issubclass(cls, (*_VALUES, torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return is_library(module)
    return module.startswith(("tritongrad.frontend.", *torch_internals.OPERATOR_MODULES))


def collection_class(x: Any) -> Any:
    """The one of Python's collections that `x` is, or None."""
    return _collection_class(type(x))


@by_class
def _collection_class(cls: type) -> type | None:
    return next((base for base in COLLECTIONS if issubclass(cls, base)), None)


def can_change(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_CLASS


def module_of(function: types.FunctionType) -> str:
    """Where its code is. A decorator's wrapper has the `__module__` of what it wraps."""
    return str(function.__globals__.get("__name__") or "")


def wrapped_parts(value: Any) -> tuple[str, ...]:
    """The attributes that say what `value` calls, if it only wraps something."""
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
    """The `__dict__` of an instance or a module."""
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

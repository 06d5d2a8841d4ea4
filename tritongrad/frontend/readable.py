"""Which members of an object a function could read, going by the names in the code that it reaches.

What is reached through the globals of a third-party function is that package's *internals*. Names
that only those use are not looked for in the user's objects of other libraries.
"""

from __future__ import annotations

import argparse
import collections
import io
import random
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from tritongrad.frontend.containers import PLAIN, slots_of
from tritongrad.source import is_installed, is_library
from tritongrad.torch_internals import MODULE_HOOKS, MODULE_MEMBERS, pytree

DATA = (*PLAIN, torch.Tensor)

_ALWAYS_READ = {"forward", "backward", "vjp", "setup_context", "training", "__wrapped__"}
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_HIDDEN_STATE = Iterator, random.Random, np.random.Generator, np.random.RandomState
_FILE_READS = {"read", "readline", "readlines", "readinto", "getvalue", "next", "load"}
# Their methods read their attributes, in library code that the walk does not enter.
_READ_WHOLE = (
    *(collections.UserDict, collections.UserList, collections.ChainMap),
    *(weakref.WeakValueDictionary, Distribution, Transform, Constraint),
)
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_BAGS = (torch.nn.Module, *_NAMESPACES, *_READ_WHOLE)
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def is_opaque(value: Any) -> bool:
    """Whether `value` is a library's object, and more than a bag of attributes."""
    is_bag = isinstance(value, _BAGS) or type(value) in pytree.SUPPORTED_NODES
    return is_library(type(value).__module__) and not is_bag


class Readable:
    def __init__(self, function: Any) -> None:
        self.names = set(_ALWAYS_READ)
        self.user_names = set(_ALWAYS_READ)  # without those that only third-party code uses
        # The package that defines the function is the user's, even if it is installed.
        is_function = isinstance(function, types.FunctionType)
        self._home = _package(function.__module__) if is_function else None

    def __len__(self) -> int:
        return len(self.names) + len(self.user_names)

    @property
    def _reflects(self) -> bool:
        return not self.names.isdisjoint(_REFLECTION)

    def is_third_party(self, module: str | None) -> bool:
        return is_installed(module) and _package(module) != self._home

    def note_code(self, used: set[str], module: str | None, in_internals: bool) -> None:
        # Some helper deep in any package calls getattr, which would have everything guarded.
        self.names |= used - _REFLECTION if in_internals else used
        if not self.is_third_party(module):
            self.user_names |= used

    def note_string(self, text: str, in_internals: bool) -> None:
        """It may be given to `getattr`."""
        if text.isidentifier() and self._reflects:
            self.names.add(text)
            if not in_internals:
                self.user_names.add(text)

    def hides_state(self, value: Any) -> bool:
        """Whether using `value` may change it unseen. A log file does not count."""
        if not isinstance(value, io.IOBase):
            return isinstance(value, _HIDDEN_STATE)
        if value.closed or not value.readable():
            return False
        return not value.writable() or not self.user_names.isdisjoint(_FILE_READS)

    def of_module(self, module: types.ModuleType, in_internals: bool) -> set[str]:
        is_entered = not in_internals and self.is_third_party(module.__name__)
        return self._shared(self.user_names if is_entered else self.names, module, in_internals)

    def of_class(self, cls: type, in_internals: bool) -> set[str]:
        members = vars(cls).items()
        names = self._shared(self.names, cls, in_internals)
        names |= {k for k, v in members if k[:2] == "__" and isinstance(v, types.FunctionType)}
        if issubclass(cls, torch.nn.Module):
            names.discard("__init__")  # it has run, and names much that `forward` never reads
        return names

    def _shared(self, names: set[str], owner: Any, in_internals: bool) -> set[str]:
        names = names - {"__init__", "__dict__"}
        if self._reflects and not in_internals:
            names |= {k for k, v in vars(owner).items() if k[:2] != "__" and isinstance(v, DATA)}
        return names

    def of_slots(self, instance: Any) -> list[str]:
        takes_all = self._reflects and not is_library(type(instance).__module__)
        return [x for x in slots_of(type(instance)) if takes_all or x in self._named(instance)]

    def _named(self, instance: Any) -> set[str]:
        return self.user_names if is_opaque(instance) else self.names

    def of_instance(self, instance: Any, members: Mapping[str, Any]) -> set[str]:
        kind, names = type(instance), self._named(instance)
        public = {name for name in members if not name.startswith("_")}
        if self._reflects and (
            not is_library(kind.__module__) or isinstance(instance, _NAMESPACES)
        ):
            # A private iterator is far more often a data loader than the target of a getattr.
            stems = tuple(name for name in self.user_names if name.startswith("_"))
            private = {
                name
                for name in members.keys() - _MODULE_BOOKKEEPING
                if name.startswith(stems) or not isinstance(members[name], _HIDDEN_STATE)
            }
            names = names | public | private
        if isinstance(instance, torch.nn.Module):
            names = names | {*MODULE_MEMBERS, *MODULE_HOOKS}
            # torch's own layers read their settings in code that the walk does not enter.
            if [c for c in kind.__mro__ if c.__module__.startswith("torch.")] != [torch.nn.Module]:
                names |= public
        if kind in pytree.SUPPORTED_NODES or isinstance(instance, _READ_WHOLE):
            names = names | members.keys()
        return names


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]

"""Every object that a call could reach: its data, and the variables that its code names."""

from __future__ import annotations

import collections
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tritongrad.compat.cpython.python_library import ABC_CACHE_PREFIX
from tritongrad.compat.torch.torch_autograd import NODE_CLASS_ATTRIBUTE
from tritongrad.compat.torch.torch_nn import MODULE_MEMBERS
from tritongrad.driver.module import unwrap
from tritongrad.frontend.state.contents import EMPTY, PLAIN, cell_contents, slots_of
from tritongrad.source import is_installed, is_library

LEAVES = (*PLAIN, torch.Tensor, np.ndarray)
Named = tuple[str, Any]


class Variable(NamedTuple):
    """A global, a variable of a closure, or an attribute of a class."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]


class Reachable:
    def __init__(self, roots: Iterable[Named], enters_code: bool = True) -> None:
        self.leaves: dict[str, Any] = {}  # under each of their names
        self.objects: dict[int, Any] = {}  # all else, by id
        self.variables: dict[Any, Variable] = {}
        self._enters_code = enters_code
        self._names: set[str] = set()  # every name that the user's code mentions
        self._modules: list[types.ModuleType] = []  # the user's own
        self._pending = collections.deque(roots)
        self._homes = {getattr(x, "__module__", None) for _, x in self._pending if callable(x)}
        while self._pending:
            self._visit(*self._pending.popleft())
            for module in () if self._pending else self._modules:
                self._add_globals(vars(module), self._names, f"{module.__name__}.")

    def _visit(self, name: str, value: Any) -> None:
        is_set = isinstance(value, set | frozenset) and all(isinstance(x, PLAIN) for x in value)
        if is_set or isinstance(value, LEAVES):
            while name in self.leaves:  # two functions' variables may be called the same
                name += "'"
            self.leaves[name] = value
        elif id(value) not in self.objects or type(value) is tuple:
            self.objects[id(value)] = value
            if not isinstance(value, type | types.FunctionType | types.ModuleType):
                self._pending += [*_parts(name, value), (name, type(value))]
            elif self._enters_code:
                self._enter(value)

    def _is_users(self, module: str | None) -> bool:
        return not is_library(module) and (module in self._homes or not is_installed(module))

    def _enter(self, code: Any) -> None:
        if isinstance(code, types.ModuleType):
            if self._is_users(code.__name__):
                self._modules.append(code)
        elif isinstance(code, type):
            self._pending += [("", base) for base in code.__bases__]
            for name, member in vars(code).items() if self._is_users(code.__module__) else ():
                if inspect.isfunction(member):
                    self._pending.append((name, member))
                elif not name.startswith(("__", ABC_CACHE_PREFIX, NODE_CLASS_ATTRIBUTE)):
                    label = f"{code.__name__}.{name}"
                    self._add((code, name), label, vars(code), name, code)
        elif self._is_users(code.__globals__.get("__name__")):
            self._names |= (names := _names_in(code.__code__))
            self._add_globals(code.__globals__, names)
            for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
                self._add_attribute(name, cell, "cell_contents")
            for name in ("__defaults__", "__kwdefaults__"):
                self._add_attribute(f"{code.__name__}.{name}", code, name)
        elif hasattr(code, "__wrapped__"):  # a library's decorator, around the user's function
            self._pending.append(("", code.__wrapped__))

    def _add_globals(self, scope: dict[str, Any], names: set[str], prefix: str = "") -> None:
        for name in sorted(names & scope.keys()):
            if not name.startswith("__"):
                self._add((id(scope), name), prefix + name, scope, name)

    def _add(self, key: Any, label: str, scope: Any, name: str, cls: type | None = None) -> None:
        put = functools.partial(type.__setattr__, cls) if cls else scope.__setitem__
        self._note(key, Variable(label, lambda: scope.get(name), functools.partial(put, name)))

    def _add_attribute(self, label: str, owner: Any, name: str) -> None:
        if not isinstance(owner, types.CellType) or cell_contents(owner) is not EMPTY:
            get, put = (functools.partial(f, owner, name) for f in (getattr, setattr))
            self._note((id(owner), name), Variable(label, get, put))

    def _note(self, key: Any, variable: Variable) -> None:
        if key not in self.variables:
            self.variables[key] = variable
            self._pending.append((variable.name, variable.get()))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _parts(name: str, value: Any) -> Iterator[Named]:
    original, options = unwrap(value)
    if options:
        yield name, original
        return
    match value:
        case dict():
            for i, (key, item) in enumerate(value.items()):
                yield f"{name}[{repr(key) if isinstance(key, PLAIN) else f'key {i}'}]", item
                if not isinstance(key, PLAIN):
                    yield f"key {i} of {name}", key
        case list() | tuple() | collections.deque():
            yield from ((f"{name}[{i}]", item) for i, item in enumerate(value))
        case functools.partial():
            yield from ((name, value.func), ("args", value.args), *value.keywords.items())
        case types.MethodType():
            yield from ((name, value.__func__), (name, value.__self__))
        case types.BuiltinMethodType() if is_method_of_data(value):
            yield name, value.__self__
        case staticmethod() | classmethod():
            yield name, value.__func__
        case property():
            yield name, value.fget
    if is_shared(value):
        return
    slots = (x for x in slots_of(type(value)) if not x.startswith("__"))  # those are Python's own
    members = {x: getattr(value, x) for x in slots if hasattr(value, x)}
    members |= getattr(value, "__dict__", {})
    if isinstance(value, torch.nn.Module):  # its parameters come first, and as attributes
        held = [item for group in MODULE_MEMBERS for item in members.pop(group, {}).items()]
        members = dict(held) | members
    yield from ((f"{name}.{key}".lstrip("."), member) for key, member in members.items())


def is_method_of_data(value: Any) -> bool:
    """Whether `value` is such as `history.append`, which `copy.deepcopy` leaves as it is."""
    kinds = list, dict, set, collections.deque, Iterator
    return type(value) is types.BuiltinMethodType and isinstance(value.__self__, kinds)


def is_shared(value: Any) -> bool:
    """Whether `value` is a library's machinery, such as a logger, a lock or a file, and no data."""
    module = type(value).__module__ or ""
    if not is_library(module) or isinstance(value, torch.nn.Module | dict | list | tuple | set):
        return False
    holders = "collections", "types", "argparse", "functools", "random", "numpy", "tritongrad"
    is_torch_data = module.startswith(("torch.distributions", "torch.optim", "torch.nn"))
    is_holder = module.partition(".")[0] in holders or is_torch_data
    return not is_holder and not isinstance(value, types.MethodType | torch.Generator | Iterator)

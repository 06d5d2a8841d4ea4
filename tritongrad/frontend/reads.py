"""The reads that a call makes of objects that were there before it, each as a `Path`.

An object is *known* once a path leads to it. At first only the roots are. Reading from a known
object adds a path, and makes what was read known. Reading from any other object adds nothing: the
call made it, from values that it had read already.
"""

from __future__ import annotations

import builtins
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tritongrad import source
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.containers import EMPTY, cell_contents, same_value
from tritongrad.frontend.paths import ARGUMENTS, Path, Test
from tritongrad.frontend.value_kinds import is_a, is_value
from tritongrad.torch_internals import MODULE_MEMBERS

_SOME_MODULE = types.ModuleType("")  # the owner of a function's globals


class Reads:
    def __init__(self, roots: Sequence[tuple[str, Any]], home: str | None) -> None:
        """The package `home` is the user's, even if it is installed."""
        self.home = home
        self.paths: list[Path] = []
        self.observers: list[Callable[[Path], Any]] = []  # told of each object that becomes known
        self.originals: dict[int, dict[Any, Any]] = {}  # of the dicts that may have been changed
        self._known: dict[int, tuple[Path, Any]] = {}  # by id, which holding the object keeps valid
        self._followed: dict[tuple[Any, ...], Path] = {}
        self._read_whole: set[int] = set()
        self._class_members: dict[int, Path] = {}
        self._by_id: set[int] = set()  # the objects whose `id` was taken
        for i, (label, value) in enumerate(roots):
            self.follow(operator.getitem, (ARGUMENTS, i), label, value)

    def path_of(self, value: Any) -> Path | None:
        return self._known.get(id(value), (None,))[0]

    def follow(
        self,
        getter: Callable[..., Any],
        operands: tuple[Any, ...],
        label: str,
        value: Any,
        is_internal: bool = False,
    ) -> Path:
        """The path that `getter(*operands)` is. Only the first read counts: it found `value`."""
        key = (getter, *operands, *map(type, operands))
        if not (path := self._followed.get(key)):
            path = self._followed[key] = Path(getter, operands, label, value, is_internal)
            path.is_internal |= bool(path.parent and path.parent.is_internal)
            self.paths.append(path)
            self._choose_test(path)
        return path

    def _choose_test(self, path: Path) -> None:
        value = path.value
        if value is EMPTY or is_a(value, (types.CodeType, types.CellType)):
            path.test = Test.NONE if is_a(value, types.CellType) else Test.SAME
        elif is_value(value):
            path.test = Test.EQUAL
        else:
            path.test = Test.SAME if _is_constant(value) else Test.TYPE
        if path.test is Test.EQUAL and (type(value) is tuple or kinds.is_data(value)):
            return
        if (first := self.path_of(value)) and not is_a(value, tuple):
            if path.test in (Test.TYPE, Test.NONE):
                path.test, path.same_as = Test.ALIAS, first
            return
        self._known[id(value)] = path, value
        for observe in self.observers:
            observe(path)
        if is_a(value, tuple):  # unpacking it is no read that rewritten code reports
            self.follow(len, (path,), path.label, len(value))
            for i, item in enumerate(tuple.__iter__(value)):
                self.follow(tuple.__getitem__, (path, i), f"{path.label}[{i}]", item)
        for name in kinds.wrapped_parts(value):
            self.field(value, name, getattr(value, name), path.label)
        if not kinds.is_data(value) and kinds.can_change(type(value)):
            self.constant(type(value), type(value).__name__, path.is_internal)

    def constant(self, value: Any, label: str, is_internal: bool = False) -> Path:
        """Make `value` known, if it is not. Every call will find this very object."""
        if not (path := self.path_of(value)):
            path = Path(None, (), label, value, is_internal, Test.SAME)
            self._known[id(value)] = path, value
            self.paths.append(path)
        return path

    def pin(self, value: Any) -> None:
        """No other object may take the place of `value`, whose state cannot be seen."""
        if (path := self.path_of(value)) and path.test is Test.TYPE:
            path.test = Test.SAME

    def is_foreign(self, module: str | None) -> bool:
        is_home = (module or "").partition(".")[0] == self.home
        return source.is_library(module) or (source.is_installed(module) and not is_home)

    # Collections

    def item(self, collection: Any, key: Any, as_global: bool = False) -> None:
        if not (path := self._unread(collection)):
            return
        base, operand = kinds.collection_class(collection), self.operand(key)
        if base in kinds.MAPPINGS and operand is not EMPTY:
            original = self.originals.get(id(collection), collection)
            get = base.get if original is collection else dict.get
            label, is_internal = self._describe(path, key, operand, as_global)
            value = get(original, key, EMPTY)
            self.follow(base.get, (path, operand, EMPTY), label, value, is_internal)
        elif base not in kinds.SEQUENCES or type(key) is not int:
            self.contents(collection)
        elif -base.__len__(collection) <= key < base.__len__(collection):
            value = base.__getitem__(collection, key)
            self.follow(base.__getitem__, (path, key), f"{path.label}[{key}]", value)
        else:
            self.length(collection)
        return

    def membership(self, collection: Any, key: Any) -> None:
        """Of a mapping or a set."""
        if not (path := self._unread(collection)):
            return None
        if (operand := self.operand(key)) is EMPTY:
            return self.keys(collection)
        contains = kinds.collection_class(collection).__contains__
        original = self.originals.get(id(collection))
        found = contains(collection, key) if original is None else key in original
        label, is_internal = self._describe(path, key, operand)
        self.follow(contains, (path, operand), label, found, is_internal)
        return None

    def _describe(
        self, collection: Path, key: Any, operand: Any, as_global: bool = False
    ) -> tuple[str, bool]:
        """The label of an item, and whether a library reads it from a library's globals."""
        label, owner = "" if as_global else collection.label, collection.owner
        if owner is None:
            return f"{label}[{operand.label if isinstance(operand, Path) else repr(key)}]", False
        is_internal = (
            is_a(owner, types.ModuleType)
            and self.is_foreign(collection.value.get("__name__"))
            and (as_global or self.is_foreign(source.acting_module()))
        )
        return label if key in MODULE_MEMBERS else f"{label}.{key}".lstrip("."), is_internal

    def length(self, collection: Any) -> None:
        if path := self._unread(collection):
            measure = kinds.collection_class(collection).__len__
            self.follow(measure, (path,), f"len({path.label})", self._original_length(collection))

    def emptiness(self, collection: Any) -> None:
        if type(collection) not in kinds.COLLECTIONS:
            self.length(collection)
        elif path := self._unread(collection):
            self.follow(bool, (path,), path.label, self._original_length(collection) > 0)

    def _original_length(self, collection: Any) -> int:
        if (original := self.originals.get(id(collection))) is not None:
            return len(original)
        return int(kinds.collection_class(collection).__len__(collection))

    def keys(self, collection: Any) -> None:
        """What iterating over it gives."""
        if not (path := self._unread(collection)):
            return None
        if not self._original_length(collection):
            return self.emptiness(collection)
        getter = tuple if type(collection) in kinds.COLLECTIONS else listed
        if (getter, path, Path) not in self._followed:
            found = listed(self.originals.get(id(collection), collection))
            is_keyed = kinds.collection_class(collection) in kinds.MAPPINGS
            self.follow(getter, (path,), "the keys of " * is_keyed + path.label, found)
        return None

    def contents(self, collection: Any) -> None:
        """All of its items, but nothing of what is inside those."""
        if not (path := self._unread(collection)):
            return
        self.keys(collection)
        if kinds.collection_class(collection) in kinds.MAPPINGS:
            original = self.originals.get(id(collection), collection)
            if len(values := values_of(original)) > 8 and is_value(values):
                self.follow(values_of, (path,), path.label, values)
            else:
                for key in listed(original):
                    self.item(collection, key)
        self._read_whole.add(id(collection))

    def _unread(self, collection: Any) -> Path | None:
        """Its path, unless there is nothing more to learn about it."""
        is_read = id(collection) in self._read_whole or is_a(collection, tuple)
        return None if is_read else self.path_of(collection)

    def buffer(self, array: Any) -> None:
        """All that an array holds."""
        if path := self._unread(array):
            self.follow(buffer_contents, (path,), path.label, buffer_contents(array))
            self._read_whole.add(id(array))

    def element(self, array: Any, index: Any, value: Any) -> None:
        if path := self._unread(array):
            self.follow(operator.getitem, (path, index), f"{path.label}[{index}]", value)

    # Keys

    def identity(self, value: Any) -> None:
        """The call has taken `id(value)`, perhaps for a key."""
        if self.path_of(value):
            self._by_id.add(id(value))

    def operand(self, value: Any) -> Any:
        """What stands for `value` in a path, or EMPTY if a later call could not make it."""
        if type(value) is tuple:
            parts = tuple(map(self.operand, value))
            if any(part is EMPTY for part in parts):
                return EMPTY
            is_constant = not any(isinstance(part, Path) for part in parts)
            return value if is_constant else self._step(as_tuple, parts, value)
        if type(value) is int and value in self._by_id:
            return self._step(id, (self._known[value][0],), value)
        if is_value(value) and type(value) is not slice:
            is_symbolic = is_a(value, tuple) and not all(map(is_value, value))  # a `torch.Size`
            return EMPTY if is_symbolic else value
        if path := self.path_of(value):
            return path
        if type(value) is weakref.ref and (path := self.path_of(value())):
            return self._step(weakref.ref, (path,), value)
        return value if is_a(value, type) and not _is_local(value) else EMPTY

    def _step(self, getter: Callable[..., Any], operands: tuple[Any, ...], value: Any) -> Path:
        """A path that only computes a key."""
        if (key := (getter, *operands)) not in self._followed:
            label = ", ".join(x.label if isinstance(x, Path) else repr(x) for x in operands)
            self._followed[key] = Path(getter, operands, label, value)
            self.paths.append(self._followed[key])
        return self._followed[key]

    def stored_key(self, key: Any) -> None:
        """A replayed write would use this call's `id`s."""
        for part in key if type(key) is tuple else ():
            self.stored_key(part)
        if type(key) is int and key in self._by_id:
            self.pin(self._known[key][1])

    # Attributes

    def namespace(self, owner: Any, members: dict[str, Any]) -> None:
        """`members` is the `__dict__` of `owner`."""
        if is_a(owner, types.ModuleType):
            self.constant(members, str(members.get("__name__"))).owner = owner
        elif path := self.path_of(owner):
            is_plain = type(type(owner).__getattribute__) is types.WrapperDescriptorType
            getter: Any = vars if is_plain else kinds.namespace_of
            self.follow(getter, (path,), path.label, members).owner = owner

    def member(self, owner: Any, members: dict[str, Any], name: str) -> None:
        self.namespace(owner, members)
        self.item(members, name)

    def field(self, owner: Any, name: str, value: Any, label: str | None = None) -> None:
        """An attribute that native code keeps, such as a slot."""
        if path := self.path_of(owner):
            self.follow(getattr, (path, name, EMPTY), label or f"{path.label}.{name}", value)

    def computed_field(self, owner: Any, name: str, value: Any) -> None:
        """The same, if native code may make a new object for each read."""
        if path := self.path_of(owner):
            self._again(
                self.follow(getattr, (path, name, EMPTY), f"{path.label}.{name}", value), value
            )

    def _again(self, path: Path, value: Any) -> None:
        if path.test is Test.TYPE:
            self._known.setdefault(id(value), (path, value))

    def class_members(self, cls: type) -> Path | None:
        """The path to the `__dict__` of `cls`. A class that the call itself defines has none."""
        if id(cls) not in self._class_members:
            if not self.path_of(cls) and _is_local(cls):
                return None
            known = self.constant(cls, cls.__name__)
            is_internal = known.is_internal or source.is_library(cls.__module__)
            path = self.constant(vars(cls), cls.__name__, is_internal)
            path.owner, self._class_members[id(cls)] = cls, path
            for base in cls.__bases__:
                self.constant(base, base.__name__, known.is_internal)
        return self._class_members[id(cls)]

    def class_member(self, cls: type, name: str, exists: bool) -> None:
        """Of `cls` itself, and not of its bases."""
        if path := self.class_members(cls):
            (self.item if exists else self.membership)(path.value, name)

    # Functions

    def function(self, function: types.FunctionType) -> None:
        """It is about to run."""
        if not (path := self.path_of(function)):
            return
        code, is_library = function.__code__, source.is_library(kinds.module_of(function))
        if path.test is Test.TYPE or not is_library:
            self.field(function, "__code__", code, code.co_name)
        for name in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(function, name)) and not is_library:
                self.field(function, name, defaults, f"a default of {code.co_name}")
                self.contents(defaults)
        if path.test is Test.TYPE and not is_library:
            self.globals(function.__globals__)
            self.field(function, "__globals__", function.__globals__, code.co_name)
        for i, cell in enumerate(function.__closure__ or ()):
            self.follow(cell_of, (path, i), code.co_freevars[i], cell)

    def variable(self, cell: types.CellType) -> None:
        if path := self.path_of(cell):
            self.follow(cell_contents, (path,), path.label, cell_contents(cell))

    def globals(self, members: dict[str, Any]) -> None:
        self.constant(members, "").owner = _SOME_MODULE

    def global_variable(self, members: dict[str, Any], name: str) -> None:
        self.globals(members)
        if name in members:
            self.item(members, name, as_global=True)
        elif not source.is_library(members.get("__name__")):  # a builtin, until a global hides it
            self.membership(members, name)
            if not is_a(vars(builtins).get(name, len), (type, types.BuiltinFunctionType)):
                self.member(builtins, vars(builtins), name)  # it has been put there

    def setting(self, getter: Callable[..., Any], args: tuple[Any, ...], label: str) -> None:
        """The call may have switched it for a while, so the guard asks for its value by itself."""
        self.follow(getter, args, label, None).test = Test.SETTING

    def filled(self, cache: Any, key: Any, value: Any) -> None:
        """A library has added `key` to its own `cache`, where the next call will find it."""
        for path in self.paths:
            values = [x.value if isinstance(x, Path) else x for x in path.operands]
            if len(values) > 1 and values[0] is cache and same_value(values[1], key):
                path.value = value if path.value is EMPTY else True
                path.test = Test.EQUAL if is_value(path.value) else Test.SAME

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], result: Any, label: str
    ) -> None:
        """Have the guard make this call again."""
        operands = tuple(map(self.operand, args))
        if not any(operand is EMPTY for operand in operands):
            is_internal = bool((known := self.path_of(function)) and known.is_internal)
            self._again(self.follow(function, operands, label, result, is_internal), result)
        elif not is_value(result):  # a region does not know the arguments, but must watch this
            self.constant(result, label)


def _is_local(cls: type) -> bool:
    return "<locals>" in cls.__qualname__


def _is_constant(value: Any) -> bool:
    """Whether no call would make `value` anew, or else that would be no use."""
    if is_a(value, types.FunctionType):
        return "<" not in value.__code__.co_qualname
    if is_a(value, kinds.NATIVE_FUNCTIONS):
        return not kinds.wrapped_parts(value)
    return is_a(value, (type, types.ModuleType)) or (
        kinds.is_data(value) and not is_a(value, Tensor)
    )


# These are getters. None of them runs a method that a subclass overrides.


def listed(collection: Any) -> tuple[Any, ...]:
    return tuple(kinds.collection_class(collection).__iter__(collection))


def values_of(mapping: Any) -> tuple[Any, ...]:
    return tuple(kinds.collection_class(mapping).values(mapping))


def buffer_contents(array: Any) -> tuple[Any, ...]:
    if not isinstance(array, np.ndarray):
        return getattr(array, "typecode", None), bytes(array)
    return array.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()


def cell_of(function: types.FunctionType, position: int) -> types.CellType:
    return (function.__closure__ or ())[position]


def as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts

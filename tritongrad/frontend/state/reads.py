"""Records the reads that a call makes of objects that existed before it, as access paths.

An object is *known* once a path leads to it. At first only the roots are known: the function and
its arguments. Reading from a known object adds a path, and makes the result known:

    config.gain           `config` is known, so this adds a path, and a guard on its value
    options = {"k": 2}    a new object
    options["k"]          adds nothing

A read from any other object needs no guard. The call made that object itself, out of values that
are guarded already.
"""

from __future__ import annotations

import builtins
import contextlib
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch.torch_nn import MODULE_MEMBERS
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY, cell_contents, same_value
from tritongrad.frontend.state.getters import as_tuple, buffer_contents, cell_of, listed, values_of
from tritongrad.frontend.state.paths import ARGUMENTS, AccessPath, GuardTest
from tritongrad.frontend.state.value_kinds import is_a, is_value

_SOME_MODULE = types.ModuleType("")  # stands for the module that owns a function's globals


class Reads:
    """The access paths of one snapshot. Most methods record one kind of read, and do nothing if the
    object that is read from is not known.
    """

    def __init__(self, roots: Sequence[tuple[str, Any]], home: str | None) -> None:
        """`roots` are (label, value) pairs. `home` is the package that defines the compiled
        function, which counts as the user's code even if it is installed.
        """
        self.home = home
        self.paths: list[AccessPath] = []
        self.observers: list[Callable[[AccessPath], Any]] = []  # called for each newly known object
        # By id: the earlier contents of the dicts that the call may have changed. A guard sees
        # these.
        self.originals: dict[int, dict[Any, Any]] = {}
        # By id. The object is held too, so that its id cannot be reused.
        self._known: dict[int, tuple[AccessPath, Any]] = {}
        self._followed: dict[tuple[Any, ...], AccessPath] = {}  # by getter and operands
        self._read_whole: set[int] = set()  # the collections whose every item has a path
        self._class_members: dict[int, AccessPath] = {}
        self._by_id: set[int] = set()  # the objects whose `id` was taken
        # The paths whose real value some code has seen, so that no placeholder may stand for it.
        self.specialized: set[AccessPath] = set()
        self.hidden: set[AccessPath] = set()  # a placeholder is stored there, for all code to see
        self._tentative: list[AccessPath] | None = None
        self._items: dict[AccessPath, list[AccessPath]] = {}  # of the tuples that were unpacked
        with self.tentatively() as self.roots:
            for i, (label, value) in enumerate(roots):
                self.follow(operator.getitem, (ARGUMENTS, i), label, value)

    def path_of(self, value: Any) -> AccessPath | None:
        """The first path that led to `value`, or None if it is not known."""
        return self._known.get(id(value), (None,))[0]

    def follow(
        self,
        getter: Callable[..., Any],
        operands: tuple[Any, ...],
        label: str,
        value: Any,
        is_internal: bool = False,
    ) -> AccessPath:
        """Record that `getter(*operands)` gave `value`, and return that path.

        Only the first such read counts, since a guard runs before the call has changed anything.
        """
        key = (getter, *operands, *map(type, operands))
        if not (path := self._followed.get(key)):
            path = self._followed[key] = AccessPath(getter, operands, label, value, is_internal)
            path.is_internal |= bool(path.parent and path.parent.is_internal)
            self.paths.append(path)
            self._choose_test(path)
        if self._tentative is not None:
            self._tentative.append(path)
        elif path not in self.hidden:
            self.specialize(path)
        return path

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[list[AccessPath]]:
        """Collect the paths that the block follows. The caller specializes each, or else decides
        what the program gets for it."""
        outer, self._tentative = self._tentative, []
        try:
            yield self._tentative
        finally:
            self._tentative = outer

    def specialize(self, path: AccessPath) -> None:
        """Guard on the value of `path`, even if it is a number that varies, or a tuple of such."""
        if path not in self.specialized:
            self.specialized.add(path)
            path.test = GuardTest.EQUAL if path.test is GuardTest.CLASS else path.test
            for item in self._items.get(path, ()):
                self.specialize(item)

    def unpack(self, path: AccessPath) -> list[AccessPath]:
        """Record the length of the tuple at `path`, and return tentative paths to its items."""
        if path not in self._items:
            with self.tentatively():
                self.follow(len, (path,), path.label, len(path.value))
                self._items[path] = [
                    self.follow(tuple.__getitem__, (path, i), f"{path.label}[{i}]", item)
                    for i, item in enumerate(tuple.__iter__(path.value))
                ]
        return self._items[path]

    def make_known(self, path: AccessPath) -> None:
        if not self.path_of(path.value) or is_a(path.value, tuple):
            self._known[id(path.value)] = path, path.value
            for observe in self.observers:
                observe(path)

    def _choose_test(self, path: AccessPath) -> None:
        """Choose the guard test of a new path, and make its value known."""
        value = path.value
        if value is EMPTY or is_a(value, (types.CodeType, types.CellType)):
            path.test = GuardTest.NONE if is_a(value, types.CellType) else GuardTest.SAME
        elif is_value(value):
            path.test = GuardTest.EQUAL
        else:
            path.test = GuardTest.SAME if _is_constant(value) else GuardTest.TYPE
        if path.test is GuardTest.EQUAL and (type(value) is tuple or kinds.is_data(value)):
            return
        if (first := self.path_of(value)) and not is_a(value, tuple):
            if path.test in (GuardTest.TYPE, GuardTest.NONE):
                path.test, path.same_as = GuardTest.ALIAS, first
            return
        self.make_known(path)
        if is_a(value, tuple):  # rewritten code does not report unpacking, so read it all now
            self.unpack(path)
        for name in kinds.wrapped_parts(value):
            self.field(value, name, getattr(value, name), path.label)
        if not kinds.is_data(value) and kinds.can_change(type(value)):
            self.constant(type(value), type(value).__name__, path.is_internal)

    def constant(self, value: Any, label: str, is_internal: bool = False) -> AccessPath:
        """Make `value` known as an object that is the same on every call, such as a module."""
        if not (path := self.path_of(value)):
            path = AccessPath(None, (), label, value, is_internal, GuardTest.SAME)
            self._known[id(value)] = path, value
            self.paths.append(path)
        return path

    def pin(self, value: Any) -> None:
        """Guard the identity of `value`, and not only its class, because its state is hidden."""
        if (path := self.path_of(value)) and path.test is GuardTest.TYPE:
            path.test = GuardTest.SAME

    def is_foreign(self, module: str | None) -> bool:
        """Whether `module` belongs to a library or an installed package, and not to the user."""
        is_home = (module or "").partition(".")[0] == self.home
        return source.is_library(module) or (source.is_installed(module) and not is_home)

    # Collections

    def item(self, collection: Any, key: Any, as_global: bool = False) -> None:
        """Record `collection[key]`. `as_global` says that this is a function reading a global."""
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
        """Record `key in collection`, for a mapping or a set."""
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
        self, collection: AccessPath, key: Any, operand: Any, as_global: bool = False
    ) -> tuple[str, bool]:
        """The label of an item, and whether it is one of a library's globals."""
        label, owner = "" if as_global else collection.label, collection.owner
        if owner is None:
            return (
                f"{label}[{operand.label if isinstance(operand, AccessPath) else repr(key)}]",
                False,
            )
        is_module = is_a(owner, types.ModuleType)
        is_internal = is_module and self.is_foreign(collection.value.get("__name__"))
        return label if key in MODULE_MEMBERS else f"{label}.{key}".lstrip("."), is_internal

    def length(self, collection: Any) -> None:
        if path := self._unread(collection):
            measure = kinds.collection_class(collection).__len__
            self.follow(measure, (path,), f"len({path.label})", self._original_length(collection))

    def emptiness(self, collection: Any) -> None:
        """Record `bool(collection)`, which is a weaker guard than its length."""
        if type(collection) not in kinds.COLLECTIONS:
            self.length(collection)
        elif path := self._unread(collection):
            self.follow(bool, (path,), path.label, self._original_length(collection) > 0)

    def _original_length(self, collection: Any) -> int:
        if (original := self.originals.get(id(collection))) is not None:
            return len(original)
        return int(kinds.collection_class(collection).__len__(collection))

    def keys(self, collection: Any) -> None:
        """Record an iteration over `collection`: its items, or the keys of a mapping."""
        if not (path := self._unread(collection)):
            return None
        if not self._original_length(collection):
            return self.emptiness(collection)
        getter = tuple if type(collection) in kinds.COLLECTIONS else listed
        if (getter, path, AccessPath) not in self._followed:
            found = listed(self.originals.get(id(collection), collection))
            is_keyed = kinds.collection_class(collection) in kinds.MAPPINGS
            self.follow(
                getter, (path,), f"the keys of {path.label}" if is_keyed else path.label, found
            )
        return None

    def contents(self, collection: Any) -> None:
        """Record a read of all the items of `collection`, but not of anything inside them."""
        if not (path := self._unread(collection)):
            return
        self.keys(collection)
        if kinds.collection_class(collection) in kinds.MAPPINGS:
            original = self.originals.get(id(collection), collection)
            if len(values := values_of(original)) > 8 and is_value(values):  # one guard for all
                self.follow(values_of, (path,), path.label, values)
            else:
                for key in listed(original):
                    self.item(collection, key)
        self._read_whole.add(id(collection))

    def is_read_whole(self, collection: Any) -> bool:
        return id(collection) in self._read_whole

    def _unread(self, collection: Any) -> AccessPath | None:
        """The path to `collection`, or None if it is not known or has been read in full."""
        is_read = id(collection) in self._read_whole or is_a(collection, tuple)
        return None if is_read else self.path_of(collection)

    def buffer(self, array: Any) -> None:
        """Record a read of all the elements of a NumPy array or another buffer."""
        if path := self._unread(array):
            self.follow(buffer_contents, (path,), path.label, buffer_contents(array))
            self._read_whole.add(id(array))

    def element(self, array: Any, index: Any, value: Any) -> None:
        """Record that `array[index]` gave `value`."""
        if path := self._unread(array):
            self.follow(operator.getitem, (path, index), f"{path.label}[{index}]", value)

    # Keys

    def identity(self, value: Any) -> None:
        """Record `id(value)`, so that a later call can compute a key that is made from it."""
        if self.path_of(value):
            self._by_id.add(id(value))

    def operand(self, value: Any) -> Any:
        """`value` as an operand of a path: itself if it is a constant, or else a path to it.

        Returns EMPTY if a guard would have no way to get this value on a later call.
        """
        if type(value) is tuple:
            parts = tuple(map(self.operand, value))
            if any(part is EMPTY for part in parts):
                return EMPTY
            is_constant = not any(isinstance(part, AccessPath) for part in parts)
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

    def _step(
        self, getter: Callable[..., Any], operands: tuple[Any, ...], value: Any
    ) -> AccessPath:
        """A path that computes a key, and has no test of its own."""
        if (key := (getter, *operands)) not in self._followed:
            label = ", ".join(x.label if isinstance(x, AccessPath) else repr(x) for x in operands)
            self._followed[key] = AccessPath(getter, operands, label, value)
            self.paths.append(self._followed[key])
        return self._followed[key]

    def stored_key(self, key: Any) -> None:
        """The call stores an item under `key`. Replaying that would reuse any `id` in the key, so
        guard that later calls have the same objects.
        """
        for part in key if type(key) is tuple else ():
            self.stored_key(part)
        if type(key) is int and key in self._by_id:
            self.pin(self._known[key][1])

    # Attributes

    def namespace(self, owner: Any, members: dict[str, Any]) -> None:
        """Make `members`, which is the `__dict__` of `owner`, known."""
        if is_a(owner, types.ModuleType):
            self.constant(members, str(members.get("__name__"))).owner = owner
        elif path := self.path_of(owner):
            is_plain = type(type(owner).__getattribute__) is types.WrapperDescriptorType
            getter: Any = vars if is_plain else kinds.namespace_of
            self.follow(getter, (path,), path.label, members).owner = owner

    def member(self, owner: Any, members: dict[str, Any], name: str) -> None:
        """Record a read of `name` from `members`, which is the `__dict__` of `owner`."""
        self.namespace(owner, members)
        self.item(members, name)

    def field(self, owner: Any, name: str, value: Any, label: str | None = None) -> None:
        """Record a read of an attribute that is not kept in a `__dict__`, such as a slot."""
        if path := self.path_of(owner):
            self.follow(getattr, (path, name, EMPTY), label or f"{path.label}.{name}", value)

    def computed_field(self, owner: Any, name: str, value: Any) -> None:
        """Like `field`, for an attribute whose native getter may return a new object each time."""
        if path := self.path_of(owner):
            self._also_leads_to(
                self.follow(getattr, (path, name, EMPTY), f"{path.label}.{name}", value), value
            )

    def _also_leads_to(self, path: AccessPath, value: Any) -> None:
        """A repeated read gave a new object. Make it known through the first read's path."""
        if path.test is GuardTest.TYPE:
            self._known.setdefault(id(value), (path, value))

    def class_members(self, cls: type) -> AccessPath | None:
        """The path to the `__dict__` of `cls`, or None if the call itself defined the class."""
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
        """Record a look-up of `name` in `cls` itself. Each base is reported separately."""
        if path := self.class_members(cls):
            (self.item if exists else self.membership)(path.value, name)

    # Functions

    def function(self, function: types.FunctionType, reads_defaults: bool = True) -> None:
        """Record what running `function` reads: its code, defaults, globals and closure cells."""
        if not (path := self.path_of(function)):
            return
        code, is_library = function.__code__, source.is_library(kinds.module_of(function))
        if path.test is GuardTest.TYPE or not is_library:
            self.field(function, "__code__", code, code.co_name)
        for name in ("__defaults__", "__kwdefaults__") if reads_defaults else ():
            if (defaults := getattr(function, name)) and not is_library:
                self.field(function, name, defaults, f"a default of {code.co_name}")
                self.contents(defaults)
        if path.test is GuardTest.TYPE and not is_library:
            self.globals(function.__globals__)
            self.field(function, "__globals__", function.__globals__, code.co_name)
        for i, cell in enumerate(function.__closure__ or ()):
            self.follow(cell_of, (path, i), code.co_freevars[i], cell)

    def variable(self, cell: types.CellType) -> None:
        """Record a read of a closure variable."""
        if path := self.path_of(cell):
            self.follow(cell_contents, (path,), path.label, cell_contents(cell))

    def globals(self, members: dict[str, Any]) -> None:
        """Make a function's globals known."""
        self.constant(members, "").owner = _SOME_MODULE

    def global_variable(self, members: dict[str, Any], name: str) -> None:
        """Record a function's read of the global or builtin `name`. `members` are its globals."""
        self.globals(members)
        if name in members:
            self.item(members, name, as_global=True)
        # a builtin: guard that no global hides it
        elif not source.is_library(members.get("__name__")):
            self.membership(members, name)
            if not is_a(vars(builtins).get(name, len), (type, types.BuiltinFunctionType)):
                self.member(builtins, vars(builtins), name)  # someone has added or replaced it

    def setting(self, getter: Callable[..., Any], args: tuple[Any, ...], label: str) -> None:
        """Record a read of a global setting, `getter(*args)`.

        The call may have switched the setting temporarily. So the value to expect is not taken from
        this read: the guard calls the getter itself when it is built.
        """
        self.follow(getter, args, label, None).test = GuardTest.SETTING

    def filled(self, cache: Any, key: Any, value: Any) -> None:
        """A library has added `key` to its own `cache`. Expect later calls to find it there."""
        for path in self.paths:
            values = [x.value if isinstance(x, AccessPath) else x for x in path.operands]
            if len(values) > 1 and values[0] is cache and same_value(values[1], key):
                path.value = value if path.value is EMPTY else True
                path.test = GuardTest.EQUAL if is_value(path.value) else GuardTest.SAME

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], result: Any, label: str
    ) -> None:
        """Record that `function(*args)` gave `result`, so that the guard repeats the call."""
        operands = tuple(map(self.operand, args))
        if not any(operand is EMPTY for operand in operands):
            is_internal = bool((known := self.path_of(function)) and known.is_internal)
            self._also_leads_to(self.follow(function, operands, label, result, is_internal), result)
        elif not is_value(result):  # a loop or branch must still notice changes to the result
            self.constant(result, label)


def _is_local(cls: type) -> bool:
    """Whether `cls` was defined inside a function, so that each run of that makes a new class."""
    return "<locals>" in cls.__qualname__


def _is_constant(value: Any) -> bool:
    """Whether to guard `value` by identity: it is a kind of object that callers do not make anew
    for each call, such as a class, a module or a top-level function.
    """
    if is_a(value, types.FunctionType):
        return "<" not in value.__code__.co_qualname
    if is_a(value, kinds.NATIVE_FUNCTIONS):
        return not kinds.wrapped_parts(value)
    return is_a(value, (type, types.ModuleType)) or (
        kinds.is_data(value) and not is_a(value, Tensor)
    )

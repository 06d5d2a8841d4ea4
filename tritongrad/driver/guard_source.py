"""Writes the paths that a call has read as one straight-line Python function.

def check(roots):
    v3 = roots[3]
    if type(v3) is not c0: return 'layer'
    v4 = v3.__dict__
    if not v4.keys().isdisjoint(c1): return first_present(v4, c1)
    v5 = v4.get('scale', c2)
    if v5 is not c3 and not same_value(v5, c3): return 'layer.scale'
    ...
    return [v7, v9]
"""

from __future__ import annotations

import operator
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tritongrad.compat.torch.torch_nn import MODULE_HOOKS, MODULE_MEMBERS
from tritongrad.frontend.state.contents import EMPTY, cell_contents, same_value
from tritongrad.frontend.state.getters import cell_of
from tritongrad.frontend.state.paths import ARGUMENTS, AccessPath, GuardTest
from tritongrad.frontend.state.value_kinds import COLLECTIONS, is_a

# Python's own syntax for a getter is faster than calling it.
_SYNTAX: dict[Any, str] = {
    operator.getitem: "{}[{}]",
    vars: "{}.__dict__",
    cell_of: "{}.__closure__[{}]",
    bool: "(not not {})",
}
_METHOD_SYNTAX = {
    "__getitem__": "{0}[{1}]",
    "__contains__": "({1} in {0})",
    "__len__": "len({0})",
    "get": "{0}.get({1}, {2})",
}
_MODULE_PARTS = *MODULE_MEMBERS, *MODULE_HOOKS


class GuardSource:
    def __init__(self, paths: Sequence[AccessPath]) -> None:
        self._scope: dict[str, Any] = {"same_value": same_value, "first_present": _first_present}
        self._lines: list[str] = []
        self._names: dict[AccessPath, str] = {ARGUMENTS: "roots"}
        self._first: dict[int, AccessPath] = {}  # by the id of an object
        self._absent: dict[AccessPath, dict[str, str]] = {}  # by namespace: names, and their labels
        self._needed = {
            x for path in paths for x in (*path.operands, path.same_as) if isinstance(x, AccessPath)
        }
        for path in paths:
            self._add(path)
        self._require_distinct()

    def _constant(self, value: Any) -> str:
        if type(value) in (str, bool, type(None)) and len(repr(value)) < 100:
            return repr(value)
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _fail_if(self, condition: str, label: str) -> None:
        self._lines.append(f"if {condition}: return {label!r}")

    def _expression(self, path: AccessPath) -> str:
        getter: Any = path.getter
        operands = [
            self._names[x] if isinstance(x, AccessPath) else self._constant(x)
            for x in path.operands
        ]
        has_class = path.parent and type(path.parent.value) is getattr(getter, "__objclass__", None)
        if has_class and getter.__objclass__ in COLLECTIONS and getter.__name__ in _METHOD_SYNTAX:
            return _METHOD_SYNTAX[getter.__name__].format(*operands)
        if getter is cell_contents and path.value is not EMPTY:
            return f"{operands[0]}.cell_contents"
        if getter is getattr and path.value is not EMPTY and path.operands[1].isidentifier():
            return f"{operands[0]}.{path.operands[1]}"
        call = f"{self._constant(getter)}({', '.join(['{}'] * len(operands))})"
        return next((text for x, text in _SYNTAX.items() if x is getter), call).format(*operands)

    def _add(self, path: AccessPath) -> None:
        value, test = path.value, path.test
        if test in (GuardTest.SAME, GuardTest.TYPE):
            self._first.setdefault(id(value), path)
        if not path.getter:
            self._names[path] = self._constant(value)
            return
        if test is GuardTest.NONE and path not in self._needed:
            return
        if _is_absent_name(path) and path not in self._needed:
            self._require_absent(path)
            return
        is_question = getattr(path.getter, "__name__", "") in ("bool", "__contains__")
        if is_question and test is GuardTest.EQUAL and path not in self._needed:
            expression = self._expression(path)
            self._fail_if(f"not {expression}" if value else expression, path.label)
            return
        name = self._names[path] = f"v{len(self._names)}"
        self._lines.append(f"{name} = {self._expression(path)}")
        if test is GuardTest.SETTING:
            value, test = path.getter(*path.operands), GuardTest.EQUAL
        if test is GuardTest.SAME or (
            test is GuardTest.EQUAL and type(value) in (bool, type(None))
        ):
            self._scope[expected := f"c{len(self._scope)}"] = value
            self._fail_if(f"{name} is not {expected}", path.label)
        elif test is GuardTest.EQUAL:
            self._scope[expected := f"c{len(self._scope)}"] = value
            differs = f"{name} is not {expected} and not same_value({name}, {expected})"
            self._fail_if(differs, path.label)
        elif test in (GuardTest.TYPE, GuardTest.CLASS):
            self._fail_if(f"type({name}) is not {self._constant(type(value))}", path.label)
        elif test is GuardTest.ALIAS and path.same_as:
            self._fail_if(f"{name} is not {self._names[path.same_as]}", path.label)

    def _require_absent(self, path: AccessPath) -> None:
        """Most namespaces that an attribute is looked up in lack it. One test covers all such
        names.
        """
        namespace, name = path.operands[:2]
        if namespace not in self._absent:
            members = self._names[namespace]
            keys = (
                f"{members}.keys()" if namespace.getter else self._constant(namespace.value.keys())
            )
            names = self._constant(self._absent.setdefault(namespace, {}))
            self._lines.append(
                f"if not {keys}.isdisjoint({names}): return first_present({members}, {names})"
            )
        self._absent[namespace][name] = path.label

    def _require_distinct(self) -> None:
        """Two objects must not become one: the call may have compared them, or written to one."""
        paths = [x for x in self._first.values() if not is_a(x.value, tuple) and not _is_part(x)]
        varying = {type(x.value) for x in paths if x.test is GuardTest.TYPE}
        counts = Counter(type(x.value) for x in paths)
        kept = [x for x in paths if type(x.value) in varying and counts[type(x.value)] > 1]
        if kept:
            ids = (
                f"id({self._names[x]})" if x.test is GuardTest.TYPE else str(id(x.value))
                for x in kept
            )
            self._fail_if(
                f"len({{{', '.join(ids)}}}) != {len(kept)}", "which objects are one and the same"
            )

    def _name_of(self, value: Any) -> str:
        """The variable for `value`. One that no path leads to, such as a literal, is a constant."""
        path = self._first.get(id(value))
        return self._names[path] if path else self._constant(value)

    def require(self, value: Any, measure: Callable[[Any], Any]) -> None:
        """Require that `measure` gives the same for a later call's value as for `value`."""
        label = path.label if (path := self._first.get(id(value))) else "a tensor"
        found = f"{self._constant(measure)}({self._name_of(value)})"
        self._fail_if(f"{found} != {self._constant(measure(value))}", label)

    def function(self, values: Sequence[Any], paths: Sequence[AccessPath]) -> Any:
        """The finished guard. It returns a later call's `values` and what its `paths` lead to, or
        else the label of what differs."""
        names = [self._names.get(x) or self._name_of(x.value) for x in paths]
        lines = [*self._lines, f"return [{', '.join([*map(self._name_of, values), *names])}]"]
        exec("def check(roots):\n    " + "\n    ".join(lines), self._scope)
        return self._scope["check"]


def _is_absent_name(path: AccessPath) -> bool:
    """Whether `path` records that the `__dict__` of an instance, class or module lacks a name."""
    method = getattr(path.getter, "__name__", "")
    is_absent = path.value is (EMPTY if method == "get" else False)
    if method not in ("get", "__contains__") or not is_absent or not path.parent:
        return False
    is_plain = type(path.parent.value) in (dict, types.MappingProxyType)
    return is_plain and path.parent.owner is not None and type(path.operands[1]) is str


def _first_present(members: Mapping[str, Any], labels: Mapping[str, str]) -> str:
    return next((label for name, label in labels.items() if name in members), "an attribute")


def _is_part(path: AccessPath) -> bool:
    """Whether `path` leads to an object's own dict, which is distinct if that object is."""
    name = path.operands[1] if len(path.operands) > 1 else None
    return path.owner is not None or (type(name) is str and name in _MODULE_PARTS)

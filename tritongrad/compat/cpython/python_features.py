"""Features that only newer versions of Python have, in terms that work on every version."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

# `frozendict`, from Python 3.15 on. It is a mapping, but no subclass of `dict`.
FROZEN_MAPPINGS: tuple[type, ...] = (builtins.frozendict,) if sys.version_info >= (3, 15) else ()  # type: ignore[attr-defined]
# Whether `eval` and `exec` take `globals=` and `locals=`.
EVAL_TAKES_KEYWORDS = sys.version_info >= (3, 13)

_LAZY_IMPORT = getattr(types, "LazyImportType", None)


def resolve_lazy_import(members: dict[str, Any], name: str) -> bool:
    """If `members[name]` stands for a `lazy import`, replace it by what it imports, and say so.

    Python 3.15 does this itself when code first reads the global, or the module's attribute.
    """
    if type(members.get(name)) is not _LAZY_IMPORT:
        return False
    members[name] = members[name].resolve()
    return True


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which works even if an annotation names something undefined.

    From Python 3.14 on such a function is valid, since annotations are evaluated only on request.
    """
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function)


def expand_unpacking(node: ast.AST) -> None:
    """If `node` is a comprehension that unpacks, as Python 3.15 allows, give it a loop instead.

    [*row for row in rows]    becomes  [item for row in rows for item in row]
    {**d for d in dicts}      becomes  {key: item for d in dicts for key, item in {**d}.items()}
    """
    key, item = "@unpacked_key", "@unpacked_item"  # no variable of the user's has these names
    target: ast.expr = ast.Name(item, ast.Store())
    match node:
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
            if not isinstance(node.elt, ast.Starred):
                return
            items, node.elt = node.elt.value, ast.Name(item, ast.Load())
        case ast.DictComp(value=None):
            merged = ast.Dict([None], [node.key])
            items = ast.Call(ast.Attribute(merged, "items", ast.Load()), [], [])
            target = ast.Tuple([ast.Name(key, ast.Store()), target], ast.Store())
            node.key, node.value = ast.Name(key, ast.Load()), ast.Name(item, ast.Load())
        case _:
            return
    node.generators.append(ast.comprehension(target, items, [], is_async=0))
    ast.fix_missing_locations(node)


# From Python 3.12 on a comprehension has no frame of its own, and CPython then miscompiles this:
#
#     def body():
#         nonlocal k
#         {k: (lambda: k) for k in keys}      # overwrites the outer k
#
# Rewriting makes most variables nonlocal and adds lambdas, so it would meet that bug in programs
# that are free of it. The next two functions avoid that.


def _is_inlined(node: ast.AST) -> TypeGuard[ast.ListComp | ast.SetComp | ast.DictComp]:
    is_comprehension = isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp)
    return is_comprehension and sys.version_info >= (3, 12)


def _names(nodes: Iterable[ast.AST]) -> list[ast.Name]:
    return [x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)]


def _assigns_outside(node: ast.AST) -> bool:
    return any(isinstance(x, ast.NamedExpr) for x in ast.walk(node))


def in_own_frame(node: ast.AST) -> ast.AST:
    """If `node` is a comprehension that does not need its function's frame, call it in a lambda."""
    if not _is_inlined(node) or _assigns_outside(node):
        return node
    if any(x.id in ("locals", "vars", "dir", "eval", "exec") for x in _names([node])):
        return node
    first = node.generators[0]
    items, first.iter = first.iter, ast.Name("@items", ast.Load())
    parameters = ast.arguments([], [ast.arg("@items")], None, [], [], None, [])
    call = ast.Call(ast.Lambda(parameters, node), [items], [])
    return ast.fix_missing_locations(ast.copy_location(call, node))


def rename_loop_variables(node: ast.AST) -> None:
    """If `node` is a comprehension that `:=` ties to its frame, give its variables unique names.

    A variable that one of the user's lambdas names is left alone, as that must match its source.
    """
    if not _is_inlined(node) or not _assigns_outside(node):
        return
    targets = _names(clause.target for clause in node.generators)
    variables = {x.id for x in targets if isinstance(x.ctx, ast.Store)}
    variables -= {x.id for x in _names(x for x in ast.walk(node) if isinstance(x, ast.Lambda))}
    for name in set(_names([node])) - set(_names([node.generators[0].iter])):
        if name.id in variables:
            name.id += "@"

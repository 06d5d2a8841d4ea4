"""Finds a function's source, and makes the rewritten twin that shares its globals and cells."""

from __future__ import annotations
import __future__

import ast
import bisect
import copy
import dis
import functools
import linecache
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tritongrad.frontend.staging import read_syntax, syntax, trees

# How a call is compiled depends on what the rest of the file imports.
_INCIDENTAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class _Definition(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    owner: str  # the class around it, which private names are mangled with


def converted(function: types.FunctionType, hooks: Any, calls_only: bool) -> types.FunctionType:
    """`function` itself, if it has no source."""
    original = function.__code__
    file = original.co_filename
    if file.startswith("<frozen "):  # as parts of the standard library are
        file = function.__globals__.get("__file__", file)
    linecache.lazycache(file, function.__globals__)
    code = _converted_code(original, file, calls_only)
    if code is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[trees.HOOKS] = types.CellType(hooks)
    closure = tuple(cells.get(name, types.CellType()) for name in code.co_freevars)
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.lru_cache(maxsize=4096)
def _converted_code(code: types.CodeType, file: str, calls_only: bool) -> types.CodeType | None:
    definitions = _definitions("".join(linecache.getlines(file)))
    for node, owner in definitions.get(code.co_firstlineno, ()):
        node = _bare(node)
        # The file may have been edited since it was imported, and a line may hold two lambdas.
        try:
            is_same = _is_same(_compile(node, owner, code), code, node)
        except SyntaxError:
            continue
        if is_same:
            if isinstance(node, ast.Lambda):
                body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node)]
                node = ast.copy_location(trees.define(code.co_name, node.args, body), node)
            nested = read_syntax.nested_scopes(node)
            syntax.rewrite(node, code, calls_only)
            read_syntax.rewrite(node, code, nested)
            return _compile(node, owner, code).replace(co_qualname=code.co_qualname)
    return None


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[int, list[_Definition]]:
    """The functions in a file or a notebook's cell, by their first line."""
    found = defaultdict(list)
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[ast.AST, str]] = [(ast.parse(source), "_")]
    except (SyntaxError, ValueError):
        return {}
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
            found[first].append(_Definition(node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += ((child, owner) for child in ast.iter_child_nodes(node))
    return found


def _bare(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef | ast.Lambda:
    """A copy without what was evaluated when the function was defined."""
    node = copy.deepcopy(node)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    if isinstance(node, ast.Lambda):
        return node
    return ast.copy_location(trees.define(node.name, node.args, node.body), node)


def _compile(
    node: ast.FunctionDef | ast.Lambda, owner: str, like: types.CodeType
) -> types.CodeType:
    """The code of `node`, inside scopes that give it the free variables of `like`."""
    scope: Any = ast.parse(f"class {owner}: pass").body[0]
    scope.body = [node if isinstance(node, ast.stmt) else ast.Expr(node)]
    free = [name for name in like.co_freevars if name != "__class__"]
    own_name: list[ast.stmt] = [] if owner in free else [ast.Global([owner])]
    outer = trees.define("outer", trees.parameters(trees.HOOKS, *free), [*own_name, scope])
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(ast.Module([outer], []))
    with warnings.catch_warnings(action="ignore"):
        code: types.CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in ("outer", "class", "function"):
        code = next(x for x in code.co_consts if isinstance(x, types.CodeType))
    return code


def _is_same(compiled: types.CodeType, running: types.CodeType, source: ast.AST) -> bool:
    expected, found = list(_steps(compiled)), list(_steps(running))
    if not any(step.argument == "'@pytest_ar'" for step in found):
        return expected == found
    # pytest rewrites asserts, and that moves jumps and exits.
    asserts = (x for x in ast.walk(source) if isinstance(x, ast.Assert))
    ignored = {None, *(line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1))}

    def outline(steps: list[_Step]) -> set[Any]:
        return {s for s in steps if s.line not in ignored and s.argument != "None"}

    return outline(expected) == outline(found)


class _Step(NamedTuple):
    line: int | None
    name: str
    argument: Any


def _steps(code: types.CodeType) -> Iterator[_Step]:
    """The instructions of `code` and of the code in it, as they would be in any file."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL]
    offsets = [step.offset for step in steps]
    for step in steps:
        value = step.argval
        if isinstance(value, types.CodeType):
            yield from _steps(value)
        elif "<locals>" not in str(value):  # the qualified name of a class
            if step.opcode in dis.hasjrel:
                value = bisect.bisect_left(offsets, value)
            name = step.opname.replace("METHOD", "ATTR").removesuffix("_CHECK")
            has_line = name.startswith(("LOAD", "STORE", "BINARY", "COMPARE", "BUILD"))
            line = step.positions.lineno if step.positions and has_line else None
            yield _Step(line, name, value if isinstance(value, frozenset) else repr(value))

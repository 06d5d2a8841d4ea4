"""Makes the rewritten version of a function, which shares the original's globals and closure.

The source is found through `linecache`, so functions in notebooks work too. It is compiled once as
it is, and compared with the running bytecode, since the file may have changed after it was
imported. Only then is it rewritten. The result is cached for each code object.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
import itertools
import linecache
import types
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from tritongrad.compat.cpython.python_bytecode import names_in
from tritongrad.compat.cpython.python_source_match import is_same_code
from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.frontend.syntax import read_syntax, statement_syntax, trees
from tritongrad.source import HOOKS


class _Definition(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    owner: str  # the enclosing class, whose name mangles private names


class Source(NamedTuple):
    """A copy of the syntax tree of a function, and what else decides how it is compiled."""

    node: ast.FunctionDef
    owner: str
    imports: Collection[str]

    def compiled(self, like: types.CodeType, free: Collection[str]) -> types.CodeType:
        """The code of `node`, named as `like` is, in which `free` are closure variables."""
        return _compile(self.node, self.owner, like, self.imports, free)

    def rewritten(self, code: types.CodeType, calls_only: bool) -> types.CodeType:
        """Rewrite `node`, which compiles to `code`, and compile it again."""
        nested = read_syntax.nested_scopes(self.node)
        statement_syntax.rewrite(self.node, code, calls_only)
        read_syntax.rewrite(self.node, code, nested)
        return self.compiled(code, code.co_freevars)


def converted(function: types.FunctionType, hooks: Any, calls_only: bool) -> types.FunctionType:
    """The rewritten version of `function`, or `function` itself if no source for it can be found.

    `hooks` is the module that the new code calls. `calls_only` leaves its control flow to Python.
    """
    original = function.__code__
    code = _converted_code(original, file_of(function), calls_only)
    if code is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[HOOKS] = types.CellType(hooks)
    closure = tuple(cells.get(name, types.CellType()) for name in code.co_freevars)
    rewritten = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


def has_file(function: types.FunctionType) -> bool:
    """Whether `function` ought to be in a file that can be read.

    If it is not converted even so, that file does not hold the code that is running.
    """
    code = function.__code__
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    is_anonymous = code.co_filename in ("<string>", "<stdin>")  # many pieces of code share these
    return not is_async and not is_anonymous and bool(linecache.getlines(file_of(function)))


def file_of(function: types.FunctionType) -> str:
    """The name under which `linecache` has the function's source, if it has any."""
    file = function.__code__.co_filename
    if file.startswith("<frozen "):  # as parts of the standard library are
        file = function.__globals__.get("__file__", file)
    linecache.lazycache(file, function.__globals__)
    return file


@functools.lru_cache(maxsize=4096)
def _converted_code(code: types.CodeType, file: str, calls_only: bool) -> types.CodeType | None:
    found = source_of(code, file)
    return found.rewritten(code, calls_only) if found else None


def source_of(code: types.CodeType, file: str) -> Source | None:
    """The definition in `file` that compiles to `code`, if there is one."""
    definitions, imported = _parsed("".join(linecache.getlines(file)))
    # A call of `name.f(...)` is compiled differently if the file imports `name`. A notebook
    # compiles a cell's statements one by one, so there the imports do not count.
    candidates = definitions.get(code.co_firstlineno, ())
    for imports, (node, owner) in itertools.product((imported & names_in(code), ()), candidates):
        node = _bare(node)
        # The file may have been edited since it was imported, and a line may hold two lambdas.
        try:
            compiled = _compile(node, owner, code, imports, code.co_freevars)
            is_same = is_same_code(compiled, code, node)
        except SyntaxError:
            continue
        if is_same:
            if isinstance(node, ast.Lambda):
                body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node)]
                node = ast.copy_location(trees.define(code.co_name, node.args, body), node)
            return Source(node, owner, imports)
    return None


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[dict[int, list[_Definition]], set[str]]:
    """The functions in a file or a notebook's cell, by their first line, and its imports."""
    found = defaultdict(list)
    try:
        with ignoring_warnings():
            module = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}, set()
    pending: list[tuple[ast.AST, str]] = [(module, "_")]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
            found[first].append(_Definition(node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += ((child, owner) for child in ast.iter_child_nodes(node))
    aliases = (x for x in trees.walk(module.body) if isinstance(x, ast.alias))
    return found, {x.asname or x.name.partition(".")[0] for x in aliases}


def _bare(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef | ast.Lambda:
    """A copy of `node` without decorators, defaults and annotations, which were evaluated when the
    function was defined.
    """
    node = copy.deepcopy(node)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    if isinstance(node, ast.Lambda):
        return node
    return ast.copy_location(trees.define(node.name, node.args, node.body), node)


def _compile(
    node: ast.FunctionDef | ast.Lambda,
    owner: str,
    like: types.CodeType,
    imports: Collection[str],
    free: Collection[str],
) -> types.CodeType:
    """Compile `node` inside a class `owner` and a function that defines the variables `free`, so
    that its names resolve as they did in the original.
    """
    scope: Any = ast.parse(f"class {owner}: pass").body[0]
    # Naming `super` gives a function the variable `__class__`, but only if it is inside a class.
    body = [] if "__class__" in free else ast.parse("global __class__").body
    if isinstance(node, ast.FunctionDef):  # its name must not hide a global or a free variable
        node = ast.copy_location(trees.define(f"{node.name}@", node.args, node.body), node)
    body.append(node if isinstance(node, ast.stmt) else ast.Expr(node))
    scope.body = [trees.define("@method", trees.parameters(), body)]
    free = [name for name in free if name != "__class__"]
    own_name: list[ast.stmt] = [] if owner in free else [ast.Global([owner])]
    outer = trees.define("outer", trees.parameters(HOOKS, *free), [*own_name, scope])
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(
        ast.Module([*(ast.Import([ast.alias(x)]) for x in imports), outer], [])
    )
    with ignoring_warnings():
        code: types.CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in ("outer", "class", "method", "function"):
        code = next(x for x in code.co_consts if isinstance(x, types.CodeType))
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)

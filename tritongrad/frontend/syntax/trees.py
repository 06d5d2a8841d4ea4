"""Small helpers that build and walk Python syntax trees, shared by the rewrites."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from tritongrad.source import HOOKS

SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


def walk(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but does not enter nested functions, lambdas or classes."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from walk(list(ast.iter_child_nodes(node)))


def stored_names(block: Sequence[ast.AST]) -> set[str]:
    """The names that `block` binds or deletes. A comprehension's targets are its own."""
    names = set()
    clauses = (x for x in walk(block) if isinstance(x, ast.comprehension))
    targets = set(walk([clause.target for clause in clauses]))
    for node in walk(block):
        match node:
            case _ if node in targets:
                pass
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.MatchMapping(rest=str(name)):
                names.add(name)
            case ast.alias(name=module, asname=alias):
                names.add(alias or module.partition(".")[0])
            case _ if isinstance(getattr(node, "name", None), str):  # def, class, except, case
                names.add(node.name)  # type: ignore[attr-defined]
    return names


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def method_call(owner: str, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), list(args), [])


def hook(name: str, first: ast.expr, *args: ast.expr) -> ast.expr:
    """The call `@hooks.name(first, *args)`, at the source position of `first`."""
    return ast.copy_location(method_call(HOOKS, name, first, *args), first)


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, args: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """The statement `def name(args): body`, without decorators."""
    function: Any = ast.parse("def f(): pass").body[0]  # its other fields vary with Python
    function.name, function.args, function.body = name, args, body
    return function  # type: ignore[no-any-return]


def thunk(body: ast.expr, *names: str) -> ast.expr:
    """The expression `lambda names: body`, which delays the evaluation of `body`."""
    return ast.copy_location(ast.Lambda(parameters(*names), body), body)

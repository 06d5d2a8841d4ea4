"""Looks at what a `for` runs over, before it is evaluated.

A loop is captured with its header, where `range(len(xs))` stays symbolic and a progress bar is seen
through. If the header itself is refused, Python evaluates its parts, and the loop is tried again:

    for t, x in enumerate(load(path)):          @part0 = load(path)
                                                for t, x in enumerate(@part0):
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator

from tritongrad.frontend.breaks.liveness import called_name
from tritongrad.frontend.syntax.trees import load

_BUILD_ITERABLES = "range", "zip", "enumerate", "reversed"


def dotted_name(node: ast.expr) -> list[str]:
    """The names in `a.b.c`, or none for any other kind of expression."""
    is_dotted = all(isinstance(x, ast.Name | ast.Attribute | ast.Load) for x in ast.walk(node))
    return ast.unparse(node).split(".") if is_dotted else []


def iterables(header: ast.expr) -> Iterator[list[str]]:
    """The dotted names that a loop may run over, as `a` and `b.c` in `zip(a, b.c)`."""
    if isinstance(header, ast.Call) and called_name(header) not in ("range", "len"):
        for argument in header.args:
            yield from iterables(argument)
    elif names := dotted_name(header):
        yield names


def split(header: ast.expr, prefix: str) -> tuple[dict[str, ast.expr], ast.expr]:
    """The parts of a copy of `header`, by new names, and a header that uses those.

    There are no parts if it calls nothing that could be refused.
    """
    parts: dict[str, ast.expr] = {}

    def replaced(node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Constant):
            return node
        match node:
            case ast.Call(ast.Name(name), args) if name in _BUILD_ITERABLES:
                if not any(isinstance(x, ast.Starred) for x in args):
                    node.args = [*map(replaced, args)]
                    return node
        parts[name := f"{prefix}{len(parts)}"] = node
        return ast.copy_location(load(name), node)

    functions = {called_name(x) for x in ast.walk(header) if isinstance(x, ast.Call)}
    if functions <= {*_BUILD_ITERABLES, "len", "size"}:
        return {}, header
    return parts, replaced(copy.deepcopy(header))

"""The user's source, as far as it was compiled. A page gets passed around, so it holds no more."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Collection

from tritongrad import source
from tritongrad.compat.cpython.python_warnings import ignoring_warnings


def excerpt(file: str, used: Collection[int]) -> dict[int, str]:
    """By number, the lines of the functions or statements that hold the `used` lines."""
    lines = linecache.getlines(file)
    wanted = set(used)
    for node in _definitions("".join(lines)):
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        span = range(first, (node.end_lineno or first) + 1)
        if any(line in span for line in used):
            wanted.update(span)
    texts = {n: lines[n - 1] if 0 < n <= len(lines) else "(no source)" for n in sorted(wanted)}
    return {n: source.printable(text.expandtabs(4)).rstrip() for n, text in texts.items()}


def _definitions(text: str) -> list[ast.stmt]:
    """Every function, and every statement that holds no others."""
    try:
        with ignoring_warnings():
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # a notebook's cell with magics, say
        return []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return [
        node
        for node in statements
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        or not (hasattr(node, "body") or isinstance(node, ast.Match))
    ]

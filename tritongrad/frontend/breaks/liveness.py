"""Which variables may be read again, before and after each statement of a function.

    h = xs[0]               live before: xs
    for x in xs:            live before: xs, h
        gate = x.sigmoid()
        h = gate * h
    return h                live before: h

So that loop takes `xs` and `h`, and returns only `h`. Where in doubt, a variable is live.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tritongrad.frontend.syntax.trees import SCOPES, stored_names, walk

Names: TypeAlias = frozenset[str]

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
# These functions use up a generator expression before they return.
_CONSUMERS = {"sum", "prod", "min", "max", "any", "all", "list", "tuple", "sorted", "join"}


def called_name(node: ast.AST) -> str:
    """The last name of what `node` calls, such as "stack", or "" if it is no such call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def consumed_generator(node: ast.AST) -> ast.GeneratorExp | None:
    """The generator expression in a call such as `sum(f(x) for x in xs)`."""
    match node:
        case ast.Call(args=[ast.GeneratorExp() as first, *_]) if called_name(node) in _CONSUMERS:
            return first
    return None


def reads(*nodes: ast.AST | None) -> Names:
    """The names that `nodes` may read from the function that they are in."""
    return frozenset(name for node in nodes if node for name in _reads(node))


def _reads(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
            yield name
        case ast.Nonlocal(names):
            yield from names
    inner = reads(*ast.iter_child_nodes(node))
    if isinstance(node, COMPREHENSIONS):
        targets = stored_names([clause.target for clause in node.generators])
        inner = (inner - targets) | reads(node.generators[0].iter)
    elif isinstance(node, ast.FunctionDef | ast.Lambda):
        own = {x.arg for x in walk([node.args]) if isinstance(x, ast.arg)}
        if isinstance(node, ast.FunctionDef):
            declared = (x.names for x in walk(node.body) if isinstance(x, ast.Nonlocal))
            own |= stored_names(node.body).difference(*declared)
        inner = (inner - own) | reads(node.args, *getattr(node, "decorator_list", ()))
    yield from inner


def closed_over(block: Sequence[ast.AST]) -> Names:
    """The names that the closures and lazy generators in `block` may read at any later time."""
    nodes = list(walk(block))
    consumed = set(map(consumed_generator, nodes))
    return reads(
        *(x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp)) and x not in consumed)
    )


class _Exits(NamedTuple):
    """What is live where control goes other than to the next statement."""

    on_break: Names
    on_continue: Names
    always: Names  # because a handler or a closure may read it at any point


class Liveness:
    def __init__(self, body: Sequence[ast.stmt], always: Names) -> None:
        self.before: dict[ast.stmt, Names] = {}
        # For a loop, this is what is live when it ends, which may be before its `else`.
        self.after: dict[ast.stmt, Names] = {}
        self.always: dict[ast.stmt, Names] = {}  # what a handler or a closure may read there
        self._block(body, frozenset(), _Exits(frozenset(), frozenset(), always))

    def _block(self, block: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        for node in reversed(block):
            self.always[node], self.after[node] = exits.always, live | exits.always
            self.before[node] = live = self._statement(node, self.after[node], exits) | exits.always
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.Assign(targets) if not any(
                isinstance(x, ast.NamedExpr) for x in walk(targets)
            ):
                return (live - stored_names(targets)) | reads(node)
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                return (live - {name}) | reads(value)
            case ast.Return() | ast.Raise():
                return reads(node)
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.If(test, body, orelse):
                arms = (self._block(arm, live, exits) for arm in (body, orelse))
                return reads(test).union(*arms)
            case ast.For() | ast.While():
                return self._loop(node, live, exits)
            case ast.With(items, body):  # its manager may swallow an error at any point
                inside = exits._replace(always=live)
                return reads(*items) | self._block(body, live, inside)
            case ast.Try() | ast.TryStar():
                return self._try(node, live, exits)
            case ast.Match(_, cases):
                for case in cases:
                    live |= self._block(case.body, self.after[node], exits)
        return live | reads(node)

    def _loop(self, node: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        self.after[node] = live | (ended := self._block(node.orelse, live, exits))
        is_for = isinstance(node, ast.For)
        each = node.target if isinstance(node, ast.For) else node.test
        assigned = stored_names([each]) if is_for else set()
        top = ended | reads(each)
        for _ in range(2):  # the second pass knows what the next iteration reads
            inside = exits._replace(on_break=live, on_continue=top)
            top |= self._block(node.body, top, inside) - assigned
        return top | reads(getattr(node, "iter", None))

    def _try(self, node: ast.Try | ast.TryStar, live: Names, exits: _Exits) -> Names:
        self._block(node.finalbody, live | exits.on_break | exits.on_continue, exits)
        exits = exits._replace(always=exits.always | reads(*node.finalbody))
        handlers = (self._block(x.body, live, exits) | reads(x.type) for x in node.handlers)
        inside = exits._replace(always=exits.always.union(*handlers))
        return self._block(node.body, self._block(node.orelse, live, exits), inside)

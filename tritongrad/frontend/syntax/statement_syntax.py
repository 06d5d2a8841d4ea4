"""Rewrites a function's statements, so that its control flow goes through hooks.

Each block becomes a local function, which a hook can run, skip or trace as it chooses:

    before              after
    if test:            def @then():
        y = a               nonlocal y
        break               y = a
    rest                    @flow.jump("broke")
                        @flow.branch(truth(test), @then, None)
                        def @rest():
                            rest
                        @flow.proceed(@rest)

`@flow` is a `Flow`, one for each call. A `break`, `continue` or `return` only sets a flag in it,
and `proceed` runs the following statements unless a flag is set. The added names start with `@`, so
they cannot clash with the user's. Nested functions and lambdas are left alone here: they are
rewritten when they are called.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from types import CodeType
from typing import Any

from tritongrad.frontend.syntax.expression_syntax import ExpressionRewriter
from tritongrad.frontend.syntax.trees import (
    SCOPES,
    define,
    hook,
    load,
    method_call,
    parameters,
    stored_names,
    walk,
)
from tritongrad.source import HOOKS

_FLOW = "@flow"
_READS_FRAME = {"locals", "eval", "exec"}
_BLOCKS = ast.If, ast.For, ast.While, ast.Match
_JUMPS = {ast.Return: "returned", ast.Break: "broke", ast.Continue: "continued"}


def rewrite(function: ast.FunctionDef, code: CodeType, calls_only: bool) -> None:
    """Rewrite `function` in place. `code` is its original bytecode.

    `calls_only` is for library code: its calls go through hooks, but its control flow stays
    Python's.
    """
    if __debug__ and not calls_only and not _obstacle(function):
        _AssertRewriter().generic_visit(function)
    given = [*function.args.posonlyargs, *function.args.args]
    expressions = ExpressionRewriter(given[0].arg if given else None)
    expressions.merged = set() if calls_only else {*code.co_cellvars, *code.co_freevars}
    withs = [node for node in walk(function.body) if isinstance(node, ast.With)]
    protected = [x for x in walk(function.body) if isinstance(x, ast.Try | ast.TryStar | ast.With)]
    obstacle = _obstacle(function)
    blocks = [x for x in walk(function.body) if isinstance(x, _BLOCKS)]
    if blocks and not calls_only and not obstacle:
        statements = _StatementRewriter(
            function, {*code.co_varnames, *code.co_cellvars}, expressions
        )
        function.body = statements.function(_read_during_jumps(function, code))
    else:
        expressions.is_lazy = not calls_only
        function.body = [expressions.visit(statement) for statement in function.body]
        for loop in () if calls_only else (x for x in blocks if isinstance(x, ast.While)):
            note = method_call(HOOKS, "note_iteration", ast.Constant(obstacle))
            loop.body.insert(0, _at(loop, ast.Expr(note)))
    for item in () if calls_only else (item for node in withs for item in node.items):
        item.context_expr = hook("managed", item.context_expr)
    for node in protected:
        node.body = [_noting_errors(node)]
    ast.fix_missing_locations(function)


class _AssertRewriter(ast.NodeTransformer):
    """Makes `assert test, message` a branch: `if not test: assert False, message`."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*SCOPES, ast.expr)) else super().visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        test = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
        node.test = ast.copy_location(ast.Constant(False), node.test)
        return ast.copy_location(ast.If(test, [node], []), node)


def _noting_errors(node: ast.Try | ast.TryStar | ast.With) -> ast.stmt:
    """The body of `node`, in an inner `try` that reports each error before the user's handler can
    swallow it. See trace/caught_errors.py.
    """
    note = [ast.Expr(method_call(HOOKS, "note_error")), ast.Raise()]
    return _at(node, ast.Try(node.body, [ast.ExceptHandler(None, None, note)], [], []))


def _obstacle(function: ast.FunctionDef) -> str | None:
    """Why the blocks of `function` cannot be moved into local functions, or None if they can."""
    for node in walk(function.body):
        match node:
            case ast.Yield() | ast.YieldFrom():
                return "it is in a generator"
            case ast.Call(func=ast.Name(id=name), args=args):
                if name in _READS_FRAME or (name in ("vars", "dir") and not args):
                    return f"its function calls `{name}`"
            case ast.Try(finalbody=last) if _jumps(last):
                return "its function jumps out of a `finally`"
    return None


def _jumps(block: Sequence[ast.AST], kinds: Any = tuple(_JUMPS)) -> bool:
    """Whether `block` may be left by `return`, `break` or `continue`."""
    for node in block:
        if isinstance(node, ast.For | ast.While):
            found = _jumps(node.body, ast.Return) or _jumps(node.orelse, kinds)
        else:
            inner = [] if isinstance(node, (*SCOPES, ast.expr)) else ast.iter_child_nodes(node)
            found = isinstance(node, kinds) or _jumps(list(inner), kinds)
        if found:
            return True
    return False


def _read_during_jumps(function: ast.FunctionDef, code: CodeType) -> set[str]:
    """The variables that may be read between a jump and its target: by a `finally`, or by a closure
    that a `finally` or an `__exit__` calls.
    """
    names: set[str] = set()
    for node in walk(function.body):
        if (last := getattr(node, "finalbody", [])) or isinstance(node, ast.With):
            names.update(code.co_cellvars, (x.id for x in walk(last) if isinstance(x, ast.Name)))
    return names


def _at(original: ast.stmt, new: ast.stmt) -> ast.stmt:
    """Place `new` on the first line of `original`, unless it has a position already.

    It must end on that line too, because Python attributes a call to the line that it ends on.
    """
    if not hasattr(new, "lineno"):
        new.lineno = new.end_lineno = original.lineno
        new.col_offset = new.end_col_offset = original.col_offset
    return new


class _StatementRewriter:
    def __init__(
        self, function: ast.FunctionDef, variables: Collection[str], expressions: ExpressionRewriter
    ) -> None:
        self.original, self.expressions = function, expressions
        nodes = list(walk(function.body))
        self.globals = {x for n in nodes if isinstance(n, ast.Global) for x in n.names}
        self.nonlocals = {x for n in nodes if isinstance(n, ast.Nonlocal) for x in n.names}
        # A name such as `__x` is mangled in `variables`, but not yet in the tree.
        stored = stored_names(function.body) - self.globals - self.nonlocals
        self.variables = {name for name in stored if name in variables or name[:2] == "__"}
        expressions.merged |= self.variables

    def function(self, read_during_jumps: set[str]) -> list[ast.stmt]:
        """The new body of the whole function."""
        body = self.original.body
        end = ast.copy_location(ast.Return(None), self.original)
        names = sorted(self.variables)
        # A bare annotation makes a name local without assigning it, so `nonlocal` can find it.
        local = [ast.AnnAssign(ast.Name(x, ast.Store()), ast.Constant(0), None, 1) for x in names]
        spare: list[ast.expr] = [load(x) for x in names if x not in read_during_jumps]
        cells = ast.Lambda(parameters(), ast.Tuple(spare, ast.Load()))
        start = ast.Assign([ast.Name(_FLOW, ast.Store())], method_call(HOOKS, "Flow", cells))
        return [
            *self.declarations(self.globals | self.nonlocals),
            *local,
            start,
            *self.block(body if isinstance(body[-1], ast.Return) else [*body, end]),
            ast.Return(method_call(_FLOW, "result")),
        ]

    def declarations(self, names: set[str]) -> list[ast.stmt]:
        """The `nonlocal` and `global` statements that a local function needs to assign `names`."""
        outer, shared = names & (self.variables | self.nonlocals), self.globals
        found: list[ast.Nonlocal | ast.Global] = [
            ast.Nonlocal(sorted(outer)),
            ast.Global(sorted(shared)),
        ]
        return [statement for statement in found if statement.names]

    def block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Rewrite a block. Whatever follows a statement that may jump goes under `proceed`."""
        result: list[ast.stmt] = []
        for i, statement in enumerate(block):
            may_jump, rest = _jumps([statement]), block[i + 1 :]
            result += (_at(statement, new) for new in self.statement(statement))
            if may_jump and rest:
                protected = self.staged("proceed", rest=self.body(rest))
                return result + [_at(statement, new) for new in protected]
        return result or [ast.Pass()]

    def body(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Rewrite a block as the body of a local function. An empty block stays empty."""
        return block and [*self.declarations(stored_names(block)), *self.block(block)]  # type: ignore[return-value]

    def staged(self, method: str, *args: ast.expr, **bodies: list[ast.stmt]) -> list[ast.stmt]:
        """Define a function for each of `bodies`, and call `@flow.method(*args, *functions)`."""
        functions: list[ast.stmt] = [
            define(f"@{name}", parameters("@item") if name == "iteration" else parameters(), body)
            for name, body in bodies.items()
            if body
        ]
        given = [load(f"@{name}") if body else ast.Constant(None) for name, body in bodies.items()]
        return [*functions, ast.Expr(method_call(_FLOW, method, *args, *given))]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        expressions = self.expressions
        match node:
            case ast.If(test, body, orelse):
                arms = {"then": self.body(body), "otherwise": self.body(orelse)}
                return self.staged("branch", expressions.test(test), **arms)
            case ast.For(target, items, body, orelse):
                take = ast.copy_location(ast.Assign([target], load("@item")), node)
                bodies = {"iteration": self.body([ast.fix_missing_locations(take), *body])}
                bodies["otherwise"] = self.body(orelse)
                return self.staged("for_loop", expressions.iterable(items), **bodies)
            case ast.While(test, body, orelse):
                holds = self.declarations(stored_names([test]))
                holds.append(ast.copy_location(ast.Return(expressions.test(test)), test))
                if isinstance(test, ast.Constant) and test.value:
                    holds = []
                bodies = {"test": holds, "body": self.body(body), "otherwise": self.body(orelse)}
                return self.staged("while_loop", **bodies)
            case ast.Return(value):
                value = expressions.result(value, load(_FLOW)) if value else ast.Constant(None)
                return [ast.Expr(method_call(_FLOW, "jump", ast.Constant("returned"), value))]
            case ast.Break() | ast.Continue():
                return [ast.Expr(method_call(_FLOW, "jump", ast.Constant(_JUMPS[type(node)])))]
            case ast.Global() | ast.Nonlocal():
                return []
            case ast.AugAssign(ast.Name(name) as target) if name in expressions.merged:
                current = expressions.visit(ast.copy_location(load(name), target))
                return [ast.Assign([target], current), expressions.visit(node)]
            case ast.With(items, body):
                node.items, node.body = [*map(expressions.visit, items)], self.block(body)
            case ast.Match(subject, cases):
                node.subject = hook("whole", expressions.visit(subject))
                patterns = walk([case.pattern for case in cases])
                if any(isinstance(x, ast.MatchClass | ast.MatchSingleton) for x in patterns):
                    node.subject = hook("subject", node.subject)
                for case in cases:
                    case.guard = case.guard and expressions.visit(case.guard)
                    case.body = self.block(case.body)
            case ast.Try() | ast.TryStar():
                self.try_statement(node)
            case _:
                return [expressions.visit(node)]
        return [node]

    def try_statement(self, node: ast.Try | ast.TryStar) -> None:
        """Rewrite the blocks of a `try` in place. The statement itself stays Python's."""
        if node.orelse and _jumps(node.body):
            protected = self.staged("proceed", rest=self.body(node.orelse))
            node.orelse = [_at(node, new) for new in protected]
        elif node.orelse:
            node.orelse = self.block(node.orelse)
        node.body = self.block(node.body)
        for handler in node.handlers:
            handler.body = [ast.Expr(method_call(_FLOW, "resume")), *self.block(handler.body)]
        if node.finalbody:
            paused = ast.withitem(method_call(_FLOW, "paused"))
            node.finalbody = [ast.With([paused], self.block(node.finalbody))]

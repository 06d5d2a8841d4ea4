"""Rewrites a function so that it runs in Python, but first offers each loop to be compiled.

    before              after
    y = f(x)            y = @partial.callee(f)(x)
    for x in xs:        @exit = @partial.loop(@outlines[0], lambda: (xs, h))
        h = h + x       if not @exit:
                            for x in xs:
                                h = h + x

`callee` rewrites `f` in turn. `loop` reads and assigns the variables through the lambda's cells, or
returns None if Python is to run the loop. It may also return a false object, whose `end` is called
after Python has. Nothing else changes, and no frame is added, so the function's effects, errors and
tracebacks are the original's.

For `explain`, each statement is put in a `with @partial.probe(...)`, which tries to capture it.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tritongrad.frontend.breaks import headers, list_uses, outlining, second_names
from tritongrad.frontend.breaks.liveness import (
    Liveness,
    Names,
    called_name,
    closed_over,
    consumed_generator,
    reads,
)
from tritongrad.frontend.breaks.outlining import Outline, assign
from tritongrad.frontend.syntax import conversion
from tritongrad.frontend.syntax.trees import SCOPES, load, method_call, stored_names, thunk, walk
from tritongrad.ir import Location

_PARTIAL, _OUTLINES = "@partial", "@outlines"
_READS_FRAME = "locals", "vars", "dir", "eval", "exec"
_NEVER_REFUSED = *SCOPES, ast.Pass, ast.Break, ast.Continue, ast.Global, ast.Nonlocal
_MAKE_NUMBERS = "item", "int", "float", "bool"
_ASKS_FOR_GRADIENTS = "grad", "gradients", "retain_grad", "register_hook", "backward"


class Rewritten(NamedTuple):
    code: types.CodeType
    cells: Sequence[int]  # for each free variable, its place in `(hooks, outlines, *closure)`
    outlines: types.CellType
    asks_for_gradients: bool  # of a tensor that a loop might have made

    def bound(self, function: types.FunctionType, hooks: types.CellType) -> types.FunctionType:
        """The rewritten version of `function`, which calls the object in `hooks`."""
        cells = hooks, self.outlines, *(function.__closure__ or ())
        closure = tuple([cells[i] for i in self.cells])
        new = types.FunctionType(
            self.code, function.__globals__, None, function.__defaults__, closure
        )
        new.__kwdefaults__ = function.__kwdefaults__
        return new


def rewritten(function: types.FunctionType, calls_only: bool, probes: bool) -> Rewritten | None:
    """`calls_only` leaves the loops to Python. The result is None if there is no source."""
    return _rewritten(function.__code__, conversion.file_of(function), calls_only, probes)


@functools.lru_cache(maxsize=4096)
def _rewritten(code: types.CodeType, file: str, calls_only: bool, probes: bool) -> Rewritten | None:
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    if is_async or not (source := conversion.source_of(code, file)):
        return None
    asks = not calls_only and any(_asks_for_gradient(x, source.node) for x in ast.walk(source.node))
    rewriter = _Rewriter(source, code, calls_only, probes)
    source.node.body = rewriter.block(source.node.body)
    free = [_PARTIAL, _OUTLINES, *code.co_freevars]
    new = _with_names_of(code, source.compiled(code, free))
    outlines = types.CellType(rewriter.outlines)
    return Rewritten(new, [*map(free.index, new.co_freevars)], outlines, asks)


def _with_names_of(original: types.CodeType, code: types.CodeType) -> types.CodeType:
    """Give the functions and classes in `code` the qualified names that they have in `original`."""

    def renamed(x: Any) -> Any:
        if isinstance(x, types.CodeType):
            return x.replace(
                co_qualname=renamed(x.co_qualname), co_consts=(*map(renamed, x.co_consts),)
            )
        if isinstance(x, str) and "@method.<locals>." in x:
            return f"{original.co_qualname}.<locals>.{x.partition('@.<locals>.')[2]}"
        return x

    return renamed(code)  # type: ignore[no-any-return]


def _asks_for_gradient(node: ast.AST, function: ast.FunctionDef) -> bool:
    """Whether `node` may ask autograd about a tensor that is neither an argument nor a weight."""
    if not isinstance(node, ast.Call) or (name := called_name(node)) not in _ASKS_FOR_GRADIENTS:
        return False
    targets = [x.value for x in node.keywords if x.arg in ("inputs", "xs")]
    if name in ("grad", "gradients"):
        targets += node.args[1:2]
    elif name != "backward":
        targets.append(getattr(node.func, "value", node))
    given = {x.arg for x in walk([function.args]) if isinstance(x, ast.arg)}
    given -= stored_names(function.body)
    parts = (x for target in targets for x in getattr(target, "elts", [target]))
    return any(
        getattr(x, "id", None) not in given and "parameters" not in map(called_name, ast.walk(x))
        for x in parts
    )


def _reads_frame(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or getattr(node.func, "id", None) not in _READS_FRAME:
        return False
    return called_name(node) in ("eval", "exec") or not node.args


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self, source: conversion.Source, code: types.CodeType, calls_only: bool, probes: bool
    ) -> None:
        function, nodes = source.node, list(walk(source.node.body))
        self.source, self.code, self.calls_only, self.probes = source, code, calls_only, probes
        self.outlines: list[Outline] = []
        # For each call that a loop may have made already: the loop's `Exit`, and the result in it.
        self.joined: dict[ast.AST, tuple[str, ast.expr]] = {}
        self.offered: set[ast.AST] = set()  # comprehensions, each with the call around it
        given = [x.arg for x in walk([function.args]) if isinstance(x, ast.arg)]
        for node in nodes if given and "__class__" in code.co_freevars else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super":
                node.args = node.args or [load("__class__"), load(given[0])]
        self.original = copy.deepcopy(function)
        self.globals = frozenset(x for n in nodes if isinstance(n, ast.Global) for x in n.names)
        self.variables = frozenset({*given, *stored_names(function.body)} - self.globals)
        self.shared = closed_over(function.body) | {*code.co_freevars}
        inner = (x for n in nodes if isinstance(n, SCOPES) for x in ast.walk(n))
        declared = (x.names for x in inner if isinstance(x, ast.Nonlocal))
        self.assigned_by_closures = frozenset().union(*declared) & self.variables
        always = (
            self.shared
            | self.globals
            | (self.variables if any(map(_reads_frame, nodes)) else set())
        )
        self.liveness = Liveness(function.body, always)
        self.lists = list_uses.PrivateLists(self.original, always)

    def block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for i, node in enumerate(block):
            if isinstance(node, ast.For | ast.While):
                result += self.loop(node, block[i + 1 :])
            elif self.probes and not isinstance(node, _NEVER_REFUSED) and self.can_outline(node):
                result.append(self.probed(node, block[i:]))
            else:
                result.append(self.visit(node))
        return result

    def probed(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> ast.stmt:
        """A number that `node` takes from a tensor may be refused only in the `rest`."""
        probes = [("probe", node)]
        together = ast.copy_location(ast.If(ast.Constant(True), [*rest], []), node)
        makes_number = any(called_name(x) in _MAKE_NUMBERS for x in walk([node]))
        if makes_number and isinstance(node, ast.Assign) and self.can_outline(together):
            probes.append(("look_ahead", together))
        offers = (
            self.offer(k, x, outlining.of_statement(x), reads(x), frozenset()) for k, x in probes
        )
        items = [*map(ast.withitem, offers)]
        return ast.copy_location(ast.With(items, [self.visit(node)]), node)

    def visit(self, node: Any) -> Any:
        if isinstance(node, (*SCOPES, ast.pattern)):
            return node
        if joined := self.joined.pop(node, None):
            exit, made = joined
            return ast.copy_location(ast.IfExp(load(exit), made, self.visit(node)), node)
        if isinstance(node, ast.AnnAssign):  # its annotation is never evaluated
            node.value = node.value and self.visit(node.value)
            return node
        offer = self.comprehension(node)
        blocks = {}
        for name, part in ast.iter_fields(node):
            if isinstance(part, list) and part and isinstance(part[0], ast.stmt):
                blocks[name] = part
                setattr(node, name, [])
        self.generic_visit(node)
        for name, part in blocks.items():
            setattr(node, name, self.block(part))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") != "super":
            node.func = _hook("callee", node.func, node.func)
        if not offer:
            return node
        either = ast.BoolOp(ast.Or(), [offer, ast.Tuple([node], ast.Load())])
        return ast.copy_location(ast.Subscript(either, ast.Constant(-1), ast.Load()), node)

    def can_outline(self, node: ast.AST) -> bool:
        """A name such as `__x` is spelled differently in the function's cells."""
        for x in () if self.calls_only else walk([node]):
            name = getattr(x, "id", "")
            is_private = name.startswith("__") and not name.endswith("__")
            if is_private or _reads_frame(x) or isinstance(x, ast.Yield | ast.YieldFrom):
                return False
        return not self.calls_only

    def offer(
        self,
        hook: str,
        node: Any,
        body: list[ast.stmt],
        live_before: Names,
        live_after: Names,
        header: ast.expr | None = None,
        **more: Any,
    ) -> ast.expr:
        """The call that offers `node` to `hook`. `body` is what to capture in its place."""
        assigned = frozenset(stored_names([node])) | self.assigned_by_closures
        shared = (assigned & self.shared) | closed_over([node])
        appended = more.get("appended", frozenset())
        results = (assigned & (live_after | shared | self.globals)) | (appended & live_after)
        inputs = ((reads(node) | results) & live_before) - shared - appended
        ranges = (x for x in walk([node]) if called_name(x) == "range")
        more["bounds"] = reads(*ranges)
        if header:
            more["iterables"] = [*headers.iterables(header)]
        location = Location(self.code.co_filename, node.lineno)
        outer = self.source, self.code, assigned & self.globals, shared
        self.outlines.append(Outline(body, location, *outer, inputs, sorted(results), **more))
        index = ast.Subscript(load(_OUTLINES), ast.Constant(len(self.outlines) - 1), ast.Load())
        names = ast.Tuple([*map(load, sorted(inputs | shared | results | appended))], ast.Load())
        return _hook(hook, node, index, thunk(names))

    def comprehension(self, node: ast.AST) -> ast.expr | None:
        """The offer of a list comprehension, or of a call that takes all of one's items."""
        loop: Any = consumed_generator(node) or node
        if isinstance(node, ast.Call) and called_name(node) in list_uses.JOINS and node.args:
            loop = node.args[0]
        is_loop = isinstance(loop, ast.ListComp) or loop is consumed_generator(node)
        if not is_loop or loop in self.offered or not self.can_outline(node):
            return None
        is_joined = called_name(node) in (*list_uses.JOINS, "sum", "prod", "any", "all")
        if stored_names([node]) or (second_names.roots(loop.elt) and not is_joined):
            return None  # it has a `:=`, or its items are other names for existing tensors
        header = loop.generators[0].iter
        body = outlining.of_comprehension(node)  # type: ignore[arg-type]
        offer = self.offer("loop", node, body, reads(node), frozenset(), header=header)
        self.offered.add(loop)
        return offer

    def loop(self, node: ast.For | ast.While, rest: Sequence[ast.stmt]) -> list[ast.stmt]:
        loop = copy.copy(node)
        loop.orelse = []
        live, end = self.liveness.after[node], node.end_lineno or 0
        later = [x for x in walk(self.original.body) if getattr(x, "lineno", 0) > end]
        private = self.lists.at(node)
        # A compiled loop's results share memory with nothing, which a later write could tell.
        aliases = second_names.given_by(loop) & live & (stored_names([loop]) | private)
        if not self.can_outline(loop) or aliases & second_names.written_in_place(later):
            return [self.visit(node)]
        returns = any(isinstance(x, ast.Return) for x in walk(node.body))
        lists = (private & reads(loop)) - stored_names([loop])
        variables = self.variables.union(self.code.co_freevars)
        rest = () if returns or node.orelse else rest
        joins = list_uses.last_joins(rest, lists, variables, self.liveness)
        name = f"@exit{len(self.outlines)}"

        def attempt(parts: Iterable[str] = (), follows: Outline | None = None) -> ast.stmt:
            offer = self.offer(
                *("loop", loop, outlining.of_loop(node)),
                *(self.liveness.before[node].union(parts), live),
                appended=list_uses.only_appended_to(loop, lists.difference(joins)),
                joins=copy.deepcopy(joins),
                header=loop.iter if isinstance(loop, ast.For) else None,
                passed_on=second_names.passed_on(loop, live.difference(joins)),
                follows=follows,
                is_statement=True,
                may_alias=bool(aliases) or second_names.may_leave_unchanged(loop),
            )
            return assign(name, offer)

        def field(attribute: str) -> ast.expr:
            return ast.Attribute(load(name), attribute, ast.Load())

        def unless_compiled(*block: ast.stmt) -> ast.stmt:
            return ast.If(load(name), [ast.Pass()], [*block])

        def is_none(test: ast.cmpop) -> ast.expr:
            return ast.Compare(load(name), [test], [ast.Constant(None)])

        first, in_python = attempt(), unless_compiled(node)
        if isinstance(node, ast.For) and isinstance(loop, ast.For):
            parts, node.iter = parts, loop.iter = headers.split(node.iter, f"{name}_part")
            if parts:
                second = ast.If(is_none(ast.Is()), [attempt(parts, self.outlines[-1])], [])
                made = [assign(part, self.visit(value)) for part, value in parts.items()]
                dropped = [assign(part, ast.Constant(None)) for part in parts]
                in_python = unless_compiled(ast.Try([*made, second, in_python], [], [], dropped))
        for i, call in enumerate(joins.values()):
            self.joined[call] = name, ast.Subscript(field("value"), ast.Constant(i), ast.Load())
        self.visit(node)
        compiled: list[ast.stmt] = [ast.Pass()]
        if node.orelse:
            compiled = [ast.If(field("broke"), compiled, copy.deepcopy(node.orelse))]
        if returns:
            compiled = [ast.If(field("returns"), [ast.Return(field("value"))], compiled)]
        watched = ast.If(is_none(ast.IsNot()), [ast.Expr(method_call(name, "end"))], [])
        statements = first, in_python, ast.If(load(name), compiled, [watched])
        return [_on_first_line(x, node) for x in statements]


def _on_first_line(new: Any, node: Any) -> Any:
    """Python attributes a call to the line that it ends on."""
    new.lineno = new.end_lineno = node.lineno
    new.col_offset = new.end_col_offset = node.col_offset
    return new


def _hook(name: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    return _on_first_line(method_call(_PARTIAL, name, *args), at)  # type: ignore[no-any-return]

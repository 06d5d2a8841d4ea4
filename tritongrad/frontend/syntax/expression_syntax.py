"""Rewrites a function's expressions: its calls, its conditions and its reads of variables.

    before                  after
    f(x)                    callee(f)(x)
    a and b                 both(a, lambda: b)
    a if test else b        choose(truth(test), lambda: a, lambda: b)
    not test                negate(truth(test))
    a is b                  identical(a, b)
    y                       read(y, "y")      if a loop or branch may assign `y`
    a, b = items            a, b = whole(items, 1)

The functions on the right are hooks. `callee` rewrites the function that is called, and `read`
checks for a variable that only some paths assign. `whole` is applied wherever Python itself looks
at a list's items, and refuses a list that a compiled loop has appended to.
"""

from __future__ import annotations

import ast
import copy
from typing import Any

from tritongrad.compat.cpython.python_features import (
    expand_unpacking,
    in_own_frame,
    rename_loop_variables,
)
from tritongrad.frontend.syntax.trees import SCOPES, hook, load, thunk, walk
from tritongrad.source import HOOKS

# These would change their meaning inside a lambda.
_BOUND_TO_FRAME = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
# A generator expression that is passed straight to one of these can become a compiled loop.
_CONSUMERS = "sum", "prod", "min", "max", "any", "all", "list", "tuple", "extend"
_ADAPTERS = "enumerate", "zip", "reversed"


def _is_range(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "range"


def _mark_zipped(call: ast.Call) -> None:
    """Mark the argument of `zip(*rows)`, which may be a list that a compiled loop has filled."""
    match call.func, call.args:
        case ast.Name("zip"), [ast.Starred() as rows]:
            vars(rows)["is_zipped"] = True


def _is_literal_range(call: ast.Call) -> bool:
    return _is_range(call) and all(isinstance(arg, ast.Constant) for arg in call.args)


def _wrapped_calls(node: ast.Call) -> list[ast.Call]:
    """The inner calls of `f(enumerate(zip(a, b)))`, if `f` is a name and so may be read twice."""
    owner = node.func.value if isinstance(node.func, ast.Attribute) else node.func
    if not isinstance(owner, ast.Name) or owner.id in ("self", *_ADAPTERS, *_CONSUMERS):
        return []
    found: list[ast.Call] = []
    while node.args and isinstance(inner := node.args[0], ast.Call):
        if getattr(inner.func, "id", None) not in _ADAPTERS:
            break
        found.append(node := inner)
    return found


def _is_closure(element: ast.expr) -> bool:
    """Whether `element` is, or directly holds, a lambda or a generator.

    All such items of a comprehension share its loop variable, and see its last value. Rewriting
    would give each its own.
    """
    if isinstance(element, ast.Tuple | ast.List | ast.Dict | ast.IfExp):
        return any(_is_closure(x) for x in ast.iter_child_nodes(element) if isinstance(x, ast.expr))
    return isinstance(element, ast.Lambda | ast.GeneratorExp)


def _nesting(target: ast.expr) -> int:
    """How many levels of tuples or lists an assignment to `target` unpacks."""
    return 1 + max(map(_nesting, target.elts), default=0) if hasattr(target, "elts") else 0


class ExpressionRewriter(ast.NodeTransformer):
    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter
        self.is_lazy = True  # whether `and`, `or`, `not` and `a if c else b` are rewritten
        self.merged: set[str] = set()  # the variables that a branch or loop may assign

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef | ast.Lambda):  # its defaults are evaluated here
            given = node.args
            given.defaults = [*map(self.visit, given.defaults)]
            given.kw_defaults = [x and self.visit(x) for x in given.kw_defaults]
        if isinstance(node, (*SCOPES, ast.pattern)):
            return node
        expand_unpacking(node)
        rename_loop_variables(node)
        return in_own_frame(ast.copy_location(super().visit(node), node))

    def can_defer(self, node: ast.expr) -> bool:
        """Whether `node` may be moved into a lambda."""
        return self.is_lazy and not any(isinstance(x, _BOUND_TO_FRAME) for x in walk([node]))

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite a condition. Only its truth matters, so the operands of an `and` or an `or` are
        each reduced to a bool, and may differ in type.
        """
        if isinstance(node, ast.BoolOp) and self.can_defer(node):
            return self.chain(node, [self.test(value) for value in node.values])
        return hook("truth", self.variable(node, "read_or_none"))

    def variable(self, node: ast.expr, reader: str, *more: ast.expr) -> ast.expr:
        """Rewrite `node`. If a branch or loop may assign this variable, the hook
        `reader` reads it."""
        if isinstance(node, ast.Name) and node.id in self.merged and isinstance(node.ctx, ast.Load):
            return ast.copy_location(hook(reader, node, ast.Constant(node.id), *more), node)
        return node if isinstance(node, ast.Name) else self.visit(node)

    def not_none(self, node: ast.expr, error: type[Exception] = TypeError) -> ast.expr:
        """Rewrite `node` at a position where Python would raise `error` if it were None.

        A variable that is None on some paths may be read here, under a run-time check.
        """
        return self.variable(node, "read", ast.Constant(error.__name__))

    def result(self, node: ast.expr, flow: ast.expr) -> ast.expr:
        """Rewrite the value of a `return`."""
        if isinstance(node, ast.Tuple):
            node.elts = [self.result(x, flow) for x in node.elts]
            return node
        return self.variable(node, "read_result", flow)

    def iterable(self, node: ast.expr) -> ast.expr:
        """Rewrite what a `for` runs over.

        Calls there go through the hook `header`, so that `range`, `zip` and `enumerate` return
        something that the loop can index, and not an opaque iterator.
        """
        if isinstance(node, ast.IfExp) and self.can_defer(node):
            arms = (thunk(self.iterable(arm)) for arm in (node.body, node.orelse))
            return hook("choose", self.test(node.test), *arms)
        is_call = isinstance(node, ast.Call) and getattr(node.func, "id", None) != "super"
        if not isinstance(node, ast.Call) or not is_call or _is_literal_range(node):
            return self.visit(node)  # type: ignore[no-any-return]
        _mark_zipped(node)
        args, keywords = [*map(self.iterable, node.args)], [*map(self.visit, node.keywords)]
        header = hook("header", self.visit(node.func))
        return ast.copy_location(ast.Call(header, args, keywords), node)

    def chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        """`a and b and c` as `both(a, lambda: both(b, lambda: c))`, and likewise for `or`."""
        name = "both" if isinstance(node.op, ast.And) else "either"
        rest = self.chain(node, values[1:]) if values[2:] else values[1]
        return hook(name, values[0], thunk(rest))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self.can_defer(node):
            return self.generic_visit(node)
        return self.chain(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if self.is_lazy and isinstance(node.op, ast.Not):
            return hook("negate", self.test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self.can_defer(node):
            return self.generic_visit(node)
        arms = (thunk(self.visit(arm)) for arm in (node.body, node.orelse))
        return hook("choose", self.test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """A chain `a < b < c` becomes `a < b and b < c`, with `b` evaluated once."""
        match node:
            case ast.Compare(
                ast.Name(name) as x, [ast.Is() | ast.IsNot()], [ast.Constant(None) as none]
            ) if name in self.merged:
                same = hook("identical", self.variable(x, "read_or_none"), none)
                return same if isinstance(node.ops[0], ast.Is) else hook("negate", same)
        if len(node.ops) == 1 or not self.can_defer(node):
            self.generic_visit(node)
            if not isinstance(node.ops[0], ast.Is | ast.IsNot):
                node.left = hook("whole", node.left)
                node.comparators = [hook("whole", x) for x in node.comparators]
            elif len(node.ops) == 1 and getattr(node.comparators[0], "value", True) is not None:
                same = hook("identical", node.left, *node.comparators)
                return same if isinstance(node.ops[0], ast.Is) else hook("negate", same)
            return node
        first = ast.Compare(load("@left"), node.ops[:1], [load("@middle")])
        rest = ast.Compare(load("@middle"), node.ops[1:], node.comparators[1:])
        both = ast.BoolOp(ast.And(), [ast.copy_location(x, node) for x in (first, rest)])
        body = self.visit(ast.fix_missing_locations(ast.copy_location(both, node)))
        operands = [self.visit(node.left), self.visit(node.comparators[0])]
        return ast.Call(thunk(body, "@left", "@middle"), operands, [])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "id", None) == "super" and not node.args and self.first_parameter:
            return ast.Call(node.func, [load("__class__"), load(self.first_parameter)], [])
        match node.func, node.args:
            case ast.Name(name) | ast.Attribute(attr=name), [ast.GeneratorExp() as first, *rest]:
                expand_unpacking(first)
                if name in _CONSUMERS and self.can_stage(first):
                    node.args = rest
                    self.generic_visit(node)
                    node.args[:0] = node.func, self.clauses(first.elt, first.generators)
                    node.func = ast.Attribute(load(HOOKS), "consume", ast.Load())
                    return node
        _mark_zipped(node)
        inner = _wrapped_calls(node) if self.is_lazy else []
        wrapper = copy.deepcopy(node.func) if inner else node.func
        self.generic_visit(node)
        node.func = hook("callee", node.func)
        for call in inner:  # its function is `callee(zip)` by now
            hooked: Any = call.func
            call.func = hook("inside", self.visit(copy.deepcopy(wrapper)), *hooked.args)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self.variable(node, "read")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if hasattr(None, node.attr):
            return self.generic_visit(node)
        node.value = self.not_none(node.value, AttributeError)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        node.value, node.slice = self.not_none(node.value), self.visit(node.slice)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Mod | ast.BitOr):  # `"%s" % None` and `int | None` are no errors
            return self.generic_visit(node)
        node.left, node.right = self.not_none(node.left), self.not_none(node.right)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if getattr(node, "is_zipped", False):
            node.value = hook("rows_for_zip", load("zip"), node.value)
        elif isinstance(node.ctx, ast.Load) and not getattr(node, "is_displayed", False):
            node.value = hook("whole", node.value)
        return node

    def visit_List(self, node: ast.List | ast.Tuple) -> ast.AST:
        """`[*items, x]` only copies the entries, so those may be segments."""
        for element in node.elts:
            vars(element)["is_displayed"] = True
        return self.generic_visit(node)

    visit_Tuple = visit_List

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        node.value = hook("whole", self.visit(node.value))
        return node

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        """A loop that cannot be staged. Python runs it, and `explain` lists it as unrolled."""
        self.generic_visit(node)
        where = "a generator, or a dict or set comprehension"
        if isinstance(node, ast.For):
            where = "a function that yields, reads its own frame, or jumps out of a `finally`"
        if self.is_lazy:
            node.iter = hook("unrolled", node.iter, ast.Constant(where))
        else:
            node.iter = hook("whole", node.iter)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        return self.generic_visit(node) if node.is_async else self.visit_For(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if not self.can_stage(node):
            return self.generic_visit(node)
        items = self.iterable(node.generators[0].iter)
        return hook("collect", self.clauses(node.elt, node.generators, items))

    def can_stage(self, node: ast.ListComp | ast.GeneratorExp) -> bool:
        """Whether a comprehension can be rewritten so that it may become a compiled loop."""
        is_async = any(clause.is_async for clause in node.generators)
        return self.can_defer(node) and not is_async and not _is_closure(node.elt)

    def clauses(
        self, element: ast.expr, clauses: list[ast.comprehension], items: ast.expr | None = None
    ) -> ast.expr:
        """Rewrite a comprehension's clauses for python/comprehensions.py:

            before:  f(x) for x in xs if p(x)
            after:   Clause(xs, lambda item: [Filter(p(x), lambda: f(x)) for x in (item,)])

        The inner comprehension has one item. It is there only to bind the target as Python would.
        """
        if not clauses:
            return self.visit(element)  # type: ignore[no-any-return]
        first = clauses[0]
        items = items or (self.visit if _is_range(first.iter) else self.iterable)(first.iter)
        follows = self.clauses(element, clauses[1:])
        for test in reversed(first.ifs):
            follows = hook("Filter", self.test(test), thunk(follows))
        one = ast.comprehension(
            self.visit(first.target), ast.Tuple([load("@item")], ast.Load()), [], is_async=0
        )
        bound = ast.fix_missing_locations(ast.copy_location(ast.ListComp(follows, [one]), items))
        return hook("Clause", items, thunk(bound, "@item"))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if not (depth := max(map(_nesting, node.targets))):
            return self.generic_visit(node)
        node.targets = [*map(self.visit, node.targets)]
        node.value = hook("whole", self.not_none(node.value), ast.Constant(depth))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Drop the annotation, since the name may become `nonlocal`, which cannot have one."""
        return (
            self.generic_visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()
        )

"""Rewrites the expressions of one function: its calls, conditions and reads of variables."""

from __future__ import annotations

import ast
from typing import Any

from tritongrad.frontend.staging.trees import SCOPES, hook, load, thunk, walk

_BOUND_TO_FRAME = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await


def _is_literal_range(call: ast.Call) -> bool:
    is_literal = all(isinstance(arg, ast.Constant) for arg in call.args)
    return is_literal and getattr(call.func, "id", None) == "range"


def _nesting(target: ast.expr) -> int:
    """How many levels an assignment unpacks."""
    return 1 + max(map(_nesting, target.elts), default=0) if hasattr(target, "elts") else 0


class Expressions(ast.NodeTransformer):
    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter
        self.is_lazy = True  # whether `and`, `or` and the like are rewritten
        self.merged: set[str] = set()  # the variables that a branch or loop may assign

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef | ast.Lambda):  # its defaults are evaluated here
            given = node.args
            given.defaults = [*map(self.visit, given.defaults)]
            given.kw_defaults = [x and self.visit(x) for x in given.kw_defaults]
        if isinstance(node, (*SCOPES, ast.pattern)):
            return node
        return ast.copy_location(super().visit(node), node)

    def can_defer(self, node: ast.expr) -> bool:
        return self.is_lazy and not any(isinstance(x, _BOUND_TO_FRAME) for x in walk([node]))

    def test(self, node: ast.expr) -> ast.expr:
        """Only the truth of `node` matters, so the operands of its `and` need not be alike."""
        if isinstance(node, ast.BoolOp) and self.can_defer(node):
            return self.chain(node, [self.test(value) for value in node.values])
        return hook("truth", self.variable(node, "read_or_none"))

    def variable(self, node: ast.expr, reader: str, *more: ast.expr) -> ast.expr:
        """If `node` is a variable that a branch or loop may assign, the hook `reader` reads it."""
        if isinstance(node, ast.Name) and node.id in self.merged and isinstance(node.ctx, ast.Load):
            return ast.copy_location(hook(reader, node, ast.Constant(node.id), *more), node)
        return node if isinstance(node, ast.Name) else self.visit(node)

    def not_none(self, node: ast.expr, error: type[Exception] = TypeError) -> ast.expr:
        """If `node` is None, that raises `error`."""
        return self.variable(node, "read", ast.Constant(error.__name__))

    def result(self, node: ast.expr, flow: ast.expr) -> ast.expr:
        """What follows `return`."""
        if isinstance(node, ast.Tuple):
            node.elts = [self.result(x, flow) for x in node.elts]
            return node
        return self.variable(node, "read_result", flow)

    def iterable(self, node: ast.expr) -> ast.expr:
        """In a loop's header, `zip` and its kin stay transparent."""
        if isinstance(node, ast.IfExp) and self.can_defer(node):
            arms = (thunk(self.iterable(arm)) for arm in (node.body, node.orelse))
            return hook("choose", self.test(node.test), *arms)
        is_call = isinstance(node, ast.Call) and getattr(node.func, "id", None) != "super"
        if not isinstance(node, ast.Call) or not is_call or _is_literal_range(node):
            return self.visit(node)  # type: ignore[no-any-return]
        args, keywords = [*map(self.iterable, node.args)], [*map(self.visit, node.keywords)]
        header = hook("header", self.visit(node.func))
        return ast.copy_location(ast.Call(header, args, keywords), node)

    def chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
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
        """a < b < c is a < b and b < c, with b evaluated once."""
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
        self.generic_visit(node)
        node.func = hook("callee", node.func)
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
        if isinstance(node.ctx, ast.Load):
            node.value = hook("whole", node.value)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        node.value = hook("whole", self.visit(node.value))
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = hook("whole", node.iter)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        """The comprehension over one item is the body of a loop."""
        if not self.can_defer(node) or isinstance(node.elt, ast.Lambda):  # those share the target
            return self.generic_visit(node)
        first = node.generators[0]
        items = self.iterable(first.iter)
        first.iter = ast.Tuple([load("@item")], ast.Load())
        self.generic_visit(ast.fix_missing_locations(node))
        return hook("collect", items, thunk(node, "@item"))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if not (depth := max(map(_nesting, node.targets))):
            return self.generic_visit(node)
        node.targets = [*map(self.visit, node.targets)]
        node.value = hook("whole", self.not_none(node.value), ast.Constant(depth))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """A nonlocal name cannot be annotated."""
        return (
            self.generic_visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()
        )

"""Rewrites a function's reads, and the methods that Python would call implicitly, into hooks.

Guards must cover every piece of Python state that a call reads, and Python reports none of it. Nor
would a special method, such as `__mul__`, be rewritten if Python called it directly.

    before:  y = cfg.gains[k] * x
    after:   y = binary("mul", items(attributes(cfg, "gains").gains)[k], x)

    before:  for a, b in PAIRS: ...
    after:   for a, b in each_unpacked((variable(lambda: PAIRS) or [PAIRS])[0], ...): ...

`variable` records the read. It tells from the lambda's code whether the name is a global or a
closure variable, and which one. It returns nothing, or a placeholder to use for the value.

This rewrite runs after `statement_syntax.rewrite`, and enters the local functions made there. It
leaves the user's own nested functions alone: they are rewritten when they are called.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from types import CodeType
from typing import Any

from tritongrad.compat.cpython.python_bytecode import names_in
from tritongrad.frontend.syntax.trees import SCOPES, load, method_call, thunk, walk
from tritongrad.source import HOOKS

_BINARY: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift"},
    **{ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_LOOPS = "for_loop", "Clause"  # the hooks that iterate over their first argument


def nested_scopes(function: ast.FunctionDef) -> set[ast.AST]:
    """The functions, lambdas and classes that the user defines inside `function`."""
    return {x for top in function.body for x in ast.walk(top) if isinstance(x, SCOPES)}


def rewrite(function: ast.FunctionDef, code: CodeType, nested: Collection[ast.AST]) -> None:
    """Rewrite `function` in place. `code` and `nested` describe it before any rewriting."""
    function.body = _ReadRewriter({*names_in(code), *code.co_freevars}, nested).block(function.body)
    ast.fix_missing_locations(function)


def _hook(name: str, at: Any, *args: Any) -> ast.expr:
    """A call to the hook `name` at the position of the node `at`. Plain `args` become constants.

    The method's name gets a position too, because Python attributes a call to the line of that.
    """
    given = (x if isinstance(x, ast.AST) else ast.Constant(x) for x in args)
    call: Any = method_call(HOOKS, name, *given)  # type: ignore[arg-type]
    if hasattr(at, "lineno"):
        ast.copy_location(call, at)
        call.func.lineno = call.func.end_lineno = at.lineno
        call.func.col_offset = call.func.end_col_offset = at.col_offset
    return call  # type: ignore[no-any-return]


def _pattern(target: ast.expr) -> Any:
    """The structure that an assignment unpacks: `a, (b, *c)` gives `(None, (None, "*"))`."""
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(_pattern, target.elts))
    return "*" if isinstance(target, ast.Starred) else None


def _is_ours(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in (HOOKS, "@flow")


def _assign(target: str | ast.expr, value: ast.expr, at: ast.stmt) -> ast.stmt:
    name = ast.Name(target, ast.Store()) if isinstance(target, str) else target
    return ast.copy_location(ast.Assign([name], value), at)


def _depth(pattern: ast.AST) -> int:
    """How many levels of its subject a `match` pattern looks into."""
    inner = (x for x in ast.iter_child_nodes(pattern) if isinstance(x, ast.pattern))
    opens = isinstance(pattern, ast.MatchSequence | ast.MatchMapping | ast.MatchClass)
    return opens + max(map(_depth, inner), default=0)


class _ReadRewriter(ast.NodeTransformer):
    def __init__(self, outer_names: Collection[str], nested: Collection[ast.AST]) -> None:
        self.outer_names, self.nested = outer_names, nested

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module([*statements], [])).body  # type: ignore[attr-defined, no-any-return]

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.pattern):
            return node
        return self.definition(node) if node in self.nested else super().visit(node)

    def definition(self, node: Any) -> Any:
        """Rewrite what the definition of a nested function or class evaluates, such as defaults."""
        if not isinstance(node, ast.Lambda):
            decorators = map(self.visit, node.decorator_list)
            node.decorator_list = [_hook("callee", x, x) for x in decorators]
        if not isinstance(node, ast.ClassDef):
            node.args.defaults = [*map(self.visit, node.args.defaults)]
            node.args.kw_defaults = [x and self.visit(x) for x in node.args.kw_defaults]
            return node
        node.bases = [*map(self.visit, node.bases)]
        methods = [x for x in walk(node.body) if isinstance(x, ast.FunctionDef)]
        outside = [y for x in methods for y in (*x.decorator_list, *x.args.defaults)]
        used = {x.id for x in walk([*node.body, *outside]) if isinstance(x, ast.Name)}
        note = _hook("class_body", node, *(thunk(load(name)) for name in sorted(used)))
        return [ast.copy_location(ast.Expr(note), node), node]

    def visit_Name(self, node: ast.Name) -> ast.AST:
        # A private name is mangled.
        may_be_outer = node.id in self.outer_names or node.id.startswith("__")
        if not may_be_outer or not isinstance(node.ctx, ast.Load) or node.id == "__debug__":
            return node
        note = _hook("variable", node, thunk(ast.copy_location(load(node.id), node)))
        either = ast.BoolOp(ast.Or(), [note, ast.List([node], ast.Load())])
        return ast.copy_location(ast.Subscript(either, ast.Constant(0), ast.Load()), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "__class__" and isinstance(node.ctx, ast.Load):
            return _hook("class_attribute", node, self.visit(node.value))
        if not _is_ours(node.value):
            owner = self.visit(node.value)
            if isinstance(node.ctx, ast.Load):
                node.value = _hook("attributes", node.value, owner, node.attr)
            else:
                node.value = _hook("assigned_to", node.value, owner)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook("items", node.value, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_hook = isinstance(node.func, ast.Attribute) and _is_ours(node.func.value)
        name = node.func.attr if is_hook else None  # type: ignore[attr-defined]
        if name == "Flow":  # its lambda only closes over variables
            return node
        self.generic_visit(node)
        if name in _LOOPS:
            node.args[0] = _hook("iterated", node.args[0], node.args[0])
        for keyword in node.keywords:
            if keyword.arg is None:
                keyword.value = _hook("mapping", keyword.value, keyword.value)
        return node

    # Operators

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("binary", node, _BINARY[type(node.op)], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            node.operand = self.test(node.operand)
        elif not isinstance(node.operand, ast.Constant):
            return _hook("unary", node, _UNARY[type(node.op)], self.visit(node.operand))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        op, operands = node.ops[0], [node.left, *node.comparators]
        if all(isinstance(x, ast.Is | ast.IsNot) for x in node.ops):
            return node
        if len(node.ops) > 1:
            node.left, *node.comparators = (_hook("escaped", x, x) for x in operands)
            return node
        if isinstance(op, ast.In | ast.NotIn):
            found = _hook("contains", node, *operands)
            return found if isinstance(op, ast.In) else _hook("negate", node, found)
        return _hook("binary", node, _BINARY[type(op)], *operands)

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        """`a[k] += v` becomes `a[k] = binary("iadd", a[k], v)`, with `a` and `k` evaluated once."""
        target: Any = node.target
        first: list[ast.stmt] = []
        if isinstance(target, ast.Name):
            old = self.visit(ast.copy_location(load(target.id), target))
        else:
            first.append(_assign("@owner", self.visit(target).value, node))
            target.value = load("@owner")
            if isinstance(target, ast.Subscript):
                first.append(_assign("@key", target.slice, node))
                target.slice = load("@key")
            fields = {**dict(ast.iter_fields(target)), "ctx": ast.Load()}
            old = ast.copy_location(type(target)(**fields), target)
        new = _hook("binary", node, f"i{_BINARY[type(node.op)]}", old, self.visit(node.value))
        return [*first, _assign(target, new, node)]

    # Truth

    def test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            node.values = [*map(self.test, node.values)]
            return node
        return node if isinstance(node, ast.Constant) else _hook("tested", node, self.visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        node.values[:-1] = (_hook("noted", x, x) for x in node.values[:-1])
        return node

    def conditional(self, node: Any) -> ast.AST:
        test, node.test = self.test(node.test), ast.Constant(None)
        self.generic_visit(node)
        node.test = test
        return node  # type: ignore[no-any-return]

    visit_If = visit_While = visit_IfExp = visit_Assert = conditional

    # Iteration

    def loop(self, node: Any) -> ast.AST:
        tests, node.ifs = getattr(node, "ifs", []), []
        self.generic_visit(node)
        node.ifs = [*map(self.test, tests)]
        if pattern := _pattern(node.target):
            node.iter = _hook("each_unpacked", node.iter, node.iter, pattern)
        else:
            node.iter = _hook("iterated", node.iter, node.iter)
        return node  # type: ignore[no-any-return]

    visit_For = visit_comprehension = loop

    def spread(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = _hook("iterated", node.value, node.value)
        return node  # type: ignore[no-any-return]

    visit_Starred = visit_YieldFrom = spread

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        if not any(map(_pattern, node.targets)):
            return node
        if len(node.targets) == 1:
            node.value = _hook("unpacked", node.value, node.value, _pattern(node.targets[0]))
            return node
        each = (self.unpacking(target, node) for target in node.targets)
        return [_assign("@value", node.value, node), *each]

    def unpacking(self, target: ast.expr, at: ast.stmt) -> ast.stmt:
        pattern, value = _pattern(target), load("@value")
        return _assign(target, _hook("unpacked", at, value, pattern) if pattern else value, at)

    # Displays

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [x if key else _hook("mapping", x, x) for key, x in pairs]
        node.keys = [key and self.key(key) for key in node.keys]
        return node

    def key(self, node: ast.expr) -> ast.expr:
        return node if isinstance(node, ast.Constant | ast.Starred) else _hook("hashed", node, node)

    def visit_Set(self, node: ast.Set) -> ast.AST:
        self.generic_visit(node)
        node.elts = [*map(self.key, node.elts)]
        return node

    def visit_SetComp(self, node: ast.SetComp) -> ast.AST:
        self.generic_visit(node)
        node.elt = self.key(node.elt)
        return node

    def visit_DictComp(self, node: ast.DictComp) -> ast.AST:
        self.generic_visit(node)
        node.key = self.key(node.key)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        return _hook("field", node, node.value, node.conversion, node.format_spec or "")

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return _hook("joined", node, *map(self.visit, node.values))

    # Statements

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = _hook("entered", node.context_expr, node.context_expr)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        patterns = [case.pattern for case in node.cases]
        parts = [x for pattern in patterns for x in ast.walk(pattern)]
        names = tuple(name for x in parts if isinstance(x, ast.MatchClass) for name in x.kwd_attrs)
        dotted = [x.cls for x in parts if isinstance(x, ast.MatchClass)]
        dotted += [x.value for x in parts if isinstance(x, ast.MatchValue)]
        dotted += [key for x in parts if isinstance(x, ast.MatchMapping) for key in x.keys]
        copies = (ast.parse(ast.unparse(x), mode="eval").body for x in dotted)
        constants = (thunk(self.visit(x)) for x in copies if not isinstance(x, ast.Constant))
        depth = max(map(_depth, patterns))
        has_bools = any(isinstance(x, ast.MatchSingleton) and x.value is not None for x in parts)
        node.subject = _hook(
            "matched", node.subject, node.subject, depth, names, has_bools, *constants
        )
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        notes = (_hook("imported", node, x.name, (), None) for x in node.names)
        return [node, *(ast.copy_location(ast.Expr(note), node) for note in notes)]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        name, members = "." * node.level + (node.module or ""), tuple(x.name for x in node.names)
        note = _hook("imported", node, name, members, load("__package__") if node.level else None)
        return [node, ast.copy_location(ast.Expr(note), node)]

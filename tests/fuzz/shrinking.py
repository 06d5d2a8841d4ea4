"""Makes a failing Python program small, by cutting out whatever the failure does not need."""

import ast
import contextlib


def shrink(source, still_fails):
    """Statements go first, since each takes many expressions with it."""
    tree, tried = ast.parse(source), set()

    def holds():
        if (text := ast.unparse(tree) + "\n") in tried:
            return False
        tried.add(text)
        return still_fails(text)

    while _cut(tree, ast.stmt, holds) | _cut(tree, ast.expr, holds):
        pass
    return ast.unparse(tree) + "\n"


def _cut(node, kind, holds):
    """Replaces each node of this kind below `node` by less, where `holds()` afterwards."""
    has_cut = False
    for name, value in ast.iter_fields(node):
        is_list = isinstance(value, list)
        for i in reversed(range(len(value) if is_list else 1)):  # so uses go before definitions
            children = getattr(node, name) if is_list else [value]
            if not isinstance(child := children[i], ast.AST):
                continue
            for parts in _smaller(child, node) if isinstance(child, kind) else ():
                new = [*children[:i], *parts, *children[i + 1 :]]
                if not new and name == "body":
                    new = [] if isinstance(child, ast.Pass) else [ast.Pass()]
                if new or (is_list and name != "body"):
                    setattr(node, name, new if is_list else new[0])
                    with contextlib.suppress(SyntaxError):
                        if holds():
                            has_cut = True
                            break
                    setattr(node, name, children if is_list else child)
            else:
                has_cut |= _cut(child, kind, holds)
    return has_cut


def _smaller(node, parent):
    """Lists of nodes that might stand in for `node`."""
    if isinstance(node, ast.stmt) or isinstance(parent, ast.Tuple):
        yield []
    match node:
        case ast.If() | ast.For() | ast.While() | ast.With() | ast.Try():
            yield from filter(None, [node.body, getattr(node, "orelse", None)])
        case ast.BinOp() | ast.BoolOp() | ast.UnaryOp() | ast.IfExp():
            yield from ([x] for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr))
        case ast.Call():
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            yield from ([x] for x in [*receiver, *node.args])

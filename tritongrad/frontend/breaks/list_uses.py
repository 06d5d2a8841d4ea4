"""Finds the lists that a compiled loop need not read or hand back item by item.

ys = []                         Nothing else can hold `ys`, and the loop only appends to it.
for x in xs:                    So the loop is the same however long `ys` is already.
    ys.append(cell(x))
return torch.stack(ys)          This is its last use, so the loop may return the stack instead.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from tritongrad.frontend.breaks.liveness import Liveness, Names, called_name, reads
from tritongrad.frontend.syntax.trees import walk

JOINS = "stack", "cat", "concat", "concatenate", "vstack", "hstack"
_PLAIN_STATEMENTS = ast.Assign, ast.AnnAssign, ast.Expr, ast.Return


def private_lists(function: ast.FunctionDef, shared: Names) -> Names:
    """The variables that only ever hold a new list, which gets no second name before `return`."""
    harmless: set[ast.AST] = set()
    for node in walk(function.body):
        match node:
            case ast.Assign([target], value):
                pairs = [(target, value)]
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    is_flat = not any(isinstance(x, ast.Starred) for x in target.elts + value.elts)
                    pairs = [*zip(target.elts, value.elts, strict=False)] if is_flat else []
                harmless.update(name for name, new in pairs if isinstance(new, ast.List))
            case ast.AnnAssign(target, _, ast.List()) | ast.Subscript(target):
                harmless.add(target)
            case ast.Call(ast.Attribute(owner, "append" | "extend" | "insert" | "reverse")):
                harmless.add(owner)
            case ast.Call(args=[first, *_]) if called_name(node) in (*JOINS, "len", "sum"):
                harmless.add(first)
            case ast.Return():
                harmless.update(walk([node]))
    names = [x for x in walk(function.body) if isinstance(x, ast.Name)]
    made = {x.id for x in names if isinstance(x.ctx, ast.Store)}
    given = {x.arg for x in walk([function.args]) if isinstance(x, ast.arg)}
    return frozenset(made - given - shared - {x.id for x in names if x not in harmless})


def only_appended_to(loop: ast.stmt, lists: Names) -> Names:
    """Those of `lists` with which `loop` does nothing but `append` and `extend`."""
    calls = (x.func for x in walk([loop]) if isinstance(x, ast.Call))
    owners = {
        x.value for x in calls if isinstance(x, ast.Attribute) and x.attr in ("append", "extend")
    }
    others = {x.id for x in walk([loop]) if isinstance(x, ast.Name) and x not in owners}
    return (lists & reads(loop)) - others


def written_in_place(block: Sequence[ast.AST]) -> Names:
    """The names through which `block` visibly writes to a tensor, as in `x += 1` or `x.mul_(2)`."""
    found: list[ast.expr] = []
    for node in walk(block):
        match node:
            case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
                found.append(target)
            case ast.Call(ast.Attribute(owner, name)) if name.endswith("_"):
                found += owner, *node.args[:1]
            case ast.Call(args=args, keywords=keywords):
                found += (x.value for x in keywords if x.arg == "out")
                found += args[:1] if any(x.arg == "inplace" for x in keywords) else ()
    return frozenset(map(_root, found))


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def given_second_names(loop: ast.AST) -> Names:
    """The variables that `loop` visibly makes views of something else, or gives a second name."""

    def named(node: ast.expr) -> Iterator[str]:
        if isinstance(node, ast.Tuple | ast.List | ast.IfExp):
            parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.elts
            yield from (name for part in parts for name in named(part))
        elif root := _root(node):
            yield root

    found: set[str] = set()
    for node in walk([loop]):
        match node:
            case ast.For(target):
                found.update(named(target))
            case ast.Assign(targets, value) if len(targets) > 1 or any(named(value)):
                found.update(name for x in (*targets, value) for name in named(x))
            case ast.Call(ast.Attribute(owner, "append"), [item]) if any(named(item)):
                found.update(named(owner), named(item))
    return frozenset(found)


def last_joins(
    rest: Sequence[ast.stmt], lists: Names, variables: Names, liveness: Liveness
) -> dict[str, ast.Call]:
    """For some of `lists`, the call such as `torch.stack(ys, 1)` in `rest` that is its only use.

    `rest` follows a loop. Such a call gives the same result if it is made as soon as the loop ends.
    """
    found = {}
    for statement in rest:
        switches = any(called_name(x).startswith("set_") for x in walk([statement]))
        if (
            not isinstance(statement, _PLAIN_STATEMENTS)
            or switches
            or written_in_place([statement])
        ):
            break
        once = list(_evaluated_once(statement))
        uses = [
            x.id
            for x in ast.walk(statement)
            if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)
        ]
        is_over = isinstance(statement, ast.Return) and statement is rest[-1]
        for call in (x for x in once if isinstance(x, ast.Call) and called_name(x) in JOINS):
            name = getattr(call.args[0], "id", "") if call.args else ""
            is_rebound = any(
                getattr(x, "id", "") == name for x in getattr(statement, "targets", ())
            )
            is_last = name not in (
                liveness.always[statement] if is_over or is_rebound else liveness.after[statement]
            )
            is_constant = (
                not reads(*call.args[1:], *call.keywords) and not reads(call.func) & variables
            )
            if name in lists and uses.count(name) == 1 and is_last and is_constant:
                found[name] = call
        lists -= {x.id for x in ast.walk(statement) if isinstance(x, ast.Name)}
    return found


def _evaluated_once(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.Lambda) and not hasattr(node, "generators"):
        for child in ast.iter_child_nodes(node):
            yield from _evaluated_once(child)

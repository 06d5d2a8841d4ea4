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
from tritongrad.frontend.breaks.second_names import written_in_place
from tritongrad.frontend.syntax.trees import stored_names, walk

JOINS = "stack", "cat", "concat", "concatenate", "vstack", "hstack"
_PLAIN_STATEMENTS = ast.Assign, ast.AnnAssign, ast.Expr, ast.Return


class PrivateLists:
    """For each loop, the variables that hold a new list which can have no second name yet."""

    def __init__(self, function: ast.FunctionDef, shared: Names) -> None:
        self.function, self.shared = function, shared

    def at(self, loop: ast.stmt) -> Names:
        """`loop` may be from another copy of the function. It is found by its position."""
        nodes = [*walk(self.function.body)]
        loops = (x for x in nodes if isinstance(x, ast.For | ast.While))
        end = max(x.end_lineno or 0 for x in loops if x.lineno <= loop.lineno)
        so_far = [x for x in nodes if getattr(x, "lineno", 0) <= end]
        given = {x.arg for x in walk([self.function.args]) if isinstance(x, ast.arg)}
        found = _only_new_lists(so_far) - given
        for block in _blocks([self.function, *nodes]):
            places = [(x.lineno, x.col_offset) for x in block]
            if (loop.lineno, loop.col_offset) in places:
                last = places.index((loop.lineno, loop.col_offset))
                for first in (i for i in range(last) if isinstance(block[i], _PLAIN_STATEMENTS)):
                    since = [*walk(block[first : last + 1])]
                    found |= _only_new_lists(since) & stored_names([block[first]])
        return frozenset(found - self.shared)


def _blocks(nodes: Sequence[ast.AST]) -> Iterator[list[ast.stmt]]:
    parts = (part for node in nodes for _, part in ast.iter_fields(node))
    return (x for x in parts if isinstance(x, list) and x and isinstance(x[0], ast.stmt))


def _only_new_lists(nodes: Sequence[ast.AST]) -> set[str]:
    """The variables that `nodes` assign only new lists, and hand on only by `return`."""
    harmless: set[ast.AST] = set()
    for node in nodes:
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
    names = [x for x in nodes if isinstance(x, ast.Name)]
    made = {x.id for x in names if isinstance(x.ctx, ast.Store)}
    return made - {x.id for x in names if x not in harmless}


def only_appended_to(loop: ast.stmt, lists: Names) -> Names:
    """Those of `lists` with which `loop` does nothing but `append` and `extend`."""
    calls = (x.func for x in walk([loop]) if isinstance(x, ast.Call))
    owners = {
        x.value for x in calls if isinstance(x, ast.Attribute) and x.attr in ("append", "extend")
    }
    others = {x.id for x in walk([loop]) if isinstance(x, ast.Name) and x not in owners}
    return (lists & reads(loop)) - others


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

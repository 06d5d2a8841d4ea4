"""Finds where a program could tell a compiled loop's results, which are new tensors, from eager's.

    for x in xs:                In eager code `best` is a view of `xs`, so the write reaches `xs`.
        if x.sum() > 0:         And if `xs` is a list of weights, `best` is one of those weights.
            best = x
    best.zero_()

Such a loop is left to Python. This goes by the source alone, and so does not see into callees.
driver/partial/rehearsal.py finds the other cases, from the tensors themselves.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from tritongrad.frontend.breaks import headers
from tritongrad.frontend.breaks.liveness import Names
from tritongrad.frontend.syntax.trees import stored_names, walk

# The methods whose result may share memory with their tensor.
_VIEWS = {
    *("t", "transpose", "permute", "movedim", "view", "view_as", "reshape", "flatten", "squeeze"),
    *("unsqueeze", "expand", "expand_as", "narrow", "select", "detach", "contiguous", "to", "cpu"),
    *("cuda", "float", "double", "chunk", "split", "unbind", "requires_grad_"),
}


def _viewed(node: ast.expr) -> ast.expr | None:
    """What `node` is a part or a view of."""
    match node:
        case ast.Attribute(owner) | ast.Subscript(owner) | ast.Starred(owner):
            return owner
        case ast.Call(ast.Attribute(owner, name)) if name in _VIEWS:
            return owner
    return None


def roots(node: ast.expr) -> list[list[str]]:
    """The dotted names whose memory `node` may share, as `a.b` in `(a.b[0].t(), 1)`."""
    if isinstance(node, ast.Tuple | ast.List | ast.IfExp):
        parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.elts
        return [root for part in parts for root in roots(part)]
    if isinstance(node, ast.Name):
        return [[node.id]]
    if names := headers.dotted_name(node):
        return [names]
    return roots(inner) if (inner := _viewed(node)) else []


def _names(*nodes: ast.expr) -> set[str]:
    return {root[0] for node in nodes for root in roots(node)}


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
    return frozenset(_names(*found))


def _flows(loop: ast.AST) -> Iterator[tuple[set[str], list[list[str]]]]:
    """Each place where variables come to hold what may be memory of the given dotted names."""
    for node in walk([loop]):
        match node:
            case ast.For(target, header):
                yield _names(target), [*headers.iterables(header), *roots(header)]
            case ast.Assign(targets, value):
                also = [root for x in targets[1:] for root in roots(x)]
                yield _names(*targets), [*roots(value), *also]
            case ast.Call(ast.Attribute(owner, "append" | "insert"), [*_, item]):
                yield _names(owner), roots(item)


def given_by(loop: ast.AST) -> Names:
    """The variables that `loop` makes views of something else, or gives a second name."""
    flows = ((names, sources) for names, sources in _flows(loop) if sources)
    return frozenset(x for names, sources in flows for x in (*names, *(s[0] for s in sources)))


def may_leave_unchanged(loop: ast.AST) -> bool:
    """Whether values may decide that `loop` never assigns one of its variables."""
    return any(isinstance(x, ast.While | ast.If | ast.IfExp) for x in walk([loop]))


def passed_on(loop: ast.AST, results: Names) -> list[list[str]]:
    """The dotted names from before `loop` whose items it may leave in the variables `results`."""
    flows, own, reached = [*_flows(loop)], stored_names([loop]), set(results)
    for _ in flows:
        reached |= {x[0] for names, sources in flows if names & reached for x in sources} & own
    return [x for names, sources in flows if names & reached for x in sources if x[0] not in own]

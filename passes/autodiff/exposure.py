"""Which residuals share memory with a tensor that the caller may write to before backward.

    y = sin(x + w)     eager saves x + w, but it is cheaper to save x and w, which exist anyway

So `x += 1` between forward and backward is fine eagerly, and must not spoil our residuals. A write
to a tensor that eager saves too is an error either way, and needs no care.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Op, Value, flow
from tritongrad.ir.derivatives import gradient_edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import COMPARISONS, CONTROL_FLOW, VIEWS
from tritongrad.passes.autodiff.rules import STEP_FUNCTIONS

_SAME_MEMORY = VIEWS | {"stop_gradient"}
_SAVE_RESULT = {"exp", "exp2", "expm1", "sigmoid", "sqrt", "rsqrt", "tan", "tanh"}
_SAVE_NOTHING = {
    *(*_SAME_MEMORY, *CONTROL_FLOW, *COMPARISONS, *STEP_FUNCTIONS),
    *("add", "sub", "neg", "cast", "concat", "fence", "recompute", "custom_gradient"),
}


class Exposure(NamedTuple):
    inputs: list[tuple[int, int]]  # a residual, and the parameter that it is a view of
    results: list[int]  # the residuals that are views of results


def exposure(captured: Function, wrt: Sequence[int], forward: Function, first: int) -> Exposure:
    """`forward` gives the results of `captured`, and from position `first` on the residuals."""
    saved = _saved_by_eager(captured, wrt)
    params = {forward.params[i]: i for i, x in enumerate(captured.params) if x not in saved}
    pairs = zip(captured.results, forward.results, strict=False)
    results = {_base(new) for old, new in pairs if _base(old) not in saved}
    bases = [*enumerate(map(_base, forward.results[first:]))]
    return Exposure(
        [(k, params[x]) for k, x in bases if x in params],
        [k for k, x in bases if x in results and x.op],
    )


def _base(x: Value) -> Value:
    while view := x.made_by(*_SAME_MEMORY):
        x = view.operands[0]
    return x


def _saved_by_eager(function: Function, wrt: Sequence[int]) -> set[Value]:
    """With everything that those values are views of."""
    active = flow.dependents(function.ops, [function.params[i] for i in wrt], gradient_edges)
    recorded = (op for op in walk(function.ops) if not active.isdisjoint(op.results))
    saved = [x for op in recorded for x in _saved_by(op, active)]
    return flow.sources(function.ops, saved, _memory_edges)


def _saved_by(op: Op, active: set[Value]) -> Sequence[Value]:
    if op.name in _SAVE_NOTHING or op.attrs.get("kind") == "sum":
        return ()
    if op.name in _SAVE_RESULT:
        return op.results
    if op.name in ("mul", "dot", "div"):
        a, b = op.operands
        return [a] * (b in active) + [b] * (a in active or op.name == "div")
    if op.name in ("select", "gather", "scatter"):
        return [x for x in op.operands if x.dtype != op.result.dtype]
    return op.operands


def _memory_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """A loop's stacked outputs are new memory, unlike its carries and the rows that it scans."""
    is_row = op.name == "gather" and not op.operands[1].rank
    if op.name in _SAME_MEMORY or op.name in CONTROL_FLOW or is_row:
        yield from ((x, y) for x, y in flow.data_edges(op) if y.rank <= x.rank or not op.regions)

"""Find the residuals that share memory with a tensor that the caller may write to before backward.

    y = sin(x + w)        Eager saves x + w. We save x and w instead, since they exist anyway.

So eagerly `x += 1` between forward and backward is fine, and it must not corrupt our residuals. The
driver protects the ones found here. A tensor that eager saves too needs no protection: a write to
it is an error either way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import Function, Op, Value, dims, extern
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.types import is_differentiable

# The driver copies a volatile residual up to this size. A larger copy would take a noticeable part
# of a call's time.
COPIED_BYTES = 64 << 10


class AliasedResiduals(NamedTuple):
    inputs: list[tuple[int, int]]  # a residual's position, and that of the parameter it aliases
    results: list[int]  # the positions of the residuals that alias a result


def aliased_residuals(
    captured: Function, wrt: Sequence[int], forward: Function, first_residual: int
) -> AliasedResiduals:
    """`forward` returns the results of `captured`, and from `first_residual` on the residuals."""
    saved = _saved_by_eager(captured, wrt)
    params = {forward.params[i]: i for i, x in enumerate(captured.params) if x not in saved}
    pairs = zip(captured.results, forward.results, strict=False)
    results = {_base(new) for old, new in pairs if _base(old) not in saved}
    bases = [*enumerate(map(_base, forward.results[first_residual:]))]
    return AliasedResiduals(
        [(k, params[x]) for k, x in bases if x in params],
        [k for k, x in bases if x in results and x.op],
    )


def exposes_no_more(result_count: int, usual: Function, other: Function) -> bool:
    """Whether the forward `other` saves no input or result that the forward `usual` does not.

    Only then can no write tell them apart. One through `.data` or NumPy leaves no trace, so it
    would spoil a further residual in silence. A CPU gains too little from one to be worth that.
    """

    def exposed(forward: Function) -> set[int]:
        bases = set(map(_base, forward.results[result_count:]))
        visible = (*forward.params, *forward.results[:result_count])
        return {i for i, x in enumerate(visible) if _base(x) in bases}

    return exposed(other) <= exposed(usual)


def survives_the_same_writes(
    captured: Function,
    wrt: Sequence[int],
    volatile: Collection[int],
    usual: Function,
    other: Function,
) -> bool:
    """Whether the forward `other` survives any writes that autograd counts, if `usual` does.

    volatile: the parameters that the caller may write to.

    After a write to a result that is a residual, forward runs again, from all its inputs. So no
    further result may become one while the caller is free to write to an input as well, or if
    forward calls a custom operator. Nor may one that eager seems to save, since it would get no
    protection, and `_saved_by` only approximates what eager saves.
    """
    count = len(captured.results)

    def saved_inputs(forward: Function) -> set[int]:
        bases = set(map(_base, forward.results[count:]))
        return {i for i in volatile if forward.params[i] in bases}

    if not saved_inputs(other) <= (saved_before := saved_inputs(usual)):
        return False
    bases = set(map(_base, other.results[count:]))
    further = [
        x
        for x, old, new in zip(captured.results, usual.results, other.results, strict=False)
        if _base(new) in bases and old not in usual.results[count:]
    ]
    if not further:
        return True
    saved = _saved_by_eager(captured, wrt)
    if extern.custom_operators(other) or not saved.isdisjoint(map(_base, further)):
        return False
    writable = (i for i in volatile if captured.params[i] not in saved)
    # A write to a large residual was an error already.
    large = {i for i in saved_before if dims.estimate(usual.params[i].type.nbytes) > COPIED_BYTES}
    return large.issuperset(writable)


def _shares_memory(op: Op) -> bool:
    return has_trait(op, Trait.VIEW) or op.name == "stop_gradient"


def _base(x: Value) -> Value:
    """The value that owns the memory of `x`."""
    while x.op and _shares_memory(x.op):
        x = x.op.operands[0]
    return x


def _saved_by_eager(function: Function, wrt: Sequence[int]) -> set[Value]:
    """The values that eager autograd would save, and all values that they are views of."""
    active = dataflow.dependents(function.ops, [function.params[i] for i in wrt], gradient_edges)
    recorded = (op for op in walk(function.ops) if not active.isdisjoint(op.results))
    saved = [x for op in recorded for x in _saved_by(op, active)]
    return dataflow.sources(function.ops, saved, _alias_edges)


def _saved_by(op: Op, active: set[Value]) -> Sequence[Value]:
    """What eager autograd saves for one op."""
    if op.regions or has_trait(op, Trait.PIECEWISE_CONSTANT):
        return ()
    if has_trait(op, Trait.LINEAR):
        return [x for x in op.operands if not is_differentiable(x.dtype)]  # masks and indices
    if has_trait(op, Trait.EAGER_SAVES_RESULT):
        return op.results
    if has_trait(op, Trait.BILINEAR) or op.name == "div":
        a, b = op.operands  # each is saved for the other's gradient, and a divisor for its own too
        is_saved = b in active, a in active or op.name == "div"
        return [x for x, saves in zip(op.operands, is_saved, strict=True) if saves]
    return op.operands


def _alias_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each (x, y) where, in the eager program, y may share the memory of x."""
    takes_one_row = op.name == "gather" and not op.operands[1].rank
    if _shares_memory(op) or takes_one_row:
        yield from dataflow.data_edges(op)
    elif has_trait(op, Trait.CONTROL_FLOW):
        # Carries and scanned rows are aliases. A stacked output has one more axis, and new memory.
        yield from ((x, y) for x, y in dataflow.data_edges(op) if y.rank <= x.rank)

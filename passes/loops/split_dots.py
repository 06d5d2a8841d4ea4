"""Splits a loop's matmul where it joins the recurrence with other work, so that this can leave.

    scan x in xs:                               scan x in xs:
        h = f(cat(x, h) @ w)       becomes          h = f(x @ w[:n] + h @ w[n:])

And in backward:

    d = g @ w.T                                 d_x = g @ w.T[:, :n]
    d_x, d_h = d[:, :n], d[:, n:]    becomes    d_h = g @ w.T[:, n:]
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Dim, Loop, Op, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.rewrite import Rewriter


def split_dots(loop: Loop) -> Sequence[Value] | None:
    """Emit the new loop and return its results. If no matmul can be split, return None."""
    body, currents = loop.body, [carry.current for carry in loop.carries]
    recurrent = {*currents, *dataflow.dependents(body.ops, currents)}
    carried = {*dataflow.producers(body.ops, [carry.next for carry in loop.carries])}
    joined, sliced = set[Op](), dict[Op, Op]()
    for dot in (op for op in body.ops if op.name == "dot"):
        operand, weights = dot.operands
        if weights in body.defined or weights.rank != 2 or weights.type.symbols:
            continue
        concat = operand.made_by("concat")
        readers = [op for op in body.ops if dot.result in op.reads]
        if concat and concat.attrs["axis"] == 1 and not recurrent.issuperset(concat.operands):
            joined |= {dot} if operand in recurrent else set()
        elif all(map(_takes_columns, readers)) and dot.result not in body.results:
            is_mixed = 0 < len(carried.intersection(readers)) < len(readers)
            sliced |= dict.fromkeys(readers if is_mixed else (), dot)
    if not joined and not sliced:
        return None
    copy = Rewriter()
    new = copy.open_loop(loop)

    def product(operand: Value, weights: Value, axis: int, start: Dim, size: Dim) -> Value:
        part = build.narrow(weights, axis, start, size)  # before the loop
        with build.block(new.ops):
            return build.dot(copy[operand], part)

    for op in body.ops:
        with build.at(op.location):
            if op in joined:
                concat = op.operands[0].op
                assert concat
                start: Dim = 0
                terms = []
                for x in concat.operands:
                    terms.append(product(x, op.operands[1], 0, start, x.shape[1]))
                    start += x.shape[1]
                with build.block(new.ops):
                    copy.bind(op.results, [build.total(terms)])
            elif op in sliced:
                operand, weights = sliced[op].operands
                columns = op.attrs["start"], op.result.shape[1]
                copy.bind(op.results, [product(operand, weights, 1, *columns)])
            elif op not in sliced.values():
                with build.block(new.ops):
                    copy.run([op])
    return copy.close_loop(loop, new)


def _takes_columns(op: Op) -> bool:
    is_slice = op.name == "slice" and op.attrs["axis"] == op.attrs["step"] == 1
    return is_slice and isinstance(op.attrs["start"], int) and isinstance(op.result.shape[1], int)

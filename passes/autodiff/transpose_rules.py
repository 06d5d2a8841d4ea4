"""The transpose of each linear op: from the cotangent of its result to that of one operand.

    d_y = broadcast(d_x)        has the transpose        g_x = sum(g_y)

Derivatives are built from these few ops, so a new nonlinear op needs no rule here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from tritongrad.ir import Dim, Op, TensorType, Value, build
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.autodiff.cotangents import IntoRows, IntoSlice


class LinearOp:
    """An op of the linear function, with its operands and sizes as they are in backward."""

    def __init__(self, op: Op, copied: Rewriter) -> None:
        """copied: maps the primal values of the linear function to their copies."""
        self._op, self._copied = op, copied
        self.attrs = copied.attrs(op)
        self.operands = copied.values(op.operands)  # only the primal ones may be read

    def type(self, position: int) -> TensorType:
        return self._copied.type(self._op.operands[position].type)

    @functools.cached_property
    def starts(self) -> list[Dim]:
        """Where each operand of a `concat` starts in its result."""
        sizes = (self._copied.dim(x.shape[self.attrs["axis"]]) for x in self._op.operands)
        return [0, *itertools.accumulate(sizes)]


class TransposeRule(NamedTuple):
    # (the op, an operand's position, the result's cotangent) -> that operand's cotangent.
    # It may also say that the cotangent, as it is, belongs to a part of the operand.
    emit: Callable[[LinearOp, int, Value], Value | IntoSlice | IntoRows]
    # Whether the op is one that a list's items pass through, so that unused rows stay unused.
    keeps_rows: bool = False


def _unchanged(op: LinearOp, position: int, g: Value) -> Value:
    return g


def _select(op: LinearOp, position: int, g: Value) -> Value:
    pred = op.operands[0]
    return build.select(pred, g, 0) if position == 1 else build.select(pred, 0, g)


def _broadcast(op: LinearOp, position: int, g: Value) -> Value:
    repeated = set(range(g.rank)) - set(op.attrs["axes"])
    total = build.reduce("sum", build.cast(g, compute_dtype(g.dtype)), repeated)
    return build.cast(total, g.dtype)


def _slice(op: LinearOp, position: int, g: Value) -> IntoSlice:
    axis = op.attrs["axis"]
    return IntoSlice(axis, op.attrs["start"], op.attrs["step"], op.type(0).shape[axis])


def _concat(op: LinearOp, position: int, g: Value) -> Value:
    axis = op.attrs["axis"]
    return build.narrow(g, axis, op.starts[position], op.type(position).shape[axis])


def _dot(op: LinearOp, position: int, g: Value) -> Value:
    other = build.move_axis(op.operands[1 - position], g.rank - 2, g.rank - 1)
    return build.dot(other, g) if position == 1 else build.dot(g, other)


def _gather(op: LinearOp, position: int, g: Value) -> IntoRows:
    return IntoRows(build.zeros(op.type(0)), op.operands[1:])


def _scatter(op: LinearOp, position: int, g: Value) -> Value:
    indices = op.operands[2:]
    if position == 1:
        return build.gather(g, indices)
    if op.attrs["mode"] == "set":  # the rows that were overwritten have no effect
        return build.scatter("set", g, build.zeros(op.type(1)), indices)
    return g


# Every linear or bilinear op is here, and `div`, which is linear in its first operand.
TRANSPOSE_RULES: dict[str, TransposeRule] = {
    "add": TransposeRule(_unchanged),
    "sub": TransposeRule(lambda op, i, g: g if i == 0 else -g),
    "neg": TransposeRule(lambda op, i, g: -g),
    "mul": TransposeRule(lambda op, i, g: g * op.operands[1 - i]),
    "div": TransposeRule(lambda op, i, g: g / op.operands[1]),
    "select": TransposeRule(_select),
    "cast": TransposeRule(lambda op, i, g: build.cast(g, op.type(0).dtype), keeps_rows=True),
    "broadcast": TransposeRule(_broadcast),
    "transpose": TransposeRule(lambda op, i, g: build.untranspose(g, op.attrs["order"])),
    "reshape": TransposeRule(lambda op, i, g: build.reshape(g, op.type(0).shape), keeps_rows=True),
    "slice": TransposeRule(_slice, keeps_rows=True),
    "flip": TransposeRule(lambda op, i, g: build.flip(g, op.attrs["axis"]), keeps_rows=True),
    "concat": TransposeRule(_concat, keeps_rows=True),
    "reduce": TransposeRule(lambda op, i, g: build.spread(g, op.type(0).shape, op.attrs["axes"])),
    "dot": TransposeRule(_dot),
    "gather": TransposeRule(_gather, keeps_rows=True),
    "scatter": TransposeRule(_scatter),
    "identity": TransposeRule(_unchanged, keeps_rows=True),
    "copy": TransposeRule(_unchanged),
    "fence": TransposeRule(_unchanged),
}

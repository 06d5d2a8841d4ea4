"""Runs a function of scalars on Python's numbers, many times as fast as it runs on tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritongrad.ir import dims
from tritongrad.ir.interpreter.tensors import Interpreter
from tritongrad.ir.nodes import Function, Loop, Op, Region, Scalar, Value, walk
from tritongrad.ir.ops import Trait, names_with

_CPU = torch.device("cpu")
_OPS = names_with(Trait.ELEMENTWISE, Trait.CONTROL_FLOW) | {"constant", "size", "stop_gradient"}

# Shortcuts for the common ops on integers and booleans. The tensor interpreter runs the others.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
    "select": lambda pred, a, b: a if pred else b,
}


def is_scalar(op: Op) -> bool:
    """Whether `evaluate` can run `op`."""
    return all(x.name in _OPS and not any(y.rank for y in x.results) for x in walk([op]))


def evaluate(function: Function, args: Sequence[Scalar]) -> list[Scalar]:
    return _Evaluator().region(function, args)


class _Evaluator:
    def __init__(self) -> None:
        self.values: dict[Value, Any] = {}

    def region(self, region: Region, args: Sequence[Scalar] = ()) -> list[Scalar]:
        values = self.values
        values.update(zip(region.params, args, strict=True))
        for op in region.ops:
            operands = [values[x] for x in op.operands]
            if isinstance(op, Loop):
                results = self.loop(op, operands)
            elif op.regions:
                results = self.region(op.regions[0 if operands[0] else 1])
            else:
                results = [self.primitive(op, operands)]
            values.update(zip(op.results, results, strict=True))
        return [values[x] for x in region.results]

    def loop(self, loop: Loop, state: list[Scalar]) -> list[Scalar]:
        if loop.count:
            for index in itertools.count():
                if not state[0]:
                    return [index, *state]
                state = self.region(loop.body, [index, *state])
        reads = itertools.chain(loop.body.results, *(op.reads for op in loop.body.ops))
        reads_index = loop.index in reads
        indices = range(dims.evaluate(loop.trips, self.values.__getitem__))
        for index in reversed(indices) if loop.reverse else indices:
            before, state = state, self.region(loop.body, [index, *state])
            if state == before and not reads_index:  # every later iteration would do the same
                break
        return state

    def primitive(self, op: Op, operands: list[Any]) -> Any:
        if op.name == "size":
            return dims.evaluate(op.attrs["dim"], self.values.__getitem__)
        dtypes = [x.dtype for x in (*op.operands, op.result)]
        if all(dtype in (torch.int64, torch.bool) for dtype in dtypes):
            if op.name == "constant":
                return op.attrs["value"]
            if op.name in _EXACT and -(2**63) <= (result := _EXACT[op.name](*operands)) < 2**63:
                return result
            if op.name in ("quot", "rem") and operands[0] >= 0 and operands[1] > 0:
                quotient, remainder = divmod(operands[0], operands[1])
                return remainder if op.name == "rem" else quotient
        interpreter = Interpreter(_CPU)
        for x in op.reads:
            interpreter.values[x] = torch.tensor(self.values[x], dtype=x.dtype, device=_CPU)
        return interpreter.primitive(op, *(interpreter.values[x] for x in op.operands)).item()

"""What forward saves for backward, and what backward recomputes, by the user's names and lines."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.ir import Function, Location, Loop, Op, Value, dims, interpret
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.types import is_differentiable
from tritongrad.passes.autodiff.partition import Linearized

_WORDS = {"dot": "matmul", "gather": "lookup", "cond": "branch", "hash": "random draw"}
_TRIVIAL = ("add", "sub", "mul", "div", "neg", "cast", "select", "concat", "stop_gradient", "fence")


class Saved(NamedTuple):
    name: str  # the user's variable, or else what computed it
    location: Location | None
    loop: Location | None  # the loop that tapes it
    nbytes: int
    per_trip: bool  # whether `nbytes` is for one iteration, as the trip count is unknown


class Recomputed(NamedTuple):
    name: str
    location: Location | None
    loop: Location | None


def saved(linearized: Linearized, sizes: Sequence[int]) -> list[Saved]:
    """Every residual that is not an argument. `sizes` are the values of the symbolic sizes."""
    forward = linearized.forward
    makers = {result: op for op in walk(forward.ops) for result in op.results}
    values = [x for x in linearized.residuals if x not in forward.params]
    symbols = set(sizes_of(values))
    known = {x: n for x in symbols if (n := _evaluate(forward, x, sizes)) is not None}
    found = []
    for value in values:
        nbytes = dims.evaluate(value.type.nbytes, lambda size: known.get(size, 1))
        per_trip = any(size not in known for size in dims.symbols(value.type.nbytes))
        name, location, loop = _origin(value, makers)
        is_result = loop and value in forward.results[: linearized.result_count]
        found.append(Saved("result" if is_result else name, location, loop, nbytes, per_trip))
    return found


def _evaluate(function: Function, size: Value, sizes: Sequence[int]) -> int | None:
    """The value of `size`, or None if it does not follow from the arguments' shapes."""
    params = function.params[: len(sizes)]
    part = Function(params, dataflow.producers(function.ops, [size]), [size])
    return None if part.captures else int(interpret(part, sizes, torch.device("cpu"))[0])


def _origin(
    value: Value, makers: Mapping[Value, Op]
) -> tuple[str, Location | None, Location | None]:
    """The name and line of a residual, and the loop that tapes it.

    It follows the value into the loops that stacked it, and the branches that returned it.
    """
    loop = None
    while op := makers.get(value):
        if isinstance(op, Loop):
            if value is op.count:
                return "trip count", op.location, op.location
            items = dict(op.ys)
            if value not in items:
                is_tape = value.name == "checkpoints"
                return value.name or "final state", op.location, op.location if is_tape else loop
            value, loop = items[value], op.location
        elif has_trait(op, Trait.YIELDS):  # the branch that does not save it gives zeros
            choices = [region.results[op.results.index(value)] for region in op.regions]
            value = max(choices, key=lambda x: x.constant is None)
        elif has_trait(op, Trait.VIEW) and not value.name:
            value = op.operands[0]
        else:
            return value.name or _word(op), op.location, loop
    return value.name or "state", loop, loop


def _word(op: Op) -> str:
    """What the user would call `op`."""
    if op.name == "extern":
        return str(op.attrs["target"]).split(".")[1]
    return str(op.attrs["kind"]) if op.name == "reduce" else _WORDS.get(op.name, op.name)


def recomputed(linearized: Linearized) -> list[Recomputed]:
    """The ops of forward that the linear part repeats: its ops that depend on no tangent."""

    def identity(op: Op) -> Hashable:
        return op.name, op.location, op.results[0].name, str(op.results[0].type)

    linear = linearized.linear
    transposes = (op.regions[0] for op in walk(linear.ops) if op.name == "linear_call")
    seeds = [
        *linear.params[len(linearized.residuals) :],
        *(x for r in transposes for x in r.params),
    ]
    tangents = dataflow.dependents(linear.ops, seeds)
    originals = {identity(op) for op, _ in _plain_ops(linearized.forward.ops)}
    repeated = [
        (op, loop)
        for op, loop in _plain_ops(linear.ops)
        if tangents.isdisjoint(op.results) and identity(op) in originals and _is_notable(op)
    ]
    repeated.sort(key=lambda pair: not pair[0].results[0].name)  # the user's variables first
    found = (
        Recomputed(op.results[0].name or _word(op), op.location, loop) for op, loop in repeated
    )
    return list(dict.fromkeys(found))


def _is_notable(op: Op) -> bool:
    """False for a view, arithmetic on indices, or an unnamed step of a longer formula."""
    result = op.results[0]
    if has_trait(op, Trait.VIEW, Trait.GENERATOR) or result.name == "checkpoints":
        return False
    is_float = is_differentiable(result.dtype)
    return bool(result.name) or op.name == "hash" or (is_float and op.name not in _TRIVIAL)


def _plain_ops(
    ops: Sequence[Op], loop: Location | None = None
) -> Iterator[tuple[Op, Location | None]]:
    """Each op with results and no regions, and the innermost loop around it."""
    for op in ops:
        for region in op.regions:
            yield from _plain_ops(region.ops, op.location if isinstance(op, Loop) else loop)
        if op.results and not op.regions:
            yield op, loop
